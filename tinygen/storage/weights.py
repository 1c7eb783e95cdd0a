"""Reads safetensors into a decoder a tensor at a time, so that a large model is held only once."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tinygen import phrases
from tinygen.errors import TinygenError
from tinygen.model.decoder import Decoder
from tinygen.model.shape import Shape
from tinygen.storage.model_config import read_shape
from tinygen.storage.model_folder import weight_files
from tinygen.storage.weight_names import HUGGING_FACE, views_of

# GPT-2's files hold its causal mask. We have our own. `attn.c_attn.bias` is a real parameter.
STORED_MASK = re.compile(r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias")
TIED_HEAD = "lm_head.weight"


class Stored(NamedTuple):
    file: Path
    name: str

    def read(self) -> Tensor:
        # Pages of a mapped file count as memory in use until it is closed, so open it each time.
        with _opened(self.file) as tensors:
            tensor: Tensor = tensors.get_tensor(self.name)
            return tensor


def read_decoder(folder: Path, dropout: float = 0.0) -> Decoder:
    """In fp32, whatever float type the files have."""
    shape = read_shape(folder)
    layout = HUGGING_FACE[shape.arch]
    stored = _contents(folder, layout.prefix)
    _require_room(shape, folder)
    with _Uninitialised():
        decoder = Decoder(shape, dropout)
    views = views_of(decoder, layout)
    if head := stored.pop(TIED_HEAD, None):  # of two tied tensors, a file may hold either or both
        stored.setdefault(f"{layout.prefix}{layout.modules['embedding'][0]}.weight", head)
    _require_same_names(stored, views, folder)
    for name, view in views.items():
        _fill(view, stored[name])
    if head and not torch.equal(head.read().float(), decoder.embedding.weight):
        raise TinygenError(
            f"{head.file} has an unexpected {TIED_HEAD}, which is no copy of the embedding. "
            "tinygen ties the two, so run this model with transformers."
        )
    return decoder


def _contents(folder: Path, prefix: str) -> dict[str, Stored]:
    """By full name: a model that was saved without its head lacks the prefix."""
    contents: dict[str, Stored] = {}
    for file in (folder / name for name in weight_files(folder)):
        with _opened(file) as tensors:
            names = [name for name in tensors.offset_keys() if not STORED_MASK.fullmatch(name)]
        for name in names:
            full_name = name if name == TIED_HEAD else prefix + name.removeprefix(prefix)
            if full_name in contents:
                raise TinygenError(f"{folder} holds the tensor {name} twice. Get a fresh copy.")
            contents[full_name] = Stored(file, name)
    return contents


def _require_room(shape: Shape, folder: Path) -> None:
    needed, have = torch.float32.itemsize * shape.parameters, psutil.virtual_memory().total
    if needed > have:
        raise TinygenError(
            f"The {shape.parameters:,} parameters of {folder} need {phrases.size(needed)} of "
            f"memory, and this machine has {phrases.size(have)}. Choose a smaller model."
        )


def _require_same_names(
    stored: Mapping[str, Stored], wanted: Mapping[str, Tensor], folder: Path
) -> None:
    faults = {
        "missing": [name for name in wanted if name not in stored],
        "unexpected": [entry.name for name, entry in stored.items() if name not in wanted],
    }
    if lines := [f"{kind}: {phrases.listing(each, 8)}" for kind, each in faults.items() if each]:
        heading = (
            f"The tensors in {folder} are not those of the language model that its config.json "
            "describes. Get a fresh copy, or choose another model."
        )
        raise TinygenError(phrases.indented(heading, lines))


def _fill(view: Tensor, stored: Stored) -> None:
    tensor = stored.read()
    if tensor.shape != view.shape:
        fault = f"has the shape {[*tensor.shape]}, where config.json implies {[*view.shape]}"
    elif not tensor.is_floating_point():
        fault = f"holds {tensor.dtype}, not floats"
    elif not view.copy_(tensor).sum().isfinite():
        fault = "holds values that are not finite"
    else:
        return
    raise TinygenError(f"{stored.file}: {stored.name} {fault}. Get a sound, unquantized copy.")


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as tensors:
            yield tensors
    except SafetensorError as error:
        raise TinygenError(
            f"{file} is not a whole safetensors file ({error}). Get a fresh copy; "
            "in a git clone, run `git lfs pull`."
        ) from None


class _Uninitialised(TorchFunctionMode):
    """Skips drawing random weights, which would take longer than reading the real ones."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))
