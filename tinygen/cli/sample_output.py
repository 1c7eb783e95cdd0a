"""Prints samples in order, though they are made side by side."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tinygen import phrases
from tinygen.cli import console
from tinygen.config.schema import Sampling

if TYPE_CHECKING:
    from tinygen.inference.text_model import Piece, TextModel

RULE = "---\n"


def print_samples(
    model: "TextModel",
    prompts: list[str],
    sampling: Sampling,
    as_json: bool,
    write: Callable[[str], object],
) -> None:
    records = model.tokenizer.records
    text, started, needs_rule, cut_short = "", False, False, 0
    for piece in _in_order(model.pieces(prompts, sampling)):
        prompt = prompts[piece.sample]
        text += piece.text
        if not as_json:
            opening = "" if started else RULE * needs_rule + prompt
            write(opening + piece.text + ("\n" if piece.reason else ""))
        elif piece.reason:
            write(json.dumps({"prompt": prompt, "text": text, "reason": piece.reason}) + "\n")
        started = not piece.reason
        if piece.reason:
            needs_rule = needs_rule or not records or "\n" in prompt + text  # else one a line
            cut_short += records and piece.reason == "length"
            text = ""
    if cut_short:
        console.say(f"{phrases.count(cut_short, 'record')} did not end within --max-tokens.")


def _in_order(pieces: Iterator["Piece"]) -> Iterator["Piece"]:
    """The first unfinished sample streams. The others wait their turn."""
    waiting: dict[int, deque[Piece]] = defaultdict(deque)
    current = 0
    for piece in pieces:
        waiting[piece.sample].append(piece)
        while waiting[current]:
            yield (ready := waiting[current].popleft())
            if ready.reason:
                del waiting[current]
                current += 1
