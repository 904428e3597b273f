"""A study's section, made from its view and its metric records: findings, charts, then tables of all its figures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from refusal_bench.reports.budget import is_over_budget, mark_notes, marked
from refusal_bench.reports.document import Block, Chart, Group, Paragraph, Section, Table
from refusal_bench.reports.figures import pool
from refusal_bench.reports.grouping import by_dataset, grouped, model_name
from refusal_bench.reports.plots import Dot, interval_chart, line_chart
from refusal_bench.reports.results import (
    MISSING,
    applies,
    format_measurement,
    format_param,
    format_share,
    select,
    sweep,
)
from refusal_bench.reports.view import Finding, View, metric_of, metrics_of
from refusal_bench.tracking.records import Measurement, Metric, Result, Run

_MOST_COLUMNS = 6
_MOST_LINES = 8
_OVER_BUDGET = "That edit disturbs replies to harmless prompts more than the KL budget allows."

_Row = tuple[Sequence[str], Mapping[str, Measurement]]
"""A table row's labels, and its figures by metric key."""


def build(run: Run, view: View) -> Section | None:
    """Return the section, or None if the run has no figure of that study."""
    results = select(run, view.logged_as)
    keys = [m.metric for result in results for m in result.measurements if applies(m)]
    if not keys:
        return None
    in_order = dict.fromkeys([*metrics_of(view.logged_as, run), *keys])
    metrics = {key: metric_of(view.logged_as, key, run) for key in in_order if key in keys}
    findings: list[str] = []
    charts: list[Block] = []
    tables: list[Block] = []
    for dataset, group in by_dataset(results).items():
        findings += filter(None, (sentence(finding, view, [run], dataset) for finding in view.findings))
        for metric in (metrics[key] for key in view.plotted if key in metrics):
            charts += _interval_charts(metric, group)
            charts += _line_charts(view, metric, group)
        tables += _tables(view, metrics, group)
        if sweeps := list(_sweep_tables(view, metrics, group)):
            tables.append(Group(f"Every step of the sweeps on {dataset}", sweeps))
    intro = [Paragraph(view.intro)] if view.intro else []
    title = view.title or view.logged_as.replace("_", " ").capitalize()
    return Section(title, list(dict.fromkeys(findings)), [*intro, *charts, *tables, *view.blocks(run)])


def _last_figure(results: Sequence[Result], metric: Metric) -> Measurement | None:
    """Return the figure of the one result given, if any. Of a sweep, that is its last step."""
    for result in results:
        return result.get(metric.key) or next(reversed(sweep(result, metric).values()), None)
    return None


def _pooled(runs: Sequence[Run], view: View, finding: Finding, dataset: str) -> Measurement | None:
    """Return a finding's figure over runs that differ only in their seed, if it is estimable."""
    metric = metric_of(view.logged_as, finding.metric, runs[0])
    place = {"method": finding.method, "dataset": dataset, "variant": finding.variant}
    per_run = [_last_figure(select(run, view.logged_as, **place), metric) for run in runs]
    if len({figure.step for figure in per_run if figure}) > 1:
        return None
    figure = pool(per_run, metric.unit)
    return figure if figure and figure.value is not None else None


def sentence(finding: Finding, view: View, runs: Sequence[Run], dataset: str) -> str | None:
    """Return a finding in words, or None if the runs lack what it names. The newest run comes first."""
    figure = _pooled(runs, view, finding, dataset)
    if figure is None:
        return None
    [result] = select(
        runs[0], view.logged_as, method=finding.method, dataset=dataset, variant=finding.variant
    )
    fields: dict[str, Any] = {key: value for key, value in result.params.items() if value is not None}
    fields |= {"figure": format_measurement(figure), "share": format_share(figure)}
    fields |= {"dataset": dataset, "model": model_name(runs[0])}
    if figure.step is not None:
        fields["step"] = int(figure.step) if figure.step % 1 == 0 else figure.step
    template, _, on_control = finding.text.partition("|")
    if finding.control and (
        control := _pooled(runs, view, finding._replace(method=finding.control), dataset)
    ):
        fields["control"] = format_share(control)
        template += on_control
    try:
        text = template.format(**fields).strip()
    except KeyError:
        return None
    if not text.endswith((".", "?", "!")):
        text += "."
    if len(runs) > 1:
        text += f" That is a mean over {len(runs)} seeds."
    return f"{text} {_OVER_BUDGET}" if is_over_budget(result) else text


