"""From a config and its corpus to a `Plan`, in which nothing is left to decide."""
