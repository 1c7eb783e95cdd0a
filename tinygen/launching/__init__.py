"""Making or reopening a run's folder, and handing it to the training loop."""
