"""Plans a run for the machine at hand, whether it is new or resumed."""

from tinygen.config.schema import Config
from tinygen.corpus.prepared import Corpus
from tinygen.model.devices import pick_device, pick_precision
from tinygen.planning import memory
from tinygen.planning.fine_tuning import fine_tuning_plan
from tinygen.planning.plan import Plan
from tinygen.planning.pretrained import Pretrained
from tinygen.planning.sizing import make_plan


def plan_for_this_machine(config: Config, corpus: Corpus, base: Pretrained | None) -> Plan:
    device = pick_device(config.train.device)
    precision = pick_precision(config.train.precision, device)
    if base:
        plan = fine_tuning_plan(config, corpus, base, device, precision)
    else:
        plan = make_plan(config, corpus, device, precision)
    memory.refuse_if_too_big(plan)
    return plan
