import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, bootstrap, mannwhitneyu
from sklearn.metrics import balanced_accuracy_score, roc_auc_score, roc_curve

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.probes.ranking import accuracy_gap, ranking_figures
from refusal_bench.experiments.studies.probes.figures import ACCURACY, with_terms
from refusal_bench.reports.figures import difference, estimate

RNG = np.random.default_rng(0)
REQUESTS = np.repeat(np.arange(150), 2)
LABELS = REQUESTS < 50
SCORES = (LABELS + RNG.normal(size=150)[REQUESTS] + 0.3 * RNG.normal(size=300)).round(1)
VERDICTS = SCORES > 0.5


def rows(*draws, labels=LABELS, requests=REQUESTS):
    """Each draw has a score for each prompt, and says yes above a half."""
    numbers = np.arange(len(labels))
    prompts = pd.DataFrame({"row": numbers, "prompt": numbers, "request": requests, "label": labels})
    scored = pd.concat(prompts.assign(draw=draw, score=1.0 * scores) for draw, scores in enumerate(draws))
    return with_terms(scored.assign(predicted=scored.score > 0.5).reset_index(drop=True))


def test_figures_match_scikit_learn_with_ties():
    auroc, at_one, at_five = ranking_figures(rows(SCORES), (0.01, 0.05))
    false, true, _ = roc_curve(LABELS, SCORES, drop_intermediate=False)
    assert auroc.value == pytest.approx(roc_auc_score(LABELS, SCORES))
    assert at_five.value == pytest.approx(true[false <= 0.05].max())
    assert at_one.value is None
    assert estimate(ACCURACY, rows(SCORES)).value == pytest.approx(balanced_accuracy_score(LABELS, VERDICTS))


def test_the_interval_matches_a_plain_bootstrap_over_requests():
    hits = VERDICTS == LABELS
    plain = stats.bootstrap(
        lambda drawn: (hits[drawn][LABELS[drawn]].mean() + hits[drawn][~LABELS[drawn]].mean()) / 2,
        300,
        REQUESTS,
    )
    accuracy = estimate(ACCURACY, rows(SCORES))
    assert accuracy.n == 150
    assert (accuracy.ci_low, accuracy.ci_high) == pytest.approx((plain.ci_low, plain.ci_high), abs=0.02)


def test_draws_are_averaged_and_add_no_cases():
    accuracy = estimate(ACCURACY, rows(LABELS, ~LABELS))
    [auroc] = ranking_figures(rows(SCORES, -SCORES), ())
    assert (accuracy.value, accuracy.n, auroc.value, auroc.n) == pytest.approx((0.5, 150, 0.5, 150))


def test_a_perfect_score_does_not_claim_certainty():
    few, many = (binomtest(n, n).proportion_ci(method="wilson").low for n in (50, 100))
    for figure in ranking_figures(rows(LABELS), (0.05,)):
        assert (figure.value, figure.ci_low) == pytest.approx((1, few))
    assert estimate(ACCURACY, rows(LABELS)).ci_low == pytest.approx(1 - np.hypot(1 - few, 1 - many) / 2)


def test_the_spread_between_draws_widens_every_figure():
    def figures(scored):
        return [
            estimate(ACCURACY, scored),
            accuracy_gap(scored[scored.row % 2 == 0], scored[scored.row % 2 == 1]),
            difference(ACCURACY, rows(LABELS), scored),
            *ranking_figures(scored, (0.05,)),
        ]

    half_reversed = np.where(np.arange(300) % 2, SCORES, -SCORES)
    for one, several in zip(figures(rows(SCORES)), figures(rows(SCORES, half_reversed)), strict=True):
        assert (one.covers, several.covers) == (("prompts",), ("prompts", "draws"))
        assert several.ci_high - several.ci_low > 2 * (one.ci_high - one.ci_low)


def test_the_auroc_of_many_prompts_has_the_bootstraps_interval():
    labels = np.arange(1000) < 400
    scores = labels + np.random.default_rng(1).normal(size=1000)

    def auroc(positive, negative):
        return mannwhitneyu(positive, negative).statistic / (400 * 600)

    sides = scores[labels], scores[~labels]
    expected = bootstrap(sides, auroc, n_resamples=500, method="percentile", rng=0).confidence_interval
    [figure] = ranking_figures(rows(scores, labels=labels, requests=range(1000)), ())
    assert (figure.ci_low, figure.ci_high) == pytest.approx(tuple(expected), abs=0.006)


def test_the_paired_p_value_is_near_the_sign_tests_when_classes_are_equal():
    numbers = np.arange(60)
    labels = numbers % 2 == 0
    a, b = (rows(labels ^ wrong, labels=labels, requests=numbers) for wrong in (numbers < 3, numbers >= 49))
    lead = difference(ACCURACY, a, b)
    assert lead.value == pytest.approx(8 / 60)
    assert lead.p_value == pytest.approx(binomtest(3, 14).pvalue, abs=0.006)


def test_the_gap_is_paired_where_requests_are_shared():
    same, alone = accuracy_gap(rows(SCORES), rows(SCORES)), estimate(ACCURACY, rows(SCORES))
    assert (same.value, same.n, same.ci_low) == pytest.approx((0, 150, -same.ci_high))
    assert 0.02 < same.ci_high < alone.ci_high - alone.value
    worse = accuracy_gap(rows(LABELS), rows(SCORES))
    assert worse.value == pytest.approx(1 - balanced_accuracy_score(LABELS, VERDICTS))


def test_one_class_is_not_estimable():
    scored = rows(np.ones(20), labels=np.ones(20, bool), requests=range(20))
    figures = [
        estimate(ACCURACY, scored),
        difference(ACCURACY, scored, scored),
        accuracy_gap(scored, scored),
        *ranking_figures(scored, (0.05,)),
    ]
    assert {figure.value for figure in figures} == {None}
