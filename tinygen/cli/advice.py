"""After a failed command, what the user probably meant to type."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from tinygen.config.loading import is_config_file
from tinygen.config.problems import key_called
from tinygen.config.schema import SECTIONS
from tinygen.corpus.file_types import is_tinygen_folder

TAKE_SETTINGS = ("train", "resume", "tokenize")
OTHER_NAMES = {
    "generate": "sample",
    "predict": "sample",
    "continue": "resume",
    "finetune": "train FILE --set model.pretrained=MODEL",
    "list": "runs",
    "ls": "runs",
    "help": "--help",
    "version": "--version",
}
ADVISED_KEY = re.compile(rf"(?:[Ss]et|[Ll]ower|name it in) ((?:{'|'.join(SECTIONS)})\.\w+)")


def advice_on(arguments: Sequence[str], error: str = "") -> str | None:
    """`error` is our own message, or empty if the command line could not even be parsed."""
    match arguments:
        case [command, *_] if command in OTHER_NAMES:
            return f"Try: tinygen {OTHER_NAMES[command]}"
        case ["sample" | "attention", *rest] if _has_loose_words(rest, error):
            return 'If the prompt has several words, put it in quotes: --prompt "this is a"'
        case ["train", "--resume"]:
            return "To go on with the newest run: tinygen resume"
        case ["train", "--config" | "-c" | "--data", path, *_]:
            return f"A config or a corpus needs no flag: tinygen train {shlex.quote(path)}"
        case ["train", path, *_] if "No text files" in error and is_tinygen_folder(Path(path)):
            return f"That is a run. To go on with it: tinygen resume {shlex.quote(path)}"
        case [command, *rest] if command in TAKE_SETTINGS:
            key = _stray_setting(rest) or _advised_key(rest, error)
            return key and f"To change a setting, add --set {key}=VALUE"
    return None


def _has_loose_words(arguments: list[str], error: str) -> bool:
    """Whether the word after a one-word prompt is what the command tripped over."""
    for flag, prompt, word in zip(arguments, arguments[1:], arguments[2:], strict=False):
        is_word = not (word.startswith("-") or "/" in word)
        if flag == "--prompt" and " " not in prompt and is_word and (word in error or not error):
            return True
    return False


def _stray_setting(arguments: list[str]) -> str | None:
    """One that was written as `--steps 100`, or as `train.steps=100` with no flag."""
    for before, word in pairwise(["", *arguments]):
        named = re.fullmatch(r"--([\w.-]+)(?:=.*)?|([\w.]+)=.*", word)
        if before != "--set" and named and (key := key_called(named[1] or named[2])):
            return key
    return None


def _advised_key(arguments: list[str], error: str) -> str | None:
    """Someone with no config, who has not yet used --set, would not know how to follow advice."""
    knows_how = any(is_config_file(word) or word.startswith("--set") for word in arguments)
    advised = ADVISED_KEY.search(error)
    return advised[1] if advised and not knows_how and "--set" not in error else None
