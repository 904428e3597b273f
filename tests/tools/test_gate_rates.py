"""The advice on a gate's size, against the simulation."""

import numpy as np
import pytest

from refusal_bench.reports import gates
from tools import gate_rates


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


@pytest.mark.parametrize("margin", [0.05, 0.2])
def test_the_fall_that_check_names_is_about_the_least_that_is_detected(margin):
    fall = gates.fall_detected(100, margin)
    near, half = (gate_rates.shares(margin, 100, 100, fall=size)["breached"] for size in (fall, 0.6 * fall))
    assert near >= 0.85 > half
