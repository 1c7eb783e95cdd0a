"""The tokenizer step: read, split, train the tokenizer, encode. Its result is cached."""

import hashlib
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from tinygen import files, phrases
from tinygen.config.schema import Config, DataConfig
from tinygen.corpus.chunks import Chunk
from tinygen.corpus.prepared import SUMMARY_FILE, TOKENIZER_FILE, Corpus, Summary
from tinygen.corpus.progress import Progress, silent
from tinygen.corpus.sources import CACHE, Sources, find_sources
from tinygen.corpus.split import Split, read_chunks
from tinygen.corpus.survey import survey
from tinygen.corpus.tokenizer import Tokenizer
from tinygen.corpus.tokenizer_training import (
    adopt_tokenizer,
    event_tokenizer,
    sample_evenly,
    train_tokenizer,
)
from tinygen.corpus.tokens import Tokens, TokenWriter, encode_in_memory
from tinygen.errors import TinygenError, UsageError

log = logging.getLogger(__name__)

CACHE_VERSION = 2  # raise it when the same files and settings should give other tokens
MIN_TRAIN_BYTES = 32
PROGRESS_CHARS = 1 << 18


class Terms(NamedTuple):
    """What a pretrained model may need done otherwise."""

    max_held_out_bytes: float = math.inf
    split_special_tokens: bool = True


AFRESH = Terms()


def prepare(config: Config, progress: Progress = silent, terms: Terms = AFRESH) -> Corpus:
    sources = find_sources(config.data, progress)
    sources.report_skipped()
    digest = sources.digest()
    entry = CACHE.resolve() / _cache_key(config, digest, terms)
    folder = entry / "tokens"
    entry.mkdir(parents=True, exist_ok=True)
    with FileLock(entry / "lock"):  # a second process waits, and then finds the work done
        files.clear_drafts(entry)
        if folder.exists() and Corpus(folder).find_damage():
            files.discard(folder)
        if not folder.exists():
            with files.staged(folder) as draft:
                _build(draft, config, sources, digest, terms, progress)
    corpus = Corpus(folder)
    for note in corpus.summary.notes:
        log.warning(note)
    return corpus


def read_for_scoring(data: DataConfig, tokenizer: Tokenizer) -> Tokens:
    """All of `data.source`, with no split. A records model takes a text file as lines."""
    sources = find_sources(data, silent)
    _require_same_kind(sources, tokenizer)
    if tokenizer.records and not (sources.records or data.format):
        return read_for_scoring(data.model_copy(update={"format": "lines"}), tokenizer)
    sources.report_skipped()
    found = survey(sources, data, silent)
    for note in found.notes if sources.music else ():  # those on text are advice for training
        log.warning(note)
    return encode_in_memory((c for file in found.train for c in read_chunks(file, data)), tokenizer)


def _cache_key(config: Config, digest: str, terms: Terms) -> str:
    path = config.tokenizer.path
    if path and not Path(path).is_file():
        raise UsageError(f"There is no file {path} (tokenizer.path). Name a tokenizer.json.")
    tokenizer = files.sha256(Path(path)) if path else config.tokenizer.model_dump()
    reading = config.data.model_dump(exclude={"source", "val_source", "sha256"})
    identity = repr((CACHE_VERSION, digest, reading, tokenizer, terms))
    return hashlib.sha256(identity.encode()).hexdigest()[:24]


