"""`refusal-bench cache`: the stage cache's size, and pruning it."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from refusal_bench.benchmark.errors import InputError, RunError

if TYPE_CHECKING:
    from refusal_bench.experiments.cache_pruning import Entry

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_BYTES = {"b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def _amount(option: str, text: str, units: Mapping[str, int], example: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z]+)", text.strip().lower())
    if not match or match[2] not in units:
        raise InputError(f"{option} cannot be {text!r}. Give a number with a unit, such as {example}.")
    return int(float(match[1]) * units[match[2]])


def _size(entries: Sequence["Entry"]) -> str:
    from rich.filesize import decimal

    return decimal(sum(entry.size for entry in entries))


def _count(entries: Sequence["Entry"]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({_size(entries)})"


def _show(place: str, entries: Sequence["Entry"]) -> None:
    from refusal_bench.experiments.runs.terminal import print_table
    from refusal_bench.reports.document import Table

    stages: dict[str, list[Entry]] = {}
    for entry in entries:
        stages.setdefault(entry.stage if entry.whole else "(unfinished)", []).append(entry)
    rows = []
    for name, stage in sorted(stages.items(), key=lambda item: -sum(entry.size for entry in item[1])):
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(stage[-1].used))
        rows.append([name, str(len(stage)), _size(stage), last_used])
    typer.echo(f"The stage cache at {place} holds {_count(entries)}.")
    if rows:
        print_table(Table(caption="", columns=["Stage", "Entries", "Size", "Last used"], rows=rows))


def cache(
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove entries not used for this long: 12h, 30d, 8w.")
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Remove the least recently used entries down to this: 500MB, 20GB."
        ),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False,
) -> None:
    """Show the stage cache's size by stage, or prune it. Nothing is removed while a run is using it."""
    age = None if older_than is None else _amount("--older-than", older_than, _SECONDS, "12h or 30d")
    size = None if max_size is None else _amount("--max-size", max_size, _BYTES, "500MB or 20GB")
    has_limit = age is not None or size is not None
    if clear and has_limit:
        raise InputError("--clear removes everything. Give it without --older-than and --max-size.")

    from refusal_bench.experiments.cache import cache_root
    from refusal_bench.experiments.cache_pruning import entries, prune

    root = cache_root()
    try:
        if root.exists() and not root.is_dir():
            raise InputError(f"{root} is not a folder. Set REFUSAL_BENCH_CACHE to one.")
        if clear or has_limit:
            pruned = prune(root, age=age, size=0 if clear else size)
            if pruned.in_use:
                typer.echo(
                    f"A run is using the cache, so nothing was removed. Prune again when it ends, to remove "
                    f"{_count(pruned.in_use)}."
                )
            else:
                typer.echo(f"Removed {_count(pruned.removed)}.")
        remaining = entries(root)
    except OSError as error:
        raise RunError(
            f"Cannot use {error.filename or root}: {error.strerror or error}. Check its permissions, or set "
            "REFUSAL_BENCH_CACHE to another folder."
        ) from error
    _show(str(root), remaining)
