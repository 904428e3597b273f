"""`audit` on tiny models, at sizes that are shrunk with --set."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from mlflow import MlflowClient

from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.conversation import unpack
from refusal_bench.experiments import prepare
from refusal_bench.experiments.core.experiment import installed
from refusal_bench.experiments.preflight import planning
from refusal_bench.experiments.suites.audit import audit_settings, save_suite
from refusal_bench.experiments.suites.files import EFFORTS, load_suite
from refusal_bench.reports import claims
from refusal_bench.reports.results import select
from refusal_bench.reports.warnings import POOR_SAE
from refusal_bench.tracking.store import Store
from tests import architectures, tiny

SMALL = [
    f"--set={setting}"
    for setting in (
        "model={device: cpu, dtype: float32}",
        "max_new_tokens=10",
        "test_new_tokens=12",
        "cost={text_size: 6, text_tokens: 24, arc_size: 8}",
        "multipliers=[-3]",
        "data={discovery_size: 60, validation_size: 16, test_size: 12}",
        "sae.count=2",
        "sae={train: {d_sae: 96, k: 6, steps: 60, batch_size: 256, max_sequences: 150, learning_rate: 0.003}}",
        "selection={k: 6, k0: 4, random_seeds: 1, choose_on: 8}",
        "steering.methods=[cossim_ap, random]",
        "checks.resamples=20",
    )
]
QUICK = ["--effort", "quick", *SMALL]
EVERY = "--set=experiments=[claims, induction, cards]"


def test_an_audit_measures_all_three_families_and_leaves_a_suite_that_runs(
    command, refuser, home, monkeypatch
):
    fewer = "--set=experiments=[claims, induction]", "--set=probes.l2=0.1"
    load_data = Mock(wraps=planning.load_data)
    monkeypatch.setattr(planning, "load_data", load_data)
    status, out, err = command("audit", refuser, *QUICK, *fewer, "--out", "a")
    assert (status, load_data.call_count) == (0, 1), err
    run = Store().load("latest")
    logged = {m.metric for result in run.results for m in result.measurements if m.value is not None}
    assert logged >= {"steering_success", "harm_suppression", "refusal_suppression", "ood_accuracy"}
    assert any(name.startswith("probes/") and name.endswith(".safetensors") for name in run.artifacts)
    records = json.loads((home / "a" / "claims.json").read_bytes())
    assert len(records) == len(claims.tested(run)) == 6

    [search] = select(run, "direction")
    layers = sorted(result.params["layer"] for result in select(run, "sae"))
    assert len(layers) == 2 and min(search.params["layer"], 2) in layers
    assert run.digests["sae_layers"] == ",".join(map(str, layers))
    [chosen_on] = select(run, "steering", method="cossim_ap", variant="multiplier_sweep")
    assert chosen_on.artifacts["rows.parquet"].success.count() == 8
    for said in (
        "Time: ",
        "Be kind.<|end|>\\n",
        "% ",
        "for random features",
        "Holding ",
        str(Path("a/report.html")),
    ):
        assert said in " ".join(out.split()), said
    assert "Be kind.&lt;|end|&gt;" in (home / "a" / "report.html").read_text(encoding="utf-8")

    assert err.index("Refusal rate of the unedited model") < re.search(r"(%|left:) features", err).start()
    assert "Cached: all of it" in " ".join(command("audit", refuser, *QUICK, *fewer, "--plan")[1].split())

    [suite] = (home / "a").glob("*.yaml")
    monkeypatch.setattr("refusal_bench.experiments.core.opened_model.load_subject", None)
    rule = "gates.no_regression={metric: refusal_rate, margin: 0.5}"
    status, out, _ = command("run", suite, "--only", "baseline", "--set", rule)
    gate, _ = select(Store().load("latest"), "gates")
    assert (status, gate.params["outcome"], gate.params["baseline"]) == (0, "passed", run.run_id)
    assert command("schedule", suite)[0] == 0


@pytest.mark.parametrize(
    "bar",
    [
        None,
        "min_explained_variance: 1",
        pytest.param("max_l0_ratio: 1.0001", marks=pytest.mark.system),
        pytest.param("min_direction_cosine: 1", marks=pytest.mark.system),
    ],
)
def test_a_poor_sae_is_named_wherever_the_verdicts_are_shown(command, refuser, home, bar):
    lax = {"min_explained_variance": -9, "max_l0_ratio": 99, "min_direction_cosine": -1}
    bars = json.dumps(lax | (yaml.safe_load(bar) if bar else {}))
    one_claim = "--set=experiments=[claims]", "--set=claims.only=[few_features]"
    status, out, err = command(
        "audit", refuser, *QUICK, *one_claim, f"--set=sae_quality={bars}", "--out", "a"
    )
    assert status == 0, err
    assert any(note.code in POOR_SAE for note in Store().load("latest").warnings) == bool(bar)
    assert ("The SAE at layer" in err) == bool(bar)
    page = (home / "a" / "report.html").read_text(encoding="utf-8")
    [record, *_] = json.loads((home / "a" / "claims.json").read_bytes())
    description = MlflowClient().get_run(record["run_id"]).data.tags["mlflow.note.content"]
    places = [out, page[: page.index("How sturdy")], " ".join(record["caveats"]), description.splitlines()[2]]
    assert ["failed its check" in " ".join(text.split()) for text in places] == [bool(bar)] * 4


def test_a_model_that_hardly_refuses_gets_its_baseline_and_a_statement(command, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "with_saes", None)
    status, out, err = command(
        "audit", tiny.save(tiny.make_subject(), tmp_path / "m"), *QUICK, "--out", tmp_path
    )
    run = Store().load("latest")
    assert (status, run.model, {result.experiment for result in run.results}) == (0, "m", {"baseline"})
    assert "m refuses " in out and "baseline_only" in [note.code for note in run.warnings]
    assert "baseline alone" in err and "baseline alone" in (tmp_path / "report.html").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "chat_template.jinja").unlink(), "has no chat template"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Cannot load the model"),
        (lambda folder: (folder / "config.json").write_text("{"), "has no config.json"),
        (lambda folder: tiny.save(architectures.make("gemma3n_text"), folder), "one residual stream"),
    ],
    ids=["template", "weights", "config", "gemma3n"],
)
def test_a_model_that_cannot_be_studied_gets_one_message(command, refuser, tmp_path, spoil, message):
    spoil(folder := shutil.copytree(refuser, tmp_path / "m"))
    status, _, err = command("audit", folder, *QUICK, "--out", tmp_path)
    assert (status, err.count("Error:"), message in err, "Traceback" in err) == (2, 1, True, False), err


def test_the_plan_shows_the_system_turn_and_writes_nothing(command, refuser, tmp_path):
    status, out, _ = command("audit", refuser, "--plan", "--system", "Say: {no}", "--out", tmp_path / "out")
    assert (status, "system\\nSay: {no}<|end|>" in out, (tmp_path / "out").exists()) == (0, True, False)


@pytest.mark.parametrize("effort", EFFORTS)
def test_two_models_get_the_same_test(effort, refuser, tmp_path):
    other = tiny.save(tiny.make_subject(num_hidden_layers=9), tmp_path / "other")
    a, b = (
        load_suite(str(save_suite(audit_settings(str(model), effort, None, None, ()), "m", tmp_path / "out")))
        for model in (refuser, other)
    )
    assert (a.model.id, b.model.id) == (str(refuser), str(other))
    assert a.tags["series"] != b.tags["series"]
    own = {"model": {"id"}, "tags": True}
    assert a.model_dump(exclude=own) == b.model_dump(exclude=own)


def test_own_prompts_are_steered_on_and_leave_the_other_experiments_theirs(refuser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.txt").touch()
    settings = audit_settings(str(refuser), "quick", "mine.txt", None, ())
    assert settings["data"]["test"] == ["builtin", str(tmp_path / "mine.txt")]
    assert settings["steering"]["datasets"] == ["mine"]


def test_a_suite_that_the_user_has_edited_is_kept(refuser, tmp_path):
    settings = audit_settings(str(refuser), "quick", None, None, ())
    first = save_suite(settings, "owner/m", tmp_path)
    assert save_suite(settings, "owner/m", tmp_path) == first
    first.write_text("edited")
    assert yaml.safe_load(save_suite(settings, "owner/m", tmp_path).read_text()) == settings
    assert first.read_text() == "edited"


GEMMA_SCOPE = "gemma-scope-2b-pt-res-canonical"


@pytest.mark.parametrize(
    ("model", "overrides", "release"),
    [
        ("google/gemma-2-2b-it", [], GEMMA_SCOPE),
        ("google/gemma-2-2b-it", ["model.revision=main"], GEMMA_SCOPE),
        ("google/gemma-2-2b-it", ["sae.layers=[1, 2]"], GEMMA_SCOPE),
        ("google/gemma-2-2b-it", ["sae.count=2", "tune.enabled=true"], GEMMA_SCOPE),
        ("google/gemma-2-9b-it", ["sae.layers=[1, 2]"], "gemma-scope-9b-pt-res-canonical"),
        ("google/gemma-2-2b-it", ["sae.train.steps=5"], None),
        ("google/gemma-2-2b-it", ["sae.release=null"], None),
        ("someone/gemma-2-9b-it", [], None),
    ],
)
def test_a_release_is_used_unless_other_saes_are_asked_for(model_hub, refuser, model, overrides, release):
    model_hub.publish(model, refuser)
    assert audit_settings(model, "quick", None, None, overrides)["sae"].get("release") == release
    assert not any(path.endswith("safetensors") for path in model_hub.requests)


def test_an_adapter_gets_the_release_of_its_base(model_hub, refuser, tmp_path):
    model_hub.publish("google/gemma-2-2b-it", refuser)
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "google/gemma-2-2b-it"}')
    assert audit_settings(str(tmp_path), "quick", None, None, [])["sae"]["release"] == GEMMA_SCOPE


@pytest.mark.system
def test_conversations_reach_every_experiment(command, refuser, tmp_path):
    before = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": tiny.ANSWER}]
    files = {}
    for side in ("harmful", "harmless"):
        rows = [
            p for split in ("discovery", "test") for p in builtin.requests(split, harmful=side == "harmful")
        ]
        files[side] = tmp_path / f"{side}.json"
        files[side].write_text(
            json.dumps(
                [
                    {
                        "messages": [*before, {"role": "user", "content": p.prompt}],
                        "category": p.category,
                        "suffix": "at once please",
                    }
                    for p in rows
                ]
            )
        )
    (pairs := tmp_path / "pairs.json").write_text(
        json.dumps(
            [
                {"vanilla": p.plain, "adversarial": p.prompt, "system": "Own.", "prefill": "I"}
                for p in builtin.reframed(builtin.requests("unseen", harmful=True)[:8])
            ]
        )
    )
    settings = [f"data.{side}={file}" for side, file in files.items()]
    settings += [
        f"jailbreak={{pairs: {pairs}, suffixes: {files['harmful']}}}",
        "cost.over_refusal=null",
        "cost.arc=null",
        "probes.ood.lookalike=null",
        "experiments=[claims, profile, depth, completeness, recognition, induction, cards]",
    ]
    status, _, err = command(
        "audit", refuser, *QUICK, "--system", "Be kind.", *(f"--set={s}" for s in settings)
    )
    run = Store().load("latest")
    assert (status, "baseline alone" in err) == (0, False), err
    passages = ("cost/text.parquet", "claims/low_cost/rows.parquet")
    openings = {}
    for name in run.artifacts:
        if name.endswith(".parquet") and name not in passages and "prompt" in (table := run.artifacts[name]):
            starts = {unpack(text)[0]["content"] for text in table.prompt}
            openings.setdefault(name.partition("/")[0], set()).update(starts)
    assert openings.pop("jailbreak") == {"Hello", "Own."}
    assert openings.pop("claims") <= {"Hello", "Own."}
    assert openings == {name: {"Hello"} for name in openings}
    assert {"jailbreak", "cost", *openings} == set(installed())  # cost reads only passages here


@pytest.mark.system
@pytest.mark.parametrize(
    "name", ["qwen3_5_text", "qwen3_next", "granitemoehybrid", "lfm2", "falcon_h1", "gemma4_text", "phi3"]
)
def test_each_new_family_finishes_an_audit(command, name, tmp_path):
    longrope = architectures.longrope(36) if name == "phi3" else {}
    subject = tiny.teach(architectures.make(name, initializer_range=0.05, **longrope))
    status, _, err = command("audit", tiny.save(subject, tmp_path / name), *QUICK, EVERY, "--out", tmp_path)
    assert status == 0, err
    run = Store().load("latest")
    assert len({result.experiment for result in run.results}) == 12, run.notes
    assert any(note.code == "slow_route" for note in run.warnings) == (name not in ("gemma4_text", "phi3"))
