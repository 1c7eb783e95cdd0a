"""Writes a model out for other programs, with nothing of its run: no state, corpus or paths."""

from pathlib import Path

from tinygen import files
from tinygen.config.loading import HUB_PREFIX
from tinygen.config.schema import FloatType
from tinygen.storage import gguf_vocabulary, hugging_face
from tinygen.storage.checkpoint import Checkpoint
from tinygen.storage.gguf_file import write_gguf
from tinygen.storage.model_card import model_card
from tinygen.storage.model_config import read_shape
from tinygen.storage.model_folder import read_tokenizer
from tinygen.storage.weights import read_decoder

CARD_FILE = "README.md"


def export_hugging_face(source: Path, out: Path, hub_name: str | None) -> None:
    """Into a folder that exists, each file arrives whole, and no other is touched."""
    trained = Checkpoint(source).manifest
    decoder, tokenizer, rules = hugging_face.read_model(source)
    base = trained.settings.get("model.pretrained") if trained else hub_name
    card = model_card(
        out.name, decoder.shape, tokenizer, trained, base and base.removeprefix(HUB_PREFIX)
    )
    contents = hugging_face.model_files(decoder, tokenizer, rules) | {CARD_FILE: card.encode()}
    files.write_folder(out, contents)


def export_gguf(source: Path, out: Path, float_type: FloatType) -> None:
    tokenizer = read_tokenizer(source, read_shape(source))
    gguf_vocabulary.refuse_if_misread(tokenizer)
    decoder = read_decoder(source)
    with files.staged(out) as draft:
        write_gguf(draft, out.stem, decoder, tokenizer, float_type)
