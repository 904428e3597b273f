"""The generated parts of the manual. `python -m tests.references` rewrites them."""

import json
from pathlib import Path

from pydantic import BaseModel

from refusal_bench.experiments.suites.declaration import declared
from refusal_bench.experiments.suites.suite import schema, subsection
from refusal_bench.reports import gates
from refusal_bench.reports.catalogue import is_built_in, views
from refusal_bench.reports.sections import rejudge

DOCS = Path(__file__).parent.parent / "docs"


def setting_rows(model, prefix=""):
    for key, field in model.model_fields.items():
        if not prefix and key in declared() and not is_built_in(key):
            continue
        inner = subsection(model, key)
        if inner is None or (not isinstance(field.default, BaseModel) and not field.is_required()):
            default = (
                "" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
            )
            yield f"| `{prefix}{key}` | {default} | {field.description} |"
        else:
            yield from setting_rows(inner, f"{prefix}{key}.")


def settings_table():
    return "\n".join(
        ["## Settings\n", "| Key | Default | Meaning |", "|---|---|---|", *setting_rows(schema()), ""]
    )


def logged():
    """The metrics of each built-in experiment that has any, and those of gates and of judging again."""
    own = {name: view.metrics for name, view in views("priority").items() if is_built_in(view.name)}
    return {name: metrics for name, metrics in own.items() if metrics} | {
        "gates": gates.METRICS,
        "rejudge": rejudge.METRICS,
    }


def metric_tables():
    lines = []
    for experiment, metrics in logged().items():
        lines += [f"## {experiment}\n", "| Metric | Unit | Worse when | Meaning |", "|---|---|---|---|"]
        lines += [f"| `{m.key}` | {m.unit} | {m.worse or ''} | {m.meaning} |" for m in metrics]
        lines.append("")
    return "\n".join(lines)


GENERATED = {DOCS / "suites.md": settings_table, DOCS / "metrics.md": metric_tables}
"""Each page ends with its tables."""

if __name__ == "__main__":
    for page, make in GENERATED.items():
        written = page.read_text(encoding="utf-8").partition("\n## ")[0]
        page.write_text(f"{written}\n{make()}", encoding="utf-8")
