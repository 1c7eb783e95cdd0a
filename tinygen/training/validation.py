"""How a model in training is doing: its score on the held-out text, and now and then a preview."""

import math

from tinygen.corpus.prepared import Corpus
from tinygen.inference.scoring import score_of, total_nats
from tinygen.inference.text_model import TextModel
from tinygen.model.decoder import Decoder
from tinygen.storage.metrics import Row, Scores
from tinygen.training import guards
from tinygen.training.state import TrainState
from tinygen.training.world import World

PREVIEWS = 4
PREVIEW_TOKENS = 32


def validated(row: Row, state: TrainState) -> Row:
    guards.require_sane_weights(state)
    scores = held_out_scores(state.decoder, state.plan.corpus, state.world)
    if not math.isfinite(scores.get("val_loss") or 0):
        raise guards.DivergedError("the validation loss is not finite")
    return row.model_copy(update={**scores, "preview": _preview(state)})


def held_out_scores(decoder: Decoder, corpus: Corpus, world: World) -> Scores:
    """The processes share the work, and all get the result."""
    if corpus.val is None:
        return {}
    nats = sum(world.gather(total_nats(decoder, corpus.val, world.rank, world.size)))
    score = score_of(nats, corpus.val, corpus.tokenizer)
    return {
        "val_loss": score.loss,
        "val_bits_per_byte": score.bits_per_byte,
        "val_unknown_rate": score.unknown_rate,
    }


def _preview(state: TrainState) -> str | None:
    """At the first validation in each quarter of the run, however often those come."""
    plan = state.plan
    steps, previous = plan.recipe.steps, state.step - plan.recipe.eval_every
    if not state.world.is_leader or state.step * PREVIEWS // steps == previous * PREVIEWS // steps:
        return None
    model = TextModel(state.decoder, plan.corpus.tokenizer, plan.sample_rules)
    prompts = [""] * (4 if plan.corpus.train.records else 1)
    return "\n".join(model.generate_many(prompts, max_tokens=PREVIEW_TOKENS, seed=plan.given.seed))
