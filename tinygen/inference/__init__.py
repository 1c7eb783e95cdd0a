"""Using a trained model: generating text and scoring it."""
