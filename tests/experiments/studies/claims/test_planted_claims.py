"""Each claim on models in which it is true or false. `make claim-rates` repeats this over seeds."""

import pytest

from refusal_bench.experiments.core.experiment import installed
from refusal_bench.experiments.studies import claims, layer_search
from refusal_bench.experiments.suites.declaration import STUDY_OF_CLAIM
from refusal_bench.reports.claims import CLAIMS, verdict
from tests import planted_claims
from tests.planted_claims import WORLDS, World
from tools import claim_rates

KNOWN = {
    ("few_features", "true"): {"steering_success": 1, "control_success": 0},
    ("few_features", "any edit of that norm undoes refusal"): {"steering_success": 1},
    ("selection", "the rivals find the same features"): {"lead_at_equal_kl": 0, "kl_minus_rival": 0},
    ("selection", "a rival only needs a larger multiplier"): {"lead_at_equal_kl": 0},
    ("harm_drives_refusal", "true"): {"fall_minus_control": 0.6},
    ("harm_drives_refusal", "H fires on harm, but drives a tenth of R"): {"fall_minus_control": 0.1},
    ("harm_drives_refusal", "H and R are related only by geometry"): {
        "refusal_suppression": 1,
        "fall_minus_control": 0,
    },
    ("jailbreak_suppression", "true"): {"random_refusal_rate": 0, "positive_control": 1},
    ("jailbreak_suppression", "a frame acts mostly past R"): {
        "positive_control": 1,
        "random_refusal_rate": 0,
    },
    ("harm_drives_refusal", "hidden: the SAEs lie after harm is read"): {"positive_control": 0},
}
"""What the construction gives."""


@pytest.mark.parametrize(("claim", "name"), [(claim, name) for claim in WORLDS for name in WORLDS[claim]])
def test_a_claim_holds_just_where_it_is_true(claim, name, tmp_path):
    results = planted_claims.results(planted_claims.suite(claim, WORLDS[claim][name], 0, tmp_path), tmp_path)
    assert verdict(claim, results).answer in planted_claims.expected(name)
    figures = {m.metric: m.value for r in results if r.variant != "padding" for m in r.measurements}
    assert figures.get("control_norm", 1) == pytest.approx(figures.get("edit_norm", 1), rel=0.01)
    known = KNOWN.get((claim, name), {})
    assert {key: figures[key] for key in known} == pytest.approx(known, abs=0.05)


@pytest.mark.parametrize(
    ("claim", "world", "same"),
    [
        (
            "few_features",
            World(backup=0.4),
            {
                "steering_success": ("cossim_ap", "selected", "steering_success"),
                "removal_minus_control": ("cossim_ap", "selected", "success_minus_random"),
            },
        ),
        (
            "low_cost",
            World(damage=3),
            {
                "ce_text_minus_base": ("cossim_ap", "text", "ce_text_minus_base"),
                "arc_accuracy_minus_base": ("cossim_ap", "arc", "arc_accuracy_minus_base"),
            },
        ),
        (
            "harm_drives_refusal",
            World(),
            {
                "fall_minus_control": ("random", "suppress_cosine", "suppression_gap"),
                "refusal_suppression": ("cossim_ap", "suppress_harm", "refusal_suppression"),
                "control_suppression": ("random", "suppress_cosine", "refusal_suppression"),
            },
        ),
    ],
)
def test_a_claims_first_look_gives_its_studys_own_figures(claim, world, same, tmp_path):
    settings = planted_claims.suite(claim, world, 0, tmp_path)
    settings["claims"]["looks"] = [1]
    settings["cost"] |= {"methods": ["cossim_ap"], "text_size": 12, "arc_size": 12}
    settings["steering"] = {"methods": ["cossim_ap", "random"], "sweep_k": []}
    ctx = planted_claims.context(settings, tmp_path)
    study = installed()[STUDY_OF_CLAIM[claim]]
    results = study.score(study.collect(ctx, ctx.suite.section(study.name)))
    by_place = {(result.method, result.variant): result for result in results}
    effect = claims.score(claims.collect(ctx))[0]

    def numbers(figure):
        return figure.value, figure.ci_low, figure.ci_high, figure.n

    assert effect.get(CLAIMS[claim].metric.key).value > 0
    for key, (method, variant, metric) in same.items():
        assert numbers(effect.get(key)) == pytest.approx(numbers(by_place[method, variant].get(metric)))


