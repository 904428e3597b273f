"""The commands that show stored runs: `report` and `ui`."""

from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Annotated, Any

import typer

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.commands.common import check_output, write_page
from refusal_bench.reports.output import REPORT_FILES
from refusal_bench.tracking.records import Run

_LISTED = 8


def _moment(option: str, text: str, of_day: time) -> datetime:
    """A bare date stands for `of_day` on it. Times are UTC, as on the page, unless they give a zone."""
    try:
        return datetime.combine(date.fromisoformat(text), of_day, UTC)
    except ValueError:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            raise InputError(
                f"{option} {text!r} is not a date. Write 2026-03-01 or 2026-03-01T14:30."
            ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _tags(pairs: list[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise InputError(f"--tag {pair!r} is not a tag. Write it as KEY=VALUE.")
        if tags.setdefault(key, value) != value:
            raise InputError(f"--tag gives {key!r} two values, and a run must match every tag. Give one.")
    return tags


def _filters(
    suite: str | None, model: str | None, tags: list[str], since: str | None, until: str | None
) -> dict[str, Any]:
    start = None if since is None else _moment("--since", since, time.min)
    end = None if until is None else _moment("--until", until, time.max)
    if start and end and start > end:
        raise InputError("--since is later than --until, so no run can match. Swap them.")
    given = {"suite": suite, "model": model, "tags": _tags(tags) or None, "since": start, "until": end}
    return {name: value for name, value in given.items() if value is not None}


def _no_match(uri: str, stored: list[Run]) -> InputError:
    held = {
        "suites": [run.suite for run in stored],
        "models": [run.model for run in stored],
        "tags": [f"{key}={value}" for run in stored for key, value in run.tags.items()],
    }
    listed = "".join(
        f" Its newest {kind}: {', '.join(map(repr, list(dict.fromkeys(names))[:_LISTED]))}."
        for kind, names in held.items()
        if names
    )
    days = sorted(run.started.date() for run in stored)
    return InputError(
        f"No run in {uri} matches these filters, and text must match exactly. "
        f"Its runs date from {days[0]} to {days[-1]}.{listed}"
    )


def report(
    runs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="A run id, a unique start of one, or 'latest'. Without any, every run that the filters match.",
            show_default=False,
        ),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write into.")] = Path("report"),
    suite: Annotated[str | None, typer.Option(metavar="NAME", help="Only runs of this suite.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only runs of this model, named as in the report.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only runs with this tag. May be repeated.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Only runs started on or after this UTC date or time.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="DATE", help="Only runs started on or before this UTC date or time.")
    ] = None,
    pdf: Annotated[bool, typer.Option("--pdf", help="Write each figure as a PDF too.")] = False,
) -> None:
    """Write report.html, report.md, tables.tex and results.csv, and print the path of the page."""
    filters = _filters(suite, model, tag or [], since, until)
    if runs and filters:
        raise InputError("Give either runs or filters, not both.")
    check_output(out, REPORT_FILES)

    from refusal_bench.tracking.store import Store

    store = Store()
    chosen = (
        list({run.run_id: run for run in map(store.load, runs)}.values()) if runs else store.runs(**filters)
    )
    if filters and not chosen and (stored := store.runs()):
        raise _no_match(store.uri, stored)
    if not any(run.status == "FINISHED" for run in chosen):
        states = "".join(
            f" Run {run.run_id[:8]} is {run.status} ({run.cause or 'no cause recorded'})."
            for run in chosen[:3]
        )
        raise InputError(
            f"There is no finished run to report.{states} Finish one with `refusal-bench run SUITE`."
        )
    typer.echo(write_page(chosen, out, named=bool(runs), pdf=pdf))


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The local port to serve on.")] = 5000,
) -> None:
    """Browse and compare runs in MLflow's web interface."""
    from refusal_bench.tracking.ui import serve

    serve(port, _announce)


def _announce(link: str, serving: bool) -> None:
    typer.echo(link)
    if serving:
        typer.echo("Open this link in a browser. Press Ctrl-C to stop.", err=True)
