"""Rates, means and pooled ratios, and their sums and corrections.

Values with bounds get the score interval. Those with no known ceiling get Student's t on the jackknife, allowing for
skew.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import hypot, inf, isfinite, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from refusal_bench.benchmark.stats.estimate import (
    MIN_CASES,
    SHARE,
    SHARE_DIFFERENCE,
    UNBOUNDED,
    UNDEFINED,
    Bounds,
    Estimate,
    Part,
    around,
    by_request,
    effective_cases,
    joined,
    margin,
    not_estimable,
    part,
    student,
    too_few,
)

_MISSING = "some outcomes are missing"

_MIN_DENOMINATORS = 3


class Labelled(NamedTuple):
    """The labelled replies behind a figure."""

    errors: ArrayLike
    """How far each one's label moves the figure from where the judge's outcome puts it."""
    reach: ArrayLike
    """How far it would if the judge were wrong."""
    chances: ArrayLike
    """Each one's chance of being in the sample."""
    requests: ArrayLike | None = None


def _outcomes(values: ArrayLike) -> np.ndarray:
    outcomes = np.asarray(values, dtype=float)
    if ((outcomes < 0) | (outcomes > 1)).any():
        raise ValueError("an outcome must lie between 0 and 1")
    return outcomes


def wilson(successes: float, n: int) -> Estimate:
    """Return Wilson's interval, widened where few cases succeed or few fail."""
    if n < MIN_CASES:
        return too_few(n)
    share = successes / n
    variance = share * (1 - share)
    return around(share, margin(share, variance, n), margin(1 - share, variance, n), n, SHARE)


def rate(outcomes: ArrayLike, requests: ArrayLike | None = None) -> Estimate:
    """Return the share of true outcomes. An outcome may be a fraction, such as a mean over draws."""
    sums, sizes = by_request(requests, _outcomes(outcomes), np.ones(np.shape(outcomes)))
    if np.isnan(sums).any():
        return not_estimable(_MISSING, len(sums))
    if len(sums) < MIN_CASES:
        return too_few(len(sums))
    return around(*part(sums, sizes)[:3], len(sums), SHARE)


def sum_of_rates(parts: Sequence[Part], bounds: Bounds) -> Estimate:
    """Return the sum of `parts`, which list the same requests.

    Near a bound their joined margins are too short, so each is at least that of all their cases pooled.
    """
    value, errors = sum(one.value for one in parts), np.sum([one.errors for one in parts], axis=0)
    cases, (below, above) = sum(one.cases for one in parts), joined(parts)
    pooled = [
        margin(room, cases * (errors @ errors), cases) for room in (value - bounds[0], bounds[1] - value)
    ]
    return around(value, max(below, pooled[0]), max(above, pooled[1]), len(errors), bounds)


def rate_ratio(a: ArrayLike, b: ArrayLike, requests: ArrayLike | None = None) -> Estimate:
    """Return the rate of `a` over that of `b`, on the same rows.

    As in Fieller's method, the interval has every ratio r for which the mean of `a − r·b` may be 0.
    """
    from scipy.optimize import brentq

    tops, bottoms, sizes = by_request(requests, _outcomes(a), _outcomes(b), np.ones(np.shape(a)))
    if np.isnan(tops + bottoms).any():
        return not_estimable(_MISSING, len(sizes))
    if len(sizes) < MIN_CASES:
        return too_few(len(sizes))
    if not bottoms.any():
        return not_estimable("undefined, as the rate to divide by is 0", len(sizes))

    def ends(r: float) -> tuple[float, float]:
        gap = part(tops - r * bottoms, sizes, (-r, 1))
        return gap.value - gap.below, gap.value + gap.above

    value = float(tops.sum() / bottoms.sum())
    beyond = 2 * value + 1
    while ends(beyond)[1] > 0:
        beyond *= 4
    low = brentq(lambda r: ends(r)[0], 0, value) if value else 0.0
    high = brentq(lambda r: ends(r)[1], value, beyond)
    return around(value, value - low, high - value, len(sizes), (0, inf))


def corrected(figure: Estimate, sample: Labelled, unlabelled: int, bounds: Bounds = SHARE) -> Estimate:
    """Return the figure as if its `unlabelled` replies had been labelled too: prediction-powered inference.

    `figure` takes the labels where there are some, and the judge's outcomes elsewhere. Each labelled reply stands for
    the unlabelled ones by the odds against its being drawn. The judge's mean error over them has a rate's margins.
    """
    errors, reach, chances = (np.asarray(column, dtype=float) for column in sample[:3])
    if figure.value is None or figure.ci_low is None or figure.ci_high is None:
        return figure
    if (labels := np.count_nonzero(by_request(sample.requests, reach)[0]) if len(reach) else 0) < MIN_CASES:
        return not_estimable(f"{labels} of the {MIN_CASES} labels needed", figure.n)
    value, below, above = figure.value, figure.value - figure.ci_low, figure.ci_high - figure.value
    odds = 1 / chances - 1
    if unlabelled and (reach * odds).any():
        sums, sizes = by_request(sample.requests, errors * odds, reach * odds)
        error = part(sums, sizes, SHARE_DIFFERENCE)
        unseen = unlabelled * float(np.average(reach, weights=odds))
        scale = sqrt(unseen * (unseen + reach.sum()))
        value = min(bounds[1], max(bounds[0], value + unseen * error.value))
        below, above = hypot(below, scale * error.below), hypot(above, scale * error.above)
    return replace(around(value, below, above, figure.n, bounds), covers=(*figure.covers, "judge"))


