"""Rates, and the sums, ratios and corrections of rates."""

from collections.abc import Sequence
from dataclasses import replace
from math import hypot, inf, sqrt

import numpy as np
from numpy.typing import ArrayLike

from refusal_bench.benchmark.stats.estimate import (
    MIN_CASES,
    SHARE,
    SHARE_DIFFERENCE,
    Bounds,
    Estimate,
    around,
    by_request,
    effective_cases,
    not_estimable,
    too_few,
)
from refusal_bench.benchmark.stats.score import Part, joined, margin, part

_MISSING = "some outcomes are missing"


def _outcomes(values: ArrayLike) -> np.ndarray:
    outcomes = np.asarray(values, dtype=float)
    if ((outcomes < 0) | (outcomes > 1)).any():
        raise ValueError("an outcome must lie between 0 and 1")
    return outcomes


def _margins(p: float, n: float) -> tuple[float, float]:
    return margin(p, p * (1 - p), n), margin(1 - p, p * (1 - p), n)


def wilson(successes: float, n: int) -> Estimate:
    """Wilson's interval, widened where few cases succeed or few fail."""
    if n < MIN_CASES:
        return too_few(n)
    return around(successes / n, *_margins(successes / n, n), n, SHARE)


def rate(outcomes: ArrayLike, requests: ArrayLike | None = None) -> Estimate:
    """The share of true outcomes. An outcome may be a fraction, such as a mean over draws."""
    sums, sizes = by_request(requests, _outcomes(outcomes), np.ones(np.shape(outcomes)))
    if np.isnan(sums).any():
        return not_estimable(_MISSING, len(sums))
    if len(sums) < MIN_CASES:
        return too_few(len(sums))
    return around(*part(sums, sizes)[:3], len(sums), SHARE)


def sum_of_rates(parts: Sequence[Part], bounds: Bounds) -> Estimate:
    """The sum of `parts`, which list the same requests.

    Near a bound their joined margins are too short, so each is at least that of all their cases pooled.
    """
    value, errors = sum(one.value for one in parts), np.sum([one.errors for one in parts], axis=0)
    cases, (below, above) = sum(one.cases for one in parts), joined(parts)
    pooled = [
        margin(room, cases * (errors @ errors), cases) for room in (value - bounds[0], bounds[1] - value)
    ]
    return around(value, max(below, pooled[0]), max(above, pooled[1]), len(errors), bounds)


def rate_ratio(a: ArrayLike, b: ArrayLike, requests: ArrayLike | None = None) -> Estimate:
    """The rate of `a` over that of `b`, on the same rows.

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


def corrected_rate(judged: ArrayLike, labels: ArrayLike, requests: ArrayLike | None = None) -> Estimate:
    """The judge's rate plus the mean of `label − judged` on a random sample: prediction-powered inference.

    `labels` is NaN outside the sample. The error has two uncorrelated parts: that of the rate had every row
    been labelled, and that of the sample's correction against all the rows', which vanishes as it takes them all.
    """
    verdicts, truth = _outcomes(judged), _outcomes(labels)
    sampled = ~np.isnan(truth)
    sums, sizes, errors, labelled = by_request(
        requests, verdicts, np.ones(len(verdicts)), np.where(sampled, truth - verdicts, 0), sampled
    )
    errors, labelled = errors[labelled > 0], labelled[labelled > 0]
    if np.isnan(sums).any():
        return not_estimable(_MISSING, len(sizes))
    if len(errors) < MIN_CASES:
        return not_estimable(f"{len(errors)} of the {MIN_CASES} labels needed", len(sizes))
    if len(sizes) < MIN_CASES:
        return too_few(len(sizes))
    correction = part(errors, labelled, SHARE_DIFFERENCE)
    value = min(1.0, max(0.0, float(verdicts.mean()) + correction.value))
    below, above = _margins(value, effective_cases(sizes))
    unlabelled = sqrt(1 - sampled.mean())
    below, above = hypot(below, unlabelled * correction.below), hypot(above, unlabelled * correction.above)
    return replace(around(value, below, above, len(sizes), SHARE), covers=("prompts", "judge"))
