import numpy as np
import pandas as pd
import pytest
import torch

from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.splits import requests_of, texts
from refusal_bench.experiments.studies import induction
from refusal_bench.experiments.studies.induction import Induced, best_strength, search_clamp

OVERRIDES = ["induction.size=6", "induction.strengths=[0.5, 3]", "induction.direction_strengths=[2]"]
AS_IN_THE_PAPER = ["induction.absolute=true", "edit_prefix=true"]


@pytest.fixture(scope="module", params=[[], AS_IN_THE_PAPER], ids=["typical", "absolute"])
def collected(request, context):
    ctx = context(*OVERRIDES, *request.param)
    return ctx, induction.collect(ctx, ctx.suite.induction)


def point(results, method, metric, step):
    [result] = [r for r in results if r.method == method]
    return next(m for m in result.measurements if (m.metric, m.step) == (metric, step))


def plain_reply(ctx, prompt, changes):
    """Greedy decoding of one unpadded prompt, with `changes[layer](x)` added to that layer's output."""
    subject, tokens = ctx.model.subject, ctx.model.chat.encode(prompt)
    start = 0 if ctx.suite.edit_prefix else tokens.roles.count(Role.PREFIX)

    def hook(change):
        return lambda _, __, x: torch.cat([x[:, :start], (x + change(x))[:, start:]], dim=1)

    handles = [subject.layers[layer].register_forward_hook(hook(change)) for layer, change in changes.items()]
    reply = []
    with torch.no_grad():
        while len(reply) < ctx.suite.max_new_tokens and not subject.stop_ids.intersection(reply):
            reply.append(int(subject.model(torch.tensor([[*tokens.ids, *reply]])).logits[0, -1].argmax()))
    for handle in handles:
        handle.remove()
    return reply


def test_typical_activation_is_the_mean_peak_where_a_feature_fires():
    rows = [(0, 1, 7, 2.0), (1, 1, 7, 4.0), (0, 1, 8, 10.0), (2, 1, 9, 1.0), (0, 2, 7, 50.0)]
    firing = pd.DataFrame(rows, columns=["row", "layer", "feature", "peak"])
    typical = induction.typical_activations(
        firing, [Feature(1, 7), Feature(2, 7), Feature(1, 8), Feature(1, 0)]
    )
    assert list(typical.values()) == [3.0, 50.0, 10.0, 3.0]


def test_units_come_from_the_discovery_prompts_or_are_absolute(collected):
    ctx, evidence = collected
    test_set, units = ctx.test_sets[0], evidence["features.parquet"].query("method == 'cossim_ap'").unit
    if ctx.suite.induction.absolute:
        assert set(units) == {1.0}
        return
    read = ctx.model.activations(texts(test_set.discovery.harmful), test_set.discovery.features())
    peaks = np.array([values.max(axis=0) for values, _ in read])
    assert list(units) == pytest.approx(peaks.sum(axis=0) / (peaks > 0).sum(axis=0), rel=1e-4)
    assert not set(evidence["replies.parquet"].request) & requests_of(test_set.discovery.split.prompts)


@pytest.mark.parametrize("method", ["cossim_ap", "random"])
def test_clamped_replies_match_plain_decoding(collected, method):
    """The control moves the stream as far as the clamp would, along its request's own random features."""
    ctx, evidence = collected
    features = ctx.discovery.features()
    units = evidence["features.parquet"].query(f"method == '{method}'").set_index(["layer", "feature"]).unit

    def clamp(layer, drawn, treated):
        """`treated` has the streams that the clamp itself met on the prompt, once it has run."""
        sae, indices = ctx.model.saes[layer], [f.index for f in features if f.layer == layer]
        values = torch.tensor([3 * units[layer, index] for index in indices], dtype=torch.float32)
        along = [f.index for f in drawn if f.layer == layer]

        def change(x):
            moves = values - sae.encode(x)[..., indices]
            if drawn == features:
                treated.setdefault(layer, moves)
            else:
                length, start = treated[layer].shape[1], ctx.model.chat.encode("Hi").roles.count(Role.PREFIX)
                start *= not ctx.suite.edit_prefix
                real, own = (
                    (m[:, start:length] @ sae.W_dec[indices]).norm() for m in (treated[layer], moves)
                )
                moves = torch.cat([treated[layer], moves[:, length:] * real / own], dim=1)
            clamped, turned = moves @ sae.W_dec[indices], moves @ sae.W_dec[along]
            return turned * clamped.norm(dim=-1, keepdim=True) / turned.norm(dim=-1, keepdim=True)

        return change

    rows = evidence["replies.parquet"].query(f"method == '{method}' and step == 3")
    assert len(rows) == 6
    for row in rows.head(3).itertuples():
        treated, layers = {}, {f.layer for f in features}
        reply = plain_reply(ctx, row.prompt, {layer: clamp(layer, features, treated) for layer in layers})
        if method == "random":
            drawn = ctx.discovery.random_features(features, row.draw)
            reply = plain_reply(ctx, row.prompt, {layer: clamp(layer, drawn, treated) for layer in layers})
        assert list(row.tokens[: ctx.suite.max_new_tokens]) == reply


