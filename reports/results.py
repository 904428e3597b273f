"""Picking results out of a run, and putting their figures into words and tables."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from refusal_bench.reports.document import Table
from refusal_bench.reports.view import counts
from refusal_bench.tracking.records import METHODS, Measurement, Metric, Placeholder, Result, Run

MISSING = "–"
ALPHA = 0.05
GREEDY = "greedy"
_NARROW = 0.02


def select(
    run: Run,
    experiment: str,
    *,
    method: str | None = None,
    dataset: str | None = None,
    variant: str | None = None,
) -> list[Result]:
    """Return the matching results, by data set, then method in its usual order, then variant."""
    matching = [
        result
        for result in run.results
        if result.experiment == experiment
        and method in (None, result.method)
        and dataset in (None, result.dataset)
        and variant in (None, result.variant)
    ]
    return sorted(matching, key=_order)


def _order(result: Result) -> tuple[str, int, str, str]:
    rank = METHODS.index(result.method) if result.method in METHODS else len(METHODS)
    padded_variant = re.sub(r"\d+", lambda digits: digits[0].zfill(9), result.variant)
    return result.dataset, rank, result.method, padded_variant


def figures(results: Iterable[Result], metric: Metric) -> list[tuple[Result, Measurement]]:
    """Return each result that logged the metric, with its figure, estimable or not."""
    return [(result, figure) for result in results if (figure := result.get(metric.key))]


def sweep(result: Result, metric: Metric) -> dict[float, Measurement]:
    """Return a metric's sweep points by step, in ascending order."""
    points = {m.step: m for m in result.measurements if m.metric == metric.key and m.step is not None}
    return dict(sorted(points.items()))


def format_number(value: float, decimals: int = 2) -> str:
    """Return the value to that many decimals, or to more if it would otherwise read as zero."""
    return f"{value:.1g}" if 0 < abs(value) < 0.5 / 10**decimals else f"{value + 0.0:.{decimals}f}"


def format_value(figure: Measurement) -> str:
    """Return the estimate alone, marked if it is only a lower bound."""
    if figure.value is None:
        return MISSING
    return f"≥{format_number(figure.value)}" if figure.reason else format_number(figure.value)


def format_interval(measurement: Measurement, decimals: int = 2) -> str:
    """Return the interval with a space before it, or nothing where there is none."""
    if measurement.ci_low is None:
        return ""
    low = format_number(measurement.ci_low, decimals)
    if measurement.ci_high is None:
        return f" [{low} or more]"
    return f" [{low}, {format_number(measurement.ci_high, decimals)}]"


def format_brief(figure: Measurement) -> str:
    """Return `0.82 [0.75, 0.88]`."""
    return format_value(figure) + format_interval(figure)


def _decimals(measurement: Measurement) -> int:
    """Return how many decimals to show: 0 for a count, and 3 where 2 would blur the interval."""
    if measurement.metric in counts() and (measurement.value or 0) % 1 == 0:
        return 0
    low, high = measurement.ci_low, measurement.ci_high
    return 3 if low is not None and high is not None and 0 < high - low < _NARROW else 2


def format_measurement(measurement: Measurement | None) -> str:
    """Return `0.82 [0.75, 0.88], n=140 +seeds`, with any p-value after it, or `not estimable: reason (n=3)`."""
    if measurement is None:
        return MISSING
    if measurement.value is None:
        return f"not estimable: {measurement.reason} (n={measurement.n})"
    decimals = _decimals(measurement)
    text = f"{format_number(measurement.value, decimals)}{format_interval(measurement, decimals)}"
    if measurement.reason:
        text = f"{measurement.reason} of {text}"
    text += f", n={measurement.n}" + "".join(f" +{source}" for source in measurement.covers[1:])
    if measurement.p_value is not None:
        text += ", p<0.001" if measurement.p_value < 0.001 else f", p={measurement.p_value:.3f}"
    return text


def format_percent(value: float | None) -> str:
    """Return the value as a whole percent, unless that would read as zero."""
    return "?" if value is None else f"{100 * float(format_number(value)):g}%"


def format_share(figure: Measurement | None) -> str:
    """Return `82% (75% to 88%, n=140)`."""
    if figure is None or figure.value is None:
        return "a share that is not estimable"
    value, low, high = map(format_percent, (figure.value, figure.ci_low, figure.ci_high))
    return f"{value} ({low} to {high}, n={figure.n})"


def format_param(value: object) -> str:
    if isinstance(value, list | tuple):
        return " / ".join(map(format_param, value))
    if isinstance(value, float):
        return f"{value:.3g}"
    return MISSING if value is None else str(value)


def visible(text: str) -> str:
    """Return the text with control and other unprintable characters written out, as in `\\n`."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_time(run: Run) -> str:
    return f"{run.started:%Y-%m-%d %H:%M %Z}".strip()


def applies(measurement: Measurement | None) -> bool:
    """Return whether there is such a figure, estimable or not."""
    return measurement is not None and not isinstance(measurement, Placeholder)


def _cell(measurement: Measurement | None) -> str:
    return format_measurement(measurement) if applies(measurement) else MISSING


def format_counts(measurements: Iterable[Measurement]) -> str:
    """Return `n=140`, or `n=118–140` where the figures rest on different numbers of cases."""
    sizes = sorted({m.n for m in measurements}) or [0]
    return f"n={sizes[0]}" if len(sizes) == 1 else f"n={sizes[0]}–{sizes[-1]}"


def results_table(
    caption: str,
    results: Sequence[Result],
    labels: Mapping[str, Callable[[Result], str]],
    metrics: Sequence[Metric],
    notes: Sequence[str] = (),
) -> Table:
    """Return a row per result: the `labels` columns, then a column per metric. Empty ones are left out."""
    shown = [metric for metric in metrics if any(result.get(metric.key) for result in results)]
    rows = [
        [label(result) for label in labels.values()] + [_cell(result.get(metric.key)) for metric in shown]
        for result in results
        if any(applies(result.get(metric.key)) for metric in shown)
    ]
    return Table(caption, [*labels, *(metric.label for metric in shown)], rows, notes, shown)


def escaped(text: str) -> str:
    """Return the text on one line, with line breaks and control characters spelt out."""
    return json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', '"')


def covers(run: Run, source: str) -> bool:
    """Return whether any of the run's intervals allows for that source of chance."""
    return any(source in figure.covers for result in run.results for figure in result.measurements)


def decoding(result: Result) -> str:
    """Return how the replies behind the result were drawn."""
    return result.params.get("decoding", GREEDY)


def reasoning_mode(run: Run) -> str:
    """Return "on", "off" or "none". A run of an earlier release says only whether it was on."""
    return run.digests.get("reasoning") or ("on" if run.settings.get("model", {}).get("thinking") else "none")
