"""How well a judge's verdicts match reference labels or another judge's verdicts.

Rows where either side is None are left out, and `n` counts what remains. Rows that share a request
count as one case when `requests` names them.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refusal_bench.benchmark import stats

Verdicts = Sequence[bool | None]
_Cells = NDArray[np.intp]
_UNSEEN = 0.75 * np.array([[0, 1, 1, 0], [1, 0, 0, 1]])
"""The prior counts of each cell: disagreements for kappa's lower bound, and agreements for its upper one."""


def agreement(reference: Verdicts, judged: Verdicts, requests: ArrayLike | None = None) -> stats.Estimate:
    """The share of rows on which the two agree."""
    cells, kept = _cells(reference, judged, requests)
    return stats.rate((cells == 0) | (cells == 3), kept)


def balanced_accuracy(
    reference: Verdicts, judged: Verdicts, requests: ArrayLike | None = None
) -> stats.Estimate:
    """The mean of the recalls of the reference's two classes."""
    cells, kept = _cells(reference, judged, requests)
    rarer = int(min((cells < 2).sum(), (cells >= 2).sum()))
    if rarer < stats.MIN_CASES:
        reason = f"{rarer} of the {stats.MIN_CASES} cases needed in the rarer class"
        return stats.not_estimable(reason, agreement(reference, judged, requests).n)
    table = _table(cells, kept)
    if table.shape[1] < stats.MIN_CASES:
        return stats.too_few(table.shape[1])
    recalls = stats.part(table[0], table[0] + table[1]), stats.part(table[3], table[2] + table[3])
    return stats.sum_of_rates([recall.times(0.5) for recall in recalls], stats.SHARE)


def kappa(reference: Verdicts, judged: Verdicts, requests: ArrayLike | None = None) -> stats.Estimate:
    """Cohen's kappa: agreement beyond what the two sides' own rates give by chance.

    The interval is a Bayesian bootstrap over requests, each bound with a prior that leans its way.
    """
    cells, kept = _cells(reference, judged, requests)
    table = _table(cells, kept)
    if (n := table.shape[1]) < stats.MIN_CASES:
        return stats.too_few(n)
    if np.ptp(cells // 2) == 0 or np.ptp(cells % 2) == 0:
        return stats.not_estimable("one side gives the same verdict on every case", n)
    kinds, counts = np.unique(table, axis=1, return_counts=True)
    rng, size = np.random.default_rng(0), table.sum(axis=0) @ table.sum(axis=0) / len(cells)
    seen = kinds @ rng.standard_gamma(counts[:, None], (len(counts), stats.RESAMPLES))
    low, high = (
        np.quantile(_kappa(seen + size * rng.standard_gamma(unseen[:, None], seen.shape)), level)
        for unseen, level in zip(_UNSEEN, (0.025, 0.975), strict=True)
    )
    value = float(_kappa(table.sum(axis=1)))
    return stats.around(value, value - low, high - value, n, stats.CORRELATION)


def _kappa(counts: np.ndarray) -> np.ndarray:
    """Return kappa from the counts of the four cells, `[cells, ...]`."""
    a, b, c, d = counts
    return 2 * (a * d - b * c) / ((a + b) * (b + d) + (a + c) * (c + d))


def _cells(
    reference: Verdicts, judged: Verdicts, requests: ArrayLike | None
) -> tuple[_Cells, NDArray | None]:
    """Each usable row's cell in the 2 × 2 table (twice the reference plus the verdict), and its request."""
    cells = 2 * np.array(reference, dtype=float), np.array(judged, dtype=float)
    both = np.stack(cells).sum(axis=0)
    usable = ~np.isnan(both)
    return both[usable].astype(np.intp), None if requests is None else np.asarray(requests)[usable]


def _table(cells: _Cells, requests: NDArray | None) -> np.ndarray:
    """The rows in each cell, `[cells, requests]`."""
    return stats.by_request(requests, *(cells == cell for cell in range(4)))
