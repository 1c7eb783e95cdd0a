"""Corpora, plans and scores in words."""

from pathlib import Path
from typing import Any

from tinygen import phrases
from tinygen.cli.console import labelled
from tinygen.config.loading import is_local
from tinygen.corpus.prepared import Corpus
from tinygen.planning.plan import HARMLESS_EPOCHS, Plan
from tinygen.storage.checkpoint import Manifest
from tinygen.storage.metrics import Row
from tinygen.storage.run import Run


def describe_corpus(corpus: Corpus) -> list[str]:
    summary = corpus.summary
    if corpus.tokenizer.music:
        in_val = corpus.val.documents if corpus.val else 0
        copies = corpus.train.documents + in_val - summary.documents
        pieces = f"{phrases.count(summary.documents, 'piece')}, {in_val or 'none'} held out"
        pieces += f", and {copies:,} transposed copies" if copies > 0 else ""
        return [labelled("Corpus", pieces), labelled("Events", f"{corpus.text_tokens:,}")]
    documents = phrases.count(summary.documents, "record" if corpus.train.records else "file")
    held_out = phrases.size(summary.val_bytes) if summary.val_bytes else "nothing"
    return [
        labelled(
            "Corpus", f"{phrases.size(corpus.text_bytes)} in {documents}, {held_out} held out"
        ),
        labelled(
            "Tokens",
            f"{corpus.text_tokens:,} from a vocabulary of {corpus.tokenizer.vocab_size:,}, "
            f"{corpus.text_bytes / corpus.text_tokens:.2f} bytes per token",
        ),
    ]


def describe_plan(plan: Plan, run: Run, processes: int) -> str:
    shape, recipe = plan.shape, plan.recipe
    resuming = f", resuming from step {run.step:,}" if run.step else ""
    layers, heads = phrases.count(shape.layers, "layer"), phrases.count(shape.heads, "head")
    model = f"{shape.parameters:,} parameters: {shape.arch}, {layers}, {heads}, width {shape.width}"
    steps = f"{phrases.count(recipe.steps, 'step')} of {recipe.batch_size} x {plan.seq_len} tokens"
    epochs = f"{plan.epochs:,.1f}" if plan.epochs >= 1 else f"{plan.epochs:.2g}"
    how = f"{recipe.optimizer}, {recipe.device}, {recipe.precision}"
    if processes > 1:
        how += f", {processes} processes"
    lines = [
        labelled("Run", phrases.path(run.path) + resuming),
        *describe_corpus(plan.corpus),
        labelled("Model", model),
        *_describe_start(run),
        labelled("Training", f"{steps}, {epochs} epochs ({how})"),
    ]
    has_budget = {"train.steps", "train.minutes"} & {k for k, v in run.info.asked.items() if v}
    if (minutes := _deserved_minutes(plan)) and not (run.step or has_budget):
        advice = f"This corpus deserves a longer run: try --set train.minutes={minutes}"
        lines.append(labelled("", advice))
    return "\n".join(lines)


def _deserved_minutes(plan: Plan) -> int | None:
    if plan.epochs < 1:
        return 30
    return 10 if plan.epochs < HARMLESS_EPOCHS and not plan.pretrained else None


def _describe_start(run: Run) -> list[str]:
    if not (name := run.config.model.pretrained):
        return []
    before = run.pretrained_scores
    scored = f", which scores {describe_validation(before, run)}" if before else ""
    return [labelled("Pretrained", (phrases.path(Path(name)) if is_local(name) else name) + scored)]


def describe_validation(scores: Row | Manifest, run: Run) -> str:
    if run.config.data.format == "midi":
        return f"loss {scores.val_loss:.3f} per event"
    if scores.val_bits_per_byte is not None:
        return f"{scores.val_bits_per_byte:.3f} bits per byte"
    unknown = scores.val_unknown_rate
    return f"loss {scores.val_loss:.3f}" + ("" if unknown is None else f", {unknown:.1%} unknown")


def run_as_json(run: Run) -> dict[str, Any]:
    best, latest, scores = run.best, run.latest, run.best_scores
    before = run.pretrained_scores
    return {
        "run": str(run.path),
        "step": run.step,
        "steps": run.config.train.steps,
        "best": best and str(best),
        "latest": latest and str(latest),
        "val_loss": scores and scores.val_loss,
        "val_bits_per_byte": scores and scores.val_bits_per_byte,
        "val_unknown_rate": scores and scores.val_unknown_rate,
        "pretrained_val_bits_per_byte": before and before.val_bits_per_byte,
    }
