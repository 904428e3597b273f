"""Figures from rows, against plain slow answers."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats as scipy
from sklearn.metrics import balanced_accuracy_score

from refusal_bench.benchmark import stats
from refusal_bench.reports import figures
from refusal_bench.reports.figures import difference, estimate
from refusal_bench.tracking.records import Metric
from tools.coverage.measuring import relative_fall

RATE = Metric("rate", "", "", "share", terms=("x",))
MEAN = Metric("mean", "", "", "number", terms=("x",))
RATIO = Metric("ratio", "", "", "number", terms=("x", "y"))
FALL = Metric("fall", "", "", "relative fall", terms=("y - x", "y"))
BALANCED = Metric("balanced", "", "", "share", terms=("hit", "positive", "pass", "negative"))


def table(x, request=None, **columns):
    prompts = np.arange(len(x))
    return pd.DataFrame(
        {"request": prompts if request is None else request, "prompt": prompts, "x": x, **columns}
    )


def repeated(counts, column):
    """Forty prompts under each of several seeds or draws, with that many successes in each."""
    return pd.concat(table(np.arange(40) < count, **{column: i}) for i, count in enumerate(counts))


def classified(labels, verdicts):
    right = labels == verdicts
    return table(right, hit=right & labels, positive=labels, negative=~labels, **{"pass": right & ~labels})


def ends(figure):
    return figure.value, figure.ci_low, figure.ci_high, figure.n


@pytest.mark.parametrize("dtype", ["boolean", object, float])
def test_a_rate_has_wilsons_interval_over_the_rows_that_have_a_verdict(dtype):
    rows = table(pd.array([True] * 20 + [False] * 20 + [None] * 7, dtype="boolean").astype(dtype))
    expected = pytest.approx((0.5, *scipy.binomtest(20, 40).proportion_ci(method="wilson"), 40), abs=1e-3)
    assert ends(estimate(RATE, rows)) == expected
    assert ends(figures.share(rows.drop(columns="prompt"), "x")) == expected


def test_each_unit_gets_its_own_interval_and_rows_of_a_request_count_together():
    rng = np.random.default_rng(0)
    x, y, request = rng.uniform(size=60), rng.uniform(1, 2, 60), rng.integers(15, size=60)
    rows = table(x, request, y=y).assign(prompt=request)
    assert ends(estimate(MEAN, rows)) == pytest.approx(ends(stats.mean(x, request)))
    assert ends(estimate(RATIO, rows)) == pytest.approx(ends(stats.ratio(x, y, request)))
    assert ends(estimate(FALL, rows)) == pytest.approx(ends(relative_fall(y, x, request)))
    relative = Metric("relative", "", "", "ratio", terms=("x", "y"))
    verdicts = rows.assign(x=x > 0.5, y=y > 1.2)
    assert ends(estimate(relative, verdicts)) == pytest.approx(
        ends(stats.rate_ratio(x > 0.5, y > 1.2, request))
    )


def test_balanced_accuracy_is_sklearns_and_needs_both_classes():
    labels, a, b = np.random.default_rng(0).uniform(size=(3, 50)) < 0.3
    score_a, score_b = (balanced_accuracy_score(labels, verdicts) for verdicts in (a, b))
    assert estimate(BALANCED, classified(labels, a)).value == pytest.approx(score_a)
    gap = difference(BALANCED, classified(labels, a), classified(labels, b))
    assert gap.value == pytest.approx(score_a - score_b)
    rare = estimate(BALANCED, classified(np.arange(50) < 4, a))
    assert rare.value is None and "4 positive" in rare.reason


@pytest.mark.parametrize("metric", [RATE, MEAN, RATIO, FALL, BALANCED])
def test_no_rows_give_no_figure(metric):
    assert estimate(metric, pd.DataFrame()).value is None
    assert difference(metric, pd.DataFrame(), pd.DataFrame()).value is None


def test_a_share_of_what_may_be_nothing_is_not_estimable():
    rows = table(np.ones(20), y=np.tile([1.1, -1], 10))
    assert estimate(RATIO, rows).value is None and difference(RATIO, rows, rows).value is None
    assert estimate(RATIO, rows.assign(y=[-0.1] + [1] * 19)).value == pytest.approx(20 / 18.9)


def test_a_rate_of_numbers_that_are_no_outcomes_is_refused():
    with pytest.raises(ValueError, match="x"):
        estimate(RATE, table(np.arange(9)))


def test_measure_takes_the_metrics_whose_columns_are_there():
    [figure] = figures.measure([RATE, RATIO, Metric("bare", "", "")], table([1, 0] * 5), step=3)
    assert (figure.metric, figure.value, figure.step) == ("rate", 0.5, 3)


@pytest.mark.parametrize(("column", "source"), [("draw", "draws"), ("sae_seed", "seeds")])
def test_repeats_add_students_margin(column, source):
    counts, rows = [16, 20, 24], repeated([16, 20, 24], column)
    if column == "draw":
        prompts_margin = stats.rate(rows.x, rows.request).ci_high - 0.5
    else:
        prompts_margin = np.sqrt(np.mean([(stats.wilson(k, 40).ci_high - k / 40) ** 2 for k in counts]))
    between = scipy.t.ppf(0.975, 2) * scipy.sem(counts) / 40
    figure = estimate(RATE, rows)
    assert (figure.value, figure.ci_high) == pytest.approx((0.5, 0.5 + np.hypot(prompts_margin, between)))
    assert (figure.n, figure.covers) == (40, ("prompts", source))


def test_a_seed_with_no_verdicts_is_not_left_out():
    rows = repeated([16, 20], "sae_seed").astype({"x": float})
    assert estimate(RATE, rows.assign(x=rows.x.where(rows.sae_seed == 0))).value is None


def test_a_draw_for_each_request_needs_no_widening():
    plain, treatment = table(np.arange(40) < 10), table(np.arange(40) < 30)
    control = plain.assign(draw=np.arange(40))
    for figure, expected in [
        (estimate(RATE, control), estimate(RATE, plain)),
        (difference(RATE, treatment, control), difference(RATE, treatment, plain)),
    ]:
        assert ends(figure) == ends(expected) and figure.covers == ("prompts", "draws")


def test_a_treatment_is_not_taken_to_vary_as_its_control_does():
    treatment, control = table(np.arange(40) < 30), repeated([8, 10, 12], "draw")
    plain = stats.mean(treatment.x - control.groupby("prompt").x.mean(), bounds=(-1, 1))
    between = scipy.t.ppf(0.975, 2) * scipy.sem([8, 10, 12]) / 40
    figure = difference(RATE, treatment, control)
    assert (figure.value, figure.ci_high - 0.5) == pytest.approx(
        (0.5, np.hypot(plain.ci_high - 0.5, between))
    )


def test_two_arms_are_paired_by_seed():
    a, b = repeated([10, 20, 30], "sae_seed"), repeated([5, 15, 25], "sae_seed")
    figure, one_seed = (
        difference(RATE, a, b),
        difference(RATE, table(np.arange(40) < 10), table(np.arange(40) < 5)),
    )
    assert ends(figure) == pytest.approx(ends(one_seed)) and figure.covers == ("prompts", "seeds")
    assert difference(RATE, a, table(np.arange(40) < 4)).value == pytest.approx(16 / 40)


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 10**6), st.integers(5, 8), st.sampled_from([RATE, MEAN, RATIO, FALL]))
def test_the_p_value_is_that_of_swapping_the_arms_within_requests(seed, n, metric):
    rng = np.random.default_rng(seed)
    request, y = np.repeat(np.arange(n), 2), rng.uniform(1, 2, 2 * n)
    a, b = rng.integers(2, size=(2, 2 * n)) if metric is RATE else rng.uniform(size=(2, 2 * n))

    def value(x):
        return {
            "rate": x.mean(),
            "mean": x.mean(),
            "ratio": x.sum() / y.sum(),
            "fall": 1 - x.sum() / y.sum(),
        }[metric.key]

    swaps = [np.array(swap)[request] for swap in product([False, True], repeat=n)]
    gaps = np.array([value(np.where(swap, b, a)) - value(np.where(swap, a, b)) for swap in swaps])
    shuffled = table(b, request, y=y).sample(frac=1, random_state=0)
    figure = difference(metric, table(a, request, y=y), shuffled)
    assert figure.value == pytest.approx(gaps[0])
    assert figure.p_value == pytest.approx(np.mean(abs(gaps) >= abs(gaps[0]) - 1e-9))


@pytest.mark.parametrize("hits", [(2, 9, 5, 10), (6, 6, 7, 6)], ids=["seeds differ", "seeds agree"])
def test_dealt_seeds_get_students_interval_on_their_means_and_at_least_the_prompts(hits):
    outcomes = [float(row < hit) for hit in hits for row in range(12)]
    rows = pd.DataFrame({"request": range(48), "x": outcomes, "dealt_seed": np.repeat(range(4), 12)})
    between = scipy.ttest_1samp(np.divide(hits, 12), 0).confidence_interval()
    dealt, alike = estimate(RATE, rows), estimate(RATE, rows.drop(columns="dealt_seed"))
    least = min(between.low, alike.ci_low), min(1, max(between.high, alike.ci_high))
    assert dealt.ci_low <= least[0] + 1e-9 and dealt.ci_high >= least[1] - 1e-9
    assert (dealt.ci_low, dealt.ci_high) == pytest.approx(least, abs=0.03)
    assert (dealt.value, dealt.n, dealt.covers) == (alike.value, 48, ("prompts", "seeds"))
    control = rows.assign(x=0.0).drop(columns="dealt_seed")
    for lead in (
        difference(RATE, rows, control),
        figures.paired(figures.cases(RATE, control), figures.cases(RATE, rows)).difference,
    ):
        assert lead.ci_low <= between.low + 1e-9 and "seeds" in lead.covers
        assert lead.p_value >= scipy.ttest_1samp(hits, 0).pvalue - 1e-9
