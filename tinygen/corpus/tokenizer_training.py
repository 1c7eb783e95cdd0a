"""Makes a corpus's tokenizer: learnt from a sample of its training text, or read from a file."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, processors, trainers

from tinygen.config.schema import TokenizerConfig
from tinygen.corpus.chunks import Chunk
from tinygen.corpus.events import EVENTS
from tinygen.corpus.tokenizer import SEPARATOR, Tokenizer, read_backend

SAMPLE_CHARS = 4_000_000
SHORT_RECORD_CHARS = 16
MIN_BPE_VOCAB_SIZE = 512
MAX_CHARACTER_VOCAB_SIZE = 16_384
WORD_VOCAB_SIZE = 8192
UNKNOWN = "<unk>"
WORD = r"\w+(?:['’]\w+)*|[^\w\s]|\n"


def train_tokenizer(config: TokenizerConfig, sample: list[str], records: bool) -> Tokenizer:
    characters = sum(map(len, sample))
    # Names and the like are spelt, not built of words: merges only blur them.
    spelt = records and characters < SHORT_RECORD_CHARS * len(sample) and not config.vocab_size
    if config.kind == "word":
        backend = _train_words(sample, config.vocab_size or WORD_VOCAB_SIZE)
    elif config.kind == "char" or spelt:
        # Merges learnt inside single characters only ever rebuild those characters. The result is
        # a plain byte-level tokenizer, in which an unseen character is simply its bytes.
        size = config.vocab_size or MAX_CHARACTER_VOCAB_SIZE
        backend = _train_bytes(_wide_characters(sample), size, min_frequency=1)
    else:
        size = config.vocab_size or _bpe_vocab_size(sample)
        backend = _train_bytes(_without_long_runs(sample), size, min_frequency=2)
    return _framed(backend, records)


def event_tokenizer() -> Tokenizer:
    """Nothing is learnt: every music model has the same vocabulary."""
    vocab = {word: i for i, word in enumerate([SEPARATOR, UNKNOWN, *EVENTS])}
    backend = tokenizers.Tokenizer(models.WordLevel(vocab, unk_token=UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([SEPARATOR, UNKNOWN])
    return _framed(backend, records=True)


def adopt_tokenizer(path: Path, records: bool, split_special_tokens: bool) -> Tokenizer:
    backend = read_backend(path)
    backend.add_special_tokens([SEPARATOR])
    return Tokenizer(_framed(backend, records).backend, split_special_tokens)


def sample_evenly(chunks: Iterable[Chunk], total_chars: int) -> list[str]:
    """About SAMPLE_CHARS of text, from all through the corpus."""
    share, owed, sample = SAMPLE_CHARS / total_chars, 0.0, []
    for chunk in chunks:
        if owed >= 0:
            sample.append(chunk.text)
            owed -= len(chunk.text)
        owed += share * len(chunk.text)
    return sample


def _bpe_vocab_size(sample: list[str]) -> int:
    """More text can teach more tokens. A large script needs its common characters on top."""
    script = sum(count >= 20 for count in Counter(_wide_characters(sample)).values())
    size = MIN_BPE_VOCAB_SIZE + math.sqrt(sum(len(text.encode()) for text in sample)) + script
    return round(size / 64) * 64


def _train_bytes(texts: Iterator[str], size: int, min_frequency: int) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=min_frequency,
        special_tokens=[SEPARATOR],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),  # or unseen bytes would vanish
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _train_words(texts: list[str], size: int) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordLevel(unk_token=UNKNOWN))
    # Punctuation stands alone, so no word of the corpus can collide with a special token.
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(WORD), behavior="removed", invert=True)
    unwanted_space = Regex(r" (?=[.,;:!?)\]}”\n])|(?<=[(\[{“\n]) ")
    backend.decoder = decoders.Sequence(
        [decoders.WordPiece(cleanup=False), decoders.Fuse(), decoders.Replace(unwanted_space, "")]
    )
    trainer = trainers.WordLevelTrainer(
        vocab_size=size, special_tokens=[SEPARATOR, UNKNOWN], show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _framed(backend: tokenizers.Tokenizer, records: bool) -> Tokenizer:
    """Write into the tokenizer itself that a prompt begins a record."""
    backend.post_processor = processors.TemplateProcessing(
        single=f"{SEPARATOR} $A" if records else "$A",
        special_tokens=[(SEPARATOR, backend.token_to_id(SEPARATOR))],
    )
    return Tokenizer(backend)


def _wide_characters(texts: list[str]) -> Iterator[str]:
    return (char for text in texts for char in re.findall(r"[^\x00-\x7f]", text))


def _without_long_runs(texts: list[str]) -> Iterator[str]:
    """Training is quadratic in the length of an unbroken run."""
    return (piece for text in texts for piece in re.split(r"(\S{256}|\s{256})", text) if piece)
