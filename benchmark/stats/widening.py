"""Widening an interval over prompts for what else varies: repeated draws, SAE seeds, and several looks at the data.

Repeats share their prompts, so they do not shrink the prompts' margin: Student's margin for their mean is added to it
in quadrature. Looks multiply it by Pocock's factor, so that all of them hold the truth together 95% of the time, and
one may stop at any look for any reason.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import exp, hypot, log, sqrt

import numpy as np
from numpy.typing import ArrayLike

from refusal_bench.benchmark.stats.estimate import UNBOUNDED, Bounds, Estimate, Z, around, student

_LEAST_P = 1e-12
_ROUNDING = 1e-12
_GRID_POINTS = 400


def _between(spreads: Sequence[tuple[float, int]], alpha: float) -> float:
    """Return the repeats' margin at the level `alpha`, from each standard error and its degrees of freedom."""
    from scipy.special import stdtrit

    return hypot(*(error * float(stdtrit(degrees, alpha / 2)) for error, degrees in spreads))


def _implied_p_value(distance: float, prompts_margin: float, spreads: Sequence[tuple[float, int]]) -> float:
    """Return the level at which the widened interval just reaches 0. `prompts_margin` is at 95%, on that side."""
    from scipy.optimize import brentq
    from scipy.special import ndtri

    def overshoot(log_alpha: float) -> float:
        alpha = exp(log_alpha)
        return hypot(prompts_margin / Z * float(ndtri(alpha / 2)), _between(spreads, alpha)) - distance

    if overshoot(0) >= 0:
        return 1.0
    return _LEAST_P if overshoot(log(_LEAST_P)) <= 0 else exp(brentq(overshoot, log(_LEAST_P), 0))


def across_all(
    estimate: Estimate, repeats: Sequence[tuple[str, ArrayLike]], bounds: Bounds = UNBOUNDED
) -> Estimate:
    """Return `across` for several independent sets of repeats at once, each after the name of its source."""
    sets = [(source, np.asarray(values, dtype=float)) for source, values in repeats]
    sets = [(source, values[known]) for source, values in sets if (known := np.isfinite(values)).sum() > 1]
    if (value := estimate.value) is None or not sets:
        return estimate
    spreads = [(float(values.std(ddof=1)) / sqrt(len(values)), len(values) - 1) for _, values in sets]
    between = _between(spreads, 0.05)
    low, high, p_value = estimate.ci_low, estimate.ci_high, estimate.p_value
    if p_value is not None and (nearer := low if value > 0 else high) is not None:
        p_value = max(p_value, _implied_p_value(abs(value), abs(value - nearer), spreads))
    if low is not None:
        low = min(value, max(bounds[0], value - hypot(value - low, between)))
    if high is not None:
        high = max(value, min(bounds[1], value + hypot(high - value, between)))
    covers = tuple(dict.fromkeys([*estimate.covers, *(source for source, _ in sets)]))
    return replace(estimate, ci_low=low, ci_high=high, p_value=p_value, covers=covers)


def across(estimate: Estimate, repeats: Sequence[float], source: str, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Return `estimate`, a mean over repeats with an interval for the prompts only, widened for their spread.

    `repeats` has the figure under each alone, and `source` is "draws" or "seeds". Undefined repeats do not
    count, and fewer than two change nothing. A p-value becomes no smaller than the new interval implies.
    """
    return across_all(estimate, [(source, repeats)], bounds)


def _jackknife_error(without_each: np.ndarray) -> float:
    return sqrt((len(without_each) - 1) * without_each.var())


def over_dealt_seeds(
    estimate: Estimate, without_seed: np.ndarray, without_request: np.ndarray, bounds: Bounds = UNBOUNDED
) -> Estimate:
    """Return `estimate`, whose requests were each tested under one SAE seed, with the seeds as clusters.

    The arrays have the figure with each seed, and each request, left out. Student's margin on the seeds' jackknife sees
    the prompts' noise too. The prompts' own margins grow by as much as it exceeds theirs, which keeps their skew.
    """
    from scipy.special import stdtr

    value, low, high, p_value = estimate.value, estimate.ci_low, estimate.ci_high, estimate.p_value
    is_defined = len(without_seed) > 1 and np.isfinite(without_seed).all()
    if value is None or low is None or high is None or not is_defined:
        return estimate
    degrees, error = len(without_seed) - 1, _jackknife_error(without_seed)
    between, within = student(degrees) * error, Z * _jackknife_error(without_request)
    growth = max(1.0, between / within) if within > _ROUNDING else 1.0
    below, above = (max(growth * side, between) for side in (value - low, high - value))
    if p_value is not None and error:
        p_value = max(p_value, 2 * float(stdtr(degrees, -abs(value) / error)))
    covers = tuple(dict.fromkeys([*estimate.covers, "seeds"]))
    return replace(around(value, below, above, estimate.n, bounds), p_value=p_value, covers=covers)


def seed_spread(dealt: Estimate, alike: Estimate, seeds: int) -> float:
    """Return the standard deviation between SAE seeds, from an interval with them (`dealt`) and one without (`alike`).

    It is 0 unless the seeds at least double the variance, which chance seldom does.
    """
    if dealt.ci_low is None or dealt.ci_high is None or alike.ci_low is None or alike.ci_high is None:
        return 0.0
    whole = ((dealt.ci_high - dealt.ci_low) / 2 / student(seeds - 1)) ** 2
    of_prompts = ((alike.ci_high - alike.ci_low) / 2 / Z) ** 2
    return sqrt(seeds * (whole - of_prompts)) if whole > 2 * of_prompts else 0.0


def _inside_throughout(z: float, sizes: Sequence[float]) -> float:
    """Return the chance that a Brownian path is within `z` standard deviations of 0 at each of those times."""
    places, mass = np.zeros(1), np.ones(1)
    for before, now in pairwise([0, *sizes]):
        step = 2 * z * sqrt(now) / _GRID_POINTS
        grid = (np.arange(_GRID_POINTS) - (_GRID_POINTS - 1) / 2) * step
        kernel = np.exp(-((grid[:, None] - places) ** 2) / (2 * (now - before)))
        places, mass = grid, kernel @ mass * step / sqrt(2 * np.pi * (now - before))
    return float(mass.sum())


def pocock_factor(sizes: Sequence[float]) -> float:
    """Return the factor by which margins grow if there may be a look at each of those rising sizes."""
    from scipy.optimize import brentq

    return brentq(lambda z: _inside_throughout(z, sizes) - 0.95, Z, 2 * Z) / Z if len(sizes) > 1 else 1.0


def widened(estimate: Estimate, factor: float, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Return the estimate with its margins multiplied, and no p-value, which would not allow for the looks."""
    value, low, high = estimate.value, estimate.ci_low, estimate.ci_high
    if value is None or low is None or high is None:
        return estimate
    wider = around(value, factor * (value - low), factor * (high - value), estimate.n, bounds)
    return replace(wider, covers=estimate.covers)
