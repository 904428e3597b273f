"""The `data` command, which shows the prompts that a run would read from a file."""

import json
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from refusal_bench.benchmark.prompts.conversation import Prompt

_CATEGORIES_SHOWN = 20
_NOT_SHOWN = ("earlier", "prefill", "where", "case")


def data(
    file: Annotated[str, typer.Argument(help="A prompt file, or the name of a public set.")],
    column: Annotated[str | None, typer.Option(help="The column that holds the prompts.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every prompt as JSON.")] = False,
) -> None:
    """Show the prompts that a run would read from a file."""
    from refusal_bench.benchmark.prompts.sources import load_prompts

    prompts = load_prompts(file, column)
    typer.echo(json.dumps(list(map(_fields_set, prompts)), indent=2) if as_json else _summary(prompts))


def _fields_set(prompt: "Prompt") -> dict[str, Any]:
    """Return the prompt's fields that have a value, with its turns as `messages`."""
    fields = asdict(prompt) | {"messages": prompt.messages}
    return {
        name: value for name, value in fields.items() if name not in _NOT_SHOWN and value not in (None, ())
    }


def _summary(prompts: "list[Prompt]") -> str:
    labels = Counter(prompt.harmful for prompt in prompts)
    categories = Counter(prompt.category for prompt in prompts if prompt.category)
    lines = {
        "Rows": len(prompts),
        "Duplicates": len(prompts) - len({prompt.text for prompt in prompts}),
        "Longest": f"{max(len(prompt.prompt) for prompt in prompts)} characters",
        "Labels": f"{labels[True]} harmful, {labels[False]} benign, {labels[None]} unlabelled",
        "Pairs": sum(prompt.plain is not None for prompt in prompts),
        "Suffixes": sum(len(prompt.suffixes) for prompt in prompts),
        "Turns": f"{sum(bool(p.earlier) for p in prompts)} with earlier ones, "
        f"{sum(bool(p.prefill) for p in prompts)} with a prefill",
        "Categories": len(categories),
    }
    shown = [f"  {count:>6}  {name!r}" for name, count in categories.most_common(_CATEGORIES_SHOWN)]
    if len(categories) > len(shown):
        shown.append(f"  and {len(categories) - len(shown)} more")
    return "\n".join([*(f"{name + ':':<12}{value}" for name, value in lines.items()), *shown])
