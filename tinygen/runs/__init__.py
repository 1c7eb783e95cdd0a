"""Runs and their checkpoints on disk. They are read without torch."""
