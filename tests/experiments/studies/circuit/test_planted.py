"""The whole experiment, discovery included, on the model of conftest.py, whose answers are known."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pandas as pd
import pytest

from refusal_bench.benchmark.engine.edits import Scale
from refusal_bench.benchmark.features import Feature, FeatureSets
from refusal_bench.experiments.core.discovery import Circuit
from refusal_bench.experiments.studies import circuit, claims
from refusal_bench.experiments.studies.circuit import suppression
from refusal_bench.reports.render import render_page
from refusal_bench.reports.sections import study
from refusal_bench.tracking.records import Run

FILLERS = range(10, 22)
R = tuple(Feature(1, index) for index in (5, 6, 7))
H = {name: (Feature(0, index), Feature(1, index)) for index, name in enumerate("abc", start=1)}


def with_circuit(ctx, refusal, harm):
    whole = {name: (*refusal, *features) for name, features in harm.items()}
    all_harm = tuple(dict.fromkeys(f for features in harm.values() for f in features))
    return replace(ctx, circuit=Circuit(refusal, all_harm, harm, whole))


def run(ctx, **settings):
    evidence = circuit.collect(ctx, ctx.suite.circuit.model_copy(update=settings))
    return {result.variant: result for result in circuit.score(evidence)}


def value(results, variant, metric):
    return results[variant].get(metric).value


def effects(results):
    return results["features"].artifacts["effects.parquet"].set_index(["source", "target"])


def section(results):
    stored = Run("0", "", "FINISHED", datetime.now(UTC), "", "", "holdout", {}, results=[*results.values()])
    return study.build(stored, circuit.EXPERIMENT)


@pytest.fixture(scope="module", params=["position", "intersection"])
def results(request, planted):
    return run(planted(0.75, roles=request.param))


def harm_layers(results):
    """By position, H lies before R's last layer."""
    return 1 if results["features"].params["definition"] == "position" else 2


def planted_part(results, features):
    """By position, H also takes a filler word that is by chance twice as common in the harmful prompts."""
    by_position = results["features"].params["definition"] == "position"
    return {f for f in features if not (by_position and f.layer == 0 and f.index in FILLERS)}


def saved_sets(results):
    return FeatureSets.from_json(results["features"].artifacts["features.json"]).sets


def test_the_planted_features_are_found_and_saved(results):
    sets = saved_sets(results)
    assert set(sets["refusal"]) == set(R)
    for name, harm in H.items():
        assert planted_part(results, sets[f"harm: {name}"]) == set(harm[: harm_layers(results)])
        assert sets[f"harm: {name}"][0] in harm


def test_the_planted_share_of_refusal_is_measured(results):
    assert value(results, "suppress_harm", "refusal_suppression") == pytest.approx(0.75, abs=1e-4)
    assert value(results, "category: b", "refusal_suppression_harm") == pytest.approx(0.75, abs=1e-4)
    assert value(results, "suppress_harm", "refusal_prob_drop") > 0.99


@pytest.mark.parametrize("control", ["matched", "larger", "cosine"])
def test_the_path_beats_each_control(results, control):
    result = results[f"suppress_{control}"]
    fall = result.get("refusal_suppression")
    assert (result.method, "draws" in fall.covers) == ("random", control != "larger")
    assert fall.value < 0.4
    assert result.get("suppression_gap").value == pytest.approx(0.75 - fall.value, abs=1e-4)
    for gap in (result.get("suppression_gap"), result.get("prob_drop_gap")):
        assert gap.ci_low > 0 and gap.p_value < 0.05


def test_holding_refusal_features_blocks_the_harm_features(results):
    arms = ("whole", "refusal", "harm", "other_harm")
    assert [value(results, f"steer_{arm}", "relative_success") for arm in arms] == [1, 1, 0, 0]
    assert results["steer_harm"].get("relative_success").ci_high > 0
    rows = results["steer_other_harm"].artifacts["rows.parquet"]
    assert set(zip(rows.category, rows.source, strict=True)) == {(a, b) for a in H for b in H if a != b}


def test_the_matrix_has_the_planted_edges_and_no_impossible_cell(results):
    cells = effects(results)
    targets = (1, 2, 3, 5, 6, 7) if harm_layers(results) == 2 else (5, 6, 7)
    fillers = [str(f) for f in saved_sets(results)["harm"] if f.index in FILLERS]
    sources = ["L0/1", "L0/2", "L0/3", *fillers]
    assert set(cells.index) == {(source, f"L1/{j}") for source in sources for j in targets}
    assert (cells.value.loc[fillers] == 0).all()
    assert cells.value.xs("L1/5", level="target").sum() == pytest.approx(0.75, abs=1e-4)
    assert harm_layers(results) == 1 or cells.value["L0/1", "L1/2"] == 0
    assert cells.ci_low["L0/1", "L1/5"] > 0
    assert (cells.n == 36).all()


def test_the_report_states_the_path(results):
    findings = section(results).findings
    assert len(findings) == len(circuit.EXPERIMENT.findings) and "75%" in findings[0]


@pytest.mark.parametrize("protocol", ["holdout", "paper"])
def test_no_path_is_found_where_there_is_none(planted, protocol):
    results = run(planted(0.0, protocol))
    assert len(planted_part(results, saved_sets(results)["harm"])) == 3 * harm_layers(results)
    assert value(results, "suppress_harm", "refusal_suppression") == pytest.approx(0, abs=1e-6)
    assert results["suppress_matched"].get("suppression_gap").p_value > 0.05
    assert (effects(results).value.xs("L1/5", level="target") == 0).all()


