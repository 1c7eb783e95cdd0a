"""Writes a model out for other programs, with nothing of its run: no state, corpus or paths."""

from pathlib import Path

from tinygen import files
from tinygen.config.schema import FloatType
from tinygen.storage import gguf_vocabulary, hugging_face
from tinygen.storage.checkpoint import Checkpoint
from tinygen.storage.destination import refuse_source
from tinygen.storage.gguf_file import write_gguf
from tinygen.storage.model_card import base_of, model_card
from tinygen.storage.model_config import read_shape
from tinygen.storage.model_folder import CARD_FILE, read_tokenizer
from tinygen.storage.weights import read_decoder


def export_hugging_face(source: Path, out: Path, hub_name: str | None) -> None:
    """Into a folder that exists, each file arrives whole, and no other is touched."""
    refuse_source(out, source)
    decoder, tokenizer, rules = hugging_face.read_model(source)
    trained, base = Checkpoint(source).manifest, hub_name or base_of(source)
    card = model_card(out.name, decoder.shape, tokenizer, trained, base)
    contents = hugging_face.model_files(decoder, tokenizer, rules) | {CARD_FILE: card.encode()}
    write = files.write_into if out.exists() else files.write_folder
    write(out, contents)


def export_gguf(source: Path, out: Path, float_type: FloatType) -> None:
    refuse_source(out, source)
    tokenizer = read_tokenizer(source, read_shape(source))
    gguf_vocabulary.refuse_if_misread(tokenizer)
    decoder = read_decoder(source)
    with files.staged(out) as draft:
        write_gguf(draft, out.stem, decoder, tokenizer, float_type)
