"""One HTML page about some runs. It has no scripts and fetches nothing."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from torch.nn import functional as F

from tinygen import formatting
from tinygen.analysis import plots
from tinygen.analysis.attention import Attention, attention_to
from tinygen.analysis.copying import Copied, CopyFinder, describe_copying, total_share
from tinygen.analysis.verdict import Standing, Verdict, judge
from tinygen.config.load import settings_of
from tinygen.config.schema import Device, Sampling
from tinygen.data.batches import scoring_batches
from tinygen.data.kinds import MUSIC, RECORDS
from tinygen.data.tokenizer import TextStream, Tokenizer
from tinygen.data.tokens import Tokens
from tinygen.hf.folder import DEFAULT_MAX_TOKENS
from tinygen.inference.check import Finding, check
from tinygen.inference.scoring import Compressed, compress, compress_primed, tensors_of
from tinygen.inference.text_model import Sample, TextModel
from tinygen.model.devices import precisions_to_check
from tinygen.music.events import to_notes
from tinygen.music.piano_roll import piano_roll
from tinygen.runs.metrics import StepMetrics
from tinygen.runs.run import Run

RECORD_END = "⏎\n"
HELD_OUT_TOKENS = 2000
SURPRISE_TOKENS = 500
ATTENTION_TOKENS = 20
TEXT_SAMPLES, RECORD_SAMPLES = 8, 64
MUSIC_TOKENS = 1000


class Surprise(NamedTuple):
    text: str  # a token, or the few that make up a character
    bits: float


@dataclass(frozen=True)
class Inside:
    """What the best checkpoint shows."""

    model: TextModel
    findings: list[Finding]
    samples: list[Sample]
    copied: list[Copied]
    natural_share: float  # of the held-out text that is in the training text too
    surprises: list[Surprise]
    attention: Attention
    bzip2: Compressed | None


@dataclass(frozen=True)
class Inspection:
    run: Run
    rows: list[StepMetrics]
    epochs: float
    verdict: Verdict
    inside: Inside | None  # None before the first checkpoint


def inspect(run: Run, device: Device) -> Inspection:
    """Everything that a report says of one run. It only reads, so training may go on meanwhile."""
    corpus, rows = run.intact_corpus(), [*run.metrics]
    epochs = sum(row.tokens for row in rows) / len(corpus.train.ids)
    before, latest = run.pretrained_scores, next((c.manifest for c in run.checkpoints()), None)
    scores = {row.step: row.val_loss for row in rows if row.val_loss is not None}
    standing = Standing(
        formatting.argument(run.path),
        step=rows[-1].step if rows else 0,
        steps=run.config.train.steps,
        epochs=epochs,
        scores=scores if corpus.val else None,
        schedule_start=latest.next_schedule_start if latest else 0,
        pretrained_score=before.val_loss if before else None,
        diverged_at=run.info.diverged_at,
    )
    inside = _look_inside(run, device) if run.best else None
    if inside:
        failed = next((finding.evidence for finding in inside.findings if not finding.passed), "")
        standing = standing._replace(
            copied_share=total_share(inside.copied),
            natural_share=inside.natural_share,
            failed_check=failed,
        )
    return Inspection(run, rows, epochs, judge(standing), inside)


def _look_inside(run: Run, device: Device) -> Inside:
    model = TextModel.load(run, device)
    corpus, tokenizer = run.corpus, model.tokenizer
    count = RECORD_SAMPLES if model.kind is RECORDS else TEXT_SAMPLES
    sampling = Sampling(
        seed=0, max_tokens=MUSIC_TOKENS if model.kind is MUSIC else DEFAULT_MAX_TOKENS
    )
    samples = [*model.samples([""] * count, sampling)]
    text, finder = corpus.val or corpus.train, CopyFinder(corpus, with_held_out=False)
    opening = text.ids[int(not text.is_records) : text.bounds[1]]  # with a record's start
    length = min(ATTENTION_TOKENS, model.decoder.spec.seq_len)
    return Inside(
        model,
        check(model.decoder, text, precisions_to_check(run.config.train.precision, device)),
        samples,
        finder.find(samples),
        total_share(finder.find(_as_samples(text, tokenizer))) if corpus.val else 0,
        surprises(model, corpus.val, SURPRISE_TOKENS) if corpus.val else [],
        attention_to(model, opening[:length].tolist() or [tokenizer.separator]),
        compress_primed(text, corpus) or compress(text, tokenizer) if corpus.val else None,
    )


def _as_samples(val: Tokens, tokenizer: Tokenizer) -> list[Sample]:
    """Formulaic text repeats itself, and so would a model of it that had memorised nothing."""
    documents = map(val.document, range(min(RECORD_SAMPLES, val.documents)))
    texts = (tokenizer.decode(ids[:HELD_OUT_TOKENS].tolist()) for ids in documents)
    return [Sample("", text, "end") for text in texts]


@torch.inference_mode()
def surprises(model: TextModel, tokens: Tokens, count: int) -> list[Surprise]:
    """Of the first `count` tokens, scored just as `eval` scores them."""
    decoder, scored = model.decoder, list[tuple[int, float]]()
    for batch in scoring_batches(tokens, decoder.spec.seq_len, batch_size=1):
        ids, segments, loss_mask = tensors_of(batch, decoder.device)
        logits, targets = decoder(ids[:, :-1], segments)[loss_mask], ids[:, 1:][loss_mask]
        nats = F.cross_entropy(logits, targets, reduction="none")
        scored += zip(targets.tolist(), nats.tolist(), strict=True)
        if len(scored) >= count:
            break

    found, stream, bits = [], TextStream(model.tokenizer), 0.0
    for token, loss in scored[:count]:
        bits += loss / math.log(2)
        if text := RECORD_END if token == model.tokenizer.separator else stream.add(token):
            found.append(Surprise(text, bits))
            bits = 0.0
    return found


@plots.lettered_by_the_browser()
def report_page(inspections: Sequence[Inspection]) -> str:
    environment = Environment(
        loader=PackageLoader("tinygen.analysis", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"address": _address, "setting": formatting.setting}
    colours = [colour for _, colour in zip(inspections, cycle(plots.COLOURS))]
    histories = [
        plots.History(each.rows, colour, each.run.pretrained_scores)
        for each, colour in zip(inspections, colours, strict=True)
    ]
    settings = [settings_of(each.run.config) for each in inspections]
    return environment.get_template("report.html").render(
        runs=[*zip(inspections, colours, settings, strict=True)],
        differing=[key for key in settings[0] if any(s[key] != settings[0][key] for s in settings)],
        same_held_out=len({_held_out_identity(each) for each in inspections}) == 1,
        loss_curves=plots.loss_curves(histories),
        speed_curves=plots.speed_curves(histories),
        every_head=plots.every_head,
        piano_roll=lambda events: piano_roll(to_notes(events).notes),
        describe_copying=describe_copying,
        formatting=formatting,
    )


def _printable(value: Any) -> Any:
    """Keeps the type, which tells Jinja whether a string is escaped yet."""
    return type(value)(formatting.printable(value)) if isinstance(value, str) else value


def _held_out_identity(inspection: Inspection) -> tuple[Any, ...]:
    summary = inspection.run.corpus.summary
    return summary.fingerprint, summary.val_bytes


def _address(figure: Figure, kind: str = "svg") -> str:
    """The picture itself, as an image's source."""
    data = io.BytesIO()
    figure.savefig(data, format=kind, dpi=130)
    media_type = "image/svg+xml" if kind == "svg" else f"image/{kind}"
    return f"data:{media_type};base64,{base64.b64encode(data.getvalue()).decode()}"
