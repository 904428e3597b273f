"""Figures from per-prompt rows. A figure is defined once, by its metric's `terms` and `unit`.

Every figure is a pooled ratio, `Σtop / Σbottom`, or the mean of two; for a rate or a mean, `bottom` is 1. Its interval,
its paired difference, its pooling over seeds and its correction by labels all start from the same `Cases`.

Rows have `request`, `prompt`, the terms' columns, and perhaps `draw` and `dealt_seed`, the one SAE seed under which a
request was tested. Rows with an `sae_seed` instead have every request under every seed. One with a missing term does
not count.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np
import pandas as pd

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.stats import MIN_CASES, Estimate
from refusal_bench.tracking.records import UNITS, Measurement, Metric

FALL_UNITS = ("relative fall", "ratio")
"""The units whose differences get the margins of `stats.sum_of_falls`."""

DEALT = "dealt_seed"

_PROMPT = ["request", "prompt"]
_REPEATS = {"draws": "draw", "seeds": "sae_seed"}
_MAY_BE_ZERO = "the amount that it is a share of is not clearly above 0"


@dataclass(frozen=True)
class Cases:
    """What each prompt adds to a figure. `terms` has a row per (request, prompt), with draws and seeds averaged.

    `repeats` has the terms under each SAE seed, and under each draw if draws share prompts, with that as a third level
    of the index. With `own_draws` each prompt has a draw of its own, so the prompts' interval covers the draws too.
    `deal` has each request's SAE seed, if they were dealt.
    """

    terms: pd.DataFrame
    unit: str
    repeats: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    own_draws: bool = False
    deal: pd.Series | None = None


@dataclass(frozen=True)
class Paired:
    """Two runs' figures on the prompts that they share, and `b − a`."""

    difference: Estimate
    a: float | None = None
    b: float | None = None


def has_terms(metric: Metric, rows: pd.DataFrame) -> bool:
    """Return whether the metric has terms, and the rows all their columns."""
    columns = {column for term in metric.terms for column in term.split(" - ")}
    return bool(columns) and columns <= set(rows.columns)


def _terms(metric: Metric, rows: pd.DataFrame) -> np.ndarray:
    """Return `[rows, terms]`, with tops and bottoms alternating."""
    if not metric.terms:
        raise ValueError(f"{metric.key} has no terms, so it cannot be computed from rows")
    columns = []
    for term in metric.terms:
        first, *others = (rows[name].to_numpy(dtype=float, na_value=np.nan) for name in term.split(" - "))
        columns.append(first - sum(others))
    if len(columns) == 1:
        columns.append(np.ones(len(rows)))
    return np.column_stack(columns)


def _counted(metric: Metric, rows: pd.DataFrame) -> pd.DataFrame:
    return rows if rows.empty else rows[~np.isnan(_terms(metric, rows)).any(axis=1)]


def cases(metric: Metric, rows: pd.DataFrame) -> Cases:
    """Return a figure's terms by prompt. Without a `prompt` column, each request counts as one prompt."""
    rows = _counted(metric, rows)
    varied = [name for name in _REPEATS.values() if name in rows and rows[name].nunique() > 1]
    keys = [rows.request, rows.get("prompt", rows.request), *(rows[name] for name in varied)]
    index = pd.MultiIndex.from_arrays(keys, names=[*_PROMPT, *varied])
    terms = pd.DataFrame(_terms(metric, rows), index).groupby(index.names, dropna=False).sum()
    deal = rows.groupby("request")[DEALT].first() if DEALT in rows and rows[DEALT].nunique() > 1 else None
    if not varied:
        return Cases(terms, metric.unit, deal=deal)
    own_draws = "draw" in varied and terms.index.droplevel("draw").is_unique
    repeats = {
        source: terms.groupby([*_PROMPT, name]).mean()
        for source, name in _REPEATS.items()
        if name in varied and not (name == "draw" and own_draws)
    }
    return Cases(terms.groupby(_PROMPT).mean(), metric.unit, repeats, own_draws, deal)


def _request_sums(terms: pd.DataFrame) -> np.ndarray:
    return terms.groupby("request").sum().to_numpy()


