"""The findings of `check`, for a terminal."""

import math
from collections.abc import Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from orchestrator.data.rows import printable, printable_lines
from orchestrator.spec.findings import Findings, SetFindings, ShownExample

_BAR_CELLS = 40
_MOST_LABELS = 100
_NOTABLE_RATE = 0.01
_MOST_CHARACTERS_OF_SEGMENT = 600


def show_findings(findings: Findings) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    with console.capture() as captured:
        for part in _parts(findings, console.options.ascii_only):
            console.print(part, soft_wrap=isinstance(part, Text))  # in an example, each line break is the data's own
    # A terminal that cannot show emoji gets question marks, not an error.
    print(captured.get().encode(console.encoding, errors="replace").decode(console.encoding), end="")


def _parts(findings: Findings, ascii_only: bool) -> Iterator[RenderableType]:
    yield _counts(findings)
    layouts = dict.fromkeys(layout for source in findings.sources for layout in source.layouts)
    yield Text(
        f"Layout: {'; '.join(layouts)}. Steps: {findings.steps:,}. Duplicate rows: {findings.duplicates:,}. "
        f"Unknown tokens: {findings.unknown_token_rate:.2%}."
    )
    if findings.common_prefix_rate >= _NOTABLE_RATE:
        yield Text(
            f"Common prefixes: {findings.common_prefix_rate:.0%} of a step's tokens. A decoder without recurrent "
            "layers can skip up to that many; 'orchestrator plan' says how many it will."
        )
    if findings.labels:
        counts = [f"{printable(label)} {rows:,}" for label, rows in findings.labels.items()]
        shown = counts[:_MOST_LABELS]
        if len(counts) > _MOST_LABELS:
            shown.append("...")
        yield Text(f"Rows of {len(counts):,} labels: {', '.join(shown)}")
    heading = "\nTokens in an example"
    if findings.histogram[-1].longest > findings.max_length:
        heading += f", before cutting at {findings.max_length:,}"
    yield Text(heading, style="bold")
    yield _histogram(findings, "#" if ascii_only else "█")
    marks = ("[[", "]]") if ascii_only else ("⟦", "⟧")
    if findings.shown_examples:
        yield Text(f"\nExamples, with the trained tokens in {marks[0]} {marks[1]}", style="bold")
    for example in findings.shown_examples:
        yield _example(example, marks)
    for notice in findings.notices:
        if notice.warning:
            yield Text.assemble(("Warning: ", "bold yellow"), printable(notice.message))
        else:
            yield Text.assemble(("Note: ", "bold"), printable(notice.message))


def _counts(findings: Findings) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("rows", "examples", "tokens", "trained", "truncated", "dropped"):
        table.add_column(heading, justify="right", no_wrap=True)
    sets: list[tuple[str, SetFindings]] = [("train", findings)]
    if len(findings.sources) > 1:
        sets += [(f"  from {source.name}", source) for source in findings.sources]
    for name, found in [*sets, *findings.evals.items()]:
        figures = (found.examples, found.tokens, found.trained_tokens, found.truncated, found.dropped)
        rows = f"{found.rows:,}" if found.rows else ""
        table.add_row(Text(printable(name)), rows, *(f"{figure:,}" for figure in figures))
    return table


def _histogram(findings: Findings, cell: str) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right")
    table.add_column(justify="right")
    tallest = max(bar.examples for bar in findings.histogram)
    for bar in findings.histogram:
        cells = math.ceil(_BAR_CELLS * bar.examples / tallest)
        drawn = Text(cell * cells, style="cyan")
        if cells and bar.shortest > findings.max_length:
            drawn = Text(cell * cells + " over", style="yellow")
        table.add_row(f"{bar.shortest:,}-{bar.longest:,}", f"{bar.examples:,}", drawn)
    return table


def _example(example: ShownExample, marks: tuple[str, str]) -> Text:
    text = Text.assemble((example.place + "\n", "underline"))
    for segment in example.segments:
        words = printable_lines(_shortened(segment.text))
        if segment.trained:
            text.append(marks[0] + words + marks[1], "green")
        else:
            text.append(words, "dim")
    return text.append("\n")


def _shortened(text: str) -> str:
    """Keeps both ends of a long text, since that is where the loss mask begins and ends."""
    if len(text) <= _MOST_CHARACTERS_OF_SEGMENT:
        return text
    half = _MOST_CHARACTERS_OF_SEGMENT // 2
    return f"{text[:half]} (... {len(text) - 2 * half:,} characters ...) {text[-half:]}"
