"""Paired differences, their p-values, and the correction of a family of them.

A figure is a pooled ratio, `Σtop / Σbottom`, or the mean of several. Each side is given as `[requests, terms]`: each
request's sums, with tops and bottoms alternating. The one test swaps the two sides within requests.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import isfinite

import numpy as np

from refusal_bench.benchmark.stats.estimate import (
    MIN_CASES,
    UNDEFINED,
    Bounds,
    Estimate,
    not_estimable,
    part,
    too_few,
)
from refusal_bench.benchmark.stats.estimators import sum_of_falls, sum_of_rates, sum_of_ratios
from refusal_bench.benchmark.stats.nonparametric import interval

_EXACT_UP_TO = 15
_BATCH, _BATCHES = 2_000, 25
_ENOUGH = 200
"""Drawing stops once this many swaps were as extreme, which puts the p-value within about 14% of exact."""


def mean_ratio(sums: np.ndarray) -> np.ndarray:
    """Return the mean of the ratios whose tops and bottoms alternate along the last axis."""
    return (sums[..., 0::2] / sums[..., 1::2]).mean(axis=-1)


def difference_bounds(bounds: Bounds) -> Bounds:
    """Return the range of a difference between two figures that lie within `bounds`."""
    low, high = bounds
    return low - high, high - low


def _swaps(n: int) -> Iterator[np.ndarray]:
    """Yield batches of `[swaps, n]` zeros and ones: all that there are, if they are few."""
    if n <= _EXACT_UP_TO:
        yield (np.arange(2**n)[:, None] >> np.arange(n)) & 1
        return
    rng = np.random.default_rng(0)
    for _ in range(_BATCHES):
        yield rng.integers(2, size=(_BATCH, n), dtype=bool)


def _permutation_p_value(a: np.ndarray, b: np.ndarray) -> float:
    # A ratio has no scale, but two SAEs' activations do: unscaled, the larger would swamp every swap.
    a, b = (side / side[:, 1::2].sum(axis=0).repeat(2) for side in (a, b))
    moves = (b - a)[(a != b).any(axis=1)]
    total_a, total_b = a.sum(axis=0), b.sum(axis=0)
    observed = abs(mean_ratio(total_a) - mean_ratio(total_b))
    rounding = 1e-12 * max(np.abs(a[:, 0::2]).sum(), np.abs(b[:, 0::2]).sum())
    extreme = drawn = int(len(moves) > _EXACT_UP_TO)  # a random sample of swaps also counts the data itself
    for swaps in _swaps(len(moves)):
        moved = swaps.astype(float) @ moves
        milder = np.abs(mean_ratio(total_a + moved) - mean_ratio(total_b - moved)) < observed - rounding
        extreme += int((~milder).sum())
        drawn += len(swaps)
        if extreme >= _ENOUGH:
            break
    return extreme / drawn


def _difference_interval(a: np.ndarray, b: np.ndarray, bounds: Bounds, falls: bool) -> Estimate:
    n_ratios = a.shape[1] // 2
    tops, bottoms = np.hstack([a, b]).T[0::2], np.hstack([a, b]).T[1::2]
    weights = [1 / n_ratios] * n_ratios + [-1 / n_ratios] * n_ratios
    if falls:
        return sum_of_falls(tops, bottoms, weights)
    part_bounds = bounds
    if np.array_equal(a[:, 1::2], b[:, 1::2]):  # then it is a ratio of differences, which is tighter
        tops, bottoms, weights = (a - b).T[0::2], a.T[1::2], weights[:n_ratios]
        part_bounds = difference_bounds(bounds)
    if not isfinite(bounds[1] - bounds[0]):
        return sum_of_ratios(np.array(weights)[:, None] * tops, bottoms)
    parts = [part(t, n, part_bounds).times(w) for t, n, w in zip(tops, bottoms, weights, strict=True)]
    return sum_of_rates(parts, difference_bounds(bounds))


@np.errstate(all="ignore")
def ratio_difference(a: np.ndarray, b: np.ndarray, bounds: Bounds, *, falls: bool = False) -> Estimate:
    """Return `a`'s figure less `b`'s, with a two-sided permutation p-value.

    Each figure lies within `bounds`. With `falls`, each gets the margins of `sum_of_falls`.
    """
    if len(a) < MIN_CASES:
        return too_few(len(a))
    if not isfinite(mean_ratio(a.sum(axis=0)) - mean_ratio(b.sum(axis=0))):
        return not_estimable(UNDEFINED, len(a))
    estimate = _difference_interval(a, b, bounds, falls)
    return estimate if estimate.value is None else replace(estimate, p_value=_permutation_p_value(a, b))


def bootstrap_difference(differences: np.ndarray, n: int) -> Estimate:
    """Return a bootstrapped difference. `differences` has its value on the data, and then in each resample."""
    value, draws = float(differences[0]), differences[1:]
    if not isfinite(value):
        return not_estimable(UNDEFINED, n)
    estimate = interval(value, draws, n)
    if estimate.value is None:
        return estimate
    against = int((~(np.sign(value) * draws > 0)).sum())
    return replace(estimate, p_value=min(1.0, 2 * (against + 1) / (len(draws) + 1)))


def holm(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Return the same estimates, their p-values corrected as one family by Holm's step-down method."""
    tested = sorted((e.p_value, i) for i, e in enumerate(estimates) if e.p_value is not None)
    corrected, floor = list(estimates), 0.0
    for rank, (p_value, i) in enumerate(tested):
        floor = max(floor, min(1.0, (len(tested) - rank) * p_value))
        corrected[i] = replace(estimates[i], p_value=floor)
    return corrected
