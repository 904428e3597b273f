"""Seaborn charts of figures with 95% intervals. What is not estimable is never drawn as a value."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from refusal_bench.reports.canvas import add_legend, canvas, colours, figure_of
from refusal_bench.reports.document import Chart
from refusal_bench.reports.results import format_counts, format_measurement, format_number
from refusal_bench.tracking.records import Measurement, Metric

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHARE_LIMITS = (-0.04, 1.04)
_GUIDE = "#555555"
_CHARACTERS_ACROSS = 44


class Dot(NamedTuple):
    """One figure in an interval chart.

    Its colour follows `hue`, or `category` where no dot has a hue. `label` is shown in place of `category`.
    """

    category: str
    measurement: Measurement
    hue: str = ""
    label: str = ""


def interval_chart(
    caption: str, metric: Metric, dots: Sequence[Dot], *, share: bool = False, reference: float | None = None
) -> Chart:
    """Return a dot and interval per category and hue. `share` fixes the axis at 0 to 1; `reference` is dashed."""
    categories = list(dict.fromkeys(dot.category for dot in dots))
    hues = list(dict.fromkeys(dot.hue for dot in dots))
    palette = colours(hues if any(hues) else categories)
    names = {dot.category: dot.label or dot.category for dot in dots}
    labels = [textwrap.fill(name, 20, max_lines=2, placeholder="…") for name in names.values()]
    with canvas(0.8 + len(categories) * (0.18 + 0.17 * len(hues)) + 0.5 * any(hues)) as ax:
        places = [
            categories.index(dot.category) + 0.7 * ((hues.index(dot.hue) + 0.5) / len(hues) - 0.5)
            for dot in dots
        ]
        shades = [palette[dot.hue if any(hues) else dot.category] for dot in dots]
        _draw_dots(ax, list(zip(places, (dot.measurement for dot in dots), shades, strict=True)))
        ax.set_yticks(range(len(categories)), labels)
        ax.set(xlabel=metric.label, ylabel="", ylim=(max(len(categories), 1) - 0.5, -0.5))
        ax.yaxis.grid(False)
        for row in range(1, len(categories) if any(hues) else 0):
            ax.axhline(row - 0.5, color="#bbbbbb", linewidth=0.6)
        if share:
            ax.set_xlim(_SHARE_LIMITS)
        if reference is not None:
            ax.axvline(reference, color=_GUIDE, linestyle="--", linewidth=1)
        if any(hues):
            add_legend(ax, palette)
    values = "; ".join(
        f"{f'{d.category} {d.hue}'.strip()}: {format_measurement(d.measurement)}" for d in dots
    )
    caption += f" Bars are 95% intervals; {format_counts(dot.measurement for dot in dots)}."
    return Chart(figure_of(ax), caption, f"Dot chart of {metric.label}. {values}.", [metric])


def _draw_dots(ax: "Axes", dots: Sequence[tuple[float, Measurement, str]]) -> None:
    """Draw each (height, figure, colour) as a dot with its interval."""
    import seaborn as sns

    for y, measurement, colour in dots:
        if measurement.value is None:
            text = f"not estimable (n={measurement.n})"
            ax.text(0.04, y, text, transform=ax.get_yaxis_transform(), color=colour, va="center", fontsize=9)
        else:
            ax.plot(_bounds(measurement), [y, y], color=colour, linewidth=2)
    if known := [(m.value, y, colour) for y, m, colour in dots if m.value is not None]:
        values, heights, shades = map(list, zip(*known, strict=True))
        sns.scatterplot(x=values, y=heights, color=shades, s=60, zorder=3, ax=ax)


def _bounds(measurement: Measurement) -> np.ndarray:
    return np.array([measurement.ci_low, measurement.ci_high], dtype=float)


def line_chart(
    caption: str,
    metric: Metric,
    series: Mapping[str, Mapping[float, Measurement]],
    step_label: str,
    *,
    share: bool = False,
    log_steps: bool = False,
    reference: float | None = None,
    dated: bool = False,
) -> Chart:
    """Return a line and band per named sweep, as `results.sweep` gives them. A point not estimable is a gap.

    `reference` is a dashed level. `dated` steps are matplotlib's date numbers.
    """
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.ticker import MaxNLocator

    palette = colours(series)
    steps = sorted({step for points in series.values() for step in points})
    with canvas(2.8 + 0.3 * (1 + len(series) // 4)) as ax:
        for place, (name, points) in enumerate(series.items()):
            _draw_line(ax, points, palette[name], place, len(series))
        ax.set(xlabel=step_label, ylabel=textwrap.fill(metric.label, 28))
        if log_steps:
            ax.set_xscale("log")
        if dated:
            ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        elif log_steps or (len(steps) <= 10 and _spaced(steps, steps) == steps):
            positive = [step for step in steps if step > 0]
            ticks = _spaced(positive, list(np.log(positive))) if log_steps else steps
            ax.set_xticks(ticks, list(map(_tick, ticks)))
        else:
            ax.xaxis.set_major_locator(MaxNLocator(integer=all(step % 1 == 0 for step in steps)))
        if share:
            ax.set_ylim(_SHARE_LIMITS)
        if reference is not None:
            ax.axhline(reference, color=_GUIDE, linestyle="--", linewidth=1)
        add_legend(ax, palette)
    counts = format_counts(m for points in series.values() for m in points.values())
    spans = "; ".join(f"{name}: {_span(points, dated)}" for name, points in series.items())
    alt = f"Line chart of {metric.label} against {step_label}. {spans}."
    return Chart(figure_of(ax), f"{caption} Bands are 95% intervals; {counts}.", alt, [metric])


def _tick(step: float) -> str:
    return f"{step:g}" if step % 1 == 0 else f"{step:.2g}"


def _spaced(steps: Sequence[float], places: Sequence[float]) -> list[float]:
    """Return those rising `steps` whose labels have room, given their `places` on the axis."""
    kept: list[tuple[float, float]] = []
    for step, place in zip(steps, places, strict=True):
        if kept:
            characters = (len(_tick(kept[-1][0])) + len(_tick(step))) / 2 + 1.5
            if place - kept[-1][1] < characters * (places[-1] - places[0]) / _CHARACTERS_ACROSS:
                continue
        kept.append((step, place))
    return [step for step, _ in kept]


def _draw_line(ax: "Axes", points: Mapping[float, Measurement], colour: str, place: int, count: int) -> None:
    """Draw one sweep. Later lines are thinner, with smaller dots, so that one which they cover still shows."""
    import seaborn as sns

    steps = np.array(list(points))
    values = np.array([m.value for m in points.values()], dtype=float)
    if np.isnan(values).all():
        return
    low, high = np.transpose([_bounds(m) for m in points.values()])
    unbroken = np.isnan(values).cumsum()
    under = (count - 1 - place) / max(2, count - 1)
    look = {"linewidth": 1.2 + 2.4 * under, "markersize": 5 + 6 * under, "markeredgewidth": 0.5}
    sns.lineplot(x=steps, y=values, units=unbroken, estimator=None, color=colour, marker="o", ax=ax, **look)
    ax.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    # A point between two gaps has no band.
    ax.vlines(steps, low, high, color=colour, alpha=0.3, linewidth=1)


def _span(points: Mapping[float, Measurement], dated: bool) -> str:
    values = [(m.value, step) for step, m in points.items() if m.value is not None]
    if not values:
        return "not estimable"
    lowest, highest = (
        format_number(value) if dated else f"{format_number(value)} at {step:g}"
        for value, step in (min(values), max(values))
    )
    return f"lowest {lowest}, highest {highest}"
