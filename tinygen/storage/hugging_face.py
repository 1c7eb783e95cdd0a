"""A model as the files of a Hugging Face folder, which `transformers` loads unaided."""

from pathlib import Path
from typing import Any

import safetensors.torch

from tinygen import files
from tinygen.config.schema import Sampling
from tinygen.corpus.tokenizer import SEPARATOR, Tokenizer
from tinygen.model.decoder import Decoder
from tinygen.storage import model_folder
from tinygen.storage.model_config import CONFIG_FILE, config_of, read_shape
from tinygen.storage.model_folder import SampleRules, read_rules, read_tokenizer
from tinygen.storage.weight_names import HUGGING_FACE, views_of
from tinygen.storage.weights import read_decoder


def read_model(folder: Path) -> tuple[Decoder, Tokenizer, SampleRules]:
    shape = read_shape(folder)
    tokenizer = read_tokenizer(folder, shape)
    rules = read_rules(folder, shape, tokenizer)
    return read_decoder(folder), tokenizer, rules


def model_files(decoder: Decoder, tokenizer: Tokenizer, rules: SampleRules) -> dict[str, bytes]:
    views = views_of(decoder, HUGGING_FACE[decoder.shape.arch])
    weights = {name: view.to("cpu", copy=True).contiguous() for name, view in views.items()}
    settings = {
        CONFIG_FILE: config_of(decoder.shape, tokenizer.separator),
        model_folder.GENERATION_FILE: _generation_config(tokenizer, rules),
        model_folder.TOKENIZER_CONFIG_FILE: _tokenizer_config(tokenizer, decoder.shape.seq_len),
    }
    return {name: files.json_text(value).encode() for name, value in settings.items()} | {
        model_folder.WEIGHTS_FILE: safetensors.torch.save(weights, metadata={"format": "pt"}),
        model_folder.TOKENIZER_FILE: tokenizer.to_json().encode(),
    }


def _generation_config(tokenizer: Tokenizer, rules: SampleRules) -> dict[str, Any]:
    return {
        "bos_token_id": tokenizer.separator,
        "eos_token_id": tokenizer.separator,
        "pad_token_id": tokenizer.separator,
        "do_sample": True,
        "temperature": Sampling().temperature,
        "max_new_tokens": rules.max_tokens,
    } | ({"suppress_tokens": rules.never} if rules.never else {})


def _tokenizer_config(tokenizer: Tokenizer, seq_len: int) -> dict[str, Any]:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # or AutoTokenizer swaps in Qwen's own rules
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": seq_len,
        "bos_token": SEPARATOR,
        "eos_token": SEPARATOR,
        "pad_token": SEPARATOR,
        "padding_side": "left",
        "split_special_tokens": tokenizer.split_special_tokens,
        "clean_up_tokenization_spaces": False,
    }
