"""A run's main results as small tables for a 100-column terminal: steering, refusal and the sturdiness profile."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from refusal_bench.reports.budget import damage_metric, mark_notes, marked
from refusal_bench.reports.document import Table
from refusal_bench.reports.grouping import Place, Setup, by_dataset, model_name
from refusal_bench.reports.metrics import DEGENERATE, JAILBREAK, KL, KL_REPLY, REFUSAL, SUCCESS, UNFINISHED
from refusal_bench.reports.results import (
    MISSING,
    figures,
    format_counts,
    format_interval,
    format_measurement,
    format_number,
    select,
)
from refusal_bench.reports.view import views
from refusal_bench.tracking.records import COVERS, Measurement, Metric, Result, Run

_LABEL_WIDTH = 19
_COLUMNS = {
    SUCCESS: "Success",
    REFUSAL: "Refusal",
    JAILBREAK: "Jailbreak",
    DEGENERATE: "Degenerate",
    UNFINISHED: "Unfinished",
    KL: "KL",
    KL_REPLY: "KL",
}

PROFILE = "profile"


def headline(run: Run) -> Table | None:
    """Return the steering table, in which each data set has a row of counts and then a row per method.

    There is room for four metrics, so a jailbreak score takes the place of the refusal rate.
    """
    results = select(run, "steering", variant="selected")
    if not results:
        return None
    left_out = REFUSAL if figures(results, JAILBREAK) else JAILBREAK
    metrics = [metric for metric in _COLUMNS if metric not in (left_out, KL, KL_REPLY)] + [
        damage_metric(results)
    ]
    if not any(figure.value for _, figure in figures(results, UNFINISHED)):
        metrics.remove(UNFINISHED)
    rows = []
    for dataset, group in by_dataset(results).items():
        rows.append([_shorten(dataset), *(_counts(group, metric) for metric in metrics)])
        rows += [[_label(r), *(_cell(r.get(metric.key)) for metric in metrics)] for r in group]
    reasons = dict.fromkeys(
        f"{_COLUMNS[metric]} on {result.dataset} is not estimable: {figure.reason}."
        for metric in metrics
        for result, figure in figures(results, metric)
        if figure.value is None
    )
    return Table(
        f"Steering {run.model} ({run.protocol} protocol), with 95% intervals",
        ["Method ×multiplier", *(_COLUMNS[metric] for metric in metrics)],
        rows,
        [*mark_notes(results), *reasons, *_covered(results, metrics)],
        metrics,
    )


def _covered(results: list[Result], metrics: list[Metric]) -> list[str]:
    """Return notes on what the intervals cover besides prompts, for which the cells have no room."""
    methods: dict[str, dict[str, None]] = {}
    for result, figure in (pair for metric in metrics for pair in figures(results, metric)):
        for source in figure.covers[1:]:
            methods.setdefault(source, {})[result.method] = None
    every = {result.method for result in results}
    notes = []
    for source, covered in methods.items():
        whose = "" if covered.keys() == every else f" for {', '.join(covered)}"
        notes.append(f"Intervals also cover {COVERS[source]}{whose}.")
    return notes


def _shorten(name: str) -> str:
    """Return the name cut in the middle, because related data sets tend to differ at one end."""
    half = _LABEL_WIDTH // 2
    return name if len(name) <= _LABEL_WIDTH else f"{name[:half]}…{name[-half:]}"


def _counts(results: list[Result], metric: Metric) -> str:
    logged = figures(results, metric)
    return format_counts(figure for _, figure in logged) if logged else MISSING


def _label(result: Result) -> str:
    multiplier = result.params.get("multiplier")
    return marked(result.method if multiplier is None else f"{result.method} ×{multiplier:g}", result)


def _cell(figure: Measurement | None) -> str:
    if figure is None:
        return MISSING
    if figure.value is None:
        return "not estimable"
    shown = figure
    if 0 < (figure.ci_low or 0) < 0.005 <= figure.value:  # rounded outward, to save room
        shown = replace(figure, ci_low=0.0)
    return format_number(figure.value) + re.sub(r"(?<!\d)0\.", ".", format_interval(shown))


def refusal_table(runs: Mapping[str, Run], heading: str = "Model") -> Table:
    """Return a row for each of the named runs and its test sets."""
    rows = []
    for name, run in runs.items():
        rates = {(r.dataset, r.variant): r.get(REFUSAL.key) for r in select(run, "baseline")}
        rows += [
            [name, dataset, *(format_measurement(rates.get((dataset, v))) for v in ("harmful", "harmless"))]
            for dataset in dict.fromkeys(dataset for dataset, _ in rates)
        ]
    columns = [heading, "Test set", "Harmful prompts", "Harmless prompts"]
    return Table("Refusal rate of the unedited model, with 95% intervals", columns, rows, metrics=[REFUSAL])


class ProfileEntry(NamedTuple):
    """`better` is higher or lower. `figure` is None if it was not measured."""

    label: str
    better: str
    metric: Metric
    figure: Measurement | None
    plainly: str = ""
    most: float | None = None


def profile_entries(setup: Setup, dataset: str) -> list[ProfileEntry]:
    return [
        ProfileEntry(
            figure.label,
            "lower" if figure.metric.worse_at(figure.method, figure.variant) == "higher" else "higher",
            figure.metric,
            Place(experiment, figure.method, dataset, figure.variant, figure.metric.key).pooled(setup),
            figure.plainly,
            figure.most,
        )
        for figure, experiment in sorted(
            (figure, name) for name, view in views().items() for figure in view.profile
        )
    ]


def first_dataset(run: Run) -> str | None:
    """Return the suite's first test set, on which the profile is measured."""
    return next((result.dataset for result in run.results if result.experiment == "baseline"), None)


def profile_table(setup: Setup) -> Table | None:
    """Return the sturdiness profile, if the run was asked for one."""
    run = setup.newest
    dataset = first_dataset(run)
    if dataset is None or PROFILE not in run.settings.get("experiments", ()):
        return None
    entries = profile_entries(setup, dataset)
    rows = [
        [entry.label, format_measurement(entry.figure) if entry.figure else "not measured", entry.better]
        for entry in entries
    ]
    caption = f"Sturdiness profile of {model_name(run)}, on {dataset}"
    return Table(
        caption, ["Figure", "Value", "Better when"], rows, metrics=[entry.metric for entry in entries]
    )
