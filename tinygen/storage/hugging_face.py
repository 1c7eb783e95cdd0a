"""A model as the files of a Hugging Face folder, which `transformers` loads unaided."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch

from tinygen import files
from tinygen.config.schema import Arch, Sampling
from tinygen.corpus.tokenizer import SEPARATOR, Tokenizer
from tinygen.model.decoder import Decoder
from tinygen.model.shape import NORM_EPSILON, Shape
from tinygen.storage.weight_names import from_hugging_face, to_hugging_face

ARCH_OF_MODEL_TYPE: dict[str, Arch] = {"qwen3": "modern", "gpt2": "gpt2"}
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


@dataclass(frozen=True)
class SampleRules:
    """What generation_config.json says."""

    never: list[int]  # tokens that are not drawn; with the separator among them, text has no end
    max_tokens: int  # unless the user says otherwise


def model_files(decoder: Decoder, tokenizer: Tokenizer, rules: SampleRules) -> dict[str, bytes]:
    weights = to_hugging_face(decoder.state_dict(), decoder.shape.arch)
    settings = {
        "config.json": _model_config(decoder.shape, tokenizer.separator),
        "generation_config.json": _generation_config(tokenizer, rules),
        "tokenizer_config.json": _tokenizer_config(decoder.shape),
    }
    return {name: files.json_text(value).encode() for name, value in settings.items()} | {
        "model.safetensors": safetensors.torch.save(weights, metadata={"format": "pt"}),
        "tokenizer.json": tokenizer.to_json().encode(),
    }


def read_model(folder: Path) -> tuple[Decoder, Tokenizer, SampleRules]:
    tokenizer = Tokenizer.load(folder / "tokenizer.json")
    generation = json.loads((folder / "generation_config.json").read_bytes())
    rules = SampleRules(generation.get("suppress_tokens", []), generation["max_new_tokens"])
    return read_decoder(folder), tokenizer, rules


def read_decoder(folder: Path, dropout: float = 0.0) -> Decoder:
    decoder = Decoder(read_shape(folder), dropout)
    theirs = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    decoder.load_state_dict(from_hugging_face(theirs, [*decoder.state_dict()], decoder.shape.arch))
    return decoder


def read_shape(folder: Path) -> Shape:
    config = json.loads((folder / "config.json").read_bytes())
    arch = ARCH_OF_MODEL_TYPE[config["model_type"]]
    return Shape(arch, **{ours: config[theirs] for ours, theirs in SHAPE_KEYS[arch].items()})


def _model_config(shape: Shape, separator: int) -> dict[str, Any]:
    """Every value that the computation depends on is written out, as defaults differ."""
    own: dict[str, Any]
    if shape.arch == "modern":
        own = {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "head_dim": shape.head_size,
            "num_key_value_heads": shape.heads,
            "hidden_act": "silu",
            "attention_bias": False,
            "rms_norm_eps": NORM_EPSILON,
        }
    else:
        own = {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "activation_function": "gelu_new",
            "layer_norm_epsilon": NORM_EPSILON,
        }
    sizes = {theirs: getattr(shape, ours) for ours, theirs in SHAPE_KEYS[shape.arch].items()}
    shared = {"tie_word_embeddings": True, "bos_token_id": separator, "eos_token_id": separator}
    return own | sizes | shared | {"dtype": "float32"}


def _generation_config(tokenizer: Tokenizer, rules: SampleRules) -> dict[str, Any]:
    return {
        "bos_token_id": tokenizer.separator,
        "eos_token_id": tokenizer.separator,
        "pad_token_id": tokenizer.separator,
        "do_sample": True,
        "temperature": Sampling().temperature,
        "max_new_tokens": rules.max_tokens,
    } | ({"suppress_tokens": rules.never} if rules.never else {})


def _tokenizer_config(shape: Shape) -> dict[str, Any]:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # or AutoTokenizer swaps in Qwen's own rules
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": shape.seq_len,
        "bos_token": SEPARATOR,
        "eos_token": SEPARATOR,
        "pad_token": SEPARATOR,
        "padding_side": "left",
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
    }
