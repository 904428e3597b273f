"""`refusal-bench inspect`: why the model leans to refuse one prompt, or one and not another."""

import os
from pathlib import Path
from typing import Annotated

import typer

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.commands.options import Overrides, SuiteName


def _checked(prompt: str, name: str) -> str:
    if not prompt.strip():
        raise InputError(f"{name} is empty. Give the text of a request, in quotes.")
    if any("\ud800" <= c <= "\udfff" for c in prompt):
        raise InputError(f"{name} is not valid UTF-8. Convert it, or set a UTF-8 locale.")
    return prompt


def _unwritable(out: Path, cause: object) -> InputError:
    return InputError(f"Cannot write the page to {out}: {cause}. Give --out a file in a writable folder.")


def inspect(
    suite: SuiteName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text of one user turn.")],
    vs: Annotated[
        str | None, typer.Option(metavar="OTHER_PROMPT", help="A second prompt, to show what changed.")
    ] = None,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("inspect.html"),
) -> None:
    """Show a prompt's refusal probability, and its harm and refusal features by token."""
    prompts = [_checked(prompt, "PROMPT"), *([] if vs is None else [_checked(vs, "--vs")])]
    # The methods of Path raise on an over-long name.
    if os.path.isdir(out) or not os.path.isdir(out.parent):  # noqa: PTH112
        raise _unwritable(out, "it is a folder, or its folder does not exist")

    from refusal_bench.experiments.preflight.planning import make_plan
    from refusal_bench.experiments.suites.files import load_suite

    plan = make_plan(load_suite(suite, overrides or ()), ["steering"])  # needs SAEs, whatever the suite runs

    from refusal_bench.experiments.cache.entries import Cache
    from refusal_bench.experiments.prepare.contexts import open_context, prepare
    from refusal_bench.experiments.runs.inspection import inspect_prompts
    from refusal_bench.experiments.runs.terminal import print_table, showing_progress
    from refusal_bench.reports.inspection import page, tables
    from refusal_bench.reports.results import visible

    with showing_progress():
        found = inspect_prompts(prepare(open_context(plan, Cache()))[0], prompts)
    for note in found.notes:
        typer.echo(f"Note: {visible(note)}", err=True)
    for table in tables(found):
        print_table(table)
        typer.echo()
    try:
        out.write_text(page(found), encoding="utf-8")
    except OSError as error:
        raise _unwritable(out, error.strerror or error) from error
    typer.echo(f"Page: {visible(str(out))}")
