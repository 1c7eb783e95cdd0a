"""A decoder and its tokenizer together: text in, text or scores out."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygen.config.loading import load_sampling
from tinygen.config.schema import Device, Sampling
from tinygen.corpus.chunks import chunks_of
from tinygen.corpus.tokenizer import Tokenizer
from tinygen.corpus.tokens import Tokens, encode_in_memory
from tinygen.errors import TinygenError
from tinygen.inference.continuation import Continuation, Reason
from tinygen.inference.decoding import decode
from tinygen.inference.prompts import Prompt, encode_checked, prepare_prompt
from tinygen.inference.sampling import Sampler
from tinygen.inference.scoring import Score, score_of, total_nats
from tinygen.model.decoder import Decoder
from tinygen.model.devices import pick_device
from tinygen.model.shape import Shape
from tinygen.storage import catalogue
from tinygen.storage.hugging_face import read_model
from tinygen.storage.model_folder import SampleRules

Echo = Callable[[str, str, bool], None]  # a sample's prompt, more of its text, and whether it ends

MAX_BATCH_TOKENS = 32_768
MAX_CACHE_BYTES = 1_500_000_000


class Piece(NamedTuple):
    sample: int
    text: str
    reason: Reason | None  # set on a sample's last piece


class Sample(NamedTuple):
    prompt: str
    text: str  # the continuation alone
    reason: Reason


@dataclass(frozen=True)
class TextModel:
    """`options` are those of `tinygen sample`: max_tokens, temperature, top_k, top_p, min_p,
    repetition_penalty, stop and seed."""

    decoder: Decoder
    tokenizer: Tokenizer
    rules: SampleRules

    @classmethod
    def load(cls, model: catalogue.Model, device: Device | None) -> "TextModel":
        chosen = pick_device(device)
        decoder, tokenizer, rules = catalogue.read_best(model, read_model)
        return cls(decoder.to(chosen).eval(), tokenizer, rules)

    def generate(self, prompt: str = "", **options: Any) -> str:
        """The continuation alone."""
        return "".join(self.stream(prompt, **options))

    def generate_many(self, prompts: Sequence[str], **options: Any) -> list[str]:
        prompts = [prompts] if isinstance(prompts, str) else prompts
        return [sample.text for sample in self.samples(prompts, load_sampling(options))]

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """The continuation as it is made, in whole characters."""
        return (piece.text for piece in self.pieces([prompt], load_sampling(options)) if piece.text)

    def samples(
        self, prompts: Sequence[str], sampling: Sampling, echo: Echo | None = None
    ) -> Iterator[Sample]:
        """In order, each as soon as it is whole. `echo` hears of each piece meanwhile."""
        texts: list[str] = []
        for piece in self.pieces(prompts, sampling):
            texts.append(piece.text)
            if echo:
                echo(prompts[piece.sample], piece.text, bool(piece.reason))
            if piece.reason:
                yield Sample(prompts[piece.sample], "".join(texts), piece.reason)
                texts = []

    def pieces(self, prompts: Sequence[str], sampling: Sampling) -> Iterator[Piece]:
        """The text of several samples, in order, though they are made side by side."""
        shape, never = self.decoder.shape, set(self.rules.never)
        for stop in sampling.stop if self.tokenizer.music else ():  # or it could halve an event
            encode_checked(stop, self.tokenizer)
        prepared = {
            prompt: prepare_prompt(prompt, self.tokenizer, shape.seq_len, never)
            for prompt in dict.fromkeys(prompts)
        }
        seeds = np.random.SeedSequence(sampling.seed)
        rows = samples_at_once(shape)
        for first in range(0, len(prompts), rows):
            batch = [prepared[prompt] for prompt in prompts[first : first + rows]]
            yield from _in_order(self._batch_pieces(batch, first, sampling, seeds), first)

    def score(self, text: str | Sequence[str]) -> Score:
        """One document, or a list of documents or records."""
        documents = [text] if isinstance(text, str) else text
        chunks = (chunk for document in documents for chunk in chunks_of([document]))
        return self.score_tokens(encode_in_memory(chunks, self.tokenizer))

    def score_tokens(self, tokens: Tokens) -> Score:
        if not tokens.text_tokens:
            raise TinygenError("There is no text to score. Give some that is not empty.")
        return score_of(total_nats(self.decoder, tokens), tokens, self.tokenizer)

    def _batch_pieces(
        self, prompts: list[Prompt], first: int, sampling: Sampling, seeds: np.random.SeedSequence
    ) -> Iterator[Piece]:
        vocab_size = self.decoder.shape.vocab_size
        never, separator = self.rules.never, self.tokenizer.separator
        sampler = Sampler(
            sampling, prompts, seeds.spawn(len(prompts)), vocab_size, never, separator
        )
        max_tokens = sampling.max_tokens or self.rules.max_tokens
        samples = [Continuation(p, self.tokenizer, sampling.stop, max_tokens) for p in prompts]
        for tokens in decode(self.decoder, [prompt.ids for prompt in prompts], sampler):
            for row, (sample, token) in enumerate(zip(samples, tokens, strict=True)):
                if not sample.reason:
                    yield Piece(first + row, sample.add(token), sample.reason)
            if all(sample.reason for sample in samples):
                return


def samples_at_once(shape: Shape) -> int:
    """How many samples are drawn at once. The rest wait their turn."""
    token_bytes = 2 * 4 * shape.layers * shape.width  # a key and a value, in fp32
    return max(1, min(MAX_BATCH_TOKENS, MAX_CACHE_BYTES // token_bytes) // shape.seq_len)


def _in_order(pieces: Iterator[Piece], current: int) -> Iterator[Piece]:
    """The first unfinished sample streams. The others wait their turn."""
    waiting: dict[int, deque[Piece]] = defaultdict(deque)
    for piece in pieces:
        waiting[piece.sample].append(piece)
        while waiting[current]:
            yield (ready := waiting[current].popleft())
            if ready.reason:
                del waiting[current]
                current += 1
