"""From a config to a trained run. Begin with `Trainer.step` in `trainer.py`."""
