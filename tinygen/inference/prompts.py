"""From a user's text to the ids that the model continues."""

import logging
from dataclasses import dataclass

from tinygen import phrases
from tinygen.corpus.events import EVENTS
from tinygen.corpus.tokenizer import Tokenizer
from tinygen.errors import UsageError

log = logging.getLogger(__name__)

MAX_CHARS_ENCODED = 1_000_000  # far more than any context holds
EVENTS_AFTER_OPENING = 64


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    first_choices: list[int] | None  # what the first draw is limited to
    known_chars: int  # how much of the decoded ids and continuation the user already has
    penalised: list[int]  # the tokens that count as already used
    min_tokens: int  # how many are drawn before the sample may end


def encode_checked(text: str, tokenizer: Tokenizer) -> list[int]:
    try:
        text.encode()
    except UnicodeError:
        raise UsageError(
            "The prompt is not valid Unicode. Check your terminal's encoding."
        ) from None
    return tokenizer.encode_prompt(_events_only(text) if tokenizer.music else text)


def prepare_prompt(text: str, tokenizer: Tokenizer, seq_len: int, never: set[int]) -> Prompt:
    tail = text if tokenizer.music else text[-MAX_CHARS_ENCODED:]  # a cut could halve an event
    ids = encode_checked(tail, tokenizer)
    _give_notices(tail, len(ids), tokenizer, seq_len, never)
    ids = ids[-seq_len:]
    penalised = [token for token in ids if token != tokenizer.separator]

    first_choices, backed_up = None, []
    if penalised and tokenizer.lossless and (tokenizer.records or text[-1].isspace()):
        # Healing. In training, "a " was nearly always followed by more of the same token, as in
        # "a", " cat". So take the last token back, and draw among those that begin with it.
        choices = [token for token in tokenizer.extensions(ids[-1]) if token not in never]
        if set(choices) - {ids[-1]}:
            first_choices, backed_up = choices, [ids.pop()]
    ids = ids or _paragraph_break(tokenizer)
    # A sample from nothing should not be empty. An opening, with all its notes released, looks
    # just like the end of a piece.
    min_tokens = 1 if not penalised else EVENTS_AFTER_OPENING if tokenizer.music else 0
    known_chars = len(tokenizer.decode(ids + backed_up))
    return Prompt(text, ids, first_choices, known_chars, penalised, min_tokens)


def _events_only(text: str) -> str:
    words = text.split()
    if stray := next((word for word in words if word not in EVENTS), None):
        raise UsageError(
            f"This model writes music, and {phrases.excerpt(stray)} is not an event. Continue a "
            'piece with --prompt-file opening.mid, or give events such as "on60 wait500 off60".'
        )
    return " ".join(words)


def _paragraph_break(tokenizer: Tokenizer) -> list[int]:
    """Two single newlines, which is how the tokenizer sees a blank line with text after it."""
    newline = tokenizer.encode("\n")[-1:]
    return newline * 2 if newline and newline != [tokenizer.unknown] else [tokenizer.separator]


def _give_notices(
    text: str, length: int, tokenizer: Tokenizer, seq_len: int, never: set[int]
) -> None:
    if length > seq_len:
        log.warning(
            f"The prompt has {length:,} tokens and the model sees {seq_len:,}: "
            "its start is out of view."
        )
    if tokenizer.unknown is not None and (words := tokenizer.unknown_words(text)):
        named = phrases.listing([phrases.excerpt(word) for word in words], most=10)
        log.warning(f"Unknown words, which the model cannot tell apart: {named}")
    if tokenizer.lossless and (characters := tokenizer.foreign_characters(text, never)):
        named = phrases.listing([repr(character) for character in characters], most=10)
        log.warning(f"Not in the training text, so what follows may be poor: {named}")
