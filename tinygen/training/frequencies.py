"""Teaches a fine-tuned model how common each token is in the whole corpus, read or not.

Minutes on a CPU take a large model through a fraction of its corpus, and counting the rest is free.
There is no output bias to hold the counts. But every final state of GPT-2 has nearly the same
component along one direction, so moving a token's embedding that way adds a constant to its logit.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from tinygen.corpus.batches import IGNORED, Batch, TrainingBatches
from tinygen.inference.scoring import tensors_of
from tinygen.model.decoder import Decoder
from tinygen.planning.plan import Plan

STRENGTH = 0.5  # what the model expects is only an estimate, so go half the way
RIDGE = 0.1
MAX_MOVE = 0.1  # of an embedding's length, for each unit of logit; the model reads it too
MAX_SPREAD = 0.1  # of the component, about one
MAX_COUNTED = 20_000_000
STATES_PER_CHUNK = 256
SAMPLED_TOKENS = 4096


@torch.no_grad()
def match_frequencies(decoder: Decoder, plan: Plan) -> None:
    """A model with no such direction is left as it is."""
    embedding, tokens = decoder.embedding.weight, plan.corpus.train
    states = torch.cat([_states(decoder, row) for row in _unread_rows(plan)])  # (N, C)
    direction = _constant_direction(states)
    is_small = direction.norm() < MAX_MOVE * embedding.norm(dim=1).mean()
    if not (is_small and (states @ direction - 1).square().mean() < MAX_SPREAD**2):
        return
    ids = torch.from_numpy(tokens.ids[:: len(tokens.ids) // MAX_COUNTED + 1].astype("int64"))
    counted = ids.bincount(minlength=len(embedding)).to(embedding.device)
    expected = torch.zeros(len(embedding), device=embedding.device)
    for chunk in states.split(STATES_PER_CHUNK):
        expected += F.linear(chunk, embedding).softmax(dim=1).sum(dim=0) * (len(ids) / len(states))
    embedding.addr_(STRENGTH * ((counted + 1) / (expected + 1)).log(), direction)


def _unread_rows(plan: Plan) -> list[Batch]:
    """Those that training would have taken next. They show what the model expects of new text."""
    rows = TrainingBatches(plan.corpus.train, plan.seq_len, 1, plan.given.seed)
    first = plan.recipe.steps * plan.recipe.batch_size
    return [rows[first + n] for n in range(math.ceil(SAMPLED_TOKENS / plan.seq_len))]


def _states(decoder: Decoder, row: Batch) -> Tensor:
    inputs, targets, segments = tensors_of(row, decoder.device)
    # A row's first position is unlike the rest: GPT-2 parks its idle attention there.
    return decoder.states(inputs, segments)[:, 1:][targets[:, 1:] != IGNORED]


def _constant_direction(states: Tensor) -> Tensor:
    """(C,): a short vector whose product with each state is nearest to one."""
    exact = states.cpu().double()
    moments = exact.T @ exact / len(exact) + RIDGE * torch.eye(exact.size(1))
    direction: Tensor = torch.linalg.solve(moments, exact.mean(dim=0))
    return direction.float().to(states.device)
