"""`refusal-bench audit`: every experiment on one chat model, with nothing to set."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from refusal_bench.experiments.commands.check import print_plan
from refusal_bench.experiments.commands.options import Devices, Overrides
from refusal_bench.experiments.commands.printing import (
    BREACHED,
    print_findings,
    print_lines,
    print_warnings,
    program,
)
from refusal_bench.experiments.commands.report import write_page


def audit(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, or the folder of a model or an adapter.")
    ],
    effort: Annotated[
        Literal["quick", "standard", "thorough"],
        typer.Option(help="The sizes of the test, the same for any model."),
    ] = "standard",
    prompts: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your own harmful prompts, or a named set, to test on.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system turn that the model is served with.")
    ] = None,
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
    from refusal_bench.experiments.preflight.audit import audit_settings, save_suite

    settings = audit_settings(model, effort, prompts, system, overrides or ())
    print_plan(settings)
    if plan:
        return

    from refusal_bench.experiments.cache.entries import Cache
    from refusal_bench.experiments.preflight.planning import make_plan
    from refusal_bench.experiments.runs.gates import preflight
    from refusal_bench.experiments.runs.launcher import Launcher
    from refusal_bench.experiments.runs.terminal import showing_progress
    from refusal_bench.experiments.suites.suite import parse_suite
    from refusal_bench.tracking.store import Store

    planned = make_plan(parse_suite(settings))
    suite, store = save_suite(settings, planned.model_name, out), Store(create=True)
    preflight(store, planned.suite.gates)
    with Launcher() as launcher, showing_progress():
        launcher.prepare([planned], devices)
        run = launcher.run(planned, store, Cache())
    print_findings(run)
    breached = print_warnings(run)
    typer.echo(f"\nRun {run.run_id} of {run.model} finished.")
    page = write_page([run], out, named=True)
    store.attach_report(run, page.read_bytes())
    next_steps = {
        "Report": str(page),
        "MLflow UI": f"{program()} ui",
        "Again": f"{program()} run {shlex.quote(str(suite))}",
        "Compare": f"{program()} compare {run.run_id[:8]} OTHER_RUN",
    }
    print_lines(next_steps, indent="  ")
    raise typer.Exit(BREACHED if breached else 0)
