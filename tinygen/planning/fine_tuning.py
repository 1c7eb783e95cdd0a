"""What `auto` means for a model that has already learnt: few, small and gentle steps."""

import math
from dataclasses import replace

from tinygen.config.loading import settings_of, validate
from tinygen.config.schema import Config, Device, Precision
from tinygen.corpus.prepared import Corpus
from tinygen.planning import sizing
from tinygen.planning.plan import Plan
from tinygen.planning.pretrained import Pretrained

MIN_SEQ_LEN = 256
RATE_TIMES_WIDTH = 0.115
EPOCHS = 3  # a large model begins to memorise soon after
MIN_STEPS = 10
VALIDATIONS_PER_EPOCH = 4
WEIGHT_DECAY = 0.01


def fine_tuning_plan(
    config: Config, corpus: Corpus, pretrained: Pretrained, device: Device, precision: Precision
) -> Plan:
    """Fills in what differs from training afresh, and leaves the rest to `sizing`."""
    train, tokens, whole = config.train, len(corpus.train.ids), pretrained.shape
    budget = sizing.budget(train, device)
    affordable = min(budget / whole.flops_per_token, EPOCHS * tokens)
    seq_len = config.model.seq_len or _seq_len(corpus, whole.seq_len, affordable)
    # Rows may be shorter than the model's context, which it keeps for scoring and sampling.
    shape = replace(whole, seq_len=seq_len)
    batch_size = train.batch_size or sizing.batch_rows(affordable, tokens, seq_len)
    steps = train.steps or max(MIN_STEPS, round(affordable / (batch_size * seq_len)))
    epochs = steps * batch_size * seq_len / tokens
    # Validating and saving are slow at this size, and until text repeats, there is little to catch.
    rarely = math.ceil(steps / max(2, VALIDATIONS_PER_EPOCH * epochs))
    affordably = sizing.eval_interval(steps, batch_size * seq_len, corpus.val, least=1)
    lr = RATE_TIMES_WIDTH / shape.width

    gentle = {
        "model.dropout": 0.0 if epochs <= 1 else 0.1,
        "train.steps": steps,
        "train.batch_size": batch_size,
        "train.optimizer": "adamw",
        "train.lr": sizing.tidy(lr),
        "train.muon_lr": sizing.tidy(0.2 * math.sqrt(shape.width) * lr),  # for steps as large
        "train.warmup_steps": max(1, steps // 5),
        "train.short_window_steps": 0,
        "train.weight_decay": WEIGHT_DECAY,
        "train.bpe_dropout": 0.0,
        "train.eval_every": max(rarely, affordably),
    }
    given = {key: value for key, value in settings_of(config).items() if value is not None}
    filled = validate(gentle | given, "the settings")
    plan = sizing.plan_around(shape, 0, filled, corpus, device, precision)
    return replace(plan, given=config, shape=whole, pretrained=pretrained)


def _seq_len(corpus: Corpus, context: int, tokens_seen: float) -> int:
    if corpus.train.records:
        return min(sizing.record_seq_len(corpus.train), context)
    # Longer rows keep the far positions in practice, but a short run needs its steps more.
    length = min(3 * math.sqrt(tokens_seen), 1.6 * math.sqrt(len(corpus.train.ids)))
    power_of_two = 2 ** round(math.log2(length))
    return int(min(max(power_of_two, MIN_SEQ_LEN), context))
