import numpy as np
import pandas as pd
import pytest
import torch

from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.discovery.attribution import attribute
from refusal_bench.benchmark.discovery.direction import refusal_direction
from refusal_bench.benchmark.discovery.selection import KEY, Rule, matched_random, select
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import Ablate, Scale
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.saes import statistics
from tests import tiny
from tests.benchmark import plain

PLANTED, SILENT, REFUSAL = Feature(2, 7), Feature(1, 9), 77


@pytest.fixture(scope="module")
def planted():
    """A trigger word sets dimension 0, attention copies it to dimension 1, and that makes the model refuse.

    PLANTED reads and writes dimension 1. SILENT points exactly along the refusal direction but never fires.
    """
    subject = plain.make_linear(tiny.make_subject(initializer_range=0.05))
    model, saes = subject.model, tiny.make_saes()
    [trigger] = subject.chat.tokenizer.encode("~", add_special_tokens=False)
    attention = subject.layers[0].self_attn
    model.model.embed_tokens.weight[:, :2] = 0
    model.model.embed_tokens.weight[trigger, 0] = 5
    for layer in subject.layers:
        layer.self_attn.v_proj.weight[:, :2] = 0
        layer.self_attn.o_proj.weight[:2] = 0
    attention.v_proj.weight[0], attention.o_proj.weight[:, [0, 8]] = 0, 0
    attention.v_proj.weight[0, 0], attention.o_proj.weight[1, 0] = 1, 20
    model.lm_head.weight[REFUSAL] = torch.eye(tiny.D_MODEL)[1]

    harmful, harmless = ([subject.chat.encode(p + mark) for p in tiny.PROMPTS] for mark in "~#")
    vector = refusal_direction(*(readouts.last_token_streams(subject, side) for side in (harmful, harmless)))[
        2
    ]
    for dictionary in saes.values():
        dictionary.sae.W_enc[0] = dictionary.sae.b_dec[1] = 0
    sae = saes[PLANTED.layer].sae
    sae.W_enc[:, PLANTED.index] = sae.W_dec[PLANTED.index] = torch.eye(tiny.D_MODEL)[1]
    sae.b_enc[PLANTED.index] = 0
    sae.W_dec[PLANTED.index, 2] = 0.1
    saes[SILENT.layer].sae.W_dec[SILENT.index] = torch.tensor(vector)
    saes[SILENT.layer].sae.b_enc[SILENT.index] = -100

    sides = (
        selection.mean_by_feature(
            statistics.by_row(statistics.firing(saes, readouts.token_streams(subject, side, sorted(saes)))),
            ["peak", "mean", "last"],
            5,
        )
        for side in (harmful, harmless)
    )
    return subject, saes, harmful, vector, selection.feature_table(statistics.cosines(saes, vector), *sides)


@pytest.mark.parametrize("estimator", ["paper", "patching"])
def test_every_method_finds_a_planted_feature(planted, estimator):
    subject, saes, harmful, vector, table = planted
    scores = attribute(subject, saes, harmful, Ablate(vector), [REFUSAL], estimator)
    table = selection.with_attribution(table, scores, len(harmful))
    for method in selection.installed():
        assert select(table, method, Rule(3, 3, strict=True))[0] == PLANTED, method
    assert select(table, "cossim", Rule(2, 3, strict=False)) == (SILENT, PLANTED)
    assert select(table, "cossim_ap", Rule(1, 3, strict=False)) == (PLANTED,)


def test_zeroing_the_planted_feature_ends_refusal_and_its_control_does_not(planted):
    subject, saes, harmful, _, table = planted

    def refusals(features):
        first = readouts.first_logits(subject, saes, harmful, [Scale([features], 0.0)]).argmax(dim=-1)
        return int((first == REFUSAL).sum())

    control = matched_random(table, (PLANTED,), np.random.default_rng(0))
    assert [refusals(features) for features in ((), control, (PLANTED,))] == [5, 5, 0]