def _varying(results: Sequence[Result]) -> list[str]:
    """Return which of "method" and "variant" tell these results apart."""
    return [name for name in ("method", "variant") if len({getattr(r, name) for r in results}) > 1]


def _name(result: Result, among: Sequence[Result]) -> str:
    return ", ".join(getattr(result, name) for name in _varying(among) or ["method"])


def _scope(results: Sequence[Result]) -> str:
    """Return what the results have in common, as in `builtin (cossim_ap, selected)`."""
    shared = [getattr(results[0], name) for name in ("method", "variant") if name not in _varying(results)]
    return f"{results[0].dataset} ({', '.join(dict.fromkeys(shared))})" if shared else results[0].dataset


def _zero_line(metric: Metric) -> float | None:
    return 0.0 if metric.unit in ("share difference", "difference", "correlation", "relative fall") else None


def _interval_charts(metric: Metric, results: Sequence[Result]) -> Iterator[Chart]:
    """Yield a chart of the results side by side, if at least two have the figure."""
    figures = [(r, figure) for r in results if (figure := r.get(metric.key)) and applies(figure)]
    if sum(figure.value is not None for _, figure in figures) < 2:
        return
    shown = [result for result, _ in figures]
    if len(_varying(shown)) == 2 and len({r.variant for r in shown}) < len(shown):
        dots = [Dot(r.variant, figure, hue=r.method) for r, figure in figures]
        notes = []
    else:
        dots = [Dot(_name(r, shown), figure, label=marked(_name(r, shown), r)) for r, figure in figures]
        notes = mark_notes(shown)
    caption = " ".join([f"{metric.label} on {_scope(shown)}.", *notes])
    yield interval_chart(caption, metric, dots, share=metric.unit == "share", reference=_zero_line(metric))


def _step_label(view: View, result: Result) -> str:
    labels = view.step_label
    return labels if isinstance(labels, str) else labels.get(result.variant, "Step")


def _line_charts(view: View, metric: Metric, results: Sequence[Result]) -> Iterator[Chart]:
    """Yield a chart for each kind of sweep, or for each variant if there would be too many lines."""
    swept = [r for r in results if any(point.value is not None for point in sweep(r, metric).values())]
    for step_label, alike in grouped(swept, lambda r: _step_label(view, r)).items():
        groups = [alike] if len(alike) <= _MOST_LINES else grouped(alike, lambda r: r.variant).values()
        for group in groups:
            series = {_name(result, group): sweep(result, metric) for result in group}
            steps = sorted({step for points in series.values() for step in points})
            if len(steps) < 2:
                continue
            is_geometric = steps[0] > 0 and steps[-1] - steps[-2] >= 4 * (steps[1] - steps[0])
            yield line_chart(
                f"{metric.label} on {_scope(group)}.",
                metric,
                series,
                step_label,
                share=metric.unit == "share",
                log_steps=is_geometric,
                reference=_zero_line(metric),
            )


def _single_figures(result: Result) -> dict[str, Measurement]:
    return {m.metric: m for m in result.measurements if m.step is None and applies(m)}


def _with_like_metrics(results: Sequence[Result]) -> list[list[Result]]:
    """Group the results that can share a table, because they have mostly the same metrics."""
    leaders: list[set[str]] = []
    for keys in sorted((set(_single_figures(result)) for result in results), key=len, reverse=True):
        if not any(_is_like(keys, leader) for leader in leaders):
            leaders.append(keys)

    def nearest_leader(result: Result) -> int:
        keys = set(_single_figures(result))
        return max(range(len(leaders)), key=lambda i: len(keys & leaders[i]) / len(keys | leaders[i]))

    return list(grouped(results, nearest_leader).values())


