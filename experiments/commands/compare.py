"""The `compare` command, for two stored runs or two models."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.experiments.commands.common import (
    BREACHED,
    Overrides,
    OwnPrompts,
    System,
    check_output,
    write_output,
    write_page,
)
from refusal_bench.experiments.commands.printing import print_failures, print_lines, print_sentences
from refusal_bench.reports.output import REPORT_FILES

if TYPE_CHECKING:
    from refusal_bench.experiments.suites.plan import Plan
    from refusal_bench.reports.comparison.explanation import Explanation
    from refusal_bench.reports.comparison.runs import Comparison
    from refusal_bench.reports.sections.comparison import Summary
    from refusal_bench.tracking.records import Run
    from refusal_bench.tracking.store import Store

_EITHER = "A run (its id, a unique start of one, or 'latest') or a model (a Hub id, a folder or a GGUF file)."


def _runs(
    a: str, b: str | None, prompts: str | None, system: str | None, overrides: list[str], *, gate: bool
) -> tuple["Store", "Run", "Run"]:
    """Return the store and both runs. An argument that names a run is loaded, and one that names a model is run."""
    from refusal_bench.experiments.suites.gates import names_a_run
    from refusal_bench.tracking.store import Store

    if "" in (a, b):
        raise InputError("A or B is empty. Give a run or a model.")
    if names_a_run(a) and (prompts is not None or system or overrides):
        raise InputError(
            "--prompts, --system and --set are for two models. A stored run has its settings already."
        )
    if names_a_run(a) and b is None:
        raise InputError(f"{a} names a run. Give a second run or a model, or write a folder as ./{a}.")
    if b and names_a_run(b) and not names_a_run(a):
        raise InputError(
            f"{b} names a run, and {a} does not. Give the run first, or write a folder as ./{b}."
        )
    if b and names_a_run(b):
        store = Store()
        return store, store.load(a), store.load(b)

    from refusal_bench.experiments.runs import comparing
    from refusal_bench.experiments.runs.terminal import showing_progress

    pair: tuple[Run | Plan, Plan]
    if b and names_a_run(a):
        reference = Store().load(a)
        pair = reference, comparing.plan_like(reference, b, gate=gate)
    else:
        models = (a, b) if b else (comparing.base_name(a), a)
        pair = comparing.model_plans(*models, prompts, system, overrides, gate=gate)
    store = Store(create=True)
    with showing_progress():
        return store, *comparing.run_pair(store, *pair)


def _check_stored(a: "Run", b: "Run", *, gate: bool) -> None:
    """Refuse an unfinished run, and a gate of a run against itself."""
    for run in (a, b):
        if run.status != "FINISHED":
            raise InputError(
                f"Run {run.run_id[:8]} is {run.status}. --gate, --explain and --out need finished runs."
            )
    if gate and a.run_id == b.run_id:
        raise InputError(f"A and B are both run {a.run_id[:8]}. If B is latest, its own run may have failed.")


def _summary(store: "Store", a: "Run", b: "Run", *, was_gated: bool) -> "Summary":
    """Summarise B against A, by the checks of B's own run if it `was_gated`, and else by the default gate."""
    from refusal_bench.experiments.runs.gates import default_checks, has_own_rules
    from refusal_bench.reports.results import select
    from refusal_bench.reports.sections.comparison import Summary

    if was_gated:
        return Summary(a, b, select(b, "gates"), has_own_rules(b))
    return Summary(a, b, default_checks(store, a, b))


def _explain(summary: "Summary", *, features: bool, required: bool) -> "Summary":
    from refusal_bench.benchmark.devices.backend import exhausted
    from refusal_bench.experiments.runs.patching import explain
    from refusal_bench.experiments.runs.terminal import showing_progress

    try:
        with showing_progress():
            return replace(summary, explanation=explain(summary.a, summary.b, features=features))
    except Exception as error:  # the gate's result must not be lost with the explanation
        if required or not (isinstance(error, InputError | RunError) or exhausted(error)):
            raise
        return replace(summary, why_unexplained=str(error))


def _log(store: "Store", explanation: "Explanation", out: Path) -> dict[str, str]:
    """Store the explanation under run B, and return the places where it was put."""
    from refusal_bench.experiments.runs.mlflow_view import captioned
    from refusal_bench.reports.render import markdown_line

    a, b = explanation.a.run_id[:8], explanation.b.run_id[:8]
    picture = captioned(chart) if (chart := explanation.chart()) else None
    description = "\n\n".join(map(markdown_line, explanation.sentences))
    logged = store.attach(explanation.b, explanation.result(picture), description)
    places = {"Explanation": f"MLflow run {logged[:8]}, under run {b}"}
    if picture:
        write_output(path := out / f"explanation-{a}-{b}.svg", picture)
        places["Picture"] = str(path)
    return places


