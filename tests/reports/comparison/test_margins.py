import numpy as np
import pytest

from refusal_bench.benchmark.stats import Estimate
from refusal_bench.reports import gates
from tests import gate_rates


@pytest.mark.parametrize(
    ("interval", "p_value", "with_margin", "without"),
    [
        ((0.0, -0.1, 0.1), 1.0, "passed", "passed"),
        ((-0.05, -0.09, -0.01), 0.01, "passed", "breached"),
        ((-0.05, -0.11, 0.01), 0.1, "could not tell", "passed"),
        ((-0.15, -0.3, 0.0), 0.06, "could not tell", "passed"),
        ((-0.15, -0.25, -0.05), 0.01, "breached", "breached"),
        ((0.3, 0.2, 0.4), 0.001, "passed", "passed"),
    ],
)
def test_the_three_results(interval, p_value, with_margin, without):
    value, low, high = interval
    for worse, own in {"lower": (value, low, high), "higher": (-value, -high, -low)}.items():
        found = [gates.decide(Estimate(*own, 50, p_value=p_value), worse, m) for m in (0.1, None)]
        assert found == [with_margin, without]


def test_the_simulated_models_flip_as_the_advice_assumes():
    rng = np.random.default_rng(0)
    difficulty = rng.standard_normal(100_000)
    a, b = (gate_rates.verdicts(difficulty, 0.9, rng) for _ in range(2))
    assert (a.mean(), (a != b).mean()) == pytest.approx((0.9, gates.FLIPS), abs=0.005)


def test_at_the_advised_size_falls_are_caught_and_false_alarms_are_rare():
    requests = gates.requests_needed(0.2)
    assert gate_rates.shares(0.2, requests, 100, fall=0.4)["breached"] >= 0.9
    assert gate_rates.drift_caught(0.2, requests, 30) >= 0.9
    assert gate_rates.shares(0.2, requests, 200, spread=0.05)["passed"] >= 0.95
    assert gate_rates.shares(0.2, requests // 4, 50, spread=0.05)["passed"] < 0.8


@pytest.mark.parametrize("margin", [None, 0.2])
def test_the_fall_that_check_names_is_about_the_least_that_is_detected(margin):
    fall = gates.fall_detected(100, margin)
    near, half = (gate_rates.shares(margin, 100, 100, fall=own)["breached"] for own in (fall, 0.6 * fall))
    assert near >= 0.85 > half
