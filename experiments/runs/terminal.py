"""What the command line shows: progress on stderr, and tables on stdout."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table as RichTable
from rich.text import Text

from refusal_bench.benchmark import progress
from refusal_bench.reports.document import Table

_SECONDS_BETWEEN_LINES = 10
_WIDTH_WHEN_PIPED = 120


def _described(stages: tuple[str, ...]) -> str:
    """Return the stages, after the time left if that is known."""
    doing, left = " > ".join(stages), progress.seconds_left()
    if left is None:
        return doing
    amount = f"{left / 3600:.1f} hours" if left > 5400 else f"{max(1, round(left / 60))} min"
    return f"about {amount} left: {doing}"


class _Lines:
    """Progress for a log: a line when the outermost stage changes, and otherwise one now and then."""

    def __init__(self) -> None:
        self._started = self._shown = time.monotonic()
        self._stage: tuple[str, ...] = ()
        self._stream = sys.stderr  # kept, because sae-lens trains with sys.stderr redirected

    def __call__(self, stages: tuple[str, ...], done: float, total: float) -> None:
        now = time.monotonic()
        if stages[:1] != self._stage or now - self._shown >= _SECONDS_BETWEEN_LINES:
            self._stage, self._shown = stages[:1], now
            minutes, seconds = divmod(int(now - self._started), 60)
            self._stream.write(f"[{minutes:02}:{seconds:02}] {done / total:4.0%} {_described(stages)}\n")
            self._stream.flush()


@contextmanager
def showing_progress() -> Iterator[None]:
    """Inside the block, progress is a live bar on a terminal and plain lines anywhere else."""
    is_terminal = sys.stderr.isatty()
    console = Console(file=sys.stderr, highlight=False, width=None if is_terminal else _WIDTH_WHEN_PIPED)

    def warn(text: str) -> None:
        console.print(Text(f"Warning: {text}"), soft_wrap=True)

    def announce(table: Table) -> None:
        console.print("", *_parts(table), "", sep="\n")

    if not (is_terminal and console.is_interactive):
        with progress.listening(_Lines(), warn, announce):
            yield
        return
    description = TextColumn("{task.description}", markup=False)
    columns = (TimeElapsedColumn(), BarColumn(20), TaskProgressColumn(), description)
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("starting", total=None)

        def update(stages: tuple[str, ...], done: float, total: float) -> None:
            # Rich stops a task's clock for good once it is complete.
            bar.update(task, description=_described(stages), completed=min(done / total, 0.999), total=1)

        with progress.listening(update, warn, announce):
            yield


def _parts(table: Table) -> list[Text | RichTable]:
    shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column in table.columns:
        shown.add_column(Text(column), overflow="fold")
    for row in table.rows:
        shown.add_row(*(Text(str(cell)) for cell in row))
    return [Text(table.caption), shown, *map(Text, table.notes)]


def print_table(table: Table) -> None:
    console = (
        Console(highlight=False)
        if sys.stdout.isatty()
        else Console(width=_WIDTH_WHEN_PIPED, force_terminal=False)
    )
    console.print(*_parts(table), sep="\n")