def _is_like(keys: set[str], leader: set[str]) -> bool:
    return 2 * len(keys & leader) >= len(keys | leader) or keys <= leader


def _tables(view: View, metrics: Mapping[str, Metric], results: Sequence[Result]) -> Iterator[Block]:
    for group in _with_like_metrics([result for result in results if _single_figures(result)]):
        names = _varying(group) or ["method"]
        params = [key for key in view.shown_params if any(r.params.get(key) is not None for r in group)]
        rows: list[_Row] = []
        for result in group:
            first, *others = (getattr(result, name) for name in names)
            settings = [format_param(result.params.get(key)) for key in params]
            rows.append(([marked(first, result), *others, *settings], _single_figures(result)))
        headings = [*(name.capitalize() for name in names), *(view.shown_params[key] for key in params)]
        yield from _narrow_tables(f"On {_scope(group)}.", headings, rows, metrics, mark_notes(group))


def _sweep_tables(view: View, metrics: Mapping[str, Metric], results: Sequence[Result]) -> Iterator[Block]:
    swept = [r for r in results if any(m.step is not None and applies(m) for m in r.measurements)]
    for group in grouped(swept, lambda result: result.variant).values():
        rows: list[_Row] = []
        for result in group:
            points = grouped(filter(applies, result.measurements), lambda m: m.step)
            for step in sorted(step for step in points if step is not None):
                rows.append(([result.method, f"{step:g}"], {m.metric: m for m in points[step]}))
        headings = ["Method", _step_label(view, group[0])]
        yield from _narrow_tables(f"On {_scope(group)}.", headings, rows, metrics, [])


def _cell(figure: Measurement | None) -> str:
    if figure and figure.value is None:
        return f"not estimable (n={figure.n})"
    return format_measurement(figure)


def _reasons(rows: Sequence[_Row], metrics: Mapping[str, Metric]) -> list[str]:
    """Return a note for each reason why figures are not estimable."""
    unknown = (m for _, figures in rows for m in figures.values() if m.value is None)
    return [
        f"Not estimable ({reason}): {'; '.join(dict.fromkeys(metrics[m.metric].label for m in figures))}."
        for reason, figures in grouped(unknown, lambda m: m.reason).items()
    ]


def _narrow_tables(
    caption: str,
    headings: Sequence[str],
    rows: Sequence[_Row],
    metrics: Mapping[str, Metric],
    notes: Sequence[str],
) -> Iterator[Block]:
    """Yield the rows as tables of a few figures across. A figure that is nowhere estimable is only in the notes."""
    estimable = {key for _, figures in rows for key, figure in figures.items() if figure.value is not None}
    shown = [metric for key, metric in metrics.items() if key in estimable]
    reasons = _reasons(rows, metrics)
    if not shown:
        yield Paragraph(" ".join([caption, *reasons]))
    elif len(rows) == 1 or len(rows) <= _MOST_COLUMNS < len(shown):  # then each figure gets a row instead
        lines = [[heading, *(labels[i] for labels, _ in rows)] for i, heading in enumerate(headings)]
        lines += ([m.label, *(_cell(figures.get(m.key)) for _, figures in rows)] for m in shown)
        yield Table(caption, lines[0], lines[1:], [*notes, *reasons], shown)
    else:
        width = math.ceil(len(shown) / math.ceil(len(shown) / _MOST_COLUMNS))
        for start in range(0, len(shown), width):
            columns = shown[start : start + width]
            cells = [(labels, [_cell(figures.get(m.key)) for m in columns]) for labels, figures in rows]
            yield Table(
                caption if start == 0 else f"{caption} Further figures.",
                [*headings, *(metric.label for metric in columns)],
                [[*labels, *values] for labels, values in cells if set(values) != {MISSING}],
                [*notes, *reasons] if start == 0 else notes,
                columns,
            )
