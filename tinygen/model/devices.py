"""Which device to compute on, and at what precision."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tinygen.config.schema import AUTO, Device, Precision
from tinygen.errors import UsageError
from tinygen.model import cpu
from tinygen.model.decoder import Decoder

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(asked: Device | None) -> Device:
    if asked is None or asked == AUTO:
        return "cuda" if _is_available("cuda") else "mps" if _is_available("mps") else "cpu"
    if not _is_available(asked):
        raise UsageError(f"The device is {asked}, but PyTorch finds no such GPU. Use auto or cpu.")
    return asked


def fastest_precision(device: Device) -> Precision:
    """Of those that the device computes natively."""
    if device != "cuda":
        return "bf16" if device == "cpu" and cpu_has_bf16() else "fp32"
    major, _ = torch.cuda.get_device_capability()
    return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"


def precisions_to_check(trained_in: Precision | None, device: Device) -> list[Precision]:
    """Sampling's, and training's too unless this device lacks it."""
    native = {fastest_precision(device), *(() if device == "cpu" else ("fp16",))} - {"fp32"}
    return ["fp32", trained_in] if trained_in and trained_in in native else ["fp32"]


def autocast(precision: Precision, device: str) -> torch.autocast:
    return torch.autocast(device, DTYPES[precision], enabled=precision != "fp32")


def cpu_has_bf16() -> bool:
    """Other CPUs emulate it, at up to a hundredth of the speed. Fast products need oneDNN, too."""
    return torch.backends.mkldnn.is_available() and bool(
        torch.cpu.get_capabilities().get("avx512_bf16")
    )


def place(decoder: Decoder, device: torch.device | Device) -> Decoder:
    """On the device, with the fastest arithmetic that it has, and with dropout off."""
    if torch.device(device).type == "cpu":
        cpu.speed_up(decoder)
    return decoder.to(device).eval()


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """A plain copy to a CUDA device waits for all queued work. One from pinned memory does not."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _is_available(device: Device) -> bool:
    if device == "cuda":
        return torch.cuda.is_available()
    return device == "cpu" or torch.backends.mps.is_available()
