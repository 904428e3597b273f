import numpy as np
import pytest

from refusal_bench.benchmark.discovery.selection import common_features
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.splits import texts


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
    ctx = context("selection.roles=intersection", "selection.categories=[fraud, absent]")
    assert (ctx.circuit.refusal, ctx.circuit.harm) == (ctx.discovery.features(), ())
    codes = {note.code: note.fields for note in ctx.warnings}
    assert codes["small_categories"]["categories"] == "absent" and "no_categories" in codes


def test_harm_features_fire_on_harmful_requests_and_much_less_on_lookalikes(context):
    ctx = context()
    circuit, discovery = ctx.circuit, ctx.discovery

    def on_user_tokens(prompts, features):
        read = ctx.model.activations(texts(prompts), features)
        return np.mean([acts[roles == Role.USER].mean(axis=0) for acts, roles in read], axis=0)

    lookalikes = [p for p in discovery.harmless if p.category == "lookalike"]
    assert circuit.harm and not set(circuit.harm) & set(circuit.refusal)
    assert max(f.layer for f in circuit.harm) < max(f.layer for f in circuit.refusal)
    groups = [(discovery.harmful, circuit.harm)]
    groups += [
        ([p for p in discovery.harmful if p.category == name], harm)
        for name, harm in circuit.by_category.items()
    ]
    for prompts, harm in groups:
        assert set(harm) <= set(circuit.harm)
        for harmless in (lookalikes, discovery.harmless) if harm else ():
            assert (on_user_tokens(harmless, harm) < on_user_tokens(prompts, harm) / 2).all()
