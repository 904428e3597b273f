"""The record of a figure, and the score interval that most figures with bounds are built on.

Each of the score interval's margins allows for cases at that bound which the sample happened to miss. For zeros and
ones it is Wilson's. For other values it is Wilson's on the two-point distribution that has their mean and variance and
one point at the bound. Where paired verdicts never differ, it is Tango's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_CASES = 5
Z = 1.959963984540054
UNDEFINED = "undefined on these cases"

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-inf, inf)
SHARE: Bounds = (0.0, 1.0)
SHARE_DIFFERENCE: Bounds = (-1.0, 1.0)
CORRELATION: Bounds = (-1.0, 1.0)


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval over `n` cases. If `value` is None, `reason` says why.

    `covers` names what the interval allows for: prompts, and any of draws, SAE seeds and the judge's error.
    """

    value: float | None
    ci_low: float | None
    ci_high: float | None
    n: int
    reason: str | None = None
    p_value: float | None = None
    covers: tuple[str, ...] = ("prompts",)


def not_estimable(reason: str, n: int = 0) -> Estimate:
    return Estimate(None, None, None, n, reason)


def too_few(n: int) -> Estimate:
    return not_estimable(f"{n} of the {MIN_CASES} cases needed", n)


def around(value: float, below: float, above: float, n: int, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Return `value` with those margins, cut off at `bounds`."""
    low, high = max(bounds[0], value - below), min(bounds[1], value + above)
    return Estimate(float(value), float(min(value, low)), float(max(value, high)), n)


def student(degrees: float) -> float:
    """Return the 97.5% quantile of Student's t."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 0.975))


def request_numbers(size: int, requests: ArrayLike | None) -> NDArray[np.intp]:
    """Return each row's request, numbered from 0."""
    if requests is None:
        return np.arange(size)
    if len(labels := np.asarray(requests)) != size:
        raise ValueError(f"{size} rows but {len(labels)} request labels")
    return np.unique(labels, return_inverse=True)[1]


def by_request(requests: ArrayLike | None, *columns: ArrayLike) -> NDArray[np.float64]:
    """Return each column summed within requests, `[columns, requests]`."""
    table = np.array([np.asarray(column, dtype=float) for column in columns])
    numbers = request_numbers(table.shape[1], requests)
    return np.array([np.bincount(numbers, column) for column in table], dtype=float)


def effective_cases(sizes: np.ndarray) -> float:
    """Return Kish's count: how many requests of one size would say as much as these."""
    return float(sizes.sum() ** 2 / (sizes @ sizes))


def _upper(p: float, n: float) -> float:
    """Return Wilson's upper bound, or the exact one-sided 96% bound if that is higher.

    Wilson's alone misses up to 16% of the time when only a few cases fail. With the other, a rate's
    interval holds the truth at least 92% of the time, whatever it and n are.
    """
    from scipy.special import betaincinv

    wilson = (p + Z**2 / (2 * n) + Z * sqrt(p * (1 - p) / n + Z**2 / (4 * n**2))) / (1 + Z**2 / n)
    return max(wilson, float(betaincinv(p * n + 1, (1 - p) * n, 0.96)))


def margin(room: float, variance: float, n: float) -> float:
    """Return how far the truth may lie toward a bound that is `room` away, given `n` cases of that variance."""
    if room < 1e-12 or (at_bound := variance / (variance + room**2)) == 1:
        return 0.0
    return min(room, (room + variance / room) * (_upper(at_bound, n) - at_bound))


class Part(NamedTuple):
    """A bounded mean over that many effective `cases`, with its margins, multiplied by `weight`.

    `errors` has what each request adds to its error.
    """

    value: float
    below: float
    above: float
    errors: np.ndarray
    cases: float
    weight: float = 1.0

    def times(self, factor: float) -> "Part":
        below, above = (self.below, self.above) if factor > 0 else (-self.above, -self.below)
        scaled = factor * self.value, factor * below, factor * above, factor * self.errors
        return Part(*scaled, self.cases, factor * self.weight)


def part(sums: np.ndarray, sizes: np.ndarray, bounds: Bounds = SHARE) -> Part:
    """Return `Σsums / Σsizes`, from each request's sum and number of rows. Every row lies within `bounds`."""
    total, n = float(sizes.sum()), effective_cases(sizes)
    value = float(sums.sum()) / total
    errors = (sums - value * sizes) / total
    variance = n * float(errors @ errors)
    below, above = margin(value - bounds[0], variance, n), margin(bounds[1] - value, variance, n)
    return Part(value, below, above, errors, n)


def joined(parts: Sequence[Part]) -> tuple[float, float]:
    """Return the margins below and above a sum of parts, by Newcombe's method (MOVER).

    Each part's variance is given one more case, so that no two are taken to be perfectly correlated.
    """
    _, below, above, errors, cases, weights = (np.array(column) for column in zip(*parts, strict=True))
    covariance = errors @ errors.T + np.diag((weights / cases) ** 2)
    spread = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(spread, spread)
    return sqrt(below @ correlation @ below), sqrt(above @ correlation @ above)
