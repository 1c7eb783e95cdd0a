"""A model as one GGUF file, for llama.cpp and the programs built on it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from gguf import MODEL_ARCH_NAMES, GGUFWriter, LlamaFileType, TokenType, get_tensor_name_map
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from tinygen.config.schema import FloatType
from tinygen.data.kinds import Kind
from tinygen.data.tokenizer import SEPARATOR, Tokenizer
from tinygen.errors import TinygenError
from tinygen.hf.architectures import ARCHITECTURES, named_weights
from tinygen.model.decoder import Decoder, ModelSpec

FILE_TYPES = {"f32": LlamaFileType.ALL_F32, "f16": LlamaFileType.MOSTLY_F16}
UNUSED_BYTE = "ÿ"  # 0xFF, which UTF-8 never has
HARMLESS_MERGE = f"{UNUSED_BYTE} {UNUSED_BYTE}"  # llama.cpp refuses an empty list
RECORD_START = "<|record|>"


def write_gguf(
    path: Path, name: str, decoder: Decoder, tokenizer: Tokenizer, kind: Kind, dtype: FloatType
) -> None:
    spec = decoder.spec
    arch = ARCHITECTURES[spec.arch].gguf_name
    writer = GGUFWriter(path, arch)
    writer.add_name(name)
    writer.add_file_type(FILE_TYPES[dtype])
    _add_spec(writer, spec)
    _add_vocabulary(writer, tokenizer, kind, spec.vocab_size)

    [arch_id] = (key for key, value in MODEL_ARCH_NAMES.items() if value == arch)
    names = get_tensor_name_map(arch_id, spec.layers)
    tensors = {
        str(names.get_name(theirs, try_suffixes=(".weight", ".bias"))): weight
        for theirs, weight in named_weights(decoder, as_stored=False).items()
    }
    if kind.is_records:
        tensors |= _record_embeddings(decoder, tokenizer)
    for tensor_name, tensor in tensors.items():
        stored = _halved(tensor_name, tensor) if dtype == "f16" else tensor
        writer.add_tensor(tensor_name, stored.numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_spec(writer: GGUFWriter, spec: ModelSpec) -> None:
    writer.add_context_length(spec.seq_len)
    writer.add_block_count(spec.layers)
    writer.add_head_count(spec.heads)
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.mlp_width)
    # llama.cpp can often infer these three, but Ollama crashes without them.
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_size)
    writer.add_value_length(spec.head_size)
    add_eps = writer.add_layer_norm_rms_eps if spec.norm == "rms" else writer.add_layer_norm_eps
    add_eps(spec.norm_eps)
    if spec.positions == "rotary":
        writer.add_rope_freq_base(spec.rope_theta)


def _halved(name: str, tensor: Tensor) -> Tensor:
    if tensor.ndim == 1 or name.startswith("position_embd"):  # llama.cpp wants these in f32
        return tensor
    if (half := tensor.half()).isinf().any():
        raise TinygenError(f"{name} has values too large for f16. Use --dtype f32.")
    return half


def refuse_if_misread(tokenizer: Tokenizer, kind: Kind) -> None:
    """llama.cpp has GPT-2's rules built in, and takes only the tokens and merges from the file."""
    if reason := next(_departures_from_gpt2(tokenizer, kind), None):
        raise TinygenError(
            f"llama.cpp would misread this model's tokenizer: {reason}. Export it with "
            "--format hf. A text model trained with tokenizer.kind bpe or char exports to both."
        )


def _add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, kind: Kind, size: int) -> None:
    """`size` is the embedding's, which may have rows to spare."""
    tokens = [f"[PAD{i}]" for i in range(size)]
    types = [TokenType.UNUSED] * size
    for name, i in tokenizer.vocab.items():
        tokens[i], types[i] = name, TokenType.NORMAL
    for i, added in tokenizer.backend.get_added_tokens_decoder().items():
        types[i] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    merges = json.loads(tokenizer.to_json())["model"]["merges"]
    if kind.is_records:  # see `_record_embeddings`
        tokens[tokenizer.separator] = RECORD_START
        tokens.append(SEPARATOR)
        types.append(TokenType.CONTROL)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")  # with any other, the file loads and gives wrong ids
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in merges] or [HARMLESS_MERGE])
    writer.add_bos_token_id(tokenizer.separator)
    writer.add_eos_token_id(tokens.index(SEPARATOR))
    writer.add_add_bos_token(kind.is_records)


def _record_embeddings(decoder: Decoder, tokenizer: Tokenizer) -> dict[str, Tensor]:
    """llama.cpp stops at once if a prompt ends in the end token, and a record's empty prompt is
    just that. So for records, the separator only opens one, and a new last token ends it."""
    read, predicted = (
        torch.cat([weight, weight[None, tokenizer.separator]]).detach()
        for weight in (decoder.embedding.weight, decoder.output_weight)
    )
    predicted[tokenizer.separator] = predicted[tokenizer.vocab[UNUSED_BYTE]]  # never expected
    return {"token_embd.weight": read, "output.weight": predicted}


def _departures_from_gpt2(tokenizer: Tokenizer, kind: Kind) -> Iterator[str]:
    rules: dict[str, Any] = json.loads(tokenizer.to_json())
    model, splitter = rules["model"], rules["pre_tokenizer"] or {}
    if model["type"] != "BPE":
        units = "whole words" if model["type"] == "WordLevel" else model["type"]
        yield f"it uses {units}, not byte-level BPE"
    if rules["normalizer"]:
        yield f"it first rewrites the text ({rules['normalizer']['type']})"
    if splitter.get("type") != "ByteLevel" or not splitter["use_regex"]:
        yield "it does not split text into bytes by GPT-2's pattern"
    if splitter["add_prefix_space"]:
        yield "it puts a space before the text"
    if not tokenizer.vocab.keys() >= set(ByteLevel.alphabet()):
        yield "some bytes have no token"
    for option in ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            yield f"it sets {option}"
    for added in rules["added_tokens"]:
        if added["lstrip"] or added["rstrip"] or added["single_word"]:
            yield f"its token {added['content']!r} depends on the spaces around it"
    opening = [tokenizer.separator] if kind.is_records else []
    if tokenizer.encode_prompt("a") != opening + tokenizer.encode("a"):
        yield "it adds tokens of its own to a prompt"
    if not tokenizer.lossless:
        yield "its tokens do not decode as the bytes that they stand for"
