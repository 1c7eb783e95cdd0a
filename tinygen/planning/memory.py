"""What training will allocate, worked out before it does."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import psutil
import torch

from tinygen import phrases
from tinygen.config.schema import Device, Precision
from tinygen.errors import TinygenError, UsageError
from tinygen.model.attention import MAX_BANDED_KEYS
from tinygen.model.shape import Shape
from tinygen.planning.plan import Plan

FLOAT_BYTES = 4
COPIES_OF_WEIGHTS = 9  # the weights, their gradients, optimizer state, and a checkpoint on its way
BATCH_BYTES_PER_TOKEN = 64  # ids, targets, segments and the indices that gather them
EASY_BYTES: dict[Device, float] = {"cpu": 1e9, "mps": 1e9, "cuda": 3e9}
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


def row_bytes(shape: Shape, device: Device, precision: Precision) -> int:
    """The activations that one sequence keeps for the backward pass."""
    per_layer = 16 * shape.width + 4 * shape.mlp_width + shape.seq_len  # the last is the mask
    if (device, precision) == ("cpu", "bf16") and shape.seq_len <= MAX_BANDED_KEYS:
        per_layer += shape.heads * shape.seq_len // 4  # half the weights, at half the size
    logits = 0 if device == "cpu" else 3 * shape.vocab_size  # a CPU makes them a chunk at a time
    return FLOAT_BYTES * shape.seq_len * (shape.layers * per_layer + logits)


def easy_rows(shape: Shape, device: Device) -> int:
    """A micro-batch that any device of this kind should hold."""
    return max(1, int(EASY_BYTES[device] // row_bytes(shape, device, "fp32")))


def refuse_if_too_big(plan: Plan) -> None:
    shape, recipe = plan.shape, plan.recipe
    have = psutil.virtual_memory().total
    if recipe.device == "cuda":
        have = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    rows = min(recipe.micro_batch_size, recipe.batch_size)
    row = row_bytes(replace(shape, seq_len=plan.seq_len), recipe.device, recipe.precision)
    needs = (
        (FLOAT_BYTES * COPIES_OF_WEIGHTS * shape.parameters, _size_keys(plan)),
        (row, "model.seq_len"),
        (row * (rows - 1), "train.micro_batch_size"),
        (BATCH_BYTES_PER_TOKEN * recipe.batch_size * plan.seq_len, "train.batch_size"),
    )
    if (total := sum(need for need, _ in needs)) > have:
        # Blame the first thing that cannot fit even alone, or else the largest.
        _, key = max(needs, key=lambda need: min(need[0], have))
        raise UsageError(
            f"Training {shape.parameters:,} parameters on {rows:,} x {plan.seq_len:,} tokens at a "
            f"time needs about {phrases.size(total)} of memory, and the {recipe.device} has "
            f"{phrases.size(have)}. Lower {key}."
        )


@contextmanager
def explaining_exhaustion(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in OUT_OF_MEMORY):
            raise
        rows = min(plan.recipe.micro_batch_size, plan.recipe.batch_size)
        advice = f"Resume with --set train.micro_batch_size={rows // 2}; the batch stays the same."
        if rows == 1:
            keys = f"model.seq_len or {_size_keys(plan)}"
            advice = f"train.micro_batch_size is already 1, so lower {keys}."
        raise TinygenError(f"The {plan.recipe.device} ran out of memory. {advice}") from None


def _size_keys(plan: Plan) -> str:
    return "the size of model.pretrained" if plan.pretrained else "model.width or model.layers"
