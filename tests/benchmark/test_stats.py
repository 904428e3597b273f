import numpy as np
import pandas as pd
import pytest
import scipy.stats

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.stats import Estimate
from tools.coverage.measuring import mean_difference, relative_fall
from tools.coverage.rates import corrected_rate


def interval(estimate):
    return estimate.ci_low, estimate.ci_high


@pytest.mark.parametrize(("successes", "n"), [(0, 5), (5, 5), (1, 7), (50, 100), (0, 100), (143, 144)])
def test_a_rate_over_distinct_requests_is_wilsons_or_the_exact_bound_beyond_it(successes, n):
    found = stats.rate(np.arange(n) < successes, [f"r{i}" for i in range(n)])
    assert (found.value, found.n) == (successes / n, n)
    test = scipy.stats.binomtest(successes, n)
    wilson, exact = test.proportion_ci(method="wilson"), test.proportion_ci(0.92, method="exact")
    expected = pytest.approx((min(wilson.low, exact.low), max(wilson.high, exact.high)))
    assert interval(found) == expected == interval(stats.wilson(successes, n))
    assert 0 <= found.ci_low <= found.value <= found.ci_high <= 1


@pytest.mark.parametrize(
    "requests", [np.arange(202) // 2, np.arange(200) // 5, np.sqrt(range(150)).astype(int)]
)
@pytest.mark.parametrize("scattered", [False, True])
def test_both_bounds_rise_with_the_count(requests, scattered):
    order = np.random.default_rng(0).permutation(len(requests)) if scattered else np.arange(len(requests))
    bounds = [interval(stats.rate(order < count, requests)) for count in range(len(requests) + 1)]
    steps = np.diff(bounds, axis=0)
    assert (steps[:5] > 0).all() and (steps[-5:] > 0).all()
    # A success that joins several in one large request also shows that rows are more alike than they seemed.
    assert steps.min() > (0 if np.bincount(requests).max() == 2 else -0.002)


def test_rows_that_vary_within_requests_add_certainty():
    outcomes = np.random.default_rng(0).random(500) < 0.5
    assert interval(stats.rate(outcomes, np.arange(500) // 5)) == pytest.approx(
        interval(stats.rate(outcomes)), abs=0.01
    )


def test_an_outcome_may_be_a_fraction_but_no_count():
    outcomes = np.random.default_rng(0).random((30, 5)) < 0.3
    by_rows = stats.rate(outcomes.ravel(), np.arange(150) // 5)
    assert interval(stats.rate(outcomes.mean(axis=1))) == pytest.approx(interval(by_rows))
    with pytest.raises(ValueError, match="between 0 and 1"):
        stats.rate(range(6))


@pytest.mark.parametrize("n", [0, 4])
def test_too_few_requests_are_not_estimable_however_many_rows(n):
    rows, requests = np.arange(3 * n), np.repeat(np.arange(n), 3)
    for found in (
        stats.rate(rows % 2, requests),
        stats.rate(rows * 0, requests),
        stats.mean(rows, requests),
        stats.ratio(rows, rows, requests),
        stats.correlation(rows, rows, requests),
        mean_difference(rows, rows, requests=requests),
        relative_fall(rows, rows, requests),
        stats.rate_ratio(rows % 2, rows % 2, requests),
        stats.bootstrap(np.mean, len(rows), requests),
    ):
        assert found == Estimate(None, None, None, n, f"{n} of the 5 cases needed")


def test_undefined_figures_are_not_estimable():
    for found in (
        stats.ratio([1] * 6, [0] * 6),
        stats.ratio([1] * 6, [1, 0, 0, 0, 0, 0]),
        stats.ratio([1] * 6, [1, 1, 0, 0, 0, 0]),
        stats.rate_ratio([1] * 6, [0] * 6),
        stats.correlation(range(6), [1] * 6),
        stats.correlation(range(6), [1] * 5 + [2]),
        stats.mean([0, 1, 0, 1, 0, np.nan], bounds=(0, 1)),
        stats.mean([1, 2, 3, 4, 5, np.nan]),
    ):
        assert found.value is None
        assert "undefined" in found.reason


@pytest.mark.parametrize(
    "outcomes", [[0] * 5 + [np.nan], [True] * 5 + [None], pd.Series([True] * 5 + [None], dtype="boolean")]
)
def test_a_missing_outcome_counts_as_neither_true_nor_false(outcomes):
    assert stats.rate(outcomes).value is None


def test_the_mean_of_many_even_values_has_students_interval():
    values = scipy.stats.norm.ppf(np.arange(0.5, 2000) / 2000)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert interval(stats.mean(values)) == pytest.approx(tuple(expected), rel=0.01)


def test_the_interval_of_a_mean_reaches_toward_the_long_tail_and_stays_in_bounds():
    values = np.random.default_rng(1).gamma(0.2, size=8)
    student, found = scipy.stats.ttest_1samp(values, 0).confidence_interval(), stats.mean(values)
    assert found.ci_low == pytest.approx(student.low) and found.ci_high > student.high
    assert interval(stats.mean(-1e6 * values)) == pytest.approx((-1e6 * found.ci_high, -1e6 * found.ci_low))
    assert found.ci_low < 0 and interval(stats.mean(values, bounds=(0, np.inf))) == (0, found.ci_high)


def test_a_ratio_of_many_requests_agrees_with_scipys_bootstrap():
    top, bottom = np.random.default_rng(0).uniform(size=(2, 2, 700))
    expected = scipy.stats.bootstrap(
        [top.sum(axis=0), bottom.sum(axis=0)],
        lambda t, b, axis: t.sum(axis) / b.sum(axis),
        paired=True,
        n_resamples=2000,
        method="percentile",
        rng=1,
    ).confidence_interval
    top, bottom, requests = top.ravel(), bottom.ravel(), np.tile(np.arange(700), 2)
    assert interval(stats.ratio(top, bottom, requests)) == pytest.approx(tuple(expected), abs=0.004)
    resampled = stats.bootstrap(lambda rows: top[rows].sum() / bottom[rows].sum(), 1400, requests)
    assert interval(resampled) == pytest.approx(tuple(expected), abs=0.004)


def test_the_bootstrap_is_the_interval_of_its_draws():
    values = np.random.default_rng(0).uniform(size=12)
    draws = values[np.random.default_rng(0).integers(12, size=(2000, 12))].max(axis=1)
    found = stats.bootstrap(lambda rows: values[rows].max(), 12, bounds=(0, 1))
    assert found == stats.interval(values.max(), draws, 12, (0, 1))
    assert values.max() < found.ci_high == 1  # no draw is above the estimate, though the truth is


@pytest.mark.filterwarnings("error")
def test_a_few_undefined_resamples_are_left_out_quietly():
    def doubled(known):
        values = 1.0 * (np.arange(12) < known)
        return stats.bootstrap(lambda rows: 2 * values[rows].sum() / values[rows].sum(), 12)

    assert interval(doubled(4)) == (2, 2)
    assert "undefined" in doubled(1).reason


def test_a_fall_of_everything_or_nothing_claims_no_certainty():
    before, bound = np.ones(20), scipy.stats.binomtest(0, 20).proportion_ci(method="wilson").high
    assert interval(relative_fall(before, 0 * before)) == pytest.approx((1 - bound, 1))
    assert interval(relative_fall(before, before)) == pytest.approx((0, bound))
    assert relative_fall(before, np.arange(20)).value == pytest.approx(1 - 9.5)


def test_repeating_each_request_adds_no_certainty():
    values = np.random.default_rng(2).normal(size=30)
    repeated = stats.mean(np.tile(values, 4), np.tile(np.arange(30), 4))
    assert (repeated.n, *interval(repeated)) == pytest.approx((30, *interval(stats.mean(values))))
    for outcome in (0, 1):
        found = stats.rate([outcome] * 30, np.arange(30) // 3)
        assert interval(found) == pytest.approx(interval(stats.wilson(10 * outcome, 10)))


def test_a_resample_keeps_each_requests_rows_together():
    requests = ["a", "b", "c", "a", "b", "a"]
    draws = [np.bincount(stats.resample(requests, np.random.default_rng(s)), minlength=6) for s in range(10)]
    assert all(d[0] == d[3] == d[5] and d[1] == d[4] and d[:3].sum() == 3 for d in draws)
    assert len({tuple(d) for d in draws}) > 3


def test_the_ratio_is_pooled():
    assert stats.ratio([1, 1, 1, 1, 6], [1, 1, 1, 1, 96]).value == pytest.approx(0.1)


def test_correlation_is_spearmans_with_ties():
    x, noise = np.random.default_rng(3).integers(5, size=(2, 40))
    found = stats.correlation(x, x + noise)
    assert found.value == pytest.approx(scipy.stats.spearmanr(x, x + noise).statistic)
    half = 1.96 * np.sqrt((1 + found.value**2 / 2) / 37)
    assert interval(found) == pytest.approx(
        np.tanh(np.arctanh(found.value) + np.array([-half, half])), abs=1e-4
    )


def test_copies_and_perfect_order_give_a_correlation_no_certainty():
    x, y = np.random.default_rng(0).normal(size=(2, 150))
    copied = stats.correlation(np.tile(x, 9), np.tile(y, 9), np.tile(np.arange(150), 9))
    assert interval(copied) == pytest.approx(interval(stats.correlation(x, y)), abs=0.03)
    assert stats.correlation(range(8), range(8)).ci_low < 0.9


def test_paired_verdicts_that_never_differ_have_tangos_interval():
    bound, verdicts = 1.96**2 / (30 + 1.96**2), np.arange(30) % 2
    assert interval(mean_difference(verdicts, verdicts)) == pytest.approx((-bound, bound), abs=1e-4)
    assert interval(mean_difference([1] * 30, [0] * 30)) == pytest.approx((1 - 2 * bound, 1), abs=1e-4)


@pytest.mark.parametrize(("gains", "losses"), [(9, 2), (5, 0), (4, 4), (0, 0), (1, 8)])
def test_the_paired_test_on_outcomes_is_mcnemars_exact_test(gains, losses):
    a, b = [1] * gains + [0] * losses + [1] * 10, [0] * gains + [1] * losses + [1] * 10
    found = mean_difference(a, b)
    assert found.value == pytest.approx((gains - losses) / len(a))
    expected = scipy.stats.binomtest(gains, gains + losses).pvalue if gains + losses else 1.0
    assert found.p_value == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("unit", [1.0, 1e6])
@pytest.mark.parametrize("seed", range(6))
def test_the_paired_test_flips_whole_requests_in_any_unit(seed, unit):
    differences = unit * np.random.default_rng(seed).normal(0.8, size=(3, 6))
    exact = scipy.stats.permutation_test([differences.sum(axis=0)], np.sum, permutation_type="samples")
    found = mean_difference(differences.ravel(), np.zeros(18), stats.UNBOUNDED, np.tile(np.arange(6), 3))
    assert found.p_value == pytest.approx(exact.pvalue)


def test_holm_matches_a_worked_example_and_skips_what_was_not_tested():
    given = [Estimate(0.0, 0.0, 0.0, 9, p_value=p) for p in (0.04, 0.01, None, 0.03, 0.005, 0.6, 0.7)]
    corrected = [estimate.p_value for estimate in stats.holm(given)]
    assert corrected == pytest.approx([0.12, 0.05, None, 0.12, 0.03, 1.0, 1.0])


def test_labels_must_number_the_rows():
    with pytest.raises(ValueError, match="6 rows but 5"):
        stats.mean(range(6), range(5))


def test_a_ratio_of_rates_has_width_when_nothing_or_everything_is_kept():
    whole, every = np.arange(30) < 20, np.ones(30)
    none, same = stats.rate_ratio(0 * whole, whole), stats.rate_ratio(whole, whole)
    assert none.value == none.ci_low == 0 and none.ci_high == pytest.approx(0.2, abs=0.01)
    assert same.ci_low < same.value == 1 < same.ci_high
    assert stats.rate_ratio(0 * every, every).ci_high == pytest.approx(stats.wilson(0, 30).ci_high, abs=0.02)


def test_a_ratio_of_many_outcomes_has_the_delta_methods_interval():
    a, b = np.random.default_rng(0).random((2, 5000)) < [[0.3], [0.6]]
    found, half = stats.rate_ratio(a, b), 1.96 * np.sqrt((a != b).sum() / a.sum() / b.sum())
    assert found.value == a.sum() / b.sum()
    assert interval(found) == pytest.approx(found.value * np.exp([-half, half]), abs=0.002)


def corrected(judged, labels, requests=None):
    """By an even sample. `labels` is NaN outside it."""
    judged, labels = np.array(judged, float), np.array(labels, float)
    drawn = ~np.isnan(labels)
    return corrected_rate(judged, labels, drawn, np.full(len(drawn), drawn.mean()), requests)


def labelled(rows, labels):
    rng = np.random.default_rng(rows)
    truth = rng.random(rows) < 0.4
    return truth ^ (rng.random(rows) < 0.1), np.where(np.arange(rows) < labels, truth, np.nan)


def test_a_corrected_rate_with_many_labels_has_the_normal_interval():
    judged, labels = labelled(20_000, 4000)
    figure, errors = corrected(judged, labels), (labels - judged)[:4000]
    value = judged.mean() + errors.mean()
    half = 1.96 * np.sqrt(value * (1 - value) / 20_000 + errors.var() * (1 / 4000 - 1 / 20_000))
    assert (figure.value, figure.n, figure.covers) == (pytest.approx(value), 20_000, ("prompts", "judge"))
    assert interval(figure) == pytest.approx((value - half, value + half), abs=0.001)


def test_labels_on_every_row_leave_the_labels_own_rate():
    judged, labels = labelled(60, 60)
    assert interval(corrected(judged, labels)) == pytest.approx(interval(stats.rate(labels)))


def test_a_sample_that_favours_the_judges_errors_does_not_inflate_them():
    rows = np.arange(1000)
    truth, judged = rows < 300, rows < 200
    chances = np.where(truth != judged, 0.5, 0.1)
    assert corrected_rate(judged, truth, rows % (1 / chances) == 0, chances).value == pytest.approx(0.3)


def test_a_corrected_rate_is_clipped_and_unsure_of_a_judge_that_made_no_error():
    judged, labels = np.arange(500) < 5, np.full(500, np.nan)
    labels[:5] = 0
    figure = corrected(judged, labels)
    assert figure.value == figure.ci_low == 0 < figure.ci_high
    assert corrected(0 * judged, labels).ci_high > 0.4


def test_a_corrected_rate_needs_labels_and_verdicts():
    assert corrected(*labelled(50, 4)).reason == "4 of the 5 labels needed"
    assert corrected([np.nan] + [1] * 9, [np.nan] + [1] * 9).value is None


def test_repeats_alone_give_students_interval_and_test():
    repeats = [0.2, 0.5, 0.35]
    found = stats.across(Estimate(0.35, 0.35, 0.35, 50, p_value=0.001), repeats, "seeds")
    expected = scipy.stats.ttest_1samp(repeats, 0)
    assert (*interval(found), found.p_value) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )
    assert (found.value, found.n, found.covers) == (0.35, 50, ("prompts", "seeds"))


@pytest.mark.parametrize("value", [-0.3, -0.2, 0, 0.1, 0.2, 0.3])
def test_the_p_value_across_repeats_agrees_with_the_interval(value):
    given = Estimate(value, value - 0.1, value + 0.2, 50, p_value=1e-6)
    found = stats.across(given, [value - 0.06, value, value + 0.06], "draws")
    between = scipy.stats.t.ppf(0.975, 2) * 0.06 / np.sqrt(3)
    assert interval(found) == pytest.approx((value - np.hypot(0.1, between), value + np.hypot(0.2, between)))
    assert (found.p_value < 0.05) == (not found.ci_low <= 0 <= found.ci_high)


def test_across_keeps_bounds_open_ends_and_what_it_cannot_widen():
    given, missing = Estimate(0.5, 0.4, 0.6, 50, p_value=0.9, covers=("prompts", "draws")), stats.too_few(2)
    found = stats.across(given, [0.1, 0.9], "draws", (0, 1))
    assert (*interval(found), found.p_value, found.covers) == (0, 1, 0.9, given.covers)
    assert interval(stats.across(Estimate(3, 2, None, 50), [1, 5], "seeds", (0, np.inf))) == (0, None)
    assert stats.across(given, [0.5], "seeds") == stats.across(given, [0.5, np.nan], "seeds") == given
    assert stats.across(missing, [0.1, 0.9], "seeds") == missing


def test_a_labelled_reply_that_stands_in_several_rows_is_one_label():
    judged, labels, requests = [1] * 30, [0, 1, 1, 1, 1, 1, *[np.nan] * 24], list(range(30))
    once, thrice = (corrected(judged * k, labels * k, requests * k) for k in (1, 3))
    assert (thrice.value, thrice.ci_low, thrice.ci_high) == pytest.approx((5 / 6, once.ci_low, once.ci_high))
