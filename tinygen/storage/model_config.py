"""A `Shape` as Hugging Face's config.json, and back. What we would compute wrongly is refused."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tinygen import phrases
from tinygen.config.schema import MAX_LAYERS, MAX_SEQ_LEN, Arch
from tinygen.errors import TinygenError
from tinygen.model.shape import MLP_RATIO, NORM_EPSILON, Shape

CONFIG_FILE = "config.json"
MODEL_TYPES: dict[Arch, str] = {"modern": "qwen3", "gpt2": "gpt2"}
CLASSES: dict[Arch, str] = {"modern": "Qwen3ForCausalLM", "gpt2": "GPT2LMHeadModel"}
SHAPE_KEYS: dict[Arch, dict[str, str]] = {
    "modern": {
        "vocab_size": "vocab_size",
        "seq_len": "max_position_embeddings",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "width": "hidden_size",
        "mlp_width": "intermediate_size",
        "rotary_base": "rope_theta",
    },
    "gpt2": {
        "vocab_size": "vocab_size",
        "seq_len": "n_positions",
        "layers": "n_layer",
        "heads": "n_head",
        "width": "n_embd",
        "mlp_width": "n_inner",
    },
}
LIMITS = {"seq_len": MAX_SEQ_LEN, "layers": MAX_LAYERS}
# What `transformers` assumes of a key that is left out, where that is not what we compute.
THEIR_DEFAULTS: dict[Arch, dict[str, Any]] = {
    "modern": {
        "head_dim": 128,
        "num_key_value_heads": 32,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    },
    "gpt2": {},
}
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


def config_of(shape: Shape, separator: int) -> dict[str, Any]:
    kind = {"architectures": [CLASSES[shape.arch]], "model_type": MODEL_TYPES[shape.arch]}
    sizes = {theirs: getattr(shape, ours) for ours, theirs in SHAPE_KEYS[shape.arch].items()}
    ends = {"bos_token_id": separator, "eos_token_id": separator}
    return kind | sizes | _computation(shape) | ends | {"dtype": "float32"}


def read_shape(folder: Path) -> Shape:
    path = folder / CONFIG_FILE
    config = read_json(path)
    arch = next((a for a, name in MODEL_TYPES.items() if name == config.get("model_type")), None)
    if arch is None:
        raise TinygenError(
            f"{path} has the model_type {phrases.excerpt(config.get('model_type'))}, an "
            "architecture that tinygen does not run. Choose a GPT-2, such as "
            "hf:openai-community/gpt2, or a model that tinygen trained."
        )
    rotary = config.get("rope_parameters")  # where `transformers` 5 moves the rope_* keys
    config = THEIR_DEFAULTS[arch] | config | (rotary if isinstance(rotary, dict) else {})
    shape = _shape(arch, config, path)
    if different := _differences(config, _computation(shape) | UNWRITTEN):
        heading = f"tinygen would compute this model wrongly, so run it with transformers. {path}:"
        raise TinygenError(phrases.indented(heading, different))
    return shape


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise TinygenError(f"{path} is not a valid JSON object. Get a fresh copy.") from None


def _computation(shape: Shape) -> dict[str, Any]:
    """Written out in full, since defaults differ."""
    if shape.arch == "gpt2":
        return {
            "activation_function": "gelu_new",
            "layer_norm_epsilon": NORM_EPSILON,
            "tie_word_embeddings": True,
        }
    return {
        "head_dim": shape.head_size,
        "num_key_value_heads": shape.heads,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": NORM_EPSILON,
        "tie_word_embeddings": True,
    }


def _shape(arch: Arch, config: Mapping[str, Any], path: Path) -> Shape:
    sizes: dict[str, Any] = {}
    for ours, theirs in SHAPE_KEYS[arch].items():
        value, limit = config.get(theirs), LIMITS.get(ours, 10**12)
        if theirs == "n_inner" and value is None:
            value = MLP_RATIO[arch] * sizes["width"]
        kinds = (int, float) if ours == "rotary_base" else int
        if not (isinstance(value, kinds) and 1 <= value <= limit):
            raise TinygenError(
                f"{path}: {theirs} is {phrases.excerpt(value)}, and tinygen needs a number from 1 "
                f"to {limit:,}. Correct it, or choose another model."
            )
        sizes[ours] = value
    if sizes["width"] % sizes["heads"]:
        width, heads = (f"{SHAPE_KEYS[arch][key]} ({sizes[key]})" for key in ("width", "heads"))
        raise TinygenError(f"{path}: {width} is no multiple of {heads}. Get a fresh copy.")
    return Shape(arch, **sizes)


def _differences(config: Mapping[str, Any], computed: Mapping[str, Any]) -> list[str]:
    def meaning(value: Any) -> Any:
        return SYNONYMS.get(value, value) if isinstance(value, str) else value or None

    return [
        f"{key} is {phrases.excerpt(config[key])}, and only {ours} is supported"
        for key, ours in computed.items()
        if key in config and meaning(config[key]) != meaning(ours)
    ]
