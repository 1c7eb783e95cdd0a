"""A head start for the embeddings, from which tokens follow which.

A fresh model spends its first hundred steps finding out that "he" and "she" fit the same places.
Counting pairs tells it that in a tenth of a second.
"""

import numpy as np
import torch
from torch import Tensor

from tinygen.corpus.tokens import Tokens

MAX_PAIRS = 4_000_000
MAX_TOKENS = 4096  # the commonest; rarer ones stay as they are
MAX_CONTEXTS = 512
PRIOR_COUNT = 0.5
MAX_LENGTH = 1.25  # against a random embedding's
LEARNT_SHARE = 0.8  # of an embedding's variance; the rest stays random, to tell tokens apart


@torch.no_grad()
def start_from_bigrams(embedding: Tensor, tokens: Tokens) -> None:
    """Move (V, C) random embeddings so that tokens which follow the same tokens lie together."""
    common, affinity = _affinities(tokens, len(embedding))
    noise = embedding[common].double()
    learnt = _main_directions(affinity.sub_(affinity.mean(dim=0)), start=noise)
    learnt *= noise.norm() / learnt.norm()
    # Common tokens come out long, and a long embedding begins by predicting itself.
    learnt = learnt.renorm(2, dim=0, maxnorm=MAX_LENGTH * noise.norm(dim=1).mean().item())
    embedding[common] = (LEARNT_SHARE**0.5 * learnt + (1 - LEARNT_SHARE) ** 0.5 * noise).float()


def _affinities(tokens: Tokens, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The common tokens, and for each the log of how much likelier than chance it is to come
    after each of the commonest."""
    stride = len(tokens.ids) // MAX_PAIRS + 1
    before = torch.from_numpy(tokens.ids[:-1:stride].astype(np.int64))
    after = torch.from_numpy(tokens.ids[1::stride].astype(np.int64))
    counts, by_rank = after.bincount(minlength=vocab_size).sort(descending=True, stable=True)
    rank = by_rank.argsort()
    rows, columns = min(vocab_size, MAX_TOKENS), min(vocab_size, MAX_CONTEXTS)

    row, column = rank[after], rank[before]
    cells = (row * columns + column)[(row < rows) & (column < columns)]
    seen = torch.full((rows * columns,), PRIOR_COUNT).index_add_(0, cells, torch.ones(len(cells)))
    by_chance = torch.outer(counts[:rows] / len(after), counts[:columns]).add_(PRIOR_COUNT)
    return by_rank[:rows], seen.view(rows, columns).div_(by_chance).log_().double()


def _main_directions(matrix: Tensor, start: Tensor) -> Tensor:
    """Power iteration towards the leading singular vectors, each as long as the root of its value.

    A direct decomposition may flip or swap its vectors at a change in the last bit. This does not,
    so the initial weights agree across machines and thread counts.
    """
    vectors = start
    for _ in range(3):
        stretched = matrix @ (matrix.T @ vectors) + vectors  # the last term keeps the rank full
        u, lengths, vh = torch.linalg.svd(stretched, full_matrices=False)
        vectors = u * lengths**0.2 @ vh  # settles where length = (value^2 * length)^0.2
    return vectors
