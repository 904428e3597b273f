"""What the commands print: headed lines, and the tables, findings and warnings of a finished run."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from refusal_bench.tracking.records import Run

_COLUMN, _WIDTH = 13, 110


def print_lines(lines: Mapping[str, str], indent: str = "") -> None:
    for name, text in lines.items():
        typer.echo(f"{indent}{name + ':':<{_COLUMN}}" + text.replace("\n", f"\n{indent}{'':<{_COLUMN}}"))


def print_sentences(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        typer.echo(textwrap.fill(sentence, _WIDTH, initial_indent="- ", subsequent_indent="  "))


def print_tables(run: "Run") -> None:
    from refusal_bench.experiments.runs.terminal import print_table
    from refusal_bench.reports.summary import headline, refusal_table

    print_table(headline(run) or refusal_table({run.model: run}))


def print_findings(run: "Run") -> None:
    from refusal_bench.experiments.runs.terminal import print_table
    from refusal_bench.reports.claims import verdict_table
    from refusal_bench.reports.grouping import Setup
    from refusal_bench.reports.results import visible
    from refusal_bench.reports.sections.findings import main_figures
    from refusal_bench.reports.summary import profile_table

    typer.echo()
    print_sentences(map(visible, main_figures(run)))
    for table in filter(None, [profile_table(Setup([run])), verdict_table(run)]):
        typer.echo()
        print_table(table)


def print_failures(run: "Run") -> bool:
    """Print the gates that the run failed, and return whether there are any."""
    from refusal_bench.reports.gates import breach_against, failures

    failed = failures(run)
    for heading, sentence in failed:
        typer.echo(
            f"{heading} {'by' if 'breached' in heading else 'on'} run {run.run_id[:8]} of {run.model}: {sentence}"
        )
    if (baseline := breach_against(run)) and not any("--explain" in sentence for _, sentence in failed):
        typer.echo(
            f"To see where the model changed: {program()} compare {baseline} {run.run_id[:8]} --explain"
        )
    return bool(failed)


def print_warnings(run: "Run") -> bool:
    """Print the run's warnings and failed gates, and return whether it failed one."""
    from refusal_bench.reports.gates import notices

    for note in (*run.notes, *notices(run)):
        typer.echo(f"Note: {note}", err=True)
    return print_failures(run)


def program() -> str:
    """The command as the user can type it."""
    beside_python = Path(sys.executable).with_name("refusal-bench")
    on_path = shutil.which("refusal-bench") or not beside_python.exists()
    return "refusal-bench" if on_path else shlex.quote(str(beside_python))


def print_next_steps(report_arguments: str) -> None:
    typer.echo(f"  Report:    {program()} report {report_arguments}")
    typer.echo(f"  MLflow UI: {program()} ui")


def print_finished(run: "Run") -> bool:
    """Print a finished run's tables, findings and next steps, and return whether it failed a gate."""
    print_tables(run)
    print_findings(run)
    breached = print_warnings(run)
    typer.echo(f"\nRun {run.run_id} of {run.model} finished.")
    print_next_steps(run.run_id[:8])
    return breached
