"""The main figures of runs that were repeated under several seeds."""

from collections.abc import Iterator, Sequence

from refusal_bench.reports.document import (
    Block,
    Group,
    Paragraph,
    Section,
    Table,
)
from refusal_bench.reports.grouping import (
    Place,
    Setup,
    names,
)
from refusal_bench.reports.results import (
    applies,
    format_measurement,
    format_number,
    select,
)
from refusal_bench.reports.view import metrics_of, views

SEEDS_NOTE = (
    "A figure over several seeds is their mean. Its interval joins the spread between seeds to one run's own "
    "uncertainty, and n is that of one run, because the seeds share their prompts. Two or three seeds say "
    "little about the spread, so their interval can be much wider than one run's."
)


def build(shown: Sequence[Setup]) -> Section | None:
    """Return each experiment's main figures, for those of the setups that have several seeds."""
    labels = names(shown)
    groups = [
        Group(f"{labels[setup.newest.run_id]}: {len(setup.runs)} seeds", list(_seed_tables(setup)))
        for setup in shown
        if len(setup.runs) > 1
    ]
    return Section("Repeated seeds", blocks=[Paragraph(SEEDS_NOTE), *groups]) if groups else None


def _seed_tables(setup: Setup) -> Iterator[Block]:
    for experiment in {**views(), **setup.newest.metrics}:
        metrics = [metric for metric in metrics_of(experiment, setup.newest).values() if metric.pooled]
        places = {
            Place(*result.key, metric.key): metric
            for metric in metrics
            for run in setup.runs
            for result in select(run, experiment)
            if applies(result.get(metric.key))
        }
        rows = [
            [metric.label, *place[1:4], format_measurement(place.pooled(setup)), _spread(place, setup)]
            for place, metric in places.items()
        ]
        columns = ["Figure", "Method", "Data set", "Variant", "Mean over seeds", "Range over seeds"]
        caption = f"The {experiment} experiment on {setup.newest.model}, over {len(setup.runs)} seeds."
        if rows:
            yield Table(caption, columns, rows, metrics=list(dict.fromkeys(places.values())))


def _spread(place: Place, setup: Setup) -> str:
    values = [m.value for run in setup.runs if (m := place.read(run)) and m.value is not None]
    return f"{format_number(min(values))} to {format_number(max(values))}" if values else "not estimable"
