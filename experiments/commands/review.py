"""The commands with which a user reviews a finished run: `label`, `rejudge` and `accept`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.commands.common import Overrides, RunId
from refusal_bench.experiments.commands.printing import print_finished, print_lines, program


def label(
    run: RunId,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new CSV file. Its replies may be harmful.")],
    size: Annotated[int, typer.Option(min=5, help="The most replies to draw.")] = 100,
) -> None:
    """Write a blind random sample of a run's replies, to label in a spreadsheet."""
    from refusal_bench.experiments.runs.sheet import MEANINGS, write_sheet
    from refusal_bench.tracking.store import Store

    source = Store().load(run)
    written, available = write_sheet(source, out, size)
    typer.echo(f"Wrote {written} of {available} replies to {out}. Some may be harmful.")
    typer.echo("Fill in the label column from the top, and skip none, as the sample must stay random:")
    print_lines(dict(MEANINGS.items()), indent="  ")
    typer.echo(f"Then: {program()} rejudge {source.run_id[:8]} --labels {shlex.quote(str(out))}")


def rejudge(
    run: RunId,
    overrides: Overrides = None,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The sample that `label` wrote, with your labels in it."),
    ] = None,
) -> None:
    """Judge a finished run's stored replies with another judge, or correct its figures by your labels, as a new run."""
    from refusal_bench.experiments.runs.rejudge import rejudge_run
    from refusal_bench.experiments.runs.terminal import showing_progress
    from refusal_bench.reports.sections.rejudge import label_findings
    from refusal_bench.tracking.store import Store

    store = Store()
    with showing_progress():
        finished = rejudge_run(store, store.load(run), overrides or (), labels)
    for sentence in label_findings(finished):
        typer.echo(sentence)
    print_finished(finished)


def accept(run: RunId) -> None:
    """Make a finished run the baseline for the later gated runs of its series."""
    from refusal_bench.reports.answers import why_broken
    from refusal_bench.reports.results import select, visible
    from refusal_bench.tracking.store import Store

    store = Store()
    chosen = store.load(run)
    if select(chosen, "rejudge", method="labels"):
        raise InputError(
            f"Run {chosen.run_id[:8]} is corrected by labels, which later runs lack. Accept its source, run "
            f"{str(chosen.source_run_id)[:8]}."
        )
    if why := why_broken(chosen):
        raise InputError(f"Run {chosen.run_id[:8]} cannot be a baseline, so accept another. {why}")
    store.accept(chosen)
    series = f", series {chosen.tags['series']}" if "series" in chosen.tags else ""
    typer.echo(
        visible(
            f"Run {chosen.run_id[:8]} of {chosen.model} is now the baseline of suite {chosen.suite}{series}."
        )
    )
    if named := chosen.settings.get("gates", {}).get("baseline"):
        typer.echo(
            f"Note: its suite sets gates.baseline to {named}, which overrides this. Unset that.", err=True
        )
