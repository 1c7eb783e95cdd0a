"""The norm of the `modern` architecture."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from tinygen.model.devices import is_eager_on_cpu


class RMSNorm(nn.Module):
    """Scale each vector to a root mean square of one, then each channel by a learnt gain.

    torch has a fused kernel for this only on GPUs. What it does on a CPU takes about twice as long
    as the lines below, which in a small model is much of the time that a token takes.
    """

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps
        self.eps_tensor = torch.tensor(eps, device="cpu")

    def forward(self, x: Tensor) -> Tensor:
        if not is_eager_on_cpu(x):
            return torch.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.eps)
        if not torch.is_grad_enabled():
            return (x * _inverse_rms(x, self.eps_tensor)).mul_(self.weight)
        gain = self.weight.to(x.dtype)
        return cast(Tensor, _WithGradient.apply(x, gain, self.eps_tensor))  # type: ignore[no-untyped-call]


def _inverse_rms(x: Tensor, eps: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(eps, length, length, value=1 / x.size(-1)).rsqrt_().type_as(x)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: Tensor) -> Tensor:
        scale = _inverse_rms(x, eps)
        unit = x * scale
        ctx.save_for_backward(unit, scale, gain)
        return unit * gain

    @staticmethod
    def backward(ctx: Any, *to_output: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, gain = ctx.saved_tensors
        to_gain = to_output[0] * unit
        # Lengthening x changes nothing, so the part of the gradient that lies along it is removed.
        along = (to_gain @ gain)[..., None] / unit.size(-1)
        to_x = (to_output[0] * gain).addcmul_(unit, along, value=-1).mul_(scale)
        return to_x, to_gain.sum_to_size(gain.shape), None
