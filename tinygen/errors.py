"""Failures that a user can put right. Each message gives the cause and the fix."""


class TinygenError(Exception):
    """Shown as one message, never as a traceback."""

    exit_code = 1


class UsageError(TinygenError):
    """The mistake is in the command or the config, not in the files they point at."""

    exit_code = 2
