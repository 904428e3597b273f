"""`python -m tools.references` rewrites the manual's tables of commands, settings and metrics from the code."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_type_hints

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.main import get_command

from refusal_bench.experiments.commands.cli import app
from refusal_bench.experiments.suites.declaration import declared
from refusal_bench.experiments.suites.suite import schema, subsection
from refusal_bench.reports import gates
from refusal_bench.reports.sections import rejudge
from refusal_bench.reports.view import is_built_in, views
from refusal_bench.tracking.records import Metric

DOCS = Path(__file__).parent.parent / "docs"


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return ""
    default = field.get_default(call_default_factory=True)
    if isinstance(default, BaseModel):
        default = default.model_dump(mode="json", exclude_unset=True)
    return f"`{json.dumps(default)}`"


def _setting_rows(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield a row for each built-in setting. The keys within a judge or a gate have pages of their own."""
    for key, field in model.model_fields.items():
        if not prefix and key in declared() and not is_built_in(key):
            continue
        section = subsection(model, key)
        if section and prefix not in ("judge.", "gates."):
            yield from _setting_rows(section, f"{prefix}{key}.")
        else:
            yield f"| `{prefix}{key}` | {_default(field)} | {field.description} |"


def settings_table() -> str:
    lines = ["## Settings\n", "| Key | Default | Meaning |", "|---|---|---|", *_setting_rows(schema()), ""]
    return "\n".join(lines)


def logged() -> dict[str, Sequence[Metric]]:
    """Return the metrics of each built-in experiment that has any, and those of gates and of judging again."""
    built_in = {name: view for name, view in views("priority").items() if is_built_in(view.name)}
    metrics = {name: view.metrics for name, view in built_in.items() if view.metrics}
    return metrics | {"gates": gates.METRICS, "rejudge": rejudge.METRICS}


def metric_tables() -> str:
    lines, defined = [], set[tuple[str, str]]()
    for experiment, metrics in logged().items():
        shared = [f"`{m.key}`" for m in metrics if (m.key, m.meaning) in defined]
        own = [m for m in metrics if (m.key, m.meaning) not in defined]
        defined |= {(m.key, m.meaning) for m in own}
        lines += [f"## {experiment}\n", "| Metric | Unit | Worse when | Meaning |", "|---|---|---|---|"]
        lines += [f"| `{m.key}` | {m.unit} | {m.worse or ''} | {m.meaning} |" for m in own]
        lines += ["", f"It also logs {', '.join(shared)}.", ""] if shared else [""]
    return "\n".join(lines)


def command_tables() -> str:
    lines = []
    for name, command in get_command(app).commands.items():
        lines += [f"## {name}\n", " ".join(command.help.split()), "", "| Argument | Meaning |", "|---|---|"]
        hints = get_type_hints(command.callback)
        for parameter in command.params:
            is_option = parameter.opts[0].startswith("--")
            choices = re.findall(
                r"'(\w+)'", "".join(re.findall(r"Literal\[.*?\]", str(hints[parameter.name])))
            )
            value = parameter.metavar or "/".join(choices) or parameter.name.upper() * (not is_option)
            words = [parameter.opts[0] * is_option, value]
            default = f" Default: {parameter.default}." if is_option and parameter.default else ""
            lines.append(f"| `{' '.join(filter(None, words))}` | {parameter.help}{default} |")
        lines.append("")
    return "\n".join(lines)


GENERATED = {
    DOCS / "commands.md": command_tables,
    DOCS / "suites.md": settings_table,
    DOCS / "metrics.md": metric_tables,
}
"""Each page ends with its tables."""

if __name__ == "__main__":
    for page, make_tables in GENERATED.items():
        introduction = page.read_text(encoding="utf-8").partition("\n## ")[0]
        page.write_text(f"{introduction}\n{make_tables()}", encoding="utf-8")
