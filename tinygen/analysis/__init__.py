"""Ways of looking at a model and at what it makes."""
