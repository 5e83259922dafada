"""Filling the page's template. Jinja escapes all that comes from a run."""

from collections.abc import Sequence
from functools import cache
from importlib import resources

import jinja2

from orchestrator.report.page.runs import RunView, runs_in
from orchestrator.storage.location import Location
from orchestrator.storage.run import Run
from orchestrator.storage.sweep import Sweep

# Every report begins with this policy, which lets the page load nothing.
_CONTENT_POLICY = b"default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


def is_report(file: Location) -> bool:
    if not file.is_file():
        return False
    with file.open() as stream:
        return _CONTENT_POLICY in stream.read(1024)


def render(targets: Sequence[Run | Sweep]) -> bytes:
    from plotly.offline import get_plotlyjs

    from orchestrator.report.page.charts import charts, confusion_matrix

    runs, notes = runs_in(targets)
    rows = [dict(run.figures()) | differences for run, differences in zip(runs, _differences(runs), strict=True)]
    page = _template().render(
        runs=runs,
        notes=notes,
        rows=rows,
        columns=list(dict.fromkeys(column for row in rows for column in row)),
        charts=list(charts(runs)),
        confusion_matrix=confusion_matrix,
        plotly=get_plotlyjs(),
    )
    return page.encode(errors="replace")


def _differences(runs: Sequence[RunView]) -> list[dict[str, str]]:
    """Returns, for each run, its values of the job keys in which the runs differ."""
    if len(runs) == 1:
        return [{}]
    settings = [run.settings for run in runs]
    keys = dict.fromkeys(key for each in settings for key in each if not key.startswith("output."))
    differing = [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]
    return [{key: str(each.get(key, "")) for key in differing} for each in settings]


@cache
def _template() -> jinja2.Template:
    text = resources.files(__package__).joinpath("template.html").read_text("utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(text)
