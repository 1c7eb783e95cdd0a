import re

from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_python_examples_run(config, capsys):
    examples = re.findall(
        r"(?s)```python\n(.*?)```", (ROOT / "docs/sampling.md").read_text("utf-8")
    )
    names = {}
    exec("\n".join(examples), names)
    assert names["run"].step == 30
    assert "\nthis is a" in capsys.readouterr().out


def test_links_lead_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text("utf-8"))
    ]
    assert len(links) > 7
    assert [link for link in links if not link.exists()] == []
