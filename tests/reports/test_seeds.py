import numpy as np
import pytest
from scipy import stats

from refusal_bench.benchmark.stats import wilson
from refusal_bench.reports.figures import pool
from refusal_bench.tracking.records import Measurement


def rate(hits, n=100):
    return Measurement("refusal_rate", **vars(wilson(hits, n)))


def test_seeds_that_agree_add_no_cases_and_do_not_narrow_the_interval():
    one, pooled = rate(70), pool([rate(70)] * 10, "share")
    assert (pooled.value, pooled.ci_low, pooled.ci_high) == pytest.approx(
        (one.value, one.ci_low, one.ci_high)
    )
    assert pooled.n == 100


def test_with_exact_runs_the_interval_is_students():
    values = [0.2, 0.5, 0.4, 0.9]
    pooled = pool([Measurement("x", v, v, v, 50) for v in values], "number")
    expected = stats.t.interval(0.95, 3, np.mean(values), stats.sem(values))
    assert (pooled.ci_low, pooled.ci_high) == pytest.approx(expected)


def test_the_interval_covers_the_truth_when_both_prompts_and_seeds_vary():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        prompts = rng.uniform(size=100)
        pooled = pool([rate(int((prompts < p).sum())) for p in rng.normal(0.6, 0.08, size=3)], "share")
        covered += pooled.ci_low <= 0.6 <= pooled.ci_high
    assert covered >= 0.94 * 400


def test_a_share_stays_between_0_and_1():
    pooled = pool([rate(10), rate(95)], "share")
    assert (pooled.ci_low, pooled.ci_high) == (0, 1)


@pytest.mark.parametrize("lacking", [None, rate(2, 3)])
def test_a_seed_without_the_figure_is_not_dropped(lacking):
    pooled = pool([rate(70), lacking, rate(80)], "share")
    assert (pooled.value, pooled.reason) == (None, "1 of 3 seeds lack it")
