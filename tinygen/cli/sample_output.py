"""Prints samples as they are made."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from tinygen import phrases
from tinygen.cli import console
from tinygen.config.schema import Sampling

if TYPE_CHECKING:
    from tinygen.inference.text_model import TextModel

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
    for piece in model.pieces(prompts, sampling):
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