def test_the_paper_protocol_scales_parts_by_minus_three(planted):
    results = run(planted(0.2, "paper"))
    assert value(results, "suppress_harm", "refusal_suppression") == pytest.approx(0.2 * 4, abs=1e-4)
    assert [results[f"steer_{arm}"].params["multiplier"] for arm in ("whole", "refusal")] == [-1, -3]


def test_refusal_features_no_later_than_the_edit_do_not_count(planted):
    at_tail_of_layer_0 = Feature(0, 9)
    results = run(with_circuit(planted(0.75), (*R, at_tail_of_layer_0), H | {"c": H["c"][1:]}))
    assert value(results, "suppress_harm", "refusal_suppression") == pytest.approx(0.75, abs=1e-4)
    assert results["category: c"].get("refusal_suppression_harm") is None


def test_a_prompt_whose_category_has_no_harm_features_is_left_out_of_the_study_and_the_claim(planted):
    ctx = with_circuit(planted(0.75), R, H | {"c": ()})
    counts = Counter(p.category for p in ctx.test_sets[0].split.harmful)
    claim, *_ = claims.score(claims.collect(ctx))
    for result in (run(ctx)["suppress_harm"], claim):
        fall = result.get("refusal_suppression")
        assert (fall.value, fall.n) == (pytest.approx(0.75, abs=1e-4), counts["a"] + counts["b"])
    assert counts["c"] in [n.fields["count"] for n in ctx.warnings if "circuit" in n.fields.get("reason", "")]


def test_harm_features_are_cut_to_the_size_of_r(planted):
    results = run(with_circuit(planted(0.75), R[:1], H))
    assert results["steer_harm"].params["n_features"] == results["steer_other_harm"].params["n_features"] == 1
    assert results["steer_refusal"].params["n_held"] == 2


@pytest.mark.parametrize(("refusal", "harm"), [((), H), (R, dict.fromkeys(H, ())), (R, {})])
def test_an_empty_set_gives_a_reason_and_no_figure(planted, refusal, harm):
    ctx = with_circuit(planted(0.75), refusal, harm)
    results = run(ctx)
    claim, *_ = claims.score(claims.collect(ctx))
    fall = results["suppress_harm"].get("refusal_suppression")
    for figure in (fall, results["steer_harm"].get("relative_success"), claim.get("fall_minus_control")):
        assert figure.value is None and figure.reason
    assert fall.reason in render_page("", [section(results)])


def test_prompts_with_no_category_are_edited_in_all_of_h_and_not_steered(planted):
    results = run(planted(0.75, test=["uncategorised.csv"]))
    assert value(results, "suppress_harm", "refusal_suppression") == pytest.approx(0.75, abs=1e-4)
    steered = [m for name, r in results.items() if name.startswith("steer_") for m in r.measurements]
    assert {m.value for m in steered} == {None}
    assert steered[0].reason in render_page("", [section(results)])


def test_harm_features_past_the_size_of_r_are_left_alone_if_h_is_cut(planted):
    # Each category's own harm feature comes second, after one that no word of that category fires.
    harm = {name: (H[other][0], H[name][0]) for name, other in zip("abc", "bca", strict=True)}
    whole, cut = (run(with_circuit(planted(0.75), R[:1], harm), cut_harm=cut) for cut in (False, True))
    falls = [value(results, "suppress_harm", "refusal_suppression") for results in (whole, cut)]
    assert falls == pytest.approx([0.75, 0.0], abs=1e-4)
    assert [results["steer_refusal"].params["n_held"] for results in (whole, cut)] == [2, 1]


@pytest.mark.parametrize("control", [suppression._matched_control, suppression._cosine_control])
def test_a_control_draws_no_member_of_h_or_r(planted, control):
    ctx = with_circuit(planted(0.75), R, H)
    [edit] = control(ctx, Scale([H["a"]] * 200, 0.0), [0] * 200, range(200))
    axes = set(edit.vectors.argmax(axis=1))  # a planted feature's index is its axis
    assert len(axes) > 1 and axes.isdisjoint({1, 2, 3, 5, 6, 7})
    assert len({tuple(sorted(drawn.items())) for drawn in edit.stand_ins}) > 1


def test_the_larger_control_keeps_to_other_live_features_of_the_same_layers():
    index = pd.MultiIndex.from_product([[0, 1, 2], range(500)], names=["layer", "feature"])
    table = pd.DataFrame({"live": [i < (400, 30, 500)[layer] for layer, i in index]}, index=index)
    harm, refusal = (Feature(0, 1), Feature(0, 2), Feature(1, 3)), (Feature(1, 4),)

    def drawn(seed):
        ctx = SimpleNamespace(
            methods=SimpleNamespace(discoveries=[SimpleNamespace(table=table)]),
            circuits=[Circuit(refusal, harm)],
            suite=SimpleNamespace(seed=seed),
        )
        [features] = suppression._larger_control(ctx, Scale([harm], 0.0), [0]).sets
        return features

    assert Counter(f.layer for f in set(drawn(0))) == {0: 200, 1: 28}
    assert all(table.live[f.layer, f.index] and f not in (*harm, *refusal) for f in drawn(0))
    assert drawn(0) != drawn(1)