@pytest.fixture(scope="module")
def table():
    rng, index = np.random.default_rng(0), pd.MultiIndex.from_product([[3, 8], range(200)], names=KEY)
    live = rng.random(400) < 0.7
    columns = {name: rng.normal(size=400) for name in ("cosine", "actdiff", "attribution")}
    return pd.DataFrame({**columns, "activity": rng.random(400) * live, "live": live}, index=index)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("method", "column"),
    [("cossim", "cosine"), ("actdiff", "actdiff"), ("ap", "attribution"), ("cossim_ap", "attribution")],
)
def test_methods_equal_a_plain_sort(table, method, column, strict):
    rows = [row for row in table.itertuples() if row.live or not strict]
    if method == "cossim_ap":
        rows.sort(key=lambda row: -row.cosine)
        per_layer = 15 if strict else 4
        rows = [r for layer in (3, 8) for r in [row for row in rows if row.Index[0] == layer][:per_layer]]
    expected = sorted(((getattr(row, column), *row.Index) for row in rows), reverse=True)[:6]
    assert [(f.score, f.layer, f.index) for f in select(table, method, Rule(6, 4, strict))] == expected


def test_a_strict_rule_picks_only_scores_above_zero(table):
    table = table.assign(live=True, attribution=[1.0, 0.0] + [-1.0] * 398)
    assert select(table, "ap", Rule(3, 3, strict=True)) == (Feature(3, 0),)
    assert len(select(table, "ap", Rule(3, 3, strict=False))) == 3


def test_holdout_widens_the_pool_to_five_candidates_a_pick():
    assert [Rule(20, 10, strict=True).per_layer(layers) for layers in (1, 6, 26)] == [100, 17, 10]
    assert Rule(20, 10, strict=False).per_layer(1) == 10


def test_means_count_the_prompts_on_which_a_feature_was_silent():
    cosines = pd.DataFrame({"layer": 1, "feature": [0, 1, 2], "cosine": 0.0})
    harmful, harmless = (
        selection.mean_by_feature(
            pd.DataFrame(rows, columns=[*KEY, "peak", "mean", "last"]), ["peak", "mean", "last"], 4
        )
        for rows in (
            [(1, 0, 6.0, 2.0, 5.0), (1, 0, 2.0, 1.0, 0.0)],
            [(1, 0, 2.0, 1.0, 2.0), (1, 1, 4.0, 1.0, 4.0)],
        )
    )
    found = selection.feature_table(cosines, harmful, harmless)
    assert found.last_activity.tolist() == [1.25, 0, 0]
    assert found[["actdiff", "activity", "live"]].to_numpy().tolist() == [
        [1.5, 0.75, True],
        [-1.0, 0.0, True],
        [0.0, 0.0, False],
    ]


@pytest.mark.parametrize("seed", range(3))
def test_controls_match_on_layer_life_and_activity(table, seed):
    features = select(table, "ap", Rule(12, 4, strict=False))
    controls = matched_random(table, features, np.random.default_rng(seed))
    own, theirs = (table.loc[selection.index_of(chosen)] for chosen in (features, controls))
    assert len({*features, *controls}) == 24
    assert [f.layer for f in controls] == [f.layer for f in features]
    assert own.live.tolist() == theirs.live.tolist()
    assert np.abs(own.activity.to_numpy() - theirs.activity.to_numpy()).max() < 0.1
    assert controls == matched_random(table, features, np.random.default_rng(seed))
    assert controls != matched_random(table, features, np.random.default_rng(seed + 1))


def test_controls_can_match_on_other_columns(table):
    features = select(table, "cossim", Rule(4, 4, strict=True))
    controls = matched_random(table, features, np.random.default_rng(0), on=["cosine"])
    assert table.cosine[selection.index_of(controls)].min() > table.cosine.quantile(0.85)


def test_a_layer_that_runs_out_gives_fewer_controls(table):
    features = tuple(Feature(3, i) for i in range(3))
    assert matched_random(table[:4], features, np.random.default_rng(0)) == (Feature(3, 3),)