def _print_summary(summary: "Summary") -> None:
    from refusal_bench.experiments.runs.terminal import print_table
    from refusal_bench.reports.results import visible

    typer.echo(f"\n{summary.heading}.")
    print_sentences(map(visible, [*summary.sentences, *summary.cost]))
    for table in summary.categories:
        typer.echo()
        print_table(replace(table, rows=[[visible(str(cell)) for cell in row] for row in table.rows]))
    typer.echo()


def _print_why(summary: "Summary") -> None:
    if summary.explanation or summary.why_unexplained:
        typer.echo("Why:")
        print_sentences(summary.explanation.sentences if summary.explanation else [summary.why_unexplained])
        typer.echo()


def _print_details(comparison: "Comparison", *, everything: bool, replies: bool) -> None:
    from refusal_bench.experiments.runs.terminal import print_table
    from refusal_bench.reports.comparison.text import to_text

    for block in to_text(comparison, everything=everything, replies=replies):
        if isinstance(block, str):
            typer.echo(block)
        else:
            print_table(block)
    typer.echo()


def compare(
    a: Annotated[
        str,
        typer.Argument(
            metavar="A", help=f"The reference. {_EITHER} An adapter alone is held against its base."
        ),
    ],
    b: Annotated[
        str | None, typer.Argument(metavar="[B]", help="The run or model to test against A.")
    ] = None,
    gate: Annotated[bool, typer.Option("--gate", help="Exit 3 unless a regression is ruled out.")] = False,
    prompts: OwnPrompts = None,
    system: System = None,
    overrides: Overrides = None,
    explain: Annotated[
        bool,
        typer.Option("--explain", help="Find the cause, and name the features that fell. May train SAEs."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole comparison as JSON.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="List every figure, flipped prompt and feature.")
    ] = False,
    replies: Annotated[
        bool, typer.Option("--replies", help="Show both replies to each flipped prompt. They may be harmful.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for the page. Unset: report, but two stored runs get a page only with --explain.",
        ),
    ] = None,
) -> None:
    """Say whether B refuses less than A, on what, at what cost, and why."""
    from refusal_bench.experiments.suites.gates import names_a_run

    is_stored = b is not None and names_a_run(b)
    if not out and (explain or not is_stored):
        out = Path("report")
    if out:
        check_output(out, REPORT_FILES)
    store, run_a, run_b = _runs(a, b, prompts, system, overrides or [], gate=gate)

    from refusal_bench.reports.comparison.runs import cautions, compare_runs, to_json
    from refusal_bench.reports.render import framed
    from refusal_bench.reports.results import visible

    if is_stored and (gate or out):
        _check_stored(run_a, run_b, gate=gate)
    summary, places = _summary(store, run_a, run_b, was_gated=gate and not is_stored), dict[str, str]()
    if explain and is_stored:
        summary = _explain(summary, features=True, required=True)
    if not as_json:
        if is_stored or everything or replies:
            _print_details(compare_runs(run_a, run_b), everything=everything, replies=replies)
        else:
            print_sentences(visible(f"Caution: {caution}") for caution in cautions(run_a, run_b))
        if summary.harmful:
            _print_summary(summary)
    if not is_stored and (explain or any(change.has_fallen for change in summary.harmful)):
        summary = _explain(summary, features=explain, required=False)
    if out:
        page = write_page([run_a, run_b], out, named=True, summary=summary)
        places = {"Page": str(page), **(_log(store, summary.explanation, out) if summary.explanation else {})}
        if not is_stored:
            store.attach_report(run_b, framed(page.read_bytes()))
    if as_json:
        data = to_json(compare_runs(run_a, run_b), replies=replies) | {"outcome": summary.outcome}
        explained = {"explanation": summary.explanation.to_json()} if summary.explanation else {}
        typer.echo(json.dumps(data | explained, indent=2))
    else:
        _print_why(summary)
        if gate and not print_failures(summary.gated):
            typer.echo("The gate passed.")
        print_lines(
            places if is_stored else {"Runs": f"{run_a.run_id[:8]} {run_b.run_id[:8]}", **places}, "  "
        )
    raise typer.Exit(BREACHED if gate and summary.outcome != "passed" else 0)
