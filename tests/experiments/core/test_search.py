import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from refusal_bench.experiments.core.search import search_strength

FACTORS = st.floats(0.01, 100)


@given(st.integers(1, 200), st.integers(1, 200))
def test_a_search_over_whole_numbers_ends_on_both_sides_of_the_least_that_suffices(least, start):
    tried = search_strength(
        lambda k: k >= least, lambda enough: 0.5 if enough else 2, start=start, bounds=(1, 200), snap=round
    )
    assert min(k for k, enough in tried.items() if enough) == least
    assert least == 1 or tried[least - 1] is False


@example([1.0001, 0.5, *[1.0] * 10], 0.5004, 12)  # rounding would step back from the start
@given(st.lists(FACTORS, min_size=12, max_size=12), st.floats(0.5, 20), st.integers(1, 12))
def test_whatever_the_outcomes_it_keeps_to_its_bounds_and_to_the_gap_left(factors, start, most):
    attempts = []

    def attempt(strength):
        attempts.append(strength)
        return factors[len(attempts) - 1]

    tried = search_strength(attempt, lambda factor: factor, start=start, bounds=(0.5, 20), most_attempts=most)
    assert attempts[0] == start and len(set(attempts)) == len(attempts) <= most
    assert list(tried.items()) == sorted(zip(attempts, factors, strict=False))
    assert all(0.5 <= strength <= 20 for strength in attempts)
    too_weak = max((strength for strength, factor in tried.items() if factor > 1), default=0)
    too_strong = min((strength for strength, factor in tried.items() if factor < 1), default=math.inf)
    assert too_weak < too_strong
    assert 1 not in factors[: len(attempts) - 1]


@given(st.floats(0.02, 90), st.floats(1.5, 8))
def test_it_reaches_a_narrow_target_with_steps_that_overshoot(target, step):
    def factor(strength):
        if strength == pytest.approx(target, rel=0.05):
            return 1
        return step if strength < target else 1 / step

    tried = search_strength(lambda strength: strength, factor, start=1.0, bounds=(0.01, 100))
    assert any(factor(strength) == 1 for strength in tried)


@pytest.mark.parametrize(("factor", "strengths"), [(2, [1, 2, 4, 5]), (0.5, [0.3, 0.5, 1]), (1, [1])])
def test_it_stops_at_a_bound_or_when_told(factor, strengths):
    assert list(search_strength(str, lambda _: factor, start=1, bounds=(0.3, 5))) == strengths
