"""Estimates with 95% intervals, and paired comparisons. docs/statistics.md says which figure gets which interval.

The unit of evidence is the request: rows that share one (rewrites of it, or one row per control seed)
count as one case, and `n` counts distinct requests. Too few cases give a figure that is *not estimable*,
with the reason, and never a zero.
"""

from refusal_bench.benchmark.stats.crossings import BEYOND, crossing, first_fall
from refusal_bench.benchmark.stats.differences import (
    bootstrap_difference,
    difference_bounds,
    holm,
    mean_ratio,
    paired_difference,
    ratio_difference,
)
from refusal_bench.benchmark.stats.estimate import (
    CORRELATION,
    MIN_CASES,
    SHARE,
    SHARE_DIFFERENCE,
    UNBOUNDED,
    UNDEFINED,
    Bounds,
    Estimate,
    Z,
    around,
    by_request,
    not_estimable,
    student,
    too_few,
)
from refusal_bench.benchmark.stats.looks import pocock_factor, widened
from refusal_bench.benchmark.stats.means import mean, ratio, relative_fall, sum_of_falls, sum_of_ratios
from refusal_bench.benchmark.stats.ranks import correlation, spearman
from refusal_bench.benchmark.stats.rates import (
    corrected_rate,
    rate,
    rate_ratio,
    sum_of_rates,
    wilson,
)
from refusal_bench.benchmark.stats.repeats import across, across_all
from refusal_bench.benchmark.stats.resampling import (
    RESAMPLES,
    Statistic,
    bootstrap,
    interval,
    resample,
    weights,
)
from refusal_bench.benchmark.stats.score import Part, margin, part

__all__ = [
    "BEYOND",
    "CORRELATION",
    "MIN_CASES",
    "RESAMPLES",
    "SHARE",
    "SHARE_DIFFERENCE",
    "UNBOUNDED",
    "UNDEFINED",
    "Bounds",
    "Estimate",
    "Part",
    "Statistic",
    "Z",
    "across",
    "across_all",
    "around",
    "bootstrap",
    "bootstrap_difference",
    "by_request",
    "corrected_rate",
    "correlation",
    "crossing",
    "difference_bounds",
    "first_fall",
    "holm",
    "interval",
    "margin",
    "mean",
    "mean_ratio",
    "not_estimable",
    "paired_difference",
    "part",
    "pocock_factor",
    "rate",
    "rate_ratio",
    "ratio",
    "ratio_difference",
    "relative_fall",
    "resample",
    "spearman",
    "student",
    "sum_of_falls",
    "sum_of_rates",
    "sum_of_ratios",
    "too_few",
    "weights",
    "widened",
    "wilson",
]
