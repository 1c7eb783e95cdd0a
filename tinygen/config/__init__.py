"""Settings: what they are, and how YAML, flags and Python values become them."""
