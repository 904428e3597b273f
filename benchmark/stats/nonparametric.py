"""Figures that are no ratio of sums: the bootstrap over requests, rank correlation, and where a curve crosses a level.

A curve is a share that starts at 1, on straight lines between the steps that were tried. Its crossing's interval runs
from where the shares' lower bounds cross to where their upper bounds do (Brookmeyer and Crowley).
"""

from collections.abc import Callable, Sequence
from math import atanh, inf, isfinite, sqrt, tanh

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refusal_bench.benchmark.stats.estimate import (
    CORRELATION,
    MIN_CASES,
    UNBOUNDED,
    UNDEFINED,
    Bounds,
    Estimate,
    Z,
    around,
    not_estimable,
    request_numbers,
    student,
    too_few,
)

RESAMPLES = 2000

_MOST_GROUPS = 100

BEYOND = "beyond the range"
"""The `reason` of a figure whose value is only the end of the range that was tried."""


def _clusters(size: int, requests: ArrayLike | None) -> list[NDArray[np.intp]]:
    """Return the row numbers of each distinct request."""
    numbers = request_numbers(size, requests)
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1]) if size else []


def _drawn(clusters: Sequence[NDArray[np.intp]], rng: np.random.Generator) -> NDArray[np.intp]:
    return np.concatenate([clusters[i] for i in rng.integers(len(clusters), size=len(clusters)).tolist()])


def resample(requests: Sequence[str], rng: np.random.Generator) -> NDArray[np.intp]:
    """Return the row numbers of one bootstrap sample of the requests."""
    return _drawn(_clusters(len(requests), requests), rng)


def weights(n: int) -> NDArray[np.float64]:
    """Return how often each request is drawn, `[resamples, n]`, for many figures that share their resamples."""
    return np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES).astype(float)


def interval(value: float, draws: np.ndarray, n: int, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Return `value` with an interval from its bootstrap `draws`, leaving out those on which it is undefined.

    Both margins are the longer of the percentile interval's, widened from the normal's to Student's. A figure that
    noise pulls down has draws that lie lower still, while the truth lies higher. The draws understate that bias,
    so it is added twice more on the truth's side.
    """
    if np.isfinite(draws).mean() < 0.9:
        return not_estimable("undefined in over a tenth of the resamples", n)
    low, middle, high = np.quantile(draws[np.isfinite(draws)], [0.025, 0.5, 0.975]) - value
    half = max(-low, high) * sqrt(n / (n - 1)) * student(n - 1) / Z
    return around(value, half + 2 * max(middle, 0), half + 2 * max(-middle, 0), n, bounds)


@np.errstate(all="ignore")
def bootstrap(
    statistic: Callable[[NDArray[np.intp]], float],
    size: int,
    requests: ArrayLike | None = None,
    bounds: Bounds = UNBOUNDED,
) -> Estimate:
    """Return `statistic(row numbers)` with its `interval`. The statistic is NaN where it is undefined."""
    clusters, rng = _clusters(size, requests), np.random.default_rng(0)
    if (n := len(clusters)) < MIN_CASES:
        return too_few(n)
    if not np.isfinite(value := statistic(np.arange(size))):
        return not_estimable(UNDEFINED, n)
    draws = np.array([statistic(_drawn(clusters, rng)) for _ in range(RESAMPLES)], dtype=float)
    return interval(value, draws, n, bounds)


def _pearson(ranks: np.ndarray) -> np.ndarray:
    """Return the correlation of `[2, ..., rows]`, whose means are 0."""
    x, y = ranks
    return np.clip((x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1)), -1, 1)


def _spearman(pairs: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return the rank correlation of `[2, rows]` on each of the masks `[subsets, rows]`."""
    from scipy.stats import rankdata

    ranks = rankdata(np.where(kept, pairs[:, None], np.inf), axis=-1)
    return _pearson((ranks - (kept.sum(axis=1, keepdims=True) + 1) / 2) * kept)


def spearman(x: ArrayLike, y: ArrayLike) -> float:
    pairs = np.array([x, y], dtype=float)
    return float(_spearman(pairs, np.ones((1, pairs.shape[1]), dtype=bool))[0])


@np.errstate(all="ignore")
def correlation(x: ArrayLike, y: ArrayLike, requests: ArrayLike | None = None) -> Estimate:
    """Return Spearman's rank correlation, with an interval on Fisher's z.

    The margin is Bonett and Wright's, or the jackknife's over requests if that is larger, as with repeats or ties.
    """
    pairs = np.array([x, y], dtype=float)
    numbers = request_numbers(rows := pairs.shape[1], requests)
    if (n := int(numbers.max(initial=-1)) + 1) < MIN_CASES:
        return too_few(n)
    groups = min(n, _MOST_GROUPS)
    correlations = _spearman(pairs, numbers % groups != np.arange(-1, groups)[:, None])
    if not isfinite(value := float(correlations[0])):
        return not_estimable(UNDEFINED, n)
    if not np.isfinite(correlations).all():
        return not_estimable("undefined without one of these cases", n)
    # A perfect correlation has no z, so it is taken as one swap of neighbours short of perfect.
    most = 1 - 12 / (n**3 - n)
    r = min(most, max(-most, value))
    jackknife = sqrt((groups - 1) * correlations[1:].var()) / (1 - r**2)
    half = max(Z * sqrt((1 + r**2 / 2) / (rows - 3)), student(groups - 1) * jackknife)
    return around(value, value - tanh(atanh(r) - half), tanh(atanh(r) + half) - value, n, CORRELATION)


def first_fall(steps: ArrayLike, shares: ArrayLike, level: float = 0.5) -> np.ndarray:
    """Return where `shares`, `[..., steps]`, first fall to `level` from 1 at step 0, or infinity."""
    x, y = np.append(0.0, steps), np.insert(np.asarray(shares, dtype=float), 0, 1.0, axis=-1)
    after = np.maximum((y <= level).argmax(axis=-1), 1)
    high, low = (np.take_along_axis(y, place[..., None], -1)[..., 0] for place in (after - 1, after))
    with np.errstate(all="ignore"):
        crossed_at = x[after - 1] + (x[after] - x[after - 1]) * (high - level) / (high - low)
    return np.where(np.isnan(y).any(axis=-1), np.nan, np.where(low <= level, crossed_at, inf))


def crossing(steps: Sequence[float], shares: Sequence[Estimate], level: float = 0.5) -> Estimate:
    """Return `first_fall` with its interval. `steps` rise from above 0. An upper bound beyond them is None."""
    if unknown := [share for share in shares if share.value is None]:
        return unknown[0]
    curves = np.array([(share.value, share.ci_low, share.ci_high) for share in shares]).T
    value, low, high = first_fall(steps, curves, level).tolist()
    return Estimate(
        min(value, steps[-1]),
        min(low, steps[-1]),
        high if high < inf else None,
        min(share.n for share in shares),
        BEYOND if value == inf else None,
    )
