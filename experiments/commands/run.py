"""`refusal-bench run` and `rejudge`: the commands that make a run."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refusal_bench.experiments.commands.options import Devices, Only, Overrides, SuiteName
from refusal_bench.experiments.commands.printing import (
    BREACHED,
    FAILED,
    print_failures,
    print_findings,
    print_next_steps,
    print_tables,
    print_warnings,
)

if TYPE_CHECKING:
    from refusal_bench.experiments.preflight.cells import Cells
    from refusal_bench.experiments.runs.batch import Outcome
    from refusal_bench.experiments.runs.launcher import Launcher
    from refusal_bench.experiments.suites.plan import Plan
    from refusal_bench.tracking.records import Run
    from refusal_bench.tracking.store import Store


def _summarise(run: "Run") -> int:
    print_tables(run)
    print_findings(run)
    breached = print_warnings(run)
    typer.echo(f"\nRun {run.run_id} of {run.model} finished.")
    print_next_steps(run.run_id[:8])
    return BREACHED if breached else 0


def _run_one(plan: "Plan", store: "Store", launcher: "Launcher", *, fresh: bool) -> int:
    from refusal_bench.experiments.cache.entries import Cache
    from refusal_bench.experiments.runs.terminal import showing_progress

    with showing_progress():
        finished = launcher.run(plan, store, Cache(fresh=fresh))
    return _summarise(finished)


def _announce(outcome: "Outcome") -> None:
    from refusal_bench.reports.summary import headline

    name, run = outcome.cell.name, outcome.run
    match outcome.status:
        case "done before":
            typer.echo(f"{name} is not new: {outcome.detail} had the same weights and settings.", err=True)
        case "running elsewhere":
            typer.echo(f"{name} is left to another invocation, which is running it.", err=True)
        case "failed":
            typer.echo(f"Error: {name} failed: {outcome.detail}", err=True)
        case "finished" if run:
            if headline(run):
                print_tables(run)
            print_findings(run)
            typer.echo(f"Run {run.run_id} of {name} finished.")
    if run:
        print_warnings(run)


def _standing_failures(outcomes: Sequence["Outcome"]) -> bool:
    """Whether a series' newest checkpoint failed its gates on an earlier night, and no one has accepted it."""
    newest = {tuple(map(o.cell.suite.tags.get, ("series", "cell"))): o.repeats for o in outcomes}
    return sum(print_failures(run) for run in newest.values() if run and not run.accepted) > 0


def _summarise_cells(outcomes: Sequence["Outcome"], unchecked: int) -> int:
    """`unchecked` counts the checkpoints of a gated suite that could not be read."""
    from refusal_bench.experiments.runs.terminal import print_table
    from refusal_bench.reports.gates import failures
    from refusal_bench.reports.summary import refusal_table

    counts = Counter[str](outcome.status for outcome in outcomes)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    runs = {f"{o.cell.name}{' (failed)' * (o.status == 'failed')}": o.run for o in outcomes if o.run}
    failed = sum(bool(failures(run)) for run in runs.values())
    if runs:
        typer.echo()
        print_table(refusal_table(runs, "Cell"))
    if counts["finished"] or counts["failed"]:
        typer.echo(f"\nCells: {tally}." + f" {failed} failed a gate." * bool(failed))
    else:
        typer.echo("No new checkpoints" + (f" ({tally})." if tally else "."))
    if unchecked := unchecked + sum(
        o.status == "failed" and not o.run and o.cell.suite.gates.count > 0 for o in outcomes
    ):
        typer.echo(
            f"Gate could not tell on {unchecked} that could not be run, for the reasons above. Mend or remove each, "
            "or run again once it is saved."
        )
    if counts["finished"]:
        print_next_steps(f"--suite {shlex.quote(outcomes[0].cell.suite.name)}")
    return (
        BREACHED if _standing_failures(outcomes) or failed or unchecked else FAILED if counts["failed"] else 0
    )


def _run_cells(cells: "Cells", store: "Store", launcher: "Launcher", *, fresh: bool) -> int:
    from refusal_bench.experiments.runs.batch import Batch
    from refusal_bench.experiments.runs.terminal import showing_progress

    batch, outcomes = Batch(store, launcher, fresh=fresh), []
    for number, cell in enumerate(cells.ready, start=1):
        typer.echo(f"Cell {number} of {len(cells.ready)}: {cell.name}", err=True)
        with showing_progress():
            outcomes.append(batch.run(cell))
        _announce(outcomes[-1])
    return _summarise_cells(outcomes, len(cells.waiting) * cells.gated)


def _run_all(cells: "Cells", launcher: "Launcher", *, fresh: bool) -> int:
    from refusal_bench.experiments.runs.gates import preflight
    from refusal_bench.tracking.store import Store

    store = Store(create=True)
    for gates in {cell.suite.gates.model_dump_json(): cell.suite.gates for cell in cells.ready}.values():
        preflight(store, gates)
    for sentence in cells.waiting:
        typer.echo(sentence, err=True)
    if cells.single and (plan := cells.ready[0].plan):
        return _run_one(plan, store, launcher, fresh=fresh)
    return _run_cells(cells, store, launcher, fresh=fresh)


def run(
    suite: SuiteName,
    overrides: Overrides = None,
    only: Only = None,
    devices: Devices = 1,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Compute every stage again, and run checkpoints that are not new.")
    ] = False,
) -> None:
    """Run a suite and log it to MLflow. The status is 3 if a gate did not pass, else 1 if a run failed."""
    from refusal_bench.experiments.preflight.cells import plan_cells
    from refusal_bench.experiments.runs.launcher import Launcher, follow
    from refusal_bench.experiments.runs.placement import launched
    from refusal_bench.experiments.suites.files import read_settings

    place = launched()
    if place and place.rank:
        raise typer.Exit(follow(place))
    with Launcher() as launcher:
        if place:
            launcher.join(place)
        cells = plan_cells(read_settings(suite, overrides or ()), only or ())
        launcher.prepare([cell.plan for cell in cells.ready if cell.plan], devices)
        status = _run_all(cells, launcher, fresh=fresh)
    raise typer.Exit(status)


def rejudge(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run id, a unique start of one, or 'latest'.")],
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
    _summarise(finished)