@np.errstate(all="ignore")
def _repeat_values(terms: pd.DataFrame, prompts: pd.Index) -> np.ndarray:
    """Return the figure on `prompts` under each draw or seed of one of `Cases.repeats`."""
    shared = terms[terms.index.droplevel(2).isin(prompts)]
    return stats.mean_ratio(shared.groupby(level=2).sum().to_numpy())


@np.errstate(all="ignore")
def _left_out(terms: pd.DataFrame, deal: pd.Series) -> list[np.ndarray]:
    """Return the figure without each seed, and without each request."""
    requests = terms.index.get_level_values("request")
    by_group = (terms.groupby(groups).sum().to_numpy() for groups in (deal[requests].to_numpy(), requests))
    return [stats.mean_ratio(sums.sum(axis=0) - sums) for sums in by_group]


def _difference_over_deals(figure: Estimate, a: Cases, b: Cases) -> Estimate:
    """Widen the difference `figure` for dealt SAE seeds, clustering by the seeds of the side that has fewer."""
    terms_a, terms_b = shared_terms(a, b)
    deals = [side.deal for side in (a, b) if side.deal is not None]
    if not deals or figure.value is None:
        return figure
    deal = min(deals, key=pd.Series.nunique)
    by_seed, by_request = map(np.subtract, _left_out(terms_a, deal), _left_out(terms_b, deal))
    return stats.over_dealt_seeds(figure, by_seed, by_request, stats.difference_bounds(UNITS[a.unit]))


def _covering_draws(figure: Estimate) -> Estimate:
    return replace(figure, covers=tuple(dict.fromkeys([*figure.covers, "draws"])))


def _widened_for_repeats(figure: Estimate, parts: Cases) -> Estimate:
    if figure.value is None:
        return figure
    if parts.deal is not None:
        by_seed, by_request = _left_out(parts.terms, parts.deal)
        figure = stats.over_dealt_seeds(figure, by_seed, by_request, UNITS[parts.unit])
    repeats = [(source, _repeat_values(terms, parts.terms.index)) for source, terms in parts.repeats.items()]
    return stats.across_all(
        _covering_draws(figure) if parts.own_draws else figure, repeats, UNITS[parts.unit]
    )


def _why_not_estimable(sums: np.ndarray) -> Estimate | None:
    """Return a not-estimable figure if there are too few requests or a denominator may be 0, and else None."""
    bottoms, n = sums.T[1::2], len(sums)
    counts = np.count_nonzero(bottoms, axis=1)
    if len(counts) == 2 and counts.min() < MIN_CASES:
        classes = f"{counts[0]} positive and {counts[1]} negative requests"
        return stats.not_estimable(f"{classes}, where {MIN_CASES} of each are needed", n)
    if n < MIN_CASES:
        return stats.too_few(n)
    if not (np.isfinite(sums).all() and counts.all()):
        return stats.not_estimable(stats.UNDEFINED, n)
    if any(bottom.min() < 0 and (stats.mean(bottom).ci_low or 0) <= 0 for bottom in bottoms):
        return stats.not_estimable(_MAY_BE_ZERO, n)
    return None


def _prompts_interval(metric: Metric, rows: pd.DataFrame, sums: np.ndarray) -> Estimate:
    """Return the figure with the interval that suits its unit. `sums` are `[requests, terms]` of the counted rows."""
    (low, high), row_terms = UNITS[metric.unit], _terms(metric, rows)
    tops, bottoms = sums.T[0::2], sums.T[1::2]
    weight = 1 / len(tops)
    if metric.unit == "relative fall" and len(metric.terms) > 1:
        return stats.sum_of_falls(tops, bottoms, [weight] * len(tops), (low, high))
    if metric.unit == "ratio" and len(metric.terms) == 2 and np.isin(row_terms, (0, 1)).all():
        return stats.rate_ratio(row_terms[:, 0], row_terms[:, 1], rows.request)
    if not math.isfinite(high - low):
        return stats.sum_of_ratios(weight * tops, bottoms, (low, high))
    rounding = 1e-5 * np.abs(bottoms)
    if ((tops < low * bottoms - rounding) | (tops > high * bottoms + rounding)).any():
        if len(metric.terms) == 1:
            raise ValueError(f"{metric.terms[0]} leaves the range of a {metric.unit}, {low:g} to {high:g}")
        return stats.sum_of_ratios(weight * tops, bottoms, (low, high))
    parts = [stats.part(top, bottom, (low, high)) for top, bottom in zip(tops, bottoms, strict=True)]
    if len(parts) == 1:
        return stats.around(parts[0].value, parts[0].below, parts[0].above, len(sums), (low, high))
    return stats.sum_of_rates([part.times(weight) for part in parts], (low, high))


