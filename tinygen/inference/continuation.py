"""One sample's text, as its tokens arrive."""

from collections.abc import Sequence
from typing import Literal

from tinygen.corpus.tokenizer import TextStream, Tokenizer
from tinygen.inference.prompts import Prompt

Reason = Literal["end", "stop", "length"]  # the document's end, a stop text, or max_tokens


class Continuation:
    def __init__(
        self, prompt: Prompt, tokenizer: Tokenizer, stops: Sequence[str], max_tokens: int
    ) -> None:
        self.separator = tokenizer.separator
        self.stops = stops
        self.tokens_left = max_tokens
        self.reason: Reason | None = None
        self.stream = TextStream(tokenizer)
        self.to_skip = prompt.known_chars - sum(len(self.stream.add(t)) for t in prompt.ids)
        # Word tokens bring their own space, which is one too many after the user's.
        self.has_space = not tokenizer.lossless and not prompt.text[-1:].strip()
        self.held = ""

    def add(self, token: int) -> str:
        """The text that is now certain. `reason` is set once the sample is over."""
        self.tokens_left -= 1
        if token == self.separator:
            self.reason = "end"
            return self._release(self.stream.flush())
        text = self.stream.add(token)
        if self.tokens_left == 0:
            self.reason = "length"
            text += self.stream.flush()
        return self._release(text)

    def _release(self, text: str) -> str:
        text, self.to_skip = text[self.to_skip :], max(0, self.to_skip - len(text))
        if text and self.has_space:
            text, self.has_space = text.removeprefix(" "), False
        return self._before_stops(self.held + text) if self.stops else text

    def _before_stops(self, text: str) -> str:
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.reason = "stop"
            return text[: min(found)]
        certain = len(text) if self.reason else self._start_of_possible_stop(text)
        self.held = text[certain:]
        return text[:certain]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self.stops))
        return next(starts, len(text))
