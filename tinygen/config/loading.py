"""From a YAML file, a corpus or a mapping, plus overrides, to a checked `Config`."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tinygen.config import problems, strict_yaml
from tinygen.config.schema import SECTIONS, Config, ModelConfig, Sampling
from tinygen.errors import UsageError

Location = str | os.PathLike[str]
ConfigLike = Location | Sequence[Location] | Mapping[str, Any]
Settings = dict[str, Any]  # flat, by dotted key: {"model.heads": 4}

HUB_PREFIX = "hf:"
PATH_KEYS = ("data.source", "data.val_source", "tokenizer.path", "model.pretrained")
MISNAMED_CONFIG_BYTES = 8192  # anything longer is not worth parsing on suspicion
BUDGET_KEYS = ("train.steps", "train.minutes")


def load_config(given: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Config:
    """`given` is a YAML file, one or more corpora, or a mapping shaped like the YAML."""
    origin = "the settings"
    if isinstance(given, Mapping):
        settings = anchor_paths(flatten(given), Path.cwd())
    else:
        locations = [given] if isinstance(given, str | os.PathLike) else list(given)
        if not any(map(is_config_file, locations)):
            if len(locations) == 1:
                _refuse_misnamed_config(Path(locations[0]))
            settings = anchor_paths({"data.source": locations}, Path.cwd())
        elif len(locations) == 1:
            origin, path = os.fspath(locations[0]), Path(locations[0])
            settings = anchor_paths(read_settings(path), path.parent)
        else:
            raise UsageError(
                "Give one config or some corpora, not both. To change a config's corpus, "
                "add --set data.source=PATH."
            )

    changes = anchor_paths(flatten(overrides or {}), Path.cwd())
    if any(key in changes for key in BUDGET_KEYS):  # a new budget replaces the old in either unit
        settings = {key: value for key, value in settings.items() if key not in BUDGET_KEYS}
    settings |= changes
    if settings.get("model.pretrained"):  # a starter config's `heads: 4` asks for nothing
        defaults = {f"model.{key}": str(value) for key, value in ModelConfig()}
        settings = {k: v for k, v in settings.items() if str(v) != defaults.get(k)}
    two_budgets = all(settings.get(key) not in (None, "auto") for key in BUDGET_KEYS)
    clash = [("train.minutes", "cannot be given with train.steps; keep one")] if two_budgets else []
    return validate(settings, origin, also=clash)


def checked_overrides(overrides: Mapping[str, Any]) -> Settings:
    """The overrides alone, each as the value that it would have in a config."""
    changes = anchor_paths(flatten(overrides), Path.cwd())
    checked = settings_of(validate({"data.source": "any"} | changes, "the settings"))
    return {key: checked[key] for key in changes if key in checked}


def read_settings(path: Path) -> Settings:
    if not path.is_file():
        raise UsageError(f"There is no config file {path}. `tinygen init` writes one.")
    with path.open("rb") as file:
        tree = strict_yaml.parse(file.read(strict_yaml.MAX_BYTES + 1), str(path))
    if not isinstance(tree, dict | None):
        raise UsageError(
            f"{path} should hold keys, such as `data:`. `tinygen init` writes a sample."
        )
    return flatten(tree or {})


def parse_assignments(assignments: Iterable[str]) -> Settings:
    """`KEY=VALUE` flags. A value is plain text, unless it is null or a [bracketed, list]."""
    settings = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise UsageError(f"--set takes KEY=VALUE, such as train.steps=500, not {assignment!r}.")
        is_yaml = value in strict_yaml.NULLS or (value[0], value[-1]) == ("[", "]")
        settings[key] = strict_yaml.parse(value, f"--set {key}") if is_yaml else value
    return settings


def validate(settings: Settings, origin: str, also: Sequence[tuple[str, str]] = ()) -> Config:
    """Raise one error that lists every problem, `also` included."""
    found = list(also)
    try:
        config = Config.model_validate(nest(settings))
    except ValidationError as error:
        found += problems.describe(error, Config)
    if found:
        lines = "".join(f"\n  {key}: {problem}" for key, problem in found)
        raise UsageError(f"Please correct {origin}:{lines}")
    return config


def load_sampling(options: Mapping[str, Any], as_flags: bool = False) -> Sampling:
    try:
        return Sampling.model_validate(options)
    except ValidationError as error:
        lines = [
            f"{'--' + key.replace('_', '-') if as_flags else key}: {problem}"
            for key, problem in problems.describe(error, Sampling)
        ]
        raise UsageError("\n".join(lines)) from None


def settings_of(config: Config, written_only: bool = False) -> Settings:
    return flatten(config.model_dump(mode="json", exclude_unset=written_only))


def flatten(tree: Mapping[str, Any]) -> Settings:
    settings: Settings = {}
    for name, value in tree.items():
        is_section = name in SECTIONS and isinstance(value, Mapping | None)
        items = (
            {f"{name}.{k}": v for k, v in (value or {}).items()} if is_section else {name: value}
        )
        if repeated := settings.keys() & items.keys():
            raise UsageError(f"The key {min(repeated)} is given twice. Keep one.")
        settings |= items
    return settings


def nest(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = str(key).partition(".")
        if section not in SECTIONS or not name:
            tree[key] = value
        elif section not in settings:  # else it is malformed, which is the error to report
            tree.setdefault(section, {})[name] = value
    tree.setdefault("data", {})  # so that what is missing is data.source
    return tree


def anchor_paths(settings: Settings, folder: Path) -> Settings:
    """Make every path absolute, taking relative ones from `folder`."""

    def anchor(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [anchor(item) for item in value]
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(text, str) or not text or not is_local(text):
            return value
        # Path.expanduser raises on a file such as "~draft.txt".
        return os.path.normpath(folder.resolve() / os.path.expanduser(text))  # noqa: PTH111

    anchored = {key: anchor(value) for key, value in settings.items() if key in PATH_KEYS}
    name = settings.get("model.pretrained")
    if isinstance(name, str) and Path(name).name == name and not (folder / name).exists():
        del anchored["model.pretrained"]  # a run's bare name
    return settings | anchored


def is_local(source: str) -> bool:
    return not re.match(rf"builtin:|{HUB_PREFIX}|\w\w+://", source)


def is_config_file(location: Location) -> bool:
    return is_local(os.fspath(location)) and Path(location).suffix.lower() in (".yaml", ".yml")


def _refuse_misnamed_config(path: Path) -> None:
    """Such as the config.yaml.txt that Notepad saves, which would otherwise be the corpus."""
    try:
        is_config = path.stat().st_size < MISNAMED_CONFIG_BYTES and "data.source" in read_settings(
            path
        )
    except (UsageError, OSError, ValueError):
        return
    if is_config:
        raise UsageError(f"{path} holds a config, not a corpus. Rename it to end in .yaml.")
