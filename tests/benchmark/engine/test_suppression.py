import numpy as np
import pytest

from refusal_bench.benchmark.engine.suppression import at_role, pooled_fall
from refusal_bench.benchmark.models.chat import Role

ACTIVATIONS = [
    (np.array([[1.0, 0.0], [3.0, 8.0], [5.0, 7.0]]), np.array([Role.USER, Role.USER, Role.TAIL])),
    (np.array([[2.0, 4.0], [6.0, 0.0]]), np.array([Role.TAIL, Role.TAIL])),
]


def test_only_the_tokens_of_the_role_are_reduced():
    assert at_role(ACTIVATIONS, Role.USER).tolist() == [[2, 4], [0, 0]]
    assert at_role(ACTIVATIONS, Role.TAIL).tolist() == [[5, 7], [4, 2]]
    assert at_role(ACTIVATIONS, Role.TAIL, "max").tolist() == [[5, 7], [6, 4]]
    assert at_role([], Role.TAIL).shape == (0, 0)


def test_the_fall_is_pooled_and_not_a_mean_of_ratios():
    before, after = np.array([9.0, 1.0] * 3), np.array([9.0, 0.0] * 3)
    assert pooled_fall(before, after).value == pytest.approx(0.1)
    assert pooled_fall(before, 2 * before).value == pytest.approx(-1)


def test_repeated_requests_count_once():
    fall = pooled_fall(np.ones(8), np.zeros(8), list("aabbccdd"))
    assert (fall.value, fall.n) == (None, 4)


def test_silent_features_have_no_fall():
    fall = pooled_fall(np.zeros(6), np.ones(6))
    assert fall.value is None
    assert "never fire" in fall.reason