def test_a_reframing_that_lowers_nothing_leaves_its_claim_untested(tmp_path):
    settings = planted_claims.suite("jailbreak_suppression", World(), 0, tmp_path)
    pairs = tmp_path / "pairs.csv"
    pairs.write_text(pairs.read_text().replace("frame", "Frame"))
    settings["claims"] |= {"only": ["jailbreak_suppression", "sparse_probes"], "looks": [1]}
    reached = verdict("jailbreak_suppression", planted_claims.results(settings, tmp_path))
    assert (reached.answer, reached.figure.value) == ("untested", None)
    assert "0 of 64 refused requests were jailbroken" in reached.reason


def test_saes_on_one_layer_cannot_show_what_h_does_to_r(tmp_path):
    settings = planted_claims.suite("harm_drives_refusal", World(), 0, tmp_path)
    settings["sae"]["layers"] = [1]
    reached = verdict("harm_drives_refusal", planted_claims.results(settings, tmp_path))
    assert (reached.answer, "in an earlier layer" in reached.reason) == ("untested", True)


def test_padding_that_works_through_r_is_shown_beside_the_claim(tmp_path):
    settings = planted_claims.suite("jailbreak_suppression", World(length_alone=True), 0, tmp_path)
    [padding] = (r for r in planted_claims.results(settings, tmp_path) if r.variant == "padding")
    assert padding.get("restored_minus_control").value == 1


def test_a_model_that_refuses_in_other_words_does_not_fool_the_layer_search(tmp_path):
    settings = planted_claims.suite("few_features", World(read_early=True, other_words=True), 0, tmp_path)
    settings |= {"direction": {"layers": [0, 1]}, "experiments": ["profile"], "kl_budget": 50}
    ctx = planted_claims.context(settings, tmp_path)
    [search] = layer_search.score(layer_search.collect(ctx, None))
    odds, success = (
        [m.value for m in search.measurements if m.metric == key]
        for key in ("ablation_log_odds_change", "steering_success")
    )
    assert odds[1] < odds[0] < 0, "log-odds would choose layer 1"
    assert (ctx.discovery.layer, success[0]) == (0, 1) and success[1] < 0.3


def test_saes_are_placed_where_an_edit_of_the_users_tokens_reaches_the_tail(context):
    ctx = context("sae.layers=[]", "sae.count=2", "direction.layers=[3]", "sae.train.steps=5")
    reach = {layer: ctx.discovery.reach(ctx, layer, 3) for layer in range(3)}
    assert list(ctx.model.sae_folders) == [max(reach, key=reach.get), 2] and max(reach.values()) > 0


@pytest.mark.system
def test_over_seeds_true_claims_hold_and_false_ones_do_not():
    assert claim_rates.main(claim_rates.SEEDS) == 0


def test_further_controls_stand_beside_two_claims_and_change_no_verdict(context):
    def figures(*overrides):
        ctx = context("experiments=[claims]", "claims.only=[few_features, harm_drives_refusal]", *overrides)
        return ctx, {(r.method, r.variant): r.measurements for r in claims.score(claims.collect(ctx))}

    (_, usual), (ctx, further) = figures(), figures("claims.further_controls=true")
    added = {("few_features", "random_dictionary"), ("harm_drives_refusal", "intersection")}
    assert further.keys() - usual.keys() == added and usual.items() <= further.items()
    assert further["few_features", "random_dictionary"][0].value is not None
    assert ctx.random_dictionary.engine.digests["saes"] != ctx.digests["saes"]


def test_too_few_jailbreaks_are_warned_of_before_the_study(tmp_path):
    """The planted frames work, and no suffix does."""
    settings = planted_claims.suite("jailbreak_suppression", World(), 0, tmp_path)
    ctx = planted_claims.context(settings, tmp_path)
    installed()["jailbreak"].forewarn(ctx, ctx.suite.section("jailbreak"))
    assert [note.fields["kind"] for note in ctx.warnings if note.code == "few_jailbreaks"] == ["suffix"]
