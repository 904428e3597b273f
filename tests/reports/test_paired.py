from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats as scipy
from sklearn.metrics import balanced_accuracy_score

from refusal_bench.benchmark import stats
from refusal_bench.reports import figures
from refusal_bench.reports.figures import paired
from refusal_bench.tracking.records import Metric


def cases(*terms, requests=None, prompts=None, unit="number", **columns):
    size = len(terms[0])
    labels = [f"{request:03}" for request in (range(size) if requests is None else requests)]
    named = {f"term{i}": term for i, term in enumerate(terms)}
    rows = pd.DataFrame({"request": labels, "prompt": prompts or range(size), **named, **columns})
    return figures.cases(Metric("m", "", "", unit, terms=tuple(named)), rows)


def repeated(counts, column):
    """Forty prompts under each of several seeds or draws, with that many successes in each."""
    prompts = list(range(40)) * len(counts)
    outcomes, numbers = np.less(prompts, np.repeat(counts, 40)), np.repeat(range(len(counts)), 40)
    return cases(outcomes, requests=prompts, prompts=prompts, unit="share", **{column: numbers})


@pytest.mark.parametrize(("lost", "gained"), [(9, 1), (6, 0), (3, 3), (22, 10)])
def test_a_rate_is_tested_as_mcnemar_tests_it(lost, gained):
    a, b = [1] * lost + [0] * gained + [1] * 40, [0] * lost + [1] * gained + [1] * 40
    found = paired(cases(a), cases(b)).difference
    assert (found.value, found.n) == (pytest.approx((gained - lost) / len(a)), len(a))
    exact = scipy.binomtest(gained, lost + gained).pvalue
    assert found.p_value == pytest.approx(exact, rel=1e-9 if lost + gained <= 15 else 0.2)


def test_a_ratio_agrees_with_scipys_permutation_test_and_bootstrap():
    rng = np.random.default_rng(1)
    bottoms = rng.dirichlet(np.full(12, 5), size=2).ravel()
    tops = bottoms * (rng.uniform(size=24) + np.repeat([0, 0.2], 12))
    rows = np.arange(12), np.arange(12, 24)

    def gap(a, b, axis):
        a, b = a.astype(int), b.astype(int)
        return tops[b].sum(axis) / bottoms[b].sum(axis) - tops[a].sum(axis) / bottoms[a].sum(axis)

    a, b = (cases(tops[own], bottoms[own]) for own in rows)
    found = paired(a, b).difference
    test = scipy.permutation_test(rows, gap, permutation_type="samples")
    interval = scipy.bootstrap(rows, gap, paired=True, method="percentile", rng=rng).confidence_interval
    assert (found.value, found.p_value) == pytest.approx((test.statistic, test.pvalue))
    assert found.ci_low < interval.low < interval.high < found.ci_high
    assert found.ci_high - found.ci_low < 1.8 * (interval.high - interval.low)
    in_other_units = cases(1000 * tops[rows[1]], 1000 * bottoms[rows[1]])
    assert paired(a, in_other_units).difference.p_value == found.p_value


def test_rewrites_of_one_request_are_one_case():
    a, b, requests = np.ones(60), np.repeat([0, 0, 0, 1, 1, 1], 10), np.repeat(range(6), 10)
    found = paired(*(cases(side, requests=requests, unit="share") for side in (a, b))).difference
    plain = stats.mean(b - a, requests, (-1, 1))
    assert (found.n, found.p_value) == (6, 0.25)
    assert (found.ci_low, found.ci_high) == pytest.approx((plain.ci_low, plain.ci_high))


def test_balanced_accuracy_follows_each_runs_own_labels():
    labels, verdicts = np.random.default_rng(0).uniform(size=(2, 2, 50)) < 0.4
    sides = [cases((y == v) & y, y, (y == v) & ~y, ~y) for y, v in zip(labels, verdicts, strict=True)]
    found = paired(*sides)
    assert [found.a, found.b] == pytest.approx(list(map(balanced_accuracy_score, labels, verdicts)))


@pytest.mark.filterwarnings("error")
def test_a_ratio_whose_denominator_cancels_is_not_estimable():
    cancelling = cases([1] * 6, [1, -1] * 3)
    assert "undefined" in paired(cancelling, cancelling).difference.reason


def test_equal_rates_claim_no_certainty_and_few_cases_no_figure():
    same = cases([1] * 20, unit="share")
    found = paired(same, same).difference
    bound = scipy.binomtest(0, 20).proportion_ci(method="wilson").high
    assert (found.value, found.ci_low, found.ci_high, found.p_value) == pytest.approx((0, -bound, bound, 1))
    for other, count in [(cases([0] * 4), 4), (cases([0] * 9, requests=range(50, 59)), 0)]:
        few = paired(same, other).difference
        assert (few.value, few.reason) == (None, f"the runs share {count} of the 5 cases needed")


@pytest.mark.parametrize("unit", ["relative fall", "ratio"])
def test_equal_falls_and_ratios_claim_no_certainty(unit):
    same = cases([1] * 20, [1] * 20, unit=unit)
    found = paired(same, same).difference
    assert found.ci_low < -0.1 and found.ci_high > 0.1


@pytest.mark.parametrize(("column", "source"), [("sae_seed", "seeds"), ("draw", "draws")])
def test_each_runs_repeats_widen_the_difference(column, source):
    a, b = repeated([6, 10, 14], column), repeated([14, 30, 18, 22], column)
    found, plain = (
        paired(*sides).difference for sides in [(a, b), (replace(a, repeats={}), replace(b, repeats={}))]
    )
    between = [scipy.t.ppf(0.975, len(k) - 1) * scipy.sem(k) / 40 for k in ([6, 10, 14], [14, 30, 18, 22])]
    assert found.value == plain.value == pytest.approx(11 / 40)
    assert found.value - found.ci_low == pytest.approx(np.linalg.norm([plain.value - plain.ci_low, *between]))
    assert plain.p_value < 0.05 < found.p_value
    assert (plain.covers, found.covers) == (("prompts",), ("prompts", source))


@pytest.mark.parametrize("column", ["sae_seed", "no_seed"])
def test_a_run_with_one_seed_is_taken_to_vary_as_the_other_does(column):
    one, several = repeated([10], column), repeated([18, 20, 22], "sae_seed")
    found, plain = (paired(one, side).difference for side in (several, replace(several, repeats={})))
    between = scipy.t.ppf(0.975, 2) * 2 / 40 * np.sqrt(1 + 1 / 3)
    assert found.ci_high - found.value == pytest.approx(np.hypot(plain.ci_high - plain.value, between))
    assert found.covers == ("prompts", "seeds")


def test_repeats_are_compared_on_the_shared_prompts_only():
    first_ten = cases([0, 1] * 5, unit="share")
    found, plain = (paired(first_ten, repeated(k, "sae_seed")).difference for k in ([10, 25, 40], [10]))
    assert (found.ci_low, found.ci_high) == pytest.approx((plain.ci_low, plain.ci_high))


def test_a_draw_for_each_request_needs_no_widening():
    a, b = (cases(np.arange(40) < count, unit="share", draw=np.arange(40) % 5) for count in (10, 20))
    plain = paired(*(cases(np.arange(40) < count, unit="share") for count in (10, 20))).difference
    assert paired(a, b).difference == replace(plain, covers=("prompts", "draws"))
