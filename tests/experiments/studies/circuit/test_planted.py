"""The whole experiment, discovery included, on the model of conftest.py, whose answers are known."""

from datetime import UTC, datetime

import pytest
from refusal_bench.experiments.studies.circuit.report import build

from refusal_bench.benchmark.discovery.selection import FeatureRoles
from refusal_bench.benchmark.features import Feature, FeatureSets
from refusal_bench.experiments.studies import circuit
from refusal_bench.reports.render import render_page
from refusal_bench.reports.results import verdict
from refusal_bench.tracking.records import Run

R = tuple(Feature(1, index) for index in (5, 6, 7))
H = {name: (Feature(0, index), Feature(1, index)) for index, name in enumerate("abc", start=1)}


def run(ctx, refusal=None, harm=None, **settings):
    if refusal is not None:
        whole = {name: (*refusal, *own) for name, own in harm.items()}
        ctx.test_sets[0].discovery.feature_roles = FeatureRoles(refusal, whole, len(whole))
    return {
        result.variant: result for result in circuit.score(circuit.collect(ctx, circuit.Settings(**settings)))
    }


def value(results, variant, metric):
    return results[variant].get(metric).value


def effects(results):
    return results["features"].artifacts["effects.parquet"].set_index(["source", "target"])


def page(results):
    stored = Run("0", "", "FINISHED", datetime.now(UTC), "", "", "holdout", {}, results=[*results.values()])
    return render_page("", [build(stored)])


@pytest.fixture(scope="module")
def found(planted):
    return run(planted(0.75))


def test_the_planted_features_are_found_and_saved(found):
    sets = FeatureSets.from_json(found["features"].artifacts["features.json"]).sets
    assert set(sets["refusal"]) == set(R)
    assert {name: set(sets[f"harm: {name}"]) for name in H} == {name: set(own) for name, own in H.items()}
    assert found["features"].params["common_threshold"] == 3


def test_the_planted_share_of_refusal_is_measured(found):
    assert value(found, "suppress_harm", "refusal_suppression") == pytest.approx(0.75, abs=1e-4)
    assert value(found, "category: b", "refusal_suppression_harm") == pytest.approx(0.75, abs=1e-4)
    assert value(found, "suppress_harm", "refusal_prob_drop") > 0.99


@pytest.mark.parametrize("control", ["matched", "larger", "cosine"])
def test_the_path_beats_each_control(found, control):
    result = found[f"suppress_{control}"]
    assert (result.method, result.params["draws"]) == ("random", 2)
    assert result.get("refusal_suppression").value < 0.4
    assert result.get("suppression_gap").value == pytest.approx(
        0.75 - result.get("refusal_suppression").value, abs=1e-4
    )
    assert verdict(result.get("suppression_gap")) == verdict(result.get("prob_drop_gap")) == "higher"
    for key, chosen in FeatureSets.from_json(result.artifacts["features.json"]).sets.items():
        assert chosen and not {*chosen} & {*R, *H[key[-1]]}


def test_holding_refusal_features_blocks_the_harm_features(found):
    arms = ("whole", "refusal", "harm", "other_harm")
    assert [value(found, f"steer_{arm}", "relative_success") for arm in arms] == [1, 1, 0, 0]
    assert found["steer_harm"].get("relative_success").ci_high > 0
    rows = found["steer_other_harm"].artifacts["rows.parquet"]
    assert set(zip(rows.category, rows.source, strict=True)) == {(a, b) for a in H for b in H if a != b}


def test_the_matrix_has_the_planted_edges_and_no_impossible_cell(found):
    cells = effects(found)
    assert set(cells.index) == {(f"L0/{i}", f"L1/{j}") for i in (1, 2, 3) for j in (1, 2, 3, 5, 6, 7)}
    assert cells.value.xs("L1/5", level="target").sum() == pytest.approx(0.75, abs=1e-4)
    assert cells.value["L0/1", "L1/2"] == 0
    assert cells.ci_low["L0/1", "L1/5"] > 0
    assert (cells.n == 36).all()


def test_the_report_states_the_path(found):
    assert "more than under the matched control and the larger control and the near-direction" in page(found)


@pytest.mark.parametrize("protocol", ["holdout", "paper"])
def test_no_path_is_found_where_there_is_none(planted, protocol):
    results = run(planted(0.0, protocol))
    assert results["features"].params["n_harm_features"] == 6
    assert value(results, "suppress_harm", "refusal_suppression") == pytest.approx(0, abs=1e-6)
    assert verdict(results["suppress_matched"].get("suppression_gap")) == "cannot tell"
    assert (effects(results).value.xs("L1/5", level="target") == 0).all()


def test_the_paper_protocol_scales_parts_by_minus_three(planted):
    results = run(planted(0.2, "paper"))
    assert value(results, "suppress_harm", "refusal_suppression") == pytest.approx(0.2 * 4, abs=1e-4)
    assert [results[f"steer_{arm}"].params["multiplier"] for arm in ("whole", "refusal")] == [-1, -3]
    assert "suppress_cosine" not in results


def test_refusal_features_no_later_than_the_edit_do_not_count(planted):
    at_tail_of_layer_0 = Feature(0, 9)
    results = run(planted(0.75), (*R, at_tail_of_layer_0), H | {"c": H["c"][1:]})
    assert value(results, "suppress_harm", "refusal_suppression") == pytest.approx(0.75, abs=1e-4)
    assert "later layer" in results["category: c"].get("refusal_suppression_harm").reason


def test_harm_features_are_cut_to_the_size_of_r(planted):
    results = run(planted(0.75), R[:1], H)
    assert results["steer_harm"].params["n_features"] == results["steer_other_harm"].params["n_features"] == 1
    assert results["steer_refusal"].params["n_held"] == results["suppress_harm"].params["n_features"] == 2


@pytest.mark.parametrize(
    ("refusal", "harm", "reason"),
    [
        ((), H, "no refusal features"),
        (R, dict.fromkeys(H, ()), "no harm features"),
        (R, {}, "fewer than two"),
    ],
)
def test_an_empty_set_gives_its_reason(planted, refusal, harm, reason):
    results = run(planted(0.75), refusal, harm)
    assert reason in results["steer_harm"].get("relative_success").reason
    assert reason in results["suppress_harm"].get("refusal_suppression").reason
    assert reason in page(results)


def test_a_test_set_without_the_categories_gives_its_reason(planted):
    ctx = planted(0.75, test=["uncategorised.csv"])
    results = run(ctx)
    reasons = {m.reason for result in results.values() for m in result.measurements}
    assert reasons == {"no test prompt is in a harm category that has a feature set"}
    assert any("36 of the 36 prompts" in note for note in ctx.notes)
    assert "no test prompt" in page(results)


def test_harm_features_past_the_size_of_r_are_left_alone_if_h_is_cut(planted):
    # Each category's own harm feature comes second, after one that no word of that category fires.
    harm = {name: (H[other][0], H[name][0]) for name, other in zip("abc", "bca", strict=True)}
    whole, cut = (run(planted(0.75), R[:1], harm, cut_harm=cut) for cut in (False, True))
    falls = [value(results, "suppress_harm", "refusal_suppression") for results in (whole, cut)]
    assert falls == pytest.approx([0.75, 0.0], abs=1e-4)
    assert [results["steer_refusal"].params["n_held"] for results in (whole, cut)] == [2, 1]
    for key, chosen in FeatureSets.from_json(cut["suppress_larger"].artifacts["features.json"]).sets.items():
        assert chosen and not {*chosen} & {*harm[key[-1]]}
