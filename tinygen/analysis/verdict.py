"""How a run is going, in plain words, and what to try next."""

from typing import NamedTuple

from tinygen.storage.metrics import Row

NOISE = 0.01  # of the validation loss
MANY_EPOCHS = 20
MEMORISED_SHARE = 0.4  # over and above what held-out text shares with the training text


class Verdict(NamedTuple):
    headline: str
    is_good: bool
    reason: str
    advice: str
    command: str = ""


class Standing(NamedTuple):
    """What is known of a run, beside its metrics."""

    argument: str  # its path, as typed in a command
    steps: int  # that are planned
    epochs: float  # so far
    copied_share: float = 0.0
    natural_share: float = 0.0
    failed_check: str = ""


def judge(rows: list[Row], run: Standing) -> Verdict:
    if run.failed_check:
        return Verdict(
            "Do not trust these scores",
            False,
            f"The model failed a check: {run.failed_check}.",
            "That is a fault in tinygen or PyTorch, not in your data. See whether it also fails "
            "on the CPU, and report it.",
            f"tinygen check {run.argument} --device cpu",
        )
    scores = {row.step: row.val_loss for row in rows if row.val_loss is not None}
    more_text = "More text would help most. Failing that, train afresh with a smaller model.width."
    if scores and scores[max(scores)] > (1 + NOISE) * min(scores.values()):
        best = min(scores, key=scores.__getitem__)
        rise = scores[max(scores)] / scores[best] - 1
        reason = f"The held-out loss was lowest at step {best:,}, and has risen {rise:.0%} since."
        if run.epochs > 1:
            advice = f"The best checkpoint is kept, and is the one that samples. {more_text}"
            return Verdict("Overfitting", False, reason, advice)
        advice = "No text has been seen twice, so suspect the rates. If it lasts, lower train.lr."
        return Verdict("Getting worse", False, reason, advice)
    if run.copied_share - run.natural_share > MEMORISED_SHARE:
        reason = f"{run.copied_share:.0%} of what it writes is verbatim from its training text."
        command = f"tinygen sample {run.argument} --novel"
        return Verdict("Memorising", False, reason, f"{more_text} To filter out copies:", command)
    return _progress(scores, rows[-1].step if rows else 0, run)


def _progress(scores: dict[int, float], step: int, run: Standing) -> Verdict:
    advice, command = "Let it finish. If it is paused:", f"tinygen resume {run.argument}"
    if step >= run.steps:
        advice, command = "Train for longer:", f"{command} --set train.steps={2 * run.steps}"
    if len(scores) < 2:
        if step >= run.steps and not scores:
            reason = "Nothing was held out, so learning cannot be told from memorising."
            return Verdict("Unmeasured", False, reason, "Give it more text, or data.val_source.")
        reason = "A trend takes two held-out scores. train.eval_every sets how often they come."
        return Verdict("Too early to say", True, reason, advice, command)

    last = max(scores)
    earlier = max((step for step in scores if step <= 0.8 * last), default=min(scores))
    fall = 1 - scores[last] / scores[earlier]
    change = f"{'fell' if fall > 0 else 'rose'} {abs(fall):.1%}"
    reason = f"The held-out loss {change} from step {earlier:,} to step {last:,}."
    if step >= run.steps and run.epochs > MANY_EPOCHS:
        advice = f"It has read its corpus {run.epochs:,.0f} times, so more text would help most."
        command = ""
    if fall > NOISE:
        return Verdict("Still improving", True, reason, advice, command)
    if step >= run.steps and command:
        advice, command = "More steps would add little. Try more text, or a larger model.width.", ""
    return Verdict("Levelling off", True, reason, advice, command)
