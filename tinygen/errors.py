"""Failures that a user can put right. Each message gives the cause and the fix."""


class TinygenError(Exception):
    """Shown as one message, never as a traceback."""

    exit_code = 1

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key  # the setting that the message advises changing, such as "data.field"


class UsageError(TinygenError):
    """The mistake is in the command or the config, not in the files they point at."""

    exit_code = 2


class NoSuchModelError(UsageError):
    """What was given as a model is not one."""


class UnusableFileError(TinygenError):
    """One file cannot be read. A corpus of many such files goes on without it."""
