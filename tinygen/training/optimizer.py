"""Muon for the blocks' matrices, AdamW for the rest.

Both are written out here. torch.optim's Muon always computes in bf16, which most CPUs emulate
twenty times slower, and constructing any of its optimizers adds two seconds to every start.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from tinygen.model.decoder import Decoder
from tinygen.planning.plan import Recipe

Weights = dict[str, torch.nn.Parameter]


class Optimizer:
    def __init__(self, decoder: Decoder, recipe: Recipe, pretrained: bool = False) -> None:
        weights = dict(decoder.named_parameters())
        matrices = {name: w for name, w in weights.items() if w.ndim == 2}
        with_muon = recipe.optimizer == "muon"
        for_muon = {n: w for n, w in matrices.items() if with_muon and n.startswith("blocks.")}
        for_adamw = {name: w for name, w in weights.items() if name not in for_muon}
        self.recipe = recipe
        self.muon = Muon(for_muon, torch.bfloat16 if recipe.precision == "bf16" else torch.float32)
        adamw = EmbeddingAdamW if with_muon else FineTuningAdamW if pretrained else AdamW
        self.adamw = adamw(for_adamw)
        self.decayed = [
            (weight, recipe.muon_lr if name in for_muon else recipe.lr)
            for name, weight in matrices.items()
        ]

    @torch.no_grad()
    def update(self, step: int, rate_factor: float) -> None:
        """`step` counts from 1."""
        decay = rate_factor * self.recipe.weight_decay
        torch._foreach_mul_(
            [weight for weight, _ in self.decayed], [1 - rate * decay for _, rate in self.decayed]
        )
        self.muon.update(self.recipe.muon_lr * rate_factor)
        self.adamw.update(self.recipe.lr * rate_factor, step)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by name: copy out of them to save, and into them to restore."""
        kinds = {
            "momentum": self.muon.momenta,
            "mean": self.adamw.means,
            "square": self.adamw.squares,
        }
        return {f"{name}.{kind}": t for kind, named in kinds.items() for name, t in named.items()}


class Muon:
    """Momentum, with each matrix's update made orthogonal so that rare directions learn too."""

    MOMENTUM = 0.85

    def __init__(self, weights: Weights, dtype: torch.dtype = torch.float32) -> None:
        self.weights: list[Tensor] = list(weights.values())
        self.momenta = _zeros_like(weights)
        self.dtype = dtype

    def update(self, rate: float) -> None:
        if not self.weights:
            return
        momenta, gradients = list(self.momenta.values()), _gradients(self.weights)
        torch._foreach_lerp_(momenta, gradients, 1 - self.MOMENTUM)
        nesterov = _pieces(torch._foreach_lerp(gradients, momenta, self.MOMENTUM))
        for shape, weights in _pieces(self.weights).items():
            steps = orthogonalise(torch.stack(nesterov[shape]).to(self.dtype))
            torch._foreach_add_(weights, steps.float().unbind(), alpha=-rate)


def _pieces(matrices: Iterable[Tensor]) -> dict[torch.Size, list[Tensor]]:
    """Views, grouped by shape. A tall matrix is several stacked, such as query, key and value,
    whose gradients differ in size. Cut into squares, each gets a full step."""
    groups = defaultdict(list)
    for matrix in matrices:
        for piece in matrix.split(matrix.size(1)):
            groups[piece.shape].append(piece)
    return groups


def orthogonalise(matrices: Tensor, iterations: int = 4) -> Tensor:
    """Newton-Schulz: push every singular value of (N, rows, columns) matrices to about one."""
    a, b, c = 3.4445, -4.7750, 2.0315  # Jordan et al.'s quintic, as steep at zero as stays bounded
    x = matrices / _size(matrices)
    gram = x @ x.mT
    # No singular value may start above one. The Gram matrix bounds them more tightly than the
    # matrix's own norm does, which saves an iteration.
    bound = _size(gram)
    x, gram = x / bound.sqrt(), gram / bound
    for iteration in range(iterations):
        gram = x @ x.mT if iteration else gram
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _size(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms + 1e-12


class AdamW:
    BETAS = (0.9, 0.95)
    EPSILON = 1e-10

    def __init__(self, weights: Weights) -> None:
        self.weights: list[Tensor] = list(weights.values())
        self.means = _zeros_like(weights)
        self.squares = _zeros_like(weights)

    def update(self, rate: float, step: int) -> None:
        mean_beta, square_beta = self.BETAS
        means, squares = list(self.means.values()), list(self.squares.values())
        gradients = _gradients(self.weights)
        torch._foreach_lerp_(means, gradients, 1 - mean_beta)
        torch._foreach_mul_(squares, square_beta)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - square_beta)
        spreads = torch._foreach_sqrt(self.pooled(squares))
        torch._foreach_add_(spreads, self.EPSILON)
        unbiased_rate = rate * (1 - square_beta**step) ** 0.5 / (1 - mean_beta**step)
        torch._foreach_addcdiv_(self.weights, means, spreads, -unbiased_rate)

    def pooled(self, squares: list[Tensor]) -> list[Tensor]:
        return squares


class EmbeddingAdamW(AdamW):
    """Beside Muon, AdamW has little but embeddings to train. A rare token's gradient is nearly all
    noise between its appearances, so its spread is taken over longer, and over its whole row."""

    BETAS = (0.6, 0.99)

    def pooled(self, squares: list[Tensor]) -> list[Tensor]:
        return [s.mean(dim=1, keepdim=True) if s.ndim == 2 else s for s in squares]


class FineTuningAdamW(AdamW):
    """In a run of a hundred steps, the usual momentum overshoots for a good part of it."""

    BETAS = (0.6, 0.99)


def _zeros_like(weights: Weights) -> dict[str, Tensor]:
    return {name: torch.zeros_like(weight) for name, weight in weights.items()}


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]
