"""Muon for the blocks' matrices, AdamW for the rest.

Both are written out here. torch.optim's Muon computes in bf16, which most CPUs emulate twenty
times slower, and constructing any of its optimizers adds two seconds to every start.
"""

from collections import defaultdict

import torch
from torch import Tensor

from tinygen.model.decoder import Decoder
from tinygen.training.plan import Recipe

Weights = dict[str, torch.nn.Parameter]


class Optimizer:
    def __init__(self, decoder: Decoder, recipe: Recipe) -> None:
        weights = dict(decoder.named_parameters())
        matrices = {name: w for name, w in weights.items() if w.ndim == 2}
        for_muon = {
            name: w
            for name, w in matrices.items()
            if recipe.optimizer == "muon" and name.startswith("blocks.")
        }
        for_adamw = {name: w for name, w in weights.items() if name not in for_muon}
        self.recipe = recipe
        self.muon = Muon(for_muon)
        self.adamw = AdamW(for_adamw)
        self.decayed = [
            (weight, recipe.muon_lr if name in for_muon else recipe.lr)
            for name, weight in matrices.items()
        ]

    @torch.no_grad()
    def update(self, step: int, rate_factor: float) -> None:
        """`step` counts from 1."""
        for weight, rate in self.decayed:
            weight.mul_(1 - rate * rate_factor * self.recipe.weight_decay)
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

    MOMENTUM = 0.9

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.momenta = _zeros_like(weights)
        self.names_by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        for name, weight in weights.items():
            self.names_by_shape[weight.shape].append(name)

    def update(self, rate: float) -> None:
        for (rows, columns), names in self.names_by_shape.items():
            weights: list[Tensor] = [self.weights[name] for name in names]
            momenta, gradients = [self.momenta[name] for name in names], _gradients(weights)
            torch._foreach_lerp_(momenta, gradients, 1 - self.MOMENTUM)
            nesterov = torch.stack(torch._foreach_lerp(gradients, momenta, self.MOMENTUM))
            scale = max(1, rows / columns) ** 0.5
            torch._foreach_add_(weights, orthogonalise(nesterov).unbind(), alpha=-rate * scale)


def orthogonalise(matrices: Tensor, iterations: int = 5) -> Tensor:
    """Newton-Schulz: push every singular value of (N, rows, columns) matrices to about one."""
    if matrices.size(1) > matrices.size(2):  # work with the smaller Gram matrix
        return orthogonalise(matrices.mT, iterations).mT
    a, b, c = 3.4445, -4.7750, 2.0315  # Jordan et al.'s quintic, as steep at zero as stays bounded
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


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
        spreads = torch._foreach_sqrt(squares)
        torch._foreach_add_(spreads, self.EPSILON)
        unbiased_rate = rate * (1 - square_beta**step) ** 0.5 / (1 - mean_beta**step)
        torch._foreach_addcdiv_(self.weights, means, spreads, -unbiased_rate)


def _zeros_like(weights: Weights) -> dict[str, Tensor]:
    return {name: torch.zeros_like(weight) for name, weight in weights.items()}


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]
