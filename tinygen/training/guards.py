"""Stops training before a ruined model is saved, or one that sees its future is trusted."""

import math

import torch

from tinygen.errors import TinygenError
from tinygen.inference.leaks import find_leak
from tinygen.inference.scoring import summed_loss
from tinygen.model.devices import precisions_to_check, send
from tinygen.training.state import TrainState

# Norms can keep a ruined model's loss finite. Guessing among a million tokens scores only 14.
MAX_SANE_LOSS = 100.0
MAX_SANE_WEIGHT = 100.0  # in a matrix; blocks can blow up while the loss merely returns to chance
LEAK_TEST_TOKENS = 64


class DivergedError(Exception):
    """The weights are past saving."""


def require_sane_loss(loss: float) -> None:
    if not math.isfinite(loss):
        raise DivergedError("the loss is not finite")
    if loss >= MAX_SANE_LOSS:
        raise DivergedError(f"the loss rose to {loss:,.0f}")


@torch.inference_mode()
def require_sane_weights(state: TrainState) -> None:
    """A step's loss predates its update, so it cannot vouch for the new weights."""
    decoder, row = state.decoder, state.last_batch[:1]
    loss = summed_loss(decoder, row).item() / row.target_count
    tensors = (*decoder.parameters(), *state.optimizer.state().values())
    require_sane_loss(loss if all(tensor.isfinite().all() for tensor in tensors) else math.nan)
    largest = max(weight.abs().max().item() for weight in decoder.parameters() if weight.ndim == 2)
    if largest > MAX_SANE_WEIGHT:
        raise DivergedError(f"a weight grew to {largest:,.0f}")


def require_no_leak(state: TrainState) -> None:
    """A quick form of `tinygen check`. A fresh model's blocks add nothing, and would pass."""
    decoder, recipe = state.decoder, state.plan.recipe
    row = send(state.last_batch.inputs[:1, :LEAK_TEST_TOKENS], decoder.device)
    cuts = {1, row.size(1) // 2, row.size(1) - 1}
    for precision in precisions_to_check(recipe.precision, recipe.device):
        if leak := find_leak(decoder, row, cuts, precision):
            raise TinygenError(
                f"Training has stopped, since the model can see its future: {leak}, in "
                f"{precision}. The fault is in tinygen or PyTorch, not in your data. Please "
                "report it; meanwhile, try train.device=cpu and train.precision=fp32."
            )
