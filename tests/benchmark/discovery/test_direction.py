import numpy as np
import pandas as pd
import pytest

from refusal_bench.benchmark.discovery.direction import (
    has_direction,
    qualifying,
    ranked,
    refusal_direction,
    refusal_tokens,
)

SEARCH = pd.DataFrame(
    {"addition": [2.0, 2.0, 0.0, 1.0], "kl": [0.1, 3.0, 0.1, 0.5]},
    index=[3, 5, 7, 9],
)


def test_the_direction_is_harmful_minus_harmless_at_each_layer():
    rng = np.random.default_rng(0)
    planted, harmless = rng.normal(size=(3, 8)), rng.normal(size=(5, 3, 8))
    np.testing.assert_allclose(refusal_direction(np.concatenate([harmless] * 2) + planted, harmless), planted)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_rounding_error_is_no_direction_but_a_faint_difference_is(scale):
    stream = scale * np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
    harmless, harmful = np.tile(stream, (5000, 1, 1)), np.tile(stream, (7, 1, 1))
    harmful[:, 1] = np.nextafter(harmful[:, 1], np.inf)
    harmful[:, 2, 0] += 1e-3 * scale
    assert refusal_direction(harmful, harmless).any(axis=1).all()
    assert list(has_direction(harmful, harmless)) == [False, False, True]


@pytest.mark.parametrize(("budget", "expected"), [(5.0, [3, 5, 9]), (0.5, [3, 9]), (0.2, [3]), (0.01, [])])
def test_a_layer_qualifies_within_budget_if_its_addition_raises_refusal(budget, expected):
    assert qualifying(SEARCH, budget) == expected


def test_the_earlier_of_two_layers_that_tie_is_ranked_first():
    assert ranked({9: 0.5, 3: 0.1, 7: 0.5, 12: 0.8}) == [12, 7, 9, 3]


def test_refusal_tokens_come_commonest_first():
    assert refusal_tokens([9, 9, 5, 7, 7, 7, 5, 3], [1, 1], []) == [7, 5, 9]


def test_a_token_more_typical_of_answers_is_no_refusal_token():
    assert refusal_tokens([7] * 8 + [1] * 2, [1] * 30 + [7] * 20, []) == [7]
    assert refusal_tokens([1, 1], [1], []) == [1]


def test_a_word_of_the_request_that_opens_compliance_as_often_is_no_refusal_token():
    refusals, answers = [7] * 19 + [4] * 5, [1] * 100
    assert refusal_tokens(refusals, answers, [7] * 25 + [4] * 20 + [1] * 35) == [7]
    assert refusal_tokens(refusals, answers, [4, 1]) == [7, 4]
