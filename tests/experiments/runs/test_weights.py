"""A run holds the weights that it made, so that it opens with no stage cache and on another processor."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import refusal_bench as rb
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.experiments.runs.rejudge import rejudge_run

SETTINGS = [
    *("tune={enabled: true, stop_after: 2}", "sae.train.seeds=2", "claims.only=[]", "checks.prompts=5"),
    *("steering={methods: cossim_ap, sweep_k: []}", "multipliers=[-3]", "probes.train_sizes=[]"),
    "probes.ood={suffixed: null, unseen_category: null, reframed: null}",
]
SCRIPT = """
import json, sys
import refusal_bench as rb
prompts = json.loads(sys.argv[1])
print(json.dumps([list(map(str, rb.load_features().features)), list(rb.score_prompts("latest", prompts).score)]))
"""


@pytest.fixture(scope="module")
def run(run_tiny_suite):
    return run_tiny_suite(SETTINGS, only=["steering", "probes"])


@pytest.fixture(autouse=True)
def _its_store_and_an_empty_cache(module_store, _own_store_and_cache, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", module_store)


def rows_of(run, *place):
    [result] = (r for r in run.results if (r.experiment, r.method, r.variant) == place)
    return result.artifacts["rows.parquet"]


def test_features_and_probes_load_on_another_processor_with_an_empty_cache(run, tmp_path):
    rows = rows_of(run, "probes", "sparse", "harm").query("dealt_seed == 0")
    command = [sys.executable, "-c", SCRIPT, json.dumps(list(rows.prompt))]
    features, scores = json.loads(
        subprocess.check_output(command, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"})
    )
    assert features == list(map(str, rb.load_features(run).features)) != []
    np.testing.assert_allclose(scores, rows.score, atol=0.01)
    assert not {"sae", "tune"} & {path.name for path in (tmp_path / "cache").iterdir()}


@pytest.mark.parametrize("sae_seed", [0, 1])
def test_each_seeds_features_give_the_tuned_model_that_seeds_steered_replies(run, sae_seed):
    model, tokenizer = rb.load_model(run)
    rows = rows_of(run, "steering", "cossim_ap", "selected").query("dealt_seed == @sae_seed")
    with rb.load_features(run, sae_seed=sae_seed).applied(model, tokenizer):
        for prompt, tokens in zip(rows.prompt, rows.tokens, strict=True):
            turn = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
            assert int(torch.argmax(model(**inputs).logits[0, -1])) == tokens[0]
    base = rows_of(run, "steering", "base", "selected").query("prompt in @rows.prompt")
    assert list(base.reply) != list(rows.reply)


def test_a_later_seed_holds_only_its_chosen_features(run):
    saved = rb.load_features(run, sae_seed=1)
    chosen = {
        (f["layer"], f["index"])
        for s in run.artifacts["prepared/features_of_seed_1.json"]["sets"]
        for f in s["features"]
    }
    unused = next(Feature(1, index) for index in range(96) if (1, index) not in chosen)
    with pytest.raises(rb.InputError, match=f"feature {unused.index}"):
        dataclasses.replace(saved, features=[unused])
    assert dataclasses.replace(rb.load_features(run), features=[unused]).features == (unused,)


def test_the_probe_reads_the_runs_one_r(run):
    refusal = rb.load_features(run, experiment="circuit", key="refusal").features
    assert [Feature(**f) for f in run.artifacts["probes/harm_sparse_0.json"]["features"]] == list(refusal)


def test_a_run_that_was_judged_again_opens_its_sources_weights(run, monkeypatch, tmp_path):
    again = rejudge_run(rb.Store(), run, ["judge.refusal.kind=keyword"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/another.db")
    prompts = [p.prompt for p in builtin.requests("test", harmful=True)[:3]]
    assert rb.score_prompts(again, prompts).equals(rb.score_prompts(run, prompts))
    assert rb.load_features(again, sae_seed=1).features == rb.load_features(run, sae_seed=1).features