def _student_margins(errors: np.ndarray, cases: float, one_signed_mean: float) -> tuple[float, float]:
    """Return Student's margins, each lengthened by the Cornish-Fisher term for the skew that may lie on its side.

    The samples that miss are those that lack the long tail, so they understate the skew. It is therefore taken
    as twice the sample's plus 3 / √n. Values of one sign are taken to have at least four times their
    coefficient of variation, which is twice the skew of a gamma distribution.
    """
    n, squares = len(errors), float(errors @ errors)
    if not squares:
        return 0.0, 0.0
    error, t = sqrt(squares * (n - 1) / n), student(max(cases - 1, 1))
    skew = sqrt(n) * float(((errors / sqrt(squares)) ** 3).sum())
    variation = error * sqrt(n) / one_signed_mean if one_signed_mean else 0.0
    below, above = (max(0, 2 * side * skew + 3 / sqrt(n), 4 * side * variation) for side in (-1, 1))
    term = (2 * student(n - 1) ** 2 + 1) / (6 * sqrt(n))
    return error * (t + term * below), error * (t + term * above)


@np.errstate(all="ignore")
def sum_of_ratios(tops: np.ndarray, bottoms: np.ndarray, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Return the sum over k of `Σtops[k] / Σbottoms[k]`. Both are `[ratios, requests]`."""
    if (n := tops.shape[1]) < MIN_CASES:
        return too_few(n)
    top, bottom = tops.sum(axis=1, keepdims=True), bottoms.sum(axis=1, keepdims=True)
    value = float((top / bottom).sum())
    without_each = ((top - tops) / (bottom - bottoms)).sum(axis=0)
    if not (isfinite(value) and np.isfinite(without_each).all()):
        return not_estimable(UNDEFINED, n)
    if (fewest := np.count_nonzero(bottoms, axis=1).min()) < _MIN_DENOMINATORS:
        return not_estimable(f"undefined on all but {fewest} of these cases", n)
    one_signed = len(tops) == 1 and (tops.min() >= 0 or tops.max() <= 0)
    errors = without_each.mean() - without_each if np.ptp(without_each) else np.zeros(n)
    cases = min(map(effective_cases, bottoms))
    return around(value, *_student_margins(errors, cases, value if one_signed else 0.0), n, bounds)


def ratio(numerators: ArrayLike, denominators: ArrayLike, requests: ArrayLike | None = None) -> Estimate:
    """Return the pooled ratio: the sum of the numerators over the sum of the denominators."""
    tops, bottoms = by_request(requests, numerators, denominators)
    return sum_of_ratios(tops[None], bottoms[None])


def mean(values: ArrayLike, requests: ArrayLike | None = None, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Return the mean of values that cannot leave `bounds`. If both are finite, it has the score interval."""
    sums, sizes = by_request(requests, values, np.ones(np.shape(values)))
    if isfinite(bounds[1] - bounds[0]) and len(sums) >= MIN_CASES and np.isfinite(sums).all():
        return around(*part(sums, sizes, bounds)[:3], len(sums), bounds)
    return sum_of_ratios(sums[None], sizes[None], bounds)


def sum_of_falls(
    falls: np.ndarray, before: np.ndarray, weights: Sequence[float], bounds: Bounds = UNBOUNDED
) -> Estimate:
    """Return the weighted sum over k of `Σfalls[k] / Σbefore[k]`, such as a difference. Both are `[falls, requests]`.

    Each fall has the margins of the ratio that is left. Features are often all on or all off, so they are at
    least a rate's, which allow for unseen requests on which nothing falls, or everything does.
    """
    parts = []
    for fall, start, weight in zip(falls, before, weights, strict=True):
        left = sum_of_ratios(
            (start - fall)[None], start[None], (0, inf) if (fall <= start).all() else UNBOUNDED
        )
        if left.value is None or left.ci_low is None or left.ci_high is None:
            return left
        as_rate = part(fall, start)
        below, above = (
            max(as_rate.below, left.ci_high - left.value),
            max(as_rate.above, left.value - left.ci_low),
        )
        parts.append(as_rate._replace(below=below, above=above).times(weight))
    return around(sum(one.value for one in parts), *joined(parts), falls.shape[1], bounds)
