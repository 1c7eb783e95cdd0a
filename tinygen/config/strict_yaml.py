"""YAML without its surprises: scalars stay text, and no key silently replaces another.

PyYAML would read `no` as false, `010` as 8 and `3e-4` as text. Here the schema decides each type.
"""

from typing import Any

import yaml

from tinygen.errors import UsageError

MAX_BYTES = 256_000
MAX_DEPTH = 16
NULLS = ("", "~", "null", "Null", "NULL")


def parse(text: bytes | str, origin: str) -> Any:
    """Nested dicts and lists of strings and None. `origin` names the text in errors."""
    if len(text) > MAX_BYTES:
        raise UsageError(
            f"{origin} is over the limit of {MAX_BYTES // 1000} KB for a config. "
            "To train on it as text, name it in a config's data.source."
        )
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{origin}{line}: {error.problem}.{_hint(error)}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"{origin} is not YAML ({reason}). Save it as UTF-8 text.") from None


def _hint(error: yaml.MarkedYAMLError) -> str:
    if isinstance(error, _Refused):
        return ""
    return (
        " Check that line and the one above. Indent with spaces, put a space after each colon,"
        " and put a value with * : # or \\ in 'single quotes'."
    )


class _Refused(yaml.MarkedYAMLError):
    """Valid YAML that no config may hold."""


class _Loader(yaml.BaseLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        mark = event.start_mark
        if self.depth >= MAX_DEPTH:
            raise _Refused(None, None, f"nested over {MAX_DEPTH} levels deep", mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent) and not isinstance(node, yaml.ScalarNode):
            # Aliases of aliases grow exponentially.
            raise _Refused(None, None, "an alias may only repeat a single value", mark)
        return node

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _Refused(None, None, "a key must be a plain word", key.start_mark)
            if key.value in mapping:
                problem = f"the key {key.value!r} is repeated; merge the two into one"
                raise _Refused(None, None, problem, key.start_mark)
            mapping[key.value] = self.construct_object(value, deep=True)
        return mapping
