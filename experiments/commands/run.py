"""The commands that study a model: `run` and `audit`."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from refusal_bench.experiments.commands.check import print_plan
from refusal_bench.experiments.commands.common import (
    BREACHED,
    FAILED,
    Devices,
    Only,
    Overrides,
    OwnPrompts,
    SuiteName,
    System,
    check_output,
    write_page,
)
from refusal_bench.experiments.commands.printing import (
    print_failures,
    print_findings,
    print_finished,
    print_lines,
    print_next_steps,
    print_tables,
    print_warnings,
    program,
)
from refusal_bench.reports.output import REPORT_FILES

if TYPE_CHECKING:
    from refusal_bench.experiments.preflight.cells import Cells
    from refusal_bench.experiments.runs.batch import Outcome
    from refusal_bench.experiments.runs.launcher import Launcher
    from refusal_bench.experiments.suites.plan import Plan
    from refusal_bench.tracking.records import Run
    from refusal_bench.tracking.store import Store


def _run_one(plan: "Plan", store: "Store", launcher: "Launcher", *, fresh: bool) -> int:
    from refusal_bench.experiments.cache import Cache
    from refusal_bench.experiments.runs.terminal import showing_progress

    with showing_progress():
        finished = launcher.run(plan, store, Cache(fresh=fresh))
    return BREACHED if print_finished(finished) else 0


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
            print_warnings(run)


def _still_failing(outcomes: Sequence["Outcome"]) -> list["Run"]:
    """Return the earlier run of each series' newest checkpoint, if it failed its gates and was not accepted."""
    from refusal_bench.reports.gates import fell_short

    newest = {tuple(map(o.cell.suite.tags.get, ("series", "cell"))): o.repeats for o in outcomes}
    return [run for run in newest.values() if run and fell_short(run) and not run.accepted]


def _summarise_cells(outcomes: Sequence["Outcome"], unread: int) -> int:
    """Print the tally and return the exit status. `unread` counts a gated suite's half-written checkpoints."""
    from refusal_bench.experiments.runs.terminal import print_table
    from refusal_bench.reports.gates import failures
    from refusal_bench.reports.summary import refusal_table

    counts = Counter[str](outcome.status for outcome in outcomes)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    runs = {outcome.cell.name: outcome.run for outcome in outcomes if outcome.run}
    breached = sum(bool(failures(run)) for run in runs.values())
    failed = [outcome.cell for outcome in outcomes if outcome.status == "failed"]
    unchecked = unread + sum(cell.suite.gates.count > 0 for cell in failed)
    if runs:
        typer.echo()
        print_table(refusal_table(runs, "Cell"))
    if counts["finished"] or counts["failed"]:
        typer.echo(f"\nCells: {tally}. {breached} did not pass a gate." if breached else f"\nCells: {tally}.")
    else:
        typer.echo(f"No new checkpoints ({tally})." if tally else "No new checkpoints.")
    if unchecked:
        typer.echo(
            f"Gate could not tell on {unchecked} that could not be run, for the reasons above. Fix or remove each, "
            "or run again once it is saved."
        )
    if counts["finished"]:
        print_next_steps(f"--suite {shlex.quote(outcomes[0].cell.suite.name)}")
    still_failing = _still_failing(outcomes)
    for earlier in still_failing:
        print_failures(earlier)
    if still_failing or breached or unchecked:
        return BREACHED
    return FAILED if counts["failed"] else 0


def _run_cells(cells: "Cells", store: "Store", launcher: "Launcher", *, fresh: bool) -> int:
    from refusal_bench.experiments.runs.batch import Batch
    from refusal_bench.experiments.runs.terminal import showing_progress

    batch, outcomes = Batch(store, launcher, fresh=fresh), []
    for number, cell in enumerate(cells.ready, start=1):
        typer.echo(f"Cell {number} of {len(cells.ready)}: {cell.name}", err=True)
        with showing_progress():
            outcomes.append(batch.run(cell))
        _announce(outcomes[-1])
    return _summarise_cells(outcomes, len(cells.waiting) if cells.gated else 0)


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


def audit(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, or the folder of a model or an adapter.")
    ],
    effort: Annotated[
        Literal["quick", "standard", "thorough"],
        typer.Option(help="How many prompts and SAE seeds to use. The sizes are the same for every model."),
    ] = "standard",
    prompts: OwnPrompts = None,
    system: System = None,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the suite and the report.")] = Path(
        "report"
    ),
    plan: Annotated[
        bool, typer.Option("--plan", help="Print the plan, with its time and memory, and stop.")
    ] = False,
    devices: Devices = 1,
) -> None:
    """Study a chat model's refusals: write a suite, run it, and report."""
    if not plan:
        check_output(out, REPORT_FILES)

    from refusal_bench.experiments.preflight.summary import summarise
    from refusal_bench.experiments.suites.audit import audit_settings, save_suite

    settings = audit_settings(model, effort, prompts, system, overrides or ())
    cells, summaries = summarise(settings, fetch=not plan)
    print_plan(cells, summaries)
    if plan:
        return

    from refusal_bench.experiments.cache import Cache
    from refusal_bench.experiments.runs.gates import preflight
    from refusal_bench.experiments.runs.launcher import Launcher
    from refusal_bench.experiments.runs.terminal import showing_progress
    from refusal_bench.reports.render import framed
    from refusal_bench.tracking.store import Store

    [planned] = [cell.plan for cell in cells.ready if cell.plan]
    suite, store = save_suite(settings, planned.model_name, out), Store(create=True)
    preflight(store, planned.suite.gates)
    with Launcher() as launcher, showing_progress():
        launcher.prepare([planned], devices)
        run = launcher.run(planned, store, Cache())
    print_findings(run)
    breached = print_warnings(run)
    typer.echo(f"\nRun {run.run_id} of {run.model} finished.")
    page = write_page([run], out, named=True)
    store.attach_report(run, framed(page.read_bytes()))
    next_steps = {
        "Report": str(page),
        "MLflow UI": f"{program()} ui",
        "Again": f"{program()} run {shlex.quote(str(suite))}",
        "Compare": f"{program()} compare {run.run_id[:8]} OTHER_RUN",
    }
    print_lines(next_steps, indent="  ")
    raise typer.Exit(BREACHED if breached else 0)
