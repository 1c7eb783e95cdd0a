"""A tokenizer as GGUF holds it. llama.cpp has GPT-2's rules built in and takes only the tokens and
merges from the file, so it would silently misread a tokenizer with any other rules."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from gguf import GGUFWriter, TokenType
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from tinygen.corpus.tokenizer import SEPARATOR, Tokenizer
from tinygen.errors import TinygenError

UNUSED_BYTE = "ÿ"  # 0xFF, which UTF-8 never has
HARMLESS_MERGE = f"{UNUSED_BYTE} {UNUSED_BYTE}"  # llama.cpp refuses an empty list
RECORD_START = "<|record|>"


def refuse_if_misread(tokenizer: Tokenizer) -> None:
    if reason := next(_departures_from_gpt2(tokenizer), None):
        raise TinygenError(
            f"llama.cpp would misread this model's tokenizer: {reason}. Export it with "
            "--format hf. A text model trained with tokenizer.kind bpe or char exports to both."
        )


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """`size` is the embedding's, which may have rows to spare."""
    tokens = [f"[PAD{i}]" for i in range(size)]
    kinds = [TokenType.UNUSED] * size
    for name, i in tokenizer.vocab.items():
        tokens[i], kinds[i] = name, TokenType.NORMAL
    for i, added in tokenizer.backend.get_added_tokens_decoder().items():
        kinds[i] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    merges = json.loads(tokenizer.to_json())["model"]["merges"]
    if tokenizer.records:  # see `embeddings`
        tokens[tokenizer.separator] = RECORD_START
        tokens.append(SEPARATOR)
        kinds.append(TokenType.CONTROL)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")  # with any other, the file loads and gives wrong ids
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges] or [HARMLESS_MERGE])
    writer.add_bos_token_id(tokenizer.separator)
    writer.add_eos_token_id(tokens.index(SEPARATOR))
    writer.add_add_bos_token(tokenizer.records)


def embeddings(tied: Tensor, tokenizer: Tokenizer) -> dict[str, Tensor]:
    """llama.cpp stops at once if a prompt ends in the end token, and a record's empty prompt is
    just that. So for records, the separator only opens one, and a new last token ends it."""
    if not tokenizer.records:
        return {"token_embd.weight": tied}  # with no output matrix, llama.cpp ties it as we do
    read = torch.cat([tied, tied[None, tokenizer.separator]])
    predicted = read.clone()
    predicted[tokenizer.separator] = tied[tokenizer.vocab[UNUSED_BYTE]]  # never expected
    return {"token_embd.weight": read, "output.weight": predicted}


def _departures_from_gpt2(tokenizer: Tokenizer) -> Iterator[str]:
    rules: dict[str, Any] = json.loads(tokenizer.to_json())
    model, splitter = rules["model"], rules["pre_tokenizer"] or {}
    if model["type"] != "BPE":
        kind = "whole words" if model["type"] == "WordLevel" else model["type"]
        yield f"it uses {kind}, not byte-level BPE"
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
    opening = [tokenizer.separator] if tokenizer.records else []
    if tokenizer.encode_prompt("a") != opening + tokenizer.encode("a"):
        yield "it adds tokens of its own to a prompt"
    if not tokenizer.lossless:
        yield "its tokens do not decode as the bytes that they stand for"
