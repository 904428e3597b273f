import pytest

from refusal_bench.benchmark.discovery.selection import common_features
from refusal_bench.benchmark.features import Feature


def sets(**indices):
    return {name: tuple(Feature(0, i, 10.0 - i) for i in own) for name, own in indices.items()}


def indices(features):
    return [f.index for f in features]


def test_common_features_are_refusal_and_the_rest_are_harm():
    roles = common_features(sets(a=[3, 1, 2, 7, 5], b=[1, 2, 3, 6], c=[1, 2, 3, 7]))
    assert (indices(roles.refusal), roles.threshold) == ([1, 2, 3], 3)
    assert {name: indices(own) for name, own in roles.harm.items()} == {"a": [7, 5], "b": [6], "c": [7]}
    assert indices(roles.all_harm) == [7, 5, 6]
    assert roles.all_harm[0].score == pytest.approx(2 * 3 / 3)


def test_the_demand_is_relaxed_only_until_three_features_qualify():
    roles = common_features(sets(a=[1, 2, 3, 4], b=[1, 2, 3, 4], c=[1, 2, 3, 4], d=[1, 2, 3], e=[1]))
    assert (indices(roles.refusal), roles.threshold) == ([1, 2, 3], 4)


def test_the_demand_never_falls_to_half_of_the_categories():
    roles = common_features(sets(a=[1, 2, 3], b=[1, 2, 3], c=[4], d=[5]))
    assert (roles.refusal, roles.threshold) == ((), 3)


def test_one_usable_category_leaves_the_global_set_and_says_so(context):
    ctx = context("selection.categories=[fraud, absent]")
    found = ctx.test_sets[0].discovery
    assert (found.feature_roles.refusal, found.feature_roles.harm) == (found.features(), {})
    assert any("left out" in note and "absent" in note for note in ctx.notes)
    assert any("Fewer than two" in note for note in ctx.notes)
