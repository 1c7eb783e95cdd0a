"""Our names for weights against other runtimes': one table each, read in both directions."""

from dataclasses import dataclass

from torch import Tensor

from tinygen.config.schema import Arch
from tinygen.model.decoder import Decoder


@dataclass(frozen=True)
class Layout:
    modules: dict[str, list[str]]  # where one of ours has several of theirs, it is those stacked
    blocks: str  # what a layer's number follows
    prefix: str = ""
    transposes_blocks: bool = False


HUGGING_FACE: dict[Arch, Layout] = {
    "modern": Layout(
        {
            "embedding": ["embed_tokens"],
            "attention_norm": ["input_layernorm"],
            "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            "attention.query_norm": ["self_attn.q_norm"],
            "attention.key_norm": ["self_attn.k_norm"],
            "attention.out": ["self_attn.o_proj"],
            "mlp_norm": ["post_attention_layernorm"],
            "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
            "mlp.out": ["mlp.down_proj"],
            "norm": ["norm"],
        },
        blocks="layers",
        prefix="model.",
    ),
    "gpt2": Layout(
        {
            "embedding": ["wte"],
            "positions.table": ["wpe"],
            "attention_norm": ["ln_1"],
            "attention.qkv": ["attn.c_attn"],
            "attention.out": ["attn.c_proj"],
            "mlp_norm": ["ln_2"],
            "mlp.up": ["mlp.c_fc"],
            "mlp.out": ["mlp.c_proj"],
            "norm": ["ln_f"],
        },
        blocks="h",
        prefix="transformer.",
        transposes_blocks=True,
    ),
}

_LLAMA_CPP_SHARED = {
    "embedding": ["token_embd"],
    "positions.table": ["position_embd"],
    "attention_norm": ["attn_norm"],
    "attention.query_norm": ["attn_q_norm"],
    "attention.key_norm": ["attn_k_norm"],
    "attention.out": ["attn_output"],
    "mlp_norm": ["ffn_norm"],
    "mlp.out": ["ffn_down"],
    "norm": ["output_norm"],
}
LLAMA_CPP: dict[Arch, Layout] = {
    "modern": Layout(
        _LLAMA_CPP_SHARED
        | {"attention.qkv": ["attn_q", "attn_k", "attn_v"], "mlp.up": ["ffn_gate", "ffn_up"]},
        blocks="blk",
    ),
    "gpt2": Layout(
        _LLAMA_CPP_SHARED | {"attention.qkv": ["attn_qkv"], "mlp.up": ["ffn_up"]}, blocks="blk"
    ),
}


def views_of(decoder: Decoder, layout: Layout) -> dict[str, Tensor]:
    """The weights as they lay them out: copy from these to save, and into them to load."""
    views = {}
    for name, weight in decoder.state_dict().items():
        module, _, kind = name.rpartition(".")
        start, is_turned = layout.prefix, False
        if module.startswith("blocks."):
            _, layer, module = module.split(".", 2)
            start, is_turned = f"{start}{layout.blocks}.{layer}.", layout.transposes_blocks
        theirs = layout.modules[module]
        for their_module, part in zip(theirs, weight.chunk(len(theirs)), strict=True):
            views[f"{start}{their_module}.{kind}"] = part.t() if is_turned else part
    return views
