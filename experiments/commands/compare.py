"""`refusal-bench compare`: what changed from one run to another."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.commands.printing import print_lines, print_sentences

if TYPE_CHECKING:
    from refusal_bench.tracking.records import Run
    from refusal_bench.tracking.store import Store

_RUN = "a run id, a unique start of one, or 'latest'."


def _explained(store: "Store", a: "Run", b: "Run", out: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The explanation as data, and where it was put."""
    from refusal_bench.experiments.runs.mlflow_view import captioned
    from refusal_bench.experiments.runs.patching import explain
    from refusal_bench.experiments.runs.terminal import showing_progress
    from refusal_bench.reports.render import markdown_line

    with showing_progress():
        found = explain(a, b)
    picture = captioned(chart) if (chart := found.chart()) else None
    logged = store.attach(b, found.result(picture), "\n\n".join(map(markdown_line, found.sentences)))
    places = {"MLflow": f"run {logged[:8]}, under run {b.run_id[:8]}"}
    if picture:
        path = out / f"explanation-{a.run_id[:8]}-{b.run_id[:8]}.svg"
        try:
            out.mkdir(parents=True, exist_ok=True)
            path.write_bytes(picture)
        except OSError as error:
            raise InputError(
                f"Cannot write the picture to {out}: {error.strerror}. Give --out a writable folder. The explanation "
                f"is logged in MLflow as {places['MLflow']}."
            ) from error
        places["Picture"] = str(path)
    return found.to_json(), places


def compare(
    a: Annotated[str, typer.Argument(metavar="RUN_A", help=f"The run to compare against: {_RUN}")],
    b: Annotated[str, typer.Argument(metavar="RUN_B", help="The run that is called worse or better.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole comparison as JSON.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="List every figure, flipped prompt and feature.")
    ] = False,
    replies: Annotated[
        bool, typer.Option("--replies", help="Show both replies to each flipped prompt. They may be harmful.")
    ] = False,
    explain: Annotated[
        bool,
        typer.Option("--explain", help="Load two checkpoints in turn, and find where their refusal parts."),
    ] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the picture of --explain.")] = Path(
        "report"
    ),
) -> None:
    """Compare two runs: paired differences, flipped prompts, features and settings."""
    from refusal_bench.experiments.runs.terminal import print_table
    from refusal_bench.reports.comparison.runs import compare_runs, to_json
    from refusal_bench.reports.comparison.text import to_text
    from refusal_bench.tracking.store import Store

    store = Store()
    comparison = compare_runs(store.load(a), store.load(b))
    explained, places = _explained(store, comparison.a, comparison.b, out) if explain else ({}, {})
    if as_json:
        data = to_json(comparison, replies=replies) | ({"explanation": explained} if explain else {})
        typer.echo(json.dumps(data, indent=2))
        return
    for block in to_text(comparison, everything=everything, replies=replies):
        if isinstance(block, str):
            typer.echo(block)
        else:
            print_table(block)
    if explain:
        typer.echo("\nWhere the models differ:")
        print_sentences(explained["sentences"])
        print_lines(places, indent="  ")
