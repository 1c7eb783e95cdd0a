"""Which device to compute on, and at what precision."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tinygen.config.schema import Device, Precision
from tinygen.errors import UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(asked: Device | None) -> Device:
    if asked is None:
        return "cuda" if _is_available("cuda") else "mps" if _is_available("mps") else "cpu"
    if not _is_available(asked):
        raise UsageError(f"The device is {asked}, but PyTorch finds no such GPU. Use auto or cpu.")
    return asked


def pick_precision(asked: Precision | None, device: Device) -> Precision:
    """The fastest that the device computes natively."""
    if device != "cuda":
        return asked or ("bf16" if device == "cpu" and cpu_has_bf16() else "fp32")
    major, _ = torch.cuda.get_device_capability()
    if asked == "bf16" and major < 8:
        raise UsageError("This GPU has no bf16. Set train.precision to auto, fp16 or fp32.")
    return asked or ("bf16" if major >= 8 else "fp16" if major == 7 else "fp32")


def precisions_to_check(trained_in: Precision | None, device: Device) -> list[Precision]:
    """Sampling's, and training's too unless this device lacks it."""
    native = {pick_precision(None, device), *(() if device == "cpu" else ("fp16",))} - {"fp32"}
    return ["fp32", trained_in] if trained_in and trained_in in native else ["fp32"]


def computing_in(precision: Precision, device: str) -> torch.autocast:
    return torch.autocast(device, DTYPES[precision], enabled=precision != "fp32")


def cpu_has_bf16() -> bool:
    """Other CPUs emulate it, at up to a hundredth of the speed. Fast products need oneDNN, too."""
    return torch.backends.mkldnn.is_available() and bool(
        torch.cpu.get_capabilities().get("avx512_bf16")
    )


def is_eager_on_cpu(x: Tensor) -> bool:
    """Where our own arithmetic beats torch's. A GPU has fused kernels, and so has the compiler."""
    return x.is_cpu and not torch.compiler.is_compiling()


def send(array: NDArray[np.int64], device: torch.device) -> Tensor:
    """A plain copy to a CUDA device waits for all queued work. One from pinned memory does not."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _is_available(device: Device) -> bool:
    if device == "cuda":
        return torch.cuda.is_available()
    return device == "cpu" or torch.backends.mps.is_available()
