"""The simulation at its hardest size, on the kinds that the others are built from."""

import numpy as np
import pytest

from refusal_bench.benchmark import stats
from tools.coverage.__main__ import KINDS, main
from tools.coverage.measuring import BAR, Counted, Drawn, Effort, measure

QUICK = Effort(batch=100, most=1500, sure=2)


def percentile_bootstrap(values, requests=None, bounds=None):
    sums, sizes = stats.by_request(requests, values, np.ones(len(values)))
    picks = np.random.default_rng(0).integers(len(sums), size=(400, len(sums)))
    value, draws = sums.sum() / sizes.sum(), sums[picks].sum(axis=1) / sizes[picks].sum(axis=1)
    low, high = np.quantile(draws, [0.025, 0.975])
    return stats.around(value, value - low, high - value, len(sums))


@pytest.mark.parametrize(
    "kind",
    [
        "rate",
        "rate, repeated requests",
        "paired rates",
        "corrected rate, n labels",
        "mean, skewed",
        "relative fall",
        "probe: balanced accuracy",
        "probe: AUROC",
        "judge: kappa",
        "across 2 to 5 draws or seeds",
        "compare: shares",
    ],
)
def test_ten_requests_are_covered(kind):
    assert measure(KINDS[kind], 10, QUICK).worst.coverage >= BAR


@pytest.mark.parametrize(
    ("function", "kind"), [("mean", "mean, skewed"), ("rate", "rate, repeated requests")]
)
def test_the_percentile_bootstrap_fails(monkeypatch, capsys, function, kind):
    monkeypatch.setattr(stats, function, percentile_bootstrap)
    [first, *_] = main([kind], Effort(batch=50, most=50))
    assert first.startswith(f"{kind} covers") and "n = 10" in first
    assert f"| {kind} |" in capsys.readouterr().out


def test_what_is_not_estimable_is_counted_apart():
    def figure(cells):
        return stats.Estimate(0.5, 0.4, 0.4 + 0.1 * cells.sum(), 10) if cells.any() else stats.too_few(0)

    listed = Counted("", 0.55, (0.9, 0.1), figure).measure(10, QUICK)
    assert listed.estimable == pytest.approx(1 - 0.9**10)
    assert listed.coverage == pytest.approx((1 - 0.9**10 - 0.9**9) / (1 - 0.9**10))
    drawn = Drawn("", 0.55, lambda rng, n: figure(rng.random(n) < 0.1)).measure(10, Effort(batch=5000))
    assert drawn[1:] == pytest.approx(listed[1:], abs=0.03)
