"""How slow work on a corpus tells a display where it is."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]  # the task, bytes done, bytes in all if known


def silent(task: str, done: int, total: int | None) -> None:
    """The `Progress` of a caller that shows nothing."""
