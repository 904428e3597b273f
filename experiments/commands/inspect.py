"""The `inspect` command: a prompt's features by token, and its reply before and after an edit of some."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.experiments.commands.common import Overrides, check_output, write_output

if TYPE_CHECKING:
    from refusal_bench.experiments.runs.inspecting import Inspector


def _checked(prompt: str, name: str) -> str:
    if not prompt.strip():
        raise InputError(f"{name} is empty. Give the text of a request, in quotes.")
    if any("\ud800" <= c <= "\udfff" for c in prompt):
        raise InputError(f"{name} is not valid UTF-8. Convert it, or set a UTF-8 locale.")
    return prompt


def _values(option: str, given: Sequence[str]) -> list[tuple[Feature, float]]:
    def parse(text: str) -> tuple[Feature, float]:
        name, _, number = text.partition("=")
        if not math.isfinite(value := float(number)):
            raise ValueError(number)
        return Feature.parse(name), value

    try:
        return list(map(parse, given))
    except ValueError:
        raise InputError(f"{option} takes a feature and a number, as in {option} L18/1744=2.") from None


def _open(source: str, overrides: Sequence[str]) -> "Inspector":
    from refusal_bench.experiments.suites.files import PRESETS, load_suite

    if not (source in PRESETS or os.path.isfile(source) or source.endswith((".yaml", ".yml"))):  # noqa: PTH113
        from refusal_bench.tracking.store import Store

        run = Store().load(source)

        from refusal_bench.experiments.runs import inspecting

        return inspecting.of_run(run, overrides)

    from refusal_bench.experiments.preflight.planning import make_plan

    suite = load_suite(source, [*overrides, "claims.further_controls=false"])
    plan = make_plan(suite, ["steering"])  # needs SAEs, whatever the suite runs

    from refusal_bench.experiments.cache import Cache
    from refusal_bench.experiments.prepare import open_context, prepare
    from refusal_bench.experiments.runs import inspecting

    return inspecting.of_context(prepare(open_context(plan, Cache())))


def _typed_prompts() -> Iterator[str]:
    typer.echo("Type a prompt on each line. Ctrl-D ends.", err=True)
    while True:
        typer.echo("> " * sys.stdin.isatty(), err=True, nl=False)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def inspect(
    source: Annotated[
        str, typer.Argument(metavar="RUN", help="A run id, a unique start of one, or 'latest'; or a suite.")
    ],
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="[PROMPT]", help="One user turn. Without it, prompts are read line by line."),
    ] = None,
    scale: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FEATURE=X", help="Multiply a feature's activation, as in L18/1744=0. Repeatable."
        ),
    ] = None,
    clamp: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FEATURE=X", help="Set a feature's activation, even where it is silent. Repeatable."
        ),
    ] = None,
    vs: Annotated[
        str | None, typer.Option(metavar="OTHER_PROMPT", help="A second prompt, to show what changed.")
    ] = None,
    replies: Annotated[
        bool,
        typer.Option("--replies", help="Show replies to a prompt that seems harmful. They may be harmful."),
    ] = False,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("inspect.html"),
) -> None:
    """Show a prompt's harm and refusal features by token, and what editing a feature does to the reply."""
    given = [] if prompt is None else [_checked(prompt, "PROMPT")]
    other = [] if vs is None else [_checked(vs, "--vs")]
    scaled, clamped = _values("--scale", scale or ()), _values("--clamp", clamp or ())
    if len(dict([*scaled, *clamped])) < len([*scaled, *clamped]):
        raise InputError("A feature is named twice in --scale and --clamp. Give each one edit.")
    if other and (scaled or clamped):
        raise InputError("--vs compares two prompts, and --scale or --clamp two runs of one. Leave one out.")
    # The methods of Path raise on an over-long name.
    if os.path.isdir(out) or not os.path.isdir(out.parent):  # noqa: PTH112
        raise InputError(
            f"{out} is a folder, or its folder does not exist. Give --out a file in a writable folder."
        )
    check_output(out.parent, [out.name])

    from refusal_bench.experiments.runs.terminal import print_table, showing_progress
    from refusal_bench.reports.inspection import page, tables
    from refusal_bench.reports.results import visible

    with showing_progress():
        inspector = _open(source, overrides or ())

    from refusal_bench.experiments.runs.inspecting import Changes

    changes = Changes(dict(scaled), dict(clamped))
    inspector.edits(changes)  # refuses an unknown feature before any prompt is typed
    for note in inspector.notes:
        typer.echo(f"Note: {visible(note)}", err=True)
    for text in given or _typed_prompts():
        try:
            inspection = inspector.inspect(
                [_checked(text, "PROMPT"), *other], changes, harmful_replies=replies
            )
        except InputError as error:
            if given:
                raise
            typer.echo(f"Error: {error}", err=True)
            continue
        for table in tables(inspection):
            print_table(table)
            typer.echo()
        write_output(out, page(inspection).encode())
        typer.echo(f"Page: {visible(str(out))}")
