"""How often an interval holds a known truth: exactly where the outcomes can be listed, and else by simulation."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from math import comb, sqrt
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from scipy.special import gammaln, xlogy

from refusal_bench.benchmark import stats

BAR = 0.92
SIZES = (10, 30, 100)
_MOST_LISTED = 6000


class Effort(NamedTuple):
    """A case is drawn in batches until it is `sure` standard errors from the bar, or has had `most` samples."""

    batch: int = 300
    most: int = 20_000
    sure: float = 3.0


class Found(NamedTuple):
    """`coverage` and `width` are of the samples that were estimable, and NaN if none was."""

    case: str
    coverage: float
    width: float
    estimable: float


def mean_difference(a, b, bounds=stats.SHARE, requests=None) -> stats.Estimate:
    """The paired difference of two columns' means."""
    sums = (stats.by_request(requests, side, np.ones(len(side))).T for side in (a, b))
    return stats.ratio_difference(*sums, bounds)


def relative_fall(before, after, requests=None) -> stats.Estimate:
    """`1 − Σafter / Σbefore`, of amounts that are never negative."""
    starts, ends = stats.by_request(requests, before, after)
    return stats.sum_of_falls((starts - ends)[None], starts[None], [1], (-np.inf, 1))


def _ends(estimate: stats.Estimate) -> tuple[float, float]:
    if estimate.value is None:
        return np.nan, np.nan
    assert estimate.ci_low <= estimate.value <= estimate.ci_high, estimate
    return estimate.ci_low, estimate.ci_high


def _found(name: str, truth: float, ends: np.ndarray, chances: np.ndarray) -> Found:
    known = ~np.isnan(ends[:, 0])
    if not (estimable := chances[known].sum()):
        return Found(name, np.nan, np.nan, 0.0)
    (low, high), chances = ends[known].T, chances[known] / estimable
    return Found(
        name, chances @ ((low - 1e-12 <= truth) & (truth <= high + 1e-12)), chances @ (high - low), estimable
    )


@dataclass(frozen=True)
class Drawn:
    """`sample(rng, n)` makes data with this `truth`, and gives the product's estimate from them."""

    name: str
    truth: float
    sample: Callable[[np.random.Generator, int], stats.Estimate]

    def measure(self, n: int, effort: Effort) -> Found:
        rng, ends = np.random.default_rng([n, zlib.crc32(self.name.encode())]), []
        while True:
            ends += [_ends(self.sample(rng, n)) for _ in range(effort.batch)]
            found = _found(self.name, self.truth, np.array(ends), np.full(len(ends), 1 / len(ends)))
            clear = abs(found.coverage - BAR) * sqrt(len(ends) * found.estimable / (BAR * (1 - BAR)))
            if not found.estimable or clear >= effort.sure or len(ends) >= effort.most:
                return found


@cache
def _estimate(figure: Callable, counts: tuple[int, ...]) -> stats.Estimate:
    return figure(np.repeat(np.arange(len(counts)), counts))


@cache
def _listed(figure: Callable, cells: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Every way to put n requests in the cells, and the interval of each."""
    cuts = np.array(list(combinations_with_replacement(range(n + 1), cells - 1)))
    counts = np.diff(cuts, prepend=0, append=n)
    return counts, np.array([_ends(_estimate(figure, tuple(row))) for row in counts.tolist()])


@dataclass(frozen=True)
class Counted:
    """Each request falls in one cell by these `chances`, and `figure` gives the estimate from the cells' numbers."""

    name: str
    truth: float
    chances: Sequence[float]
    figure: Callable[[np.ndarray], stats.Estimate]

    def measure(self, n: int, effort: Effort) -> Found:
        chances = np.clip(self.chances, 0, 1)
        if comb(n + len(chances) - 1, n) > _MOST_LISTED:

            def sample(rng: np.random.Generator, n: int) -> stats.Estimate:
                return _estimate(self.figure, tuple(rng.multinomial(n, chances).tolist()))

            return Drawn(self.name, self.truth, sample).measure(n, effort)
        counts, ends = _listed(self.figure, len(chances), n)
        likelihood = np.exp(gammaln(n + 1) + (xlogy(counts, chances) - gammaln(counts + 1)).sum(axis=1))
        return _found(self.name, self.truth, ends, likelihood)


class Row(NamedTuple):
    """The `worst` of a kind's cases at one size, and the means over them all."""

    worst: Found
    width: float
    estimable: float


def measure(cases: Sequence[Drawn | Counted], n: int, effort: Effort) -> Row:
    """The p-values are not under test, so their swaps are cut to save time."""
    with patch.multiple(stats.differences, _EXACT_UP_TO=0, _BATCH=1, _BATCHES=1):
        found = [case.measure(n, effort) for case in cases]
    known = [one for one in found if one.estimable]
    worst = min(known, key=lambda one: one.coverage)
    return Row(worst, np.mean([one.width for one in known]), np.mean([one.estimable for one in found]))
