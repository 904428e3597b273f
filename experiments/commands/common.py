"""What several commands share: their arguments, their exit statuses, and writing to `--out`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refusal_bench.benchmark.errors import InputError
from refusal_bench.reports.output import Folder, NotOursError, write_alone

if TYPE_CHECKING:
    from refusal_bench.reports.sections.comparison import Summary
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


def write_page(
    runs: list["Run"], out: Path, *, named: bool, pdf: bool = False, summary: "Summary | None" = None
) -> Path:
    from refusal_bench.reports.build import write_report

    with writing_to(out):
        return write_report(runs, out, named=named, pdf=pdf, summary=summary)
