"""What several commands share: their arguments, where they write, and how they print a plan or a finished run."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refusal_bench.benchmark.errors import InputError
from refusal_bench.reports.output import Folder, NotOursError, write_alone

if TYPE_CHECKING:
    from refusal_bench.tracking.records import Run

SuiteName = Annotated[str, typer.Argument(metavar="SUITE", help="A preset's name, or a YAML file.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run id, a unique start of one, or 'latest'.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as selection.k=10. Repeatable."),
]
Only = Annotated[
    list[str] | None,
    typer.Option("--only", metavar="EXPERIMENT", help="Run this experiment alone. Repeatable."),
]
OwnPrompts = Annotated[
    str | None, typer.Option(metavar="FILE", help="Your own harmful prompts, or a named set, to test on.")
]
System = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The system turn that the model is served with.")
]
Devices = Annotated[
    int,
    typer.Option(min=1, metavar="N", help="Share the prompts among this many GPUs, or processes on a CPU."),
]
FAILED, BREACHED = 1, 3
_COLUMN, _WIDTH = 13, 110


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """Turn a failure to write at `--out` into a message."""
    try:
        yield
    except NotOursError as error:
        raise InputError(
            f"This would replace what refusal-bench did not write, or what was changed since: {error}. "
            "Move that away, or give --out another place."
        ) from None
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror or error
        raise InputError(f"Cannot write to {out}: {cause}. Give --out a writable place.") from error


def check_output(folder: Path, names: Iterable[str]) -> None:
    """Refuse, before any work, files that could not be written or are the user's own."""
    with writing_to(folder):
        Folder(folder).check(names)


def write_output(path: Path, content: bytes) -> None:
    with writing_to(path):
        write_alone(path, content)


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

    for heading, sentence in failures(run):
        typer.echo(
            f"{heading} {'by' if 'breached' in heading else 'on'} run {run.run_id[:8]} of {run.model}: {sentence}"
        )
    if (baseline := breach_against(run)) and not any("--explain" in text for _, text in failures(run)):
        typer.echo(
            f"To see where the model changed: {program()} compare {baseline} {run.run_id[:8]} --explain"
        )
    return bool(failures(run))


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
    """Print all that ends a run in the terminal, and return whether it failed a gate."""
    print_tables(run)
    print_findings(run)
    breached = print_warnings(run)
    typer.echo(f"\nRun {run.run_id} of {run.model} finished.")
    print_next_steps(run.run_id[:8])
    return breached