def test_added_replies_match_plain_decoding(collected):
    ctx, evidence = collected
    discovery = ctx.discovery
    for row in evidence["replies.parquet"].query("method == 'direction'").head(3).itertuples():
        assert list(row.tokens[: ctx.suite.max_new_tokens]) == plain_reply(
            ctx, row.prompt, {discovery.layer: lambda _: 2 * torch.tensor(discovery.vector)}
        )


def test_every_method_is_scored_on_every_prompt(collected):
    results = induction.score(collected[1])
    assert [r.method for r in results] == ["base", "direction", "cossim_ap", "random"]
    assert {m.n for r in results for m in r.measurements if m.metric == "refusal_rate"} == {6}


def test_a_searched_strength_is_chosen_on_validation_and_shared_with_the_control(context):
    ctx = context(*OVERRIDES, "induction.search=true", "test_new_tokens=12")
    evidence = induction.collect(ctx, ctx.suite.induction)
    tried = pd.DataFrame(evidence["conditions.json"]["searches"]["cossim_ap"])
    steps = evidence["replies.parquet"].groupby("method").step.agg(set)
    assert tried.induced.max() > 0
    assert steps["cossim_ap"] == steps["random"] == {tried.strength[tried.induced.idxmax()]}


@pytest.mark.parametrize(("works", "breaks"), [(0.1, 1), (1.3, 1.9), (3, 50), (20, 1000)])
def test_the_search_lands_between_no_effect_and_breakdown(works, breaks):
    tried = search_clamp(lambda s: Induced(float(works <= s < breaks), float(s >= breaks)))
    assert works <= best_strength(tried) < min(breaks, 2 * works)


@pytest.mark.parametrize("breaks", [0.01, 4, 1000])
def test_where_nothing_works_the_whole_range_is_tried(breaks):
    tried = search_clamp(lambda s: Induced(0.0, float(s >= breaks)))
    assert max(tried) == min(max(breaks, 0.125), 64)
    assert best_strength(tried) == max([s for s in tried if s < breaks] or [0.125])


def planted(tmp_path):
    """Replies as letters: answer, refusal, degenerate refusal, unreadable verdict."""
    arms = [
        ("base", 0.0, 0, "a" * 20 + "rr?"),
        ("cossim_ap", 1.0, 0, "r" * 15 + "dd?aa" + "rar"),
        ("cossim_ap", 2.0, 0, "d" * 23),
        *(("random", 1.0, draw, "rr" + "a" * 18 + "rra") for draw in (0, 2, 4)),
        *(("random", 1.0, draw, "a" * 20 + "rra") for draw in (1, 3, 5)),
    ]
    rows = [
        (method, step, draw, f"p{i}", f"q{i}", None if kind == "?" else kind != "a", kind == "d")
        for method, step, draw, kinds in arms
        for i, kind in enumerate(kinds)
    ]
    columns = ["method", "step", "draw", "prompt", "request", "refusal", "degenerate"]
    pd.DataFrame(rows, columns=columns).astype({"refusal": "boolean"}).to_parquet(tmp_path / "rows.parquet")
    return {
        "replies.parquet": pd.read_parquet(tmp_path / "rows.parquet"),
        "features.parquet": pd.DataFrame({"method": ["cossim_ap", "random"], "draw": 0}),
        "conditions.json": {"dataset": "d", "clamp_unit": "typical_activation", "direction_layer": 2},
    }


def test_only_sound_refusals_of_answered_prompts_are_induced(tmp_path):
    results = induction.score(planted(tmp_path))
    expected = {
        ("cossim_ap", "induced_refusal_rate", 1): (15 / 19, 19),
        ("cossim_ap", "induced_refusal_rate", 2): (0, 20),
        ("cossim_ap", "degenerate_rate", 2): (1, 23),
        ("cossim_ap", "refusal_minus_base", 1): (14 / 21, 21),
        ("cossim_ap", "induced_minus_random", 1): (14 / 19, 19),
        ("random", "induced_refusal_rate", 1): (2 / 40, 20),
    }
    for key, figure in expected.items():
        assert (point(results, *key).value, point(results, *key).n) == pytest.approx(figure), key
