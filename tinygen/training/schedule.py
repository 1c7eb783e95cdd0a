"""The learning rate: a straight line up, then a straight line down towards zero."""

from dataclasses import dataclass

from tinygen.planning.plan import Recipe
from tinygen.storage.checkpoint import Manifest


@dataclass(frozen=True)
class Schedule:
    start: int
    end: int
    warmup: int

    @classmethod
    def after(cls, saved: Manifest | None, recipe: Recipe) -> "Schedule":
        return cls(saved.next_schedule_start if saved else 0, recipe.steps, recipe.warmup_steps)

    def factor(self, step: int) -> float:
        """The share of the peak rate for the update that follows `step` others. Never zero."""
        done, length = step - self.start, self.end - self.start
        if done < self.warmup:
            return (done + 1) / self.warmup
        return (length - done) / (length - self.warmup)
