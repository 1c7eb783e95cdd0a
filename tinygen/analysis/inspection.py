"""Everything that a report says of one run. It only reads, so training may go on meanwhile."""

from dataclasses import dataclass

from tinygen import phrases
from tinygen.analysis.attention import Attention, attention_to
from tinygen.analysis.compression import Compressed, compress, compress_primed
from tinygen.analysis.copying import Copied, TrainingText, total_share
from tinygen.analysis.surprise import Surprise, surprises
from tinygen.analysis.verdict import Standing, Verdict, judge
from tinygen.config.schema import Device, Sampling
from tinygen.corpus.tokenizer import Tokenizer
from tinygen.corpus.tokens import Tokens
from tinygen.inference.checks import Finding, check
from tinygen.inference.text_model import Sample, TextModel
from tinygen.model.devices import precisions_to_check
from tinygen.storage.metrics import Row
from tinygen.storage.model_folder import SAMPLE_TOKENS
from tinygen.storage.run import Run

HELD_OUT_TOKENS = 2000
SURPRISE_TOKENS = 500
ATTENTION_TOKENS = 20
TEXT_SAMPLES, RECORD_SAMPLES = 8, 64
MUSIC_TOKENS = 1000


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
    rows: list[Row]
    epochs: float
    verdict: Verdict
    inside: Inside | None  # None before the first checkpoint


def inspect(run: Run, device: Device) -> Inspection:
    corpus, rows = run.sound_corpus(), [*run.metrics]
    epochs = sum(row.tokens for row in rows) / len(corpus.train.ids)
    before, latest = run.pretrained_scores, next((c.manifest for c in run.checkpoints()), None)
    scores = {row.step: row.val_loss for row in rows if row.val_loss is not None}
    standing = Standing(
        phrases.argument(run.path),
        step=rows[-1].step if rows else 0,
        steps=run.config.train.steps or 0,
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
    count = RECORD_SAMPLES if tokenizer.records and not tokenizer.music else TEXT_SAMPLES
    sampling = Sampling(seed=0, max_tokens=MUSIC_TOKENS if tokenizer.music else SAMPLE_TOKENS)
    samples = [*model.samples([""] * count, sampling)]
    text, training_text = corpus.val or corpus.train, TrainingText(corpus)
    opening = text.ids[int(not text.records) : text.bounds[1]]  # with a record's start
    length = min(ATTENTION_TOKENS, model.decoder.shape.seq_len)
    return Inside(
        model,
        check(model.decoder, text, precisions_to_check(run.config.train.precision, device)),
        samples,
        training_text.find(samples),
        total_share(training_text.find(_as_samples(text, tokenizer))) if corpus.val else 0,
        surprises(model, corpus.val, SURPRISE_TOKENS) if corpus.val else [],
        attention_to(model, opening[:length].tolist() or [tokenizer.separator]),
        compress_primed(text, corpus) or compress(text, tokenizer) if corpus.val else None,
    )


def _as_samples(val: Tokens, tokenizer: Tokenizer) -> list[Sample]:
    """Formulaic text repeats itself, and so would a model of it that had memorised nothing."""
    documents = map(val.document, range(min(RECORD_SAMPLES, val.documents)))
    texts = (tokenizer.decode(ids[:HELD_OUT_TOKENS].tolist()) for ids in documents)
    return [Sample("", text, "end") for text in texts]
