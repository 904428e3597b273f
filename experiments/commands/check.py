"""The `check` command, which prints a suite's plan and runs nothing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

from refusal_bench.experiments.commands.common import Only, Overrides, SuiteName
from refusal_bench.experiments.commands.printing import print_lines

if TYPE_CHECKING:
    from refusal_bench.experiments.preflight.cells import Cells
    from refusal_bench.experiments.preflight.summary import RunSummary


def print_plan(cells: "Cells", summaries: Sequence["RunSummary | None"]) -> None:
    """Print what all cells have in common, then what differs in each, then what is left to do."""
    from refusal_bench.reports.warnings import words

    usable = [summary for summary in summaries if summary]
    shared = {
        heading: text
        for summary in usable[:1]
        for heading, text in summary.lines.items()
        if all(other.lines.get(heading) == text for other in usable)
    }
    print_lines(shared)
    if not cells.single:
        for number, (cell, summary) in enumerate(zip(cells.ready, summaries, strict=True), start=1):
            typer.echo(f"Cell {number} of {len(cells.ready)}: {cell.name}")
            lines = summary.lines if summary else {"Will fail": cell.problem}
            print_lines({heading: lines[heading] for heading in lines if heading not in shared}, indent="  ")
    if steps := [step for summary in usable for step in summary.to_do]:
        print_lines({"To do": "\n".join(dict.fromkeys(steps))})
    warnings = [words(note) for cell in cells.ready if cell.plan for note in cell.plan.warnings]
    for sentence in dict.fromkeys([*warnings, *cells.waiting]):
        typer.echo(sentence)


def check(suite: SuiteName, overrides: Overrides = None, only: Only = None) -> None:
    """Validate a suite, and print its plan, downloads, time and memory. Fetches no weights or data."""
    from refusal_bench.experiments.preflight.summary import summarise
    from refusal_bench.experiments.suites.files import read_settings

    print_plan(*summarise(read_settings(suite, overrides or ()), only or (), fetch=False))
