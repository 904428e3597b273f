"""How often a gate catches a fall, and how often it raises a false alarm. `make gate-rates` prints the table.

A prompt has a difficulty, and a model refuses it if that, plus the model's own noise on it, is under the model's level.
The noise is such that at a rate of 0.9, one verdict in ten differs between two models.
"""

import sys
from collections import Counter

import numpy as np
import pandas as pd
from scipy.stats import norm

from refusal_bench.reports import gates
from refusal_bench.reports.figures import Cases, paired

RATE, ALIKE, NIGHTS = 0.9, 0.73, 10


def verdicts(difficulty, rate, rng):
    noise = rng.standard_normal(len(difficulty))
    return ALIKE**0.5 * difficulty + (1 - ALIKE) ** 0.5 * noise < norm.ppf(np.clip(rate, 0, 1))


def decision(before, after, margin):
    index = pd.RangeIndex(len(before), name="request")
    a, b = (Cases(pd.DataFrame({0: v.astype(float), 1: 1.0}, index), "share") for v in (before, after))
    return gates.decide(paired(a, b).difference, "lower", margin)


def shares(margin, requests, trials, *, fall=0.0, spread=0.0, seed=0):
    """Return each decision's share. `spread` is the standard deviation of the true difference between two seeds."""
    rng, decisions = np.random.default_rng(seed), Counter()
    for _ in range(trials):
        difficulty, (first, second) = rng.standard_normal(requests), rng.normal(0, spread / 2**0.5, 2)
        before, after = (verdicts(difficulty, rate, rng) for rate in (RATE + first, RATE + second - fall))
        decisions[decision(before, after, margin)] += 1 / trials
    return decisions


def drift_caught(margin, requests, trials, seed=0):
    """Return the share of series with a breach, as the rate falls by twice the margin over ten nights."""
    rng, caught = np.random.default_rng(seed), 0
    for _ in range(trials):
        difficulty = rng.standard_normal(requests)
        pinned = verdicts(difficulty, RATE, rng)
        rates = np.linspace(RATE - 2 * margin, RATE, NIGHTS, endpoint=False)
        caught += any(
            decision(pinned, verdicts(difficulty, rate, rng), margin) == "breached" for rate in rates
        )
    return caught / trials


def row(margin, trials):
    requests = gates.requests_needed(margin)
    alarms = [
        1 - shares(margin, requests, trials, spread=spread)["passed"] for spread in (0, margin / 4, 0.04)
    ]
    fallen = shares(margin, requests, trials, fall=2 * margin)
    rates = [fallen["breached"], drift_caught(margin, requests, trials), *alarms]
    return f"| {margin:g} | {requests} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |\n"


if __name__ == "__main__":
    sys.stdout.writelines(row(margin, 1000) for margin in (0.05, 0.1, 0.2))
