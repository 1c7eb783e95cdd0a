"""Each architecture is one entry, which maps its config.json, its weights' names and its GGUF.

Every table is read in both directions. What we would compute wrongly is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tinygen import formatting
from tinygen.config.schema import MAX_LAYERS, MAX_SEQ_LEN
from tinygen.errors import TinygenError
from tinygen.model.decoder import Decoder, ModelSpec


@dataclass(frozen=True)
class Architecture:
    model_type: str  # in config.json
    class_name: str  # in transformers
    gguf_name: str  # llama.cpp's tensor names follow from this
    features: dict[str, Any]  # the fields of `ModelSpec` that are the same in all its models
    mlp_ratio: int  # of the MLP's width to the model's, where that is not given
    config_keys: dict[str, str]  # each other field of the spec, and its key in config.json
    config_defaults: dict[str, Any]  # what transformers assumes of a key that is left out
    fixed_config: dict[str, Any]  # options with the only value that we compute
    modules: dict[str, list[str]]  # ours to theirs; where there are several, ours is those stacked
    prefix: str  # of all their names but the output layer's
    blocks: str  # what a layer's number follows
    transposes_blocks: bool = False


ARCHITECTURES = {
    "modern": Architecture(
        model_type="qwen3",
        class_name="Qwen3ForCausalLM",
        gguf_name="qwen3",
        features={"qk_norm": True},
        mlp_ratio=2,
        config_keys={
            "vocab_size": "vocab_size",
            "seq_len": "max_position_embeddings",
            "layers": "num_hidden_layers",
            "heads": "num_attention_heads",
            "width": "hidden_size",
            "mlp_width": "intermediate_size",
            "rope_theta": "rope_theta",
            "head_size": "head_dim",
            "kv_heads": "num_key_value_heads",
            "norm_eps": "rms_norm_eps",
            "tied": "tie_word_embeddings",
        },
        config_defaults={
            "head_dim": 128,
            "num_key_value_heads": 32,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
        },
        fixed_config={"hidden_act": "silu", "attention_bias": False},
        modules={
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
        prefix="model.",
        blocks="layers",
    ),
    "gpt2": Architecture(
        model_type="gpt2",
        class_name="GPT2LMHeadModel",
        gguf_name="gpt2",
        features={
            "norm": "layer",
            "mlp": "gelu",
            "positions": "learned",
            "qkv_bias": True,
            "bias": True,
        },
        mlp_ratio=4,
        config_keys={
            "vocab_size": "vocab_size",
            "seq_len": "n_positions",
            "layers": "n_layer",
            "heads": "n_head",
            "width": "n_embd",
            "mlp_width": "n_inner",
            "norm_eps": "layer_norm_epsilon",
            "tied": "tie_word_embeddings",
        },
        config_defaults={"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        fixed_config={"activation_function": "gelu_new"},
        modules={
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
        prefix="transformer.",
        blocks="h",
        transposes_blocks=True,
    ),
}

LM_HEAD = "lm_head.weight"
LIMITS = {"seq_len": MAX_SEQ_LEN, "layers": MAX_LAYERS}
OPTIONAL = ("mlp_width", "head_size", "kv_heads")  # left out, these follow from the other sizes
# Options that we never write, each with the only value that we compute.
UNWRITTEN = {
    "add_cross_attention": False,
    "auto_map": None,  # remote code
    "is_causal": True,
    "partial_rotary_factor": 1.0,
    "pruned_heads": None,
    "quantization_config": None,
    "rope_scaling": None,
    "rope_type": "default",
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_sliding_window": False,
}
SYNONYMS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}


def make_spec(arch: str, layers: int, heads: int, width: int, **fields: Any) -> ModelSpec:
    """A model of this architecture, with the usual proportions for what is not given."""
    entry = ARCHITECTURES[arch]
    usual = {"kv_heads": heads, "head_size": width // heads, "mlp_width": entry.mlp_ratio * width}
    fields = {"layer_kinds": ("attention",) * layers} | usual | entry.features | fields
    return ModelSpec(arch, width=width, heads=heads, **fields)


def spec_to_config(spec: ModelSpec) -> dict[str, Any]:
    entry = ARCHITECTURES[spec.arch]
    names = {"architectures": [entry.class_name], "model_type": entry.model_type}
    fields = {theirs: getattr(spec, ours) for ours, theirs in entry.config_keys.items()}
    return names | fields | entry.fixed_config


def config_to_spec(config: Mapping[str, Any], path: Path) -> ModelSpec:
    """`path` is the config.json, for errors to name."""
    model_type = config.get("model_type")
    arch = next((name for name, a in ARCHITECTURES.items() if a.model_type == model_type), None)
    if arch is None:
        raise TinygenError(
            f"{path} has the model_type {formatting.excerpt(model_type)}, an architecture that "
            "tinygen does not run. Choose a GPT-2, such as hf:openai-community/gpt2, or a model "
            "that tinygen trained."
        )
    entry = ARCHITECTURES[arch]
    rope = config.get("rope_parameters")  # where transformers 5 moves the rope_* keys
    config = {**entry.config_defaults, **config, **(rope if isinstance(rope, dict) else {})}
    if different := _differences(config, entry.fixed_config | UNWRITTEN):
        heading = f"tinygen would compute this model wrongly, so run it with transformers. {path}:"
        raise TinygenError(formatting.indented(heading, different))

    fields = {
        ours: _checked(ours, theirs, config.get(theirs), path)
        for ours, theirs in entry.config_keys.items()
        if ours not in OPTIONAL or config.get(theirs) is not None
    }
    multiples = [("heads", "kv_heads")] if "kv_heads" in fields else []
    for whole, part in multiples + ([] if "head_size" in fields else [("width", "heads")]):
        if fields[whole] % fields[part]:
            first, second = (f"{entry.config_keys[key]} ({fields[key]})" for key in (whole, part))
            raise TinygenError(f"{path}: {first} is no multiple of {second}. Get a fresh copy.")
    return make_spec(arch, **fields)


def named_weights(decoder: Decoder, as_stored: bool = True) -> dict[str, Tensor]:
    """Views of the weights, under transformers' names: copy from these to save, and into them to
    load. Unless `as_stored`, GPT-2's matrices are not transposed as its files have them."""
    spec, views = decoder.spec, {}
    entry = ARCHITECTURES[spec.arch]
    stacked = {"attention.qkv": spec.qkv_sizes, "mlp.up": spec.up_sizes}
    for name, weight in decoder.state_dict().items():
        if name == LM_HEAD:
            views[name] = weight
            continue
        module, _, kind = name.rpartition(".")
        start, is_transposed = entry.prefix, False
        if module.startswith("blocks."):
            _, layer, module = module.split(".", 2)
            start += f"{entry.blocks}.{layer}."
            is_transposed = entry.transposes_blocks and as_stored
        theirs = entry.modules[module]
        parts = weight.split(stacked[module]) if len(theirs) > 1 else [weight]
        for their_module, part in zip(theirs, parts, strict=True):
            views[f"{start}{their_module}.{kind}"] = part.t() if is_transposed else part
    return views


def _checked(ours: str, theirs: str, value: Any, path: Path) -> Any:
    limit = LIMITS.get(ours, 10**12)
    types = (int, float) if ours in ("rope_theta", "norm_eps") else (int,)
    is_valid, needed = (
        type(value) in types and 0 < value <= limit,
        f"a positive number up to {limit:,}",
    )
    if ours == "tied":
        is_valid, needed = isinstance(value, bool), "true or false"
    if not is_valid:
        raise TinygenError(
            f"{path}: {theirs} is {formatting.excerpt(value)}, and tinygen needs {needed}. "
            "Correct it, or choose another model."
        )
    return value


def _differences(config: Mapping[str, Any], computed: Mapping[str, Any]) -> list[str]:
    def meaning(value: Any) -> Any:
        return SYNONYMS.get(value, value) if isinstance(value, str) else value or None

    return [
        f"{key} is {formatting.excerpt(config[key])}, and only {ours} is supported"
        for key, ours in computed.items()
        if key in config and meaning(config[key]) != meaning(ours)
    ]