def _build(
    folder: Path,
    config: Config,
    sources: Sources,
    digest: str,
    terms: Terms,
    progress: Progress,
) -> None:
    found = survey(sources, config.data, progress)
    _require_text(sum(file.bytes for file in found.train), config.data)
    split = Split(found, config.data, terms.max_held_out_bytes)

    if config.tokenizer.path:
        tokenizer = adopt_tokenizer(
            Path(config.tokenizer.path), sources.records, terms.split_special_tokens
        )
        _require_same_kind(sources, tokenizer)
    elif sources.music:
        tokenizer = event_tokenizer()
    else:
        chunks = (c for held_out, c in _watched(split, "Sampling", progress) if not held_out)
        sample = sample_evenly(chunks, sum(file.chars for file in found.train))
        tokenizer = train_tokenizer(config.tokenizer, sample, sources.records)

    folder.mkdir()
    (folder / TOKENIZER_FILE).write_bytes(tokenizer.to_json().encode())
    train, val = _encode(_watched(split, "Encoding", progress), tokenizer, folder)
    if not train.text_bytes:
        _require_text(0, config.data)
    if set(train.seen.nonzero()[0]) <= {tokenizer.separator, tokenizer.unknown}:
        raise UsageError("The tokenizer knows no word of the corpus. Check tokenizer.path.")
    if sources.digest() != digest:
        raise TinygenError(
            "The corpus changed while it was being read. Try again once it is still."
        )

    formats = {file.format for file in sources.train + sources.val}
    summary = Summary(
        format=formats.pop() if len(formats) == 1 else None,
        documents=sum(file.documents for file in found.train + found.val),
        train_bytes=train.text_bytes,
        val_bytes=val.text_bytes,
        fingerprint=found.fingerprint,
        source_digest=digest,
        unseen_tokens=(~train.seen).nonzero()[0].tolist(),
        split_special_tokens=tokenizer.split_special_tokens,
        notes=found.notes + _split_notes(split, val.text_bytes),
        checksums=files.checksums(folder),
    )
    (folder / SUMMARY_FILE).write_bytes(files.json_text(summary.model_dump()).encode())


def _encode(
    chunks: Iterator[tuple[bool, Chunk]], tokenizer: Tokenizer, folder: Path
) -> tuple[TokenWriter, TokenWriter]:
    with ExitStack() as stack:

        def writer(side: str) -> TokenWriter:
            paths = (folder / f"{side}.ids", folder / f"{side}.bounds")
            return TokenWriter(tokenizer, *(stack.enter_context(p.open("wb")) for p in paths))

        train, val = writer("train"), writer("val")
        for held_out, chunk in chunks:
            (val if held_out else train).add(chunk)
        train.finish()
        val.finish()
    return train, val


def _watched(split: Split, task: str, progress: Progress) -> Iterator[tuple[bool, Chunk]]:
    total_chars = sum(file.chars for file in split.survey.train + split.survey.val)
    done = reported = 0
    for item in split:
        yield item
        done += len(item[1].text)
        if done - reported > PROGRESS_CHARS:
            reported = done
            progress(task, split.total_bytes * done // total_chars, split.total_bytes)


def _require_same_kind(sources: Sources, tokenizer: Tokenizer) -> None:
    if sources.music != tokenizer.music:
        given, known = ("MIDI", "text") if sources.music else ("text", "MIDI")
        raise UsageError(
            f"{phrases.path(sources.train[0].path)} is {given}, and the model's tokenizer is for "
            f"{known}. Give {known}, or choose another model."
        )


def _require_text(found_bytes: int, data: DataConfig) -> None:
    if found_bytes < MIN_TRAIN_BYTES:
        where = phrases.listing(data.source)
        if data.val_source:
            where += ", apart from what is also in data.val_source"
        raise TinygenError(
            f"Found {phrases.size(found_bytes)} of training text in {where}. Training needs at "
            f"least {MIN_TRAIN_BYTES} bytes, and writes well from about 100 KB. "
            "Point data.source at more text."
        )


def _split_notes(split: Split, val_bytes: int) -> list[str]:
    notes = []
    if split.records_also_in_val:
        records = phrases.count(split.records_also_in_val, "record")
        notes.append(f"Left out of training {records} that data.val_source also has.")
    if not val_bytes and (split.data.val_fraction or split.data.val_source):
        notes.append("Too little text to hold any out: validation is off, and best means latest.")
    return notes
