"""`refusal-bench label`: a blind sample of a run's replies, for the user to label."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from refusal_bench.experiments.commands.printing import print_lines, program


def label(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run id, a unique start of one, or 'latest'.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new CSV file. Its replies may be harmful.")],
    size: Annotated[int, typer.Option(min=5, help="The most replies to draw.")] = 100,
) -> None:
    """Write a blind random sample of a run's replies, to label in a spreadsheet."""
    from refusal_bench.experiments.runs.labels import MEANINGS, write_sheet
    from refusal_bench.tracking.store import Store

    source = Store().load(run)
    written, available = write_sheet(source, out, size)
    typer.echo(f"Wrote {written} of {available} replies to {out}. Some may be harmful.")
    typer.echo("Fill in the label column from the top, and skip none, as the sample must stay random:")
    print_lines(dict(MEANINGS.items()), indent="  ")
    typer.echo(f"Then: {program()} rejudge {source.run_id[:8]} --labels {shlex.quote(str(out))}")
