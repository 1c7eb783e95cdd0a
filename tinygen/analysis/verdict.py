"""How a run is going, in plain words, and what to try next."""

from typing import NamedTuple

from tinygen.runs.metrics import NOISE, best_step, is_overfitting

MANY_EPOCHS = 20
MEMORISED_SHARE = 0.4  # over and above what held-out text shares with the training text
MORE_TEXT = "More text would help most. Failing that, train afresh with a smaller model.width."


class Verdict(NamedTuple):
    headline: str
    is_good: bool
    reason: str
    advice: str
    command: str = ""


class Standing(NamedTuple):
    argument: str  # the run's path, as typed in a command
    step: int
    steps: int
    epochs: float
    scores: dict[int, float] | None  # held-out loss by step; None if nothing is held out
    schedule_start: int = 0
    pretrained_score: float | None = None
    diverged_at: int | None = None
    failed_check: str = ""
    copied_share: float = 0.0
    natural_share: float = 0.0

    @property
    def finished(self) -> bool:
        return self.step >= self.steps

    @property
    def comparable(self) -> dict[int, float]:
        """A new schedule sets the loss back at first, so until it ends, it stands alone."""
        since = 0 if self.finished else self.schedule_start
        return {step: score for step, score in (self.scores or {}).items() if step > since}


def judge(run: Standing) -> Verdict:
    return _broken(run) or _harmed(run) or _overfitting(run) or _memorising(run) or _progress(run)


def _broken(run: Standing) -> Verdict | None:
    if run.failed_check:
        return Verdict(
            "Do not trust these scores",
            False,
            f"The model failed a check: {run.failed_check}.",
            "That is a fault in tinygen or PyTorch, not in your data. See whether it also fails "
            "on the CPU, and report it.",
            f"tinygen check {run.argument} --device cpu",
        )
    if run.diverged_at is None:
        return None
    reason = f"Training blew up by step {run.diverged_at:,}, and stopped."
    return Verdict("Diverged", False, reason, "Lower train.lr and train.muon_lr, and train again.")


def _harmed(run: Standing) -> Verdict | None:
    if not (run.scores and run.pretrained_score):
        return None
    excess = min(run.scores.values()) / run.pretrained_score - 1
    if excess < (0 if run.finished else NOISE):
        return None
    return Verdict(
        "Worse than before fine-tuning",
        False,
        f"At best, the held-out loss is {excess:.1%} above the pretrained model's.",
        "Train again with a lower train.lr. The pretrained model is the run's step-000000.",
    )


def _overfitting(run: Standing) -> Verdict | None:
    if not is_overfitting(scores := run.comparable, run.finished):
        return None
    best = best_step(scores)
    rise = scores[max(scores)] / scores[best] - 1
    reason = f"The held-out loss was lowest at step {best:,}, and has risen {rise:.0%} since."
    if run.epochs > 1:
        advice = f"The best checkpoint is kept, and is the one that samples. {MORE_TEXT}"
        return Verdict("Overfitting", False, reason, advice)
    advice = (
        "No text has been seen twice, so suspect the learning rate. If it lasts, lower train.lr."
    )
    return Verdict("Getting worse", False, reason, advice)


def _memorising(run: Standing) -> Verdict | None:
    if run.copied_share - run.natural_share <= MEMORISED_SHARE:
        return None
    reason = f"{run.copied_share:.0%} of what it writes is verbatim from its training text."
    command = f"tinygen sample {run.argument} --novel"
    return Verdict("Memorising", False, reason, f"{MORE_TEXT} To filter out copies:", command)


def _progress(run: Standing) -> Verdict:
    if run.scores is None:
        reason = "Nothing was held out, so learning cannot be told from memorising."
        return Verdict("Unmeasured", False, reason, "Give it more text, or data.val_source.")
    scores = run.comparable
    if run.pretrained_score and (run.finished or not run.schedule_start):
        scores = {0: run.pretrained_score} | scores
    if len(scores) < 2:
        reason = "A trend takes two held-out scores. train.eval_every sets how often they come."
        return Verdict("Too early to say", True, reason, *_next_step(run, is_improving=True))

    last = max(scores)
    earlier = max((step for step in scores if step <= 0.8 * last), default=min(scores))
    fall = 1 - scores[last] / scores[earlier]
    change = f"{'fell' if fall > 0 else 'rose'} {abs(fall):.1%}"
    reason = f"The held-out loss {change} from step {earlier:,} to step {last:,}."
    headline = "Still improving" if fall > NOISE else "Levelling off"
    return Verdict(headline, True, reason, *_next_step(run, is_improving=fall > NOISE))


def _next_step(run: Standing, is_improving: bool) -> tuple[str, str]:
    resume = f"tinygen resume {run.argument}"
    if not run.finished:
        return "Let it finish. If it is paused:", resume
    if run.epochs > MANY_EPOCHS:
        return f"It has read its corpus {run.epochs:,.0f} times, so more text would help most.", ""
    if is_improving:
        return "Train for longer:", f"{resume} --set train.steps={2 * run.steps}"
    return "More steps would add little. Try more text, or a larger model.", ""
