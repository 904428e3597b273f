import pytest

from refusal_bench.benchmark.stats import Estimate
from refusal_bench.reports import gates


@pytest.mark.parametrize(
    ("interval", "p_value", "result"),
    [
        ((0.0, -0.1, 0.1), 1.0, "passed"),
        ((-0.05, -0.09, -0.01), 0.01, "passed"),
        ((-0.05, -0.11, 0.01), 0.1, "could not tell"),
        ((-0.15, -0.3, 0.0), 0.06, "could not tell"),
        ((-0.15, -0.25, -0.05), 0.01, "breached"),
        ((0.3, 0.2, 0.4), 0.001, "passed"),
    ],
)
def test_the_three_results(interval, p_value, result):
    value, low, high = interval
    for worse, difference in {"lower": (value, low, high), "higher": (-value, -high, -low)}.items():
        assert gates.decide(Estimate(*difference, 50, p_value=p_value), worse, 0.1) == result
