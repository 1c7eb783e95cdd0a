"""One HTML page about some runs. It has no scripts and fetches nothing."""

import base64
import io
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from tinygen import phrases
from tinygen.analysis import curves
from tinygen.analysis.attention_picture import every_head
from tinygen.analysis.copying import describe_copying
from tinygen.analysis.inspection import Inspection
from tinygen.analysis.lettering import lettered_by_the_browser
from tinygen.analysis.piano_roll import piano_roll
from tinygen.config.loading import settings_of
from tinygen.corpus.events import to_notes


@lettered_by_the_browser()
def report_page(inspections: Sequence[Inspection]) -> str:
    environment = Environment(
        loader=PackageLoader("tinygen.analysis", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_inert,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"address": _address, "setting": phrases.setting}
    colours = [colour for _, colour in zip(inspections, cycle(curves.COLOURS))]
    histories = [
        curves.History(each.rows, colour, each.run.pretrained_scores)
        for each, colour in zip(inspections, colours, strict=True)
    ]
    settings = [settings_of(each.run.config) for each in inspections]
    return environment.get_template("report.html").render(
        runs=[*zip(inspections, colours, settings, strict=True)],
        differing=[key for key in settings[0] if any(s[key] != settings[0][key] for s in settings)],
        same_held_out=len({_held_out_identity(each) for each in inspections}) == 1,
        loss_curves=curves.loss_curves(histories),
        speed_curves=curves.speed_curves(histories),
        every_head=every_head,
        piano_roll=lambda events: piano_roll(to_notes(events).notes),
        describe_copying=describe_copying,
        phrases=phrases,
    )


def _inert(value: Any) -> Any:
    """Keeps the type, which tells Jinja whether a string is escaped yet."""
    return type(value)(phrases.inert(value)) if isinstance(value, str) else value


def _held_out_identity(inspection: Inspection) -> tuple[Any, ...]:
    summary = inspection.run.corpus.summary
    return summary.fingerprint, summary.val_bytes


def _address(figure: Figure, kind: str = "svg") -> str:
    """The picture itself, as an image's source."""
    data = io.BytesIO()
    figure.savefig(data, format=kind, dpi=130)
    media_type = "image/svg+xml" if kind == "svg" else f"image/{kind}"
    return f"data:{media_type};base64,{base64.b64encode(data.getvalue()).decode()}"
