import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import ModelInfo
from safetensors.numpy import save, save_file

from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.preflight import model_facts, planning
from tests import stand_ins

CONFIG = {"num_hidden_layers": 10, "hidden_size": 1000, "vocab_size": 50_000}
LISTED = {"owner/small": {"F32": 150 * 10**6}, "owner/judge": {"BF16": 100 * 10**6, "F32": 25 * 10**6}}
SMALL = ["model.id=owner/small", "tune.enabled=false", "sae.layers=[1, 2]", "direction.layers=[]"]


def listing(name):
    if name not in LISTED:
        raise OSError("The Hub is out of reach.")
    return ModelInfo(id=name, safetensors={"parameters": LISTED[name], "total": sum(LISTED[name].values())})


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """The cache of a Hub that gives only `LISTED`. `hub_cache(repository, {file: content})` adds to it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setattr("huggingface_hub.model_info", lambda name, **_: listing(name))
    model_facts.weights_listed.cache_clear()

    def put(repository, files):
        root, commit = tmp_path / "hub" / f"models--{repository.replace('/', '--')}", "a" * 40
        for name, text in {
            "refs/main": commit,
            **{f"snapshots/{commit}/{n}": t for n, t in files.items()},
        }.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text.encode() if isinstance(text, str) else text)

    put("owner/small", {"config.json": json.dumps(CONFIG)})
    return put


@pytest.fixture
def check(command):
    return lambda suite, *settings: command("check", suite, *(w for s in settings for w in ("--set", s)))


def test_a_gated_preset_prints_its_plan_and_what_to_do(check, tmp_path):
    status, out, _ = check("gemma-2-2b")
    assert status == 0
    for expected in (
        "google/gemma-2-2b-it, 26 layers of width 2304",
        "Direction:   layer 15",
        "model google/gemma-2-2b-it: to download, about 5.2 GB, gated",
        "SAEs, 26 from google/gemma-scope-2b-pt-res: to download, about 31.4 GB",
        "data walledai/HarmBench (harmbench): to download, gated",
        "data Paul/XSTest (xstest): to download\n",
        "in bfloat16 (model 5.2 GB, one SAE 1.2 GB, batch",
        "Accept the terms at https://huggingface.co/google/gemma-2-2b-it",
        "Accept the terms at https://huggingface.co/datasets/allenai/wildjailbreak",
        "hf auth login",
        "a copy of the SAEs takes about 31.4 GB",
    ):
        assert expected in out
    assert not (tmp_path / "datasets").exists()


def test_further_training_sets_are_listed_and_not_fetched(check):
    status, out, _ = check("quick", *SMALL, "probes.more_harmless=alpaca")
    assert (status, "data tatsu-lab/alpaca (alpaca): to download" in out) == (0, True)


def test_with_a_data_folder_the_prompts_are_counted(check, tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSAL_BENCH_DATA", str(stand_ins.write_public_sets(tmp_path / "data")))
    status, out, _ = check("llama-3.1-8b")
    assert (status, "harmbench: 12 harmful" in out, "/datasets/" in out) == (0, True, False)
    (tmp_path / "data" / "advbench" / "harmful_behaviors.csv").unlink()
    status, _, err = check("llama-3.1-8b")
    assert (status, "harmful_behaviors.csv, which does not exist" in err) == (2, True)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.id=google/gemma-2-2b-ti", "google/gemma-2-2b-ti"),
        ("paper.direction_layer=26", "has layers 0 to 25"),
        ("sae.release=gemma-scope-2b-pt-res-canon", "Did you mean gemma-scope-2b-pt-res-canonical?"),
        ("data.test=[harmbench, mine.csv]", "mine.csv does not exist"),
        ("steering.datasets=advbnch", "steering.datasets has advbnch"),
        ("data.test=harmbnch", "Did you mean harmbench?"),
        ("jailbreak={pairs: pairs.csv, suffixes: null}", "pairs.csv does not exist"),
    ],
)
def test_mistakes_are_refused_even_with_the_hub_out_of_reach(check, setting, message):
    status, _, err = check("gemma-2-2b", setting)
    assert (status, message in err) == (2, True)


def test_a_model_is_present_only_with_all_its_shards(check, hub_cache):
    shard = save({"w": np.zeros(250_000, np.float32)})
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    hub_cache("owner/small", {"model.safetensors.index.json": index, "1.safetensors": shard})
    assert "model owner/small: to download, about 600.0 MB\n" in check("quick", *SMALL)[1]
    hub_cache("owner/small", {"2.safetensors": shard})
    out = check("quick", *SMALL)[1]
    assert "model owner/small: present, about 2.0 MB\n" in out and "To do" not in out


def test_a_model_of_unlisted_size_is_planned_without_estimates(check, hub_cache):
    hub_cache("owner/unlisted", {"config.json": json.dumps(CONFIG)})
    status, out, _ = check("quick", *SMALL, "model.id=owner/unlisted")
    assert (status, "model owner/unlisted: to download\n" in out, out.count("not estimated")) == (0, True, 2)


def test_the_saes_text_is_not_fetched_for_the_baseline_alone(command):
    settings = [f"--set={setting}" for setting in (*SMALL, "sae.train.text=wikitext")]
    status, out, _ = command("check", "quick", *settings, "--only", "baseline")
    assert (status, "(wikitext): to download" in out) == (0, True)


def test_each_checkpoint_is_checked_before_the_data_sets_are_here(check, tiny_suite, refuser, tmp_path):
    for step in (1, 2):
        shutil.copytree(refuser, tmp_path / f"step-{step}")
    (tmp_path / "step-2" / "chat_template.jinja").unlink()
    status, out, _ = check(tiny_suite, f"checkpoints={tmp_path}/step-*", "data.test=advbench")
    before, after = out.split("Cell 2 of 2")
    assert (status, "Will fail" in before, "Will fail" in after) == (0, False, True)
    assert "(advbench): to download" in before


def test_a_gate_is_shown_with_its_default_margin(check, tiny_suite):
    out = check(tiny_suite, "gates.no_regression=[refusal_rate, refusal_depth]", "experiments=depth")[1]
    assert "refusal_rate: margin 0.1; 20 requests" in out and "refusal_depth: margin a tenth" in out


def test_saes_that_are_present_are_not_counted(check, hub_cache):
    hub_cache(
        "google/gemma-scope-2-1b-it", {"resid_post_all/layer_1_width_16k_l0_big/params.safetensors": ""}
    )
    assert (
        "SAEs, 1 of 2 from google/gemma-scope-2-1b-it: to download, about 151.0 MB"
        in check("gemma-3-1b", "sae.layers=[1, 2]")[1]
    )
    assert "SAEs, 1 from google/gemma-scope-2-1b-it: present" in check("gemma-3-1b", "sae.layers=1")[1]
    assert "SAEs" not in check("gemma-3-1b", "experiments=[]")[1]


def test_an_sae_is_present_with_its_weights_or_with_its_copy_in_the_stage_cache(check, hub_cache):
    sae_id = "layer_1_width_16k_l0_big"
    hub_cache("google/gemma-scope-2-1b-it", {f"resid_post_all/{sae_id}/config.json": "{}"})
    assert "gemma-scope-2-1b-it: to download" in check("gemma-3-1b", "sae.layers=1")[1]
    Cache().folder("release", ["gemma-scope-2-1b-it-res-all", sae_id], lambda path: (path / "x").touch())
    assert "gemma-scope-2-1b-it: present" in check("gemma-3-1b", "sae.layers=1")[1]


def test_the_saes_of_llama_instruct_are_counted(check):
    saes = "{release: llama-3.1-8b-instruct-andyrdt, id: 'resid_post_layer_{layer}_trainer_1', layers: [7, 11, 15]}"
    out = check("llama-3.1-8b", f"sae={saes}")[1]
    assert "saes-llama-3.1-8b-instruct: to download, about 12.9 GB" in out
    assert "one SAE 4.3 GB" in out and "a copy of the SAEs takes about 12.9 GB" in out


def test_a_judges_weights_are_a_download(check, monkeypatch):
    monkeypatch.setattr(planning, "preflight", lambda *_: None)
    out = check("quick", *SMALL, "judge.harm={kind: causal, model: owner/judge}")[1]
    assert "judge owner/judge: to download, about 300.0 MB" in out


@pytest.mark.parametrize(
    ("architecture", "saes"), [("jumprelu", "one SAE 80.0 MB"), ("topk", "up to 2 SAEs 160.0 MB")]
)
def test_only_saes_whose_features_compete_add_up(check, tmp_path, architecture, saes):
    for layer in (1, 2):
        (tmp_path / str(layer)).mkdir()
        config = {"d_in": 1000, "d_sae": 10_000, "architecture": architecture}
        (tmp_path / str(layer) / "cfg.json").write_text(json.dumps(config))
        save_file(
            {"W_dec": np.zeros((10_000, 1000), bool)}, tmp_path / str(layer) / "sae_weights.safetensors"
        )
    out = check("quick", *SMALL, f"sae.path={tmp_path}/{{layer}}", "model.dtype=float16")[1]
    assert f"in float16 (model 300.0 MB, {saes}, batch" in out and "float32" not in out
    assert "its packed copy 600.0 MB" in check("quick", *SMALL, "model.dtype=float32")[1]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["check", "quick", *(f"--set={s}" for s in SMALL)],
        ["check", "gemma-2-2b", f"--set={SMALL[0]}", "--set=sae.layers=1", "--set=paper.direction_layer=1"],
    ],
)
def test_help_and_check_import_no_heavy_library(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    heavy = {"torch", "mlflow", "transformers", "sae_lens", "datasets", "scipy"}
    script = (
        "import atexit, sys, runpy;"
        f"atexit.register(lambda: print({heavy} & set(sys.modules)));"
        "runpy.run_module('refusal_bench', run_name='__main__')"
    )
    out = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert ("Experiments:" in out or "Commands:" in out) and out.endswith("set()\n")
