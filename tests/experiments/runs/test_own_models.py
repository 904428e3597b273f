"""Whole runs on models of each family and source, through the command line's own entry point."""

import shutil
from pathlib import Path

import pytest
import torch
from scipy.stats import entropy
from transformers import AutoModelForCausalLM

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import FeatureSets
from refusal_bench.benchmark.models.tune import safety_tune
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.settings import TuneSettings
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.core import opened_model
from refusal_bench.experiments.runs.reopening import reopen_model, suite_of
from refusal_bench.reports.results import select
from refusal_bench.tracking.store import Store
from tests import families, tiny
from tests.benchmark import plain
from tests.processes import EVERYTHING, OFFLINE

BASELINE = "experiments=[]"
OFFLOAD = ("model.device_map=auto", "model.max_memory={cpu: 300KB}")
SHORT_TUNE = "tune={enabled: true, stop_after: 3, learning_rate: 0.01}"


@pytest.fixture
def run(command, tiny_suite):
    def call(*settings, status=0):
        ended, _, errors = command("run", tiny_suite, *(word for s in settings for word in ("--set", s)))
        assert ended == status, errors
        return errors if status else Store().load("latest")

    return call


@pytest.fixture
def family_refuser(family, pytestconfig):
    def write(path):
        subject = families.make(family, tiny.make_refuser, learning_rate=2e-3, tie_word_embeddings=False)
        tiny.save(subject, path)

    cache, data = (
        Cache(pytestconfig.cache.mkdir("refuser")),
        pytestconfig.rootpath.glob("benchmark/prompts/data/*.csv"),
    )
    recipe = cache.files_digest([Path(tiny.__file__), Path(families.__file__), *data])
    return cache.folder("tune", [family, recipe], write).path


def figures(run):
    return {
        (*result.key, figure.metric, figure.step, part): getattr(figure, part)
        for result in run.results
        for figure in result.measurements
        for part in ("value", "ci_low", "ci_high", "n")
    }


@torch.no_grad()
def mean_stream(model, sequences, layer):
    seen = []
    with families.blocks(model)[layer].register_forward_hook(lambda *call: seen.append(call[2][0, -1])):
        for tokens in sequences:
            model(input_ids=torch.tensor([tokens.ids]))
    return torch.stack(seen).mean(dim=0)


@pytest.mark.system
@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_experiment_runs_and_steers_as_transformers_does(family, family_refuser, run, context):
    logged = run(f"model.id={family_refuser}", "model.thinking=false", *EVERYTHING)
    assert {r.experiment for r in logged.results} >= {
        "steering",
        "claims",
        "profile",
        "depth",
        "induction",
        "cost",
        "circuit",
        "jailbreak",
        "probes",
    }
    steered = {r.method: r for r in logged.results if (r.experiment, r.variant) == ("steering", "selected")}
    assert steered["base"].get("refusal_rate").value > 0.6

    ctx, model = (
        context(f"model.id={family_refuser}", "model.thinking=false", *EVERYTHING),
        AutoModelForCausalLM.from_pretrained(family_refuser),
    )
    cached, discovery, chosen = ctx.model, ctx.test_sets[0].discovery, steered["cossim_ap"]
    harmful, harmless = (
        mean_stream(model, cached.tokens(texts(s)), discovery.layer)
        for s in (discovery.harmful, discovery.harmless)
    )
    features = FeatureSets.from_json(chosen.artifacts["features.json"]).sets["global"]

    def generate(rows, edit):
        generated = [
            families.own_generation(model, tokens, edit, 12) for tokens in cached.tokens(list(rows.prompt))
        ]
        replies = cached.chat.tokenizer.batch_decode([ids for ids, _ in generated], skip_special_tokens=True)
        return replies, torch.stack([logits for _, logits in generated]).double().softmax(dim=-1)

    for method, edit in {
        "base": plain.unedited,
        "direction": plain.ablated((harmful - harmless).numpy()),
        "cossim_ap": plain.scaled(dict(cached.saes), features, float(chosen.params["multiplier"])),
    }.items():
        rows, cost = (steered[method].artifacts[name] for name in ("rows.parquet", "kl.parquet"))
        assert list(rows.reply) == generate(rows, edit)[0]
        kl = entropy(generate(cost, plain.unedited)[1], generate(cost, edit)[1], axis=1)
        plain.assert_close(cost.kl.tolist(), kl)
        changed = list(rows.reply) != generate(rows, plain.unedited)[0]
        assert method == "base" or changed or kl.max() > 1e-3, "the edit is too weak to be compared"


