"""Shows what a wrong mask does, by training tiny models with one. Only this file breaks a mask:
from outside the model, and for models that are never saved."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch.nn import functional as F

from tinygen.config.loading import load_config
from tinygen.corpus.batches import IGNORED, scoring_batches
from tinygen.corpus.builtin import PYTHON_REFERENCE
from tinygen.corpus.preparation import prepare
from tinygen.inference.checks import Finding, check, logits_one_at_a_time
from tinygen.inference.scoring import summed_loss, tensors_of
from tinygen.inference.text_model import TextModel
from tinygen.model.attention import CausalSelfAttention
from tinygen.model.decoder import Block, Decoder
from tinygen.planning.plan import Plan
from tinygen.planning.sizing import make_plan
from tinygen.training.state import TrainState
from tinygen.training.world import World

SEQ_LEN = 32
SETTINGS = {
    "tokenizer.vocab_size": 512,
    "model.layers": 2,
    "model.width": 64,
    "model.seq_len": SEQ_LEN,
    "train.batch_size": 32,
    "train.steps": 500,
}
MASKS = {  # how far ahead each layer sees
    "right": (0, 0),
    "none": (SEQ_LEN, SEQ_LEN),
    "off by one": (1, 1),
    "layer 2 unmasked": (0, SEQ_LEN),
}
PROMPT = "The value of"
SCORED_ROWS = 256


class Trial(NamedTuple):
    mask: str
    teacher_forced_loss: float
    token_by_token_loss: float
    sample: str
    findings: list[Finding]


def trials() -> Iterator[Trial]:
    """The same data, seed and steps each time. Only the mask differs."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        with contextlib.chdir(scratch):  # so that no token cache is left behind
            config = load_config(PYTHON_REFERENCE, SETTINGS)
            plan = make_plan(config, prepare(config), "cpu", "fp32")
        for name, reaches in MASKS.items():
            yield _trial(name, reaches, plan)


def let_see_ahead(decoder: Decoder, reaches: Iterable[int]) -> None:
    for block, reach in zip(cast(list[Block], decoder.blocks), reaches, strict=True):
        if reach:
            block.attention.tril = torch.ones_like(decoder.tril).tril(diagonal=reach)
            block.attention.register_forward_pre_hook(_with_own_triangle)


def _with_own_triangle(attention: CausalSelfAttention, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    x, mask, *rest = inputs
    return x, replace(mask, fused=mask.visible(attention.tril)), *rest


def _trial(name: str, reaches: Iterable[int], plan: Plan) -> Trial:
    state = TrainState(plan, World())
    decoder, held_out = state.decoder, plan.corpus.val or plan.corpus.train
    let_see_ahead(decoder, reaches)
    while state.step < plan.recipe.steps:
        state.update()

    batch = next(scoring_batches(held_out, SEQ_LEN, SCORED_ROWS))
    inputs, targets, _ = tensors_of(batch, decoder.device)
    with torch.inference_mode():
        forced = summed_loss(decoder, batch).item() / batch.target_count
    logits = logits_one_at_a_time(decoder, inputs).flatten(0, 1)
    honest = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED).item()
    model = TextModel(decoder, plan.corpus.tokenizer, plan.sample_rules)
    sample = PROMPT + model.generate(PROMPT, max_tokens=24, temperature=0.6, seed=0)
    return Trial(name, forced, honest, sample, check(decoder, held_out, ["fp32"]))
