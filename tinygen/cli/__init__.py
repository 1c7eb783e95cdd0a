"""Flags in, one call, results out. Results go to stdout; all else goes to stderr."""