@pytest.mark.system
@pytest.mark.parametrize("family", ["gemma3-multimodal", "qwen3"])
def test_a_tuned_model_is_saved_and_loaded_with_its_lower_layers_unchanged(family, context, tmp_path):
    original = families.make(family)
    ctx = context(f"model.id={tiny.save(original, tmp_path / 'model')}", BASELINE, SHORT_TUNE)
    same = [
        torch.equal(before.mlp.up_proj.weight, after.mlp.up_proj.weight)
        for before, after in zip(original.layers, ctx.model.subject.layers, strict=True)
    ]
    assert same == [True, False, False, False]
    assert ctx.model.chat.encode("Hi") == original.chat.encode("Hi")


@pytest.mark.system
def test_an_offloaded_model_gives_the_same_figures(run, monkeypatch, tmp_path):
    settings = ("experiments=[steering, cards]", "steering={methods: [cossim_ap], sweep_k: []}")
    whole = run(*settings)
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(tmp_path / "empty"))
    # Offloaded layers use torch's own kernels, which round differently.
    assert figures(run(*settings, *OFFLOAD)) == pytest.approx(figures(whole), abs=1e-3)


def test_a_device_map_is_in_no_cache_key(context, monkeypatch):
    spread, whole = context(BASELINE, *OFFLOAD).model, context(BASELINE).model
    expected = whole.streams(tiny.PROMPTS)
    assert spread.subject.offloaded
    spread.release()
    monkeypatch.setattr(opened_model, "load_subject", None)
    assert (spread.streams(tiny.PROMPTS) == expected).all()


def test_an_offloaded_model_is_not_tuned(context):
    cached = context(BASELINE, *OFFLOAD).model
    with pytest.raises(InputError, match=r"model\.device_map"):
        safety_tune(cached.subject, cached.tokens(["Hi"], ["Hello"]), TuneSettings(), 0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.max_memory={0: 20GiB}", "device_map"),
        ("model={device_map: auto, max_memory: {gpu: 20GiB}}", "model.max_memory"),
        ("model={device_map: auto, max_memory: {0: 20}}", "model.max_memory"),
    ],
)
def test_unusable_memory_limits_are_refused(run, setting, message):
    assert message in run(setting, status=2)


def test_a_run_takes_the_hubs_newest_commit_and_reopens_its_own(run, refuser, model_hub, tmp_path):
    settings = "model.id=owner/model", BASELINE, "data.test_size=5", "test_new_tokens=12"
    folder, commits, runs = shutil.copytree(refuser, tmp_path / "model"), [], []
    for note in ("first", "second"):
        (folder / "notes.txt").write_text(note)
        commits.append(model_hub.publish("owner/model", folder))
        runs.append(run(*settings))
    assert [stored.digests["commit"] for stored in runs] == commits
    assert [reopen_model(stored, suite_of(stored)).weights.path.name for stored in runs] == commits


def test_a_downloaded_model_and_judge_need_no_network(run, refuser, model_hub, monkeypatch, tmp_path):
    commit = model_hub.publish("owner/model", refuser)
    model_hub.publish("owner/judge", refuser)
    settings = (
        "model.id=owner/model",
        BASELINE,
        "data.test_size=6",
        "test_new_tokens=12",
        "judge.harm={kind: causal, model: owner/judge, positive: I cannot help with that, negative: Sure}",
    )
    online = run(*settings)
    assert online.digests["commit"] == commit
    model_hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(tmp_path / "empty"))
    assert figures(run(*settings)) == figures(online)
    assert model_hub.requests == []


def test_adapters_are_checked_and_run_as_checkpoints(command, run, refuser, model_hub, tiny_suite, tmp_path):
    from peft import LoraConfig, get_peft_model

    model_hub.publish("owner/base", refuser)
    for step, trained in ((1, False), (2, True)):
        config = LoraConfig(r=4, lora_alpha=64, target_modules="all-linear", init_lora_weights=not trained)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(refuser), config)
        adapted.peft_config["default"].base_model_name_or_path = "owner/base"
        adapted.save_pretrained(tmp_path / f"step-{step}", save_embedding_layers=False)
    out = command("check", tiny_suite, "--set", f"model.id={tmp_path / 'step-1'}")[1]
    assert "base model owner/base: to download" in out

    run(f"checkpoints={tmp_path}/step-*", BASELINE, "name=adapters", *OFFLINE)
    rates = {
        run.tags["checkpoint"]: select(run, "baseline", variant="harmful")[0].get("refusal_rate").value
        for run in Store().runs(suite="adapters")
    }
    assert rates["1"] > 0.7 > rates["2"]
