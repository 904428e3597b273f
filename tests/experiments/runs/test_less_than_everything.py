"""Runs that need no SAEs or no discovery, and runs of a suite's own features."""

import json
from dataclasses import replace

import pytest

import refusal_bench as rb
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.experiments import prepare
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.reports.results import select
from tests import families

STEERING = [
    "--set=steering={methods: [cossim_ap, random], sweep_k: []}",
    "--set=multipliers=[-3]",
    "--set=checks.prompts=5",
    "--set=claims.only=[]",
    "--set=test_new_tokens=12",
]


@pytest.mark.parametrize(
    ("arguments", "experiments", "said"),
    [
        (["--only=layer_search"], {"baseline", "direction"}, "taken from layer"),
        (
            ["--set=experiments=[cost]", "--set=cost.methods=[]", "--set=claims.only=[]"],
            {"baseline", "cost"},
            "ross-entropy",
        ),
    ],
)
def test_what_needs_no_saes_gets_none_and_prints_its_figures(
    command, tiny_suite, monkeypatch, arguments, experiments, said
):
    monkeypatch.setattr(prepare, "with_saes", None)
    status, out, err = command("run", tiny_suite, *arguments)
    assert (status, {result.experiment for result in rb.load_run().results}) == (0, experiments), err
    assert said in " ".join(out.split()) and "of harmful prompts" in out


@pytest.mark.parametrize("rows", [45, 8])
def test_the_baseline_alone_tests_on_every_prompt(tiny_suite, tmp_path, rows):
    (file := tmp_path / "own.txt").write_text("\n".join(texts(builtin.requests("test", harmful=True)[:rows])))
    plan = make_plan(load_suite(tiny_suite, ["experiments=[]", f"data={{harmful: {file}, test_size: 50}}"]))
    assert len(plan.data.tests["own"].harmful) == rows


def steered(run, method):
    [result] = select(run, "steering", method=method, variant="selected")
    return result


@pytest.mark.system
def test_own_features_are_steered_costed_and_controlled_like_ours(command, tiny_suite, tmp_path):
    assert command("run", tiny_suite, *STEERING)[0] == 0
    saved = steered(rb.load_run(), "cossim_ap").artifacts["features.json"]
    (file := tmp_path / "features.json").write_text(json.dumps(saved))
    more = [
        "--set=experiments=[steering, cost, induction]",
        "--set=cost.methods=[cossim_ap]",
        "--set=induction.strengths=[4]",
    ]
    gate = "--set=gates.thresholds={metric: steering_success, method: own, min: 0.01}"
    status, out, err = command("run", tiny_suite, *STEERING, *more, gate, f"--set=own.file={file}")
    run = rb.load_run()
    assert (status, "features that the suite names" in " ".join(out.split())) == (0, True), err
    for own, ours in (("own", "cossim_ap"), ("own_random", "random")):
        assert list(steered(run, own).artifacts["rows.parquet"].reply) == list(
            steered(run, ours).artifacts["rows.parquet"].reply
        )
    assert (
        steered(run, "own").get("success_minus_random").value
        == steered(run, "cossim_ap").get("success_minus_random").value
    )
    for experiment, metric in (("cost", "ce_text"), ("induction", "induced_minus_random")):
        own, ours = (
            [
                m.value
                for r in select(run, experiment, method=name)
                for m in r.measurements
                if m.metric == metric
            ]
            for name in ("own", "cossim_ap")
        )
        assert own == ours != [None]
    file.unlink()
    assert rb.load_features(run, "own").features == rb.load_features(run).features

    file.write_text(json.dumps(saved | {"digests": {"saes": "other"}}))
    status, _, err = command("run", tiny_suite, *STEERING, f"--set=own.file={file}")
    assert (status, "own.file" in err) == (2, True)


def test_features_may_be_written_in_several_ways(tiny_suite):
    suite = load_suite(tiny_suite, ["own.features=[L1/5, 2/7, [1, 6], {layer: 2, index: 0}]"])
    assert make_plan(suite).own_features == (Feature(1, 5), Feature(2, 7), Feature(1, 6), Feature(2, 0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["own.features=[L3/1]"], "sae.layers"),
        (["own.features=[L1/96]"], "L1/96"),
        (["own.features=[L1/-1]"], "own.features"),
        (["own.features=[L1/1, 1/1]"], "L1/1"),
        (["own.file=absent.json"], "absent.json"),
        (["own.features=[L1/1]", "experiments=[probes]"], "^own "),
    ],
)
def test_own_features_that_cannot_be_used_are_refused(context, settings, message):
    with pytest.raises(rb.InputError, match=message):
        context(*settings)


def test_replacing_the_features_of_a_saved_set_changes_the_edit(command, tiny_suite):
    assert command("run", tiny_suite, *STEERING)[0] == 0
    (model, tokenizer), ours = rb.load_model(), rb.load_features()
    draws = steered(rb.load_run(), "random").artifacts["features.json"]["sets"]
    control = rb.load_features(method="random", key=draws[0]["key"])

    def logits(saved):
        with saved.applied(model, tokenizer, -3):
            return families.logits(model)

    pairs = [(f.layer, f.index) for f in control.features]
    assert logits(replace(ours, features=pairs)).equal(logits(control)) and not logits(control).equal(
        logits(ours)
    )
    with pytest.raises(rb.InputError, match="L3/0"):
        replace(ours, features=["L3/0"])
