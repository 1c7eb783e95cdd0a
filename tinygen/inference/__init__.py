"""Using a trained model: generating text, scoring it, and checking that the scores are honest."""
