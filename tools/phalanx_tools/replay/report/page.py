"""Fills the templates with what the other modules work out."""

from importlib import resources

import jinja2
from markupsafe import Markup

from phalanx_scheduler.simulator.results import LOSSES, Study
from phalanx_tools.output import count, plain
from phalanx_tools.replay.report import plots, series
from phalanx_tools.replay.report.headline import headline
from phalanx_tools.replay.report.losses import losses
from phalanx_tools.replay.report.timeline import timelines
from phalanx_tools.replay.report.waits import by_size, distribution
from phalanx_tools.replay.verdict import verdict


def render(study: Study) -> str:
    """Returns the page, which must be written as UTF-8."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(count=count, series=series, GRID=plots.GRID, LOSSES=LOSSES)
    results = study.results
    return templates.get_template("page.html").render(
        stylesheet=Markup(resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")),
        study=study,
        results=results,
        jobs=max((result.jobs for result in results), default=0),
        labels_leave_something_out=any(series.label(result) != result.policy for result in results),
        verdict=verdict(study),
        headline=headline(results),
        losses=losses(results),
        distribution=distribution(results),
        by_size=by_size(results),
        timelines=timelines(study),
    )


def _printable(value: object) -> object:
    """Spells out control characters, and the bytes of a file's name that UTF-8 could not write."""
    if isinstance(value, Markup):
        return value
    return plain(str(value)).encode(errors="backslashreplace").decode()