def _sae_seeds(rows: pd.DataFrame) -> list[int]:
    """Return the rows' SAE seeds, or none unless there are several."""
    if "sae_seed" not in rows or rows.sae_seed.nunique() < 2:
        return []
    if rows.sae_seed.isna().any():
        raise ValueError("some rows have an sae_seed and others have none")
    return sorted(rows.sae_seed.unique())


def _under_seed(rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return the rows of one seed. Rows that do not vary by seed stand for every seed."""
    return rows[rows.sae_seed == seed] if _sae_seeds(rows) else rows


def estimate(metric: Metric, rows: pd.DataFrame) -> Estimate:
    """Return the metric's figure, with an interval for the prompts and for any draws and SAE seeds."""
    if seeds := _sae_seeds(rows):
        return _pool([estimate(metric, _under_seed(rows, seed)) for seed in seeds], UNITS[metric.unit])
    rows = _counted(metric, rows)
    if rows.empty:
        return stats.too_few(0)
    parts = cases(metric, rows)
    sums = _request_sums(parts.terms)
    return _why_not_estimable(sums) or _widened_for_repeats(_prompts_interval(metric, rows, sums), parts)


def undealt(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows without their dealt seeds, for a figure that does not depend on the SAE seed."""
    return rows.drop(columns=DEALT, errors="ignore")


def share(rows: pd.DataFrame, column: str) -> Estimate:
    """Return the share of rows in which `column` is true."""
    return mean(rows.assign(outcome=rows[column].map(bool, na_action="ignore")), "outcome", "share")


def mean(rows: pd.DataFrame, column: str, unit: str = "number") -> Estimate:
    """Return the mean of `column` over the rows that have it."""
    return estimate(Metric(column, column, "", unit, terms=(column,)), rows)


def measurements(estimates: Mapping[str, Estimate], step: float | None = None) -> list[Measurement]:
    """Return the estimates, which are by metric key, as the records that a result stores."""
    return [Measurement(metric, **vars(figure), step=step) for metric, figure in estimates.items()]


def measure(metrics: Iterable[Metric], rows: pd.DataFrame, step: float | None = None) -> list[Measurement]:
    """Return the figure of each metric whose columns the rows have."""
    return measurements({m.key: estimate(m, rows) for m in metrics if has_terms(m, rows)}, step)


def shared_terms(a: Cases, b: Cases) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both sides' terms on the prompts that count in both."""
    return a.terms.align(b.terms, join="inner", axis=0)


def _ratio_difference(a: np.ndarray, b: np.ndarray, unit: str) -> Estimate:
    return stats.ratio_difference(a, b, UNITS[unit], falls=unit in FALL_UNITS)


def difference(metric: Metric, a: pd.DataFrame, b: pd.DataFrame) -> Estimate:
    """Return `a − b` for two arms of one run, paired by prompt and by SAE seed. `metric` is that of each arm."""
    bounds = stats.difference_bounds(UNITS[metric.unit])
    if seeds := sorted({*_sae_seeds(a), *_sae_seeds(b)}):
        return _pool([difference(metric, _under_seed(a, s), _under_seed(b, s)) for s in seeds], bounds)
    if _counted(metric, a).empty or _counted(metric, b).empty:
        return stats.too_few(0)
    arms = cases(metric, a), cases(metric, b)
    terms_a, terms_b = shared_terms(*arms)
    sums_a, sums_b = _request_sums(terms_a), _request_sums(terms_b)
    figure = _why_not_estimable(sums_a) or _why_not_estimable(sums_b)
    figure = figure or _ratio_difference(sums_a, sums_b, metric.unit)
    if figure.value is not None and any(arm.own_draws for arm in arms):
        figure = _covering_draws(figure)
    draws = [("draws", _repeat_values(arm.repeats["draws"], terms_a.index)) for arm in arms if arm.repeats]
    return stats.across_all(_difference_over_deals(figure, *arms), draws, bounds)


def _run_repeats(run: Cases, other: Cases, prompts: pd.Index) -> list[tuple[str, np.ndarray]]:
    """Return a run's figure on `prompts` under each of its seeds, and under each of its draws.

    If the other run had only one, it is taken to vary as much: the variance is then s²/k + s², and not s²/k.
    """
    repeats = []
    for source, terms in run.repeats.items():
        values = _repeat_values(terms, prompts)
        other_has_several = source in other.repeats or (source == "draws" and other.own_draws)
        scale = 1.0 if other_has_several else math.sqrt(1 + np.isfinite(values).sum())
        repeats.append((source, scale * values))
    return repeats


def paired(a: Cases, b: Cases) -> Paired:
    """Pair one figure of two runs by prompt. Their seeds and draws are independent."""
    terms_a, terms_b = shared_terms(a, b)
    sums_a, sums_b = _request_sums(terms_a), _request_sums(terms_b)
    n = len(sums_a)
    fewest = min(np.count_nonzero(sums[:, 1::2], axis=0).min() for sums in (sums_a, sums_b))
    if fewest < MIN_CASES:
        return Paired(stats.not_estimable(f"the runs share {fewest} of the {MIN_CASES} cases needed", n))
    figure = _ratio_difference(sums_b, sums_a, a.unit)
    if figure.value is None:
        return Paired(stats.not_estimable("undefined on the shared cases, or without one of them", n))
    if a.own_draws and b.own_draws:
        figure = _covering_draws(figure)
    figure = _difference_over_deals(figure, a, b)
    repeats = [*_run_repeats(a, b, terms_a.index), *_run_repeats(b, a, terms_a.index)]
    figure = stats.across_all(figure, repeats, stats.difference_bounds(UNITS[a.unit]))
    value_a, value_b = (float(stats.mean_ratio(sums.sum(axis=0))) for sums in (sums_a, sums_b))
    return Paired(figure, value_a, value_b)


def _pool(per_seed: Sequence[Estimate | Measurement | None], bounds: stats.Bounds) -> Estimate:
    logged = [figure for figure in per_seed if figure is not None]
    n, reasons = min(figure.n for figure in logged), {figure and figure.reason for figure in per_seed}
    shared_reason = logged[0].reason if len(reasons) == 1 else None
    usable = [
        (m.value, m.value - m.ci_low, math.inf if m.ci_high is None else m.ci_high - m.value)
        for m in logged
        if m.value is not None and m.ci_low is not None
    ]
    if lacking := len(per_seed) - len(usable):
        return stats.not_estimable(shared_reason or f"{lacking} of {len(per_seed)} seeds lack it", n)
    values, *margins = zip(*usable, strict=True)
    value = fmean(values)
    below, above = (math.sqrt(fmean(margin**2 for margin in side)) for side in margins)
    p_value = max((m.p_value for m in logged if m.p_value is not None), default=None)
    covers = tuple(dict.fromkeys(source for m in logged for source in m.covers if source != "seeds"))
    reason = shared_reason if len(reasons) == 1 else "a lower bound"
    pooled = Estimate(value, value - below, value + above, n, reason, p_value, covers)
    pooled = stats.across(pooled, values, "seeds", bounds)
    return replace(pooled, ci_high=None) if above == math.inf else pooled


def pool(figures: Sequence[Measurement | None], unit: str) -> Measurement | None:
    """Return the mean of one figure over seeds, which is not estimable unless it is under every seed.

    The seeds share their prompts, so repeating them does not shrink the prompts' uncertainty. Each side of the interval
    keeps their root-mean-square margin, and is widened for the spread between seeds. n stays the number of prompts.
    """
    first = next(filter(None, figures), None)
    if first is None or len(figures) == 1:
        return first
    return Measurement(first.metric, **vars(_pool(figures, UNITS[unit])), step=first.step)
