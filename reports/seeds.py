"""Figures over runs that differ only in their seed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from refusal_bench.reports.catalogue import metrics_of, views
from refusal_bench.reports.document import Block, Group, Paragraph, Section, Table
from refusal_bench.reports.figures import pool
from refusal_bench.reports.grouping import Setup, names
from refusal_bench.reports.results import applies, format_measurement, format_number, select
from refusal_bench.tracking.records import Measurement, Run

NOTE = (
    "A figure over several seeds is their mean. Its interval joins the spread between seeds to one run's own "
    "uncertainty, and n is that of one run, because the seeds share their prompts. Two or three seeds say "
    "little about the spread, so their interval can be much wider than one run's."
)


class Place(NamedTuple):
    """Where a figure lies in a run."""

    experiment: str
    method: str
    dataset: str
    variant: str
    metric: str

    def read(self, run: Run) -> Measurement | None:
        found = (r for r in run.results if (r.experiment, r.method, r.dataset, r.variant) == self[:4])
        return next((result.get(self.metric) for result in found), None)

    def pooled(self, setup: Setup) -> Measurement | None:
        metric = metrics_of(self.experiment, setup.newest).get(self.metric)
        return pool([self.read(run) for run in setup.runs], metric.unit if metric else "number")


def known(setup: Setup, place: Place) -> Measurement | None:
    """The pooled figure, if it is estimable."""
    figure = place.pooled(setup)
    return figure if figure and figure.value is not None else None


def build(shown: Sequence[Setup]) -> Section | None:
    """Each experiment's main figures, for those of the setups that have several seeds."""
    labels = names(shown)
    groups = [
        Group(f"{labels[setup.newest.run_id]}: {len(setup.runs)} seeds", list(_tables(setup)))
        for setup in shown
        if len(setup.runs) > 1
    ]
    return Section("Repeated seeds", blocks=[Paragraph(NOTE), *groups]) if groups else None


def _tables(setup: Setup) -> Iterator[Block]:
    for experiment in {**views(), **setup.newest.metrics}:
        metrics = [metric for metric in metrics_of(experiment, setup.newest).values() if metric.pooled]
        places = {
            Place(experiment, result.method, result.dataset, result.variant, metric.key): metric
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
