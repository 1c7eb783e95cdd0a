import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import TINY, contents, corpus_of, documents, prose

import tinygen
from tinygen.analysis import plots
from tinygen.analysis.report import surprises
from tinygen.analysis.verdict import Standing, judge
from tinygen.runs.metrics import StepMetrics

pytestmark = pytest.mark.slow

HOSTILE = (
    '</div><script>alert(1)</script><img src=x onerror="alert(2)"> $x$ {{ 7 * 7 }} 聪明🙂\x1b[31m'
)
# A frame's page keeps its own policy, under which a script of its own could not have run.
PROBE = """<iframe src="report.html" width="1000" onload="
    const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    document.body.textContent = JSON.stringify({
        headings: all('h2, h3').map(heading => heading.innerText),
        drawn: all('img').map(image => image.naturalWidth > 0),
        active: all('script, [onerror], [href], [src]:not([src^=data])').length,
        shaded: page.querySelector('.shaded').textContent,
        shades: new Set(all('.shaded span').map(span => getComputedStyle(span).background)).size,
        overflows: page.documentElement.scrollWidth > 1000,
    })"></iframe>"""


def rows_with(*losses):
    scored = enumerate(losses, start=1)
    return [
        StepMetrics(step=25 * n, loss=1, lr=1, tokens=1, seconds=1, val_loss=loss)
        for n, loss in scored
    ]


@pytest.mark.parametrize(
    ("losses", "standing", "headline", "advice"),
    [
        ((4, 3, 2.5, 2.2), {}, "Still improving", "--set train.steps=200"),
        ((4, 3, 2.5), {}, "Still improving", "Let it finish"),
        ((4, 3, 2.5, 2.2), {"epochs": 60}, "Still improving", "more text"),
        ((4, 3, 3, 2.999), {}, "Levelling off", "More steps would add little"),
        ((4, 3, 3.2, 3.5), {}, "Overfitting", "lowest at step 50"),
        ((4, 3, 3.2, 3.5), {"epochs": 0.5}, "Getting worse", "train.lr"),
        ((4, 3, 3.2, 3.3, 3.5), {"steps": 200}, "Overfitting", "More text"),
        ((4, 3, 3.2), {}, "Levelling off", "Let it finish"),
        ((4, 3, 3.5, 3.6, 3.6), {"steps": 200, "schedule_start": 75}, "Levelling off", "finish"),
        ((4, 3, 3.5, 3.3, 3.2), {"steps": 200, "schedule_start": 50}, "Still improving", "finish"),
        ((4, 3, 2.5, 2.2), {"pretrained_score": 2}, "Worse than before fine-tuning", "10.0% above"),
        ((4,), {"pretrained_score": 5}, "Still improving", "from step 0"),
        ((4,), {}, "Too early to say", "resume"),
        ((4,), {"scores": None}, "Unmeasured", "data.val_source"),
        ((4, 3), {"copied_share": 0.9}, "Memorising", "--novel"),
        ((4, 3), {"copied_share": 0.9, "natural_share": 0.8}, "Still improving", ""),
        ((4, 3), {"failed_check": "layer 1 sees"}, "Do not trust these scores", "layer 1 sees"),
    ],
)
def test_verdicts(losses, standing, headline, advice):
    scores = {row.step: row.val_loss for row in rows_with(*losses)}
    verdict = judge(Standing("run", max(scores), 100, 3, scores)._replace(**standing))
    assert verdict.headline == headline
    assert advice in " ".join([verdict.reason, verdict.advice, verdict.command])


def test_a_run_that_diverged_is_said_to_have_until_it_resumes(config, cli):
    cli("train", config, "--set=train.muon_lr=1000", code=1)
    assert "Diverged" in cli("report").out
    tinygen.resume(None, {"train.muon_lr": 0.02})
    assert "Diverged" not in cli("report").out


def test_a_fine_tuning_that_did_harm_is_said_to_have(text_run, config, cli):
    settings = {"model.pretrained": text_run.path, "train.lr": 0.1, "train.steps": 6}
    tinygen.train("book.txt", settings)
    assert "Worse than before fine-tuning" in cli("report").out


def test_the_best_step_is_marked():
    [axes] = plots.loss_curves([plots.History(rows_with(4, 3, 3.5), "red")]).axes
    [star] = [line for line in axes.lines if line.get_marker() == "*"]
    assert star.get_xydata().tolist() == [[50, 3]]


@pytest.mark.parametrize("kind", ["text_run", "records_run"])
def test_the_surprises_spell_the_held_out_text_and_add_up_to_its_score(kind, request):
    run = request.getfixturevalue(kind)
    found = surprises(tinygen.load(run), run.corpus.val, 10**6)
    assert "".join(text for text, _ in found).split("⏎\n")[0] == documents(run.corpus, "val")[0]
    bits = sum(bits for _, bits in found)
    assert bits / run.corpus.val.scored_bytes == pytest.approx(run.val_bits_per_byte, rel=1e-4)


@pytest.mark.chromium
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_in_a_browser_it_is_whole_and_the_corpus_stays_text(cli, folder):
    Path("a.txt").write_text(prose(200).replace("\n\n", f" {HOSTILE}\n"), encoding="utf-8")
    tinygen.train("a.txt", TINY | {"train.steps": 60}, out="<b>run")
    [verdict] = json.loads(cli("report", "<b>run", "--json").out)["verdicts"]
    Path("probe.html").write_text(PROBE)
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --dump-dom"
    command = ["chromium", *flags.split(), "--allow-file-access-from-files"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={folder}/profile"]
    done = subprocess.run(
        [*command, (folder / "probe.html").as_uri()], capture_output=True, timeout=120
    )
    page = json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout.decode())[1]))

    assert page["headings"][0] == verdict["headline"]
    for section in ("writing changed", "Copying", "surprised", "each head", "The check"):
        assert any(section in heading for heading in page["headings"])
    assert page["drawn"] == [True] * 3
    assert (page["active"], page["overflows"]) == (0, False)
    assert HOSTILE.replace("\x1b", "\\x1b") in page["shaded"]
    assert page["shades"] > 10


def test_several_runs_are_compared(text_run, word_run, music_run, cli):
    result = json.loads(cli("report", text_run.path, word_run.path, "--json").out)
    assert len(result["verdicts"]) == 2
    page = Path("report.html").read_text("utf-8")
    table = re.search('(?s)id="differences".*?</table>', page)[0]
    assert "<th>tokenizer.kind</th><td>bpe</td><td>word</td>" in table
    assert "model.width" not in table
    cli("report", music_run.path, text_run.path)
    page = Path("report.html").read_text("utf-8")
    assert "A piano roll" in page
    assert "hold out different text" in page


def test_a_run_in_progress_is_read_and_left_alone(config, cli):
    run = tinygen.train(config, stop_at=5)
    with run.metrics.path.open("a") as metrics:
        metrics.write('{"step": 6, "lo')
    with run.lock():
        before = contents(run.path)
        assert "Too early to say" in cli("report").out
        assert contents(run.path) == before
    shutil.rmtree(run.latest)
    run.metrics.path.unlink()
    cli("report")
    assert "none has been saved yet" in Path("report.html").read_text("utf-8")


def test_only_a_report_is_replaced_and_none_is_ever_training_text(text_run, cli):
    Path("mine.html").write_text(prose(50))
    assert "already exists" in cli("report", text_run.path, "--out=mine.html", code=2).err
    cli("report", text_run.path)
    assert corpus_of(".").summary.documents == 1
    shutil.copytree(text_run.best, "alone")
    assert "alone is not a run" in cli("report", "alone", code=2).err
