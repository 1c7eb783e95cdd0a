"""Our names for weights against Hugging Face's: one table, read in both directions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tinygen.config.schema import Arch

# Where one of ours has several of theirs, it is those stacked in order.
OUTSIDE_BLOCKS: dict[Arch, dict[str, str]] = {
    "modern": {"embedding": "model.embed_tokens", "norm": "model.norm"},
    "gpt2": {
        "embedding": "transformer.wte",
        "positions.table": "transformer.wpe",
        "norm": "transformer.ln_f",
    },
}
BLOCKS: dict[Arch, str] = {"modern": "model.layers", "gpt2": "transformer.h"}
INSIDE_BLOCKS: dict[Arch, dict[str, list[str]]] = {
    "modern": {
        "attention_norm": ["input_layernorm"],
        "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attention.query_norm": ["self_attn.q_norm"],
        "attention.key_norm": ["self_attn.k_norm"],
        "attention.out": ["self_attn.o_proj"],
        "mlp_norm": ["post_attention_layernorm"],
        "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.out": ["mlp.down_proj"],
    },
    "gpt2": {
        "attention_norm": ["ln_1"],
        "attention.qkv": ["attn.c_attn"],
        "attention.out": ["attn.c_proj"],
        "mlp_norm": ["ln_2"],
        "mlp.up": ["mlp.c_fc"],
        "mlp.out": ["mlp.c_proj"],
    },
}


def to_hugging_face(ours: Mapping[str, Tensor], arch: Arch) -> dict[str, Tensor]:
    theirs = {}
    for name, weight in ours.items():
        names = _their_names(name, arch)
        for their_name, part in zip(names, weight.chunk(len(names)), strict=True):
            part = _turned(part, name, arch).detach()
            theirs[their_name] = part.to("cpu", copy=True).contiguous()
    return theirs


def from_hugging_face(
    theirs: Mapping[str, Tensor], names: list[str], arch: Arch
) -> dict[str, Tensor]:
    return {
        name: torch.cat([_turned(theirs[part], name, arch) for part in _their_names(name, arch)])
        for name in names
    }


def _their_names(name: str, arch: Arch) -> list[str]:
    module, _, kind = name.rpartition(".")
    if not module.startswith("blocks."):
        return [f"{OUTSIDE_BLOCKS[arch][module]}.{kind}"]
    _, layer, module = module.split(".", 2)
    return [f"{BLOCKS[arch]}.{layer}.{part}.{kind}" for part in INSIDE_BLOCKS[arch][module]]


def _turned(weight: Tensor, name: str, arch: Arch) -> Tensor:
    """GPT-2 stores every matrix of a block transposed."""
    return weight.t() if arch == "gpt2" and name.startswith("blocks.") else weight
