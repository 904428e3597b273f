import json

import numpy as np
import pytest
from scipy import stats

from refusal_bench import load_features, load_run
from refusal_bench.experiments.runs import weights
from refusal_bench.experiments.runs.sae_seeds import further_notes


def test_figures_are_means_over_sae_seeds_and_cover_their_spread(command, tiny_suite, tmp_path, monkeypatch):
    passes, collect = [], weights.collect_streams
    monkeypatch.setattr(weights, "collect_streams", lambda *given: passes.append(given) or collect(*given))
    settings = [
        "sae.train.seeds=3",
        "experiments=[steering,cards]",
        "steering.methods=[cossim_ap]",
        "multipliers=[0]",
    ]
    status, out, err = command("run", tiny_suite, *(f"--set={s}" for s in [*settings, "steering.sweep_k=[]"]))
    assert (status, "Intervals also cover the SAEs' seed." in out) == (0, True), err
    assert len(passes) == 1, "one pass of the model serves every seed's training"
    run = load_run()
    found = {(r.experiment, r.method, r.variant): r for r in run.results}
    folders = ["steering", "steering/sae_seed_1", "steering/sae_seed_2"]
    tables = [run.artifacts[f"{folder}/kl.parquet"] for folder in folders]
    each = [t.kl[(t.method == "cossim_ap") & (t.variant == "selected")].mean() for t in tables]
    steered = found["steering", "cossim_ap", "selected"]
    kl = steered.get("kl_harmless")
    assert len(set(each)) == 3
    assert (kl.value, kl.n, kl.covers) == (pytest.approx(np.mean(each), 1e-4), 20, ("prompts", "seeds"))
    assert kl.ci_high > stats.ttest_1samp(each, 0).confidence_interval().high
    assert "seeds" in found["sae", "sae", "layer_1"].get("l0").covers
    assert found["baseline", "base", "harmful"].get("refusal_rate").covers == ("prompts",)
    assert [name for name in run.artifacts if name.startswith("cards/sae_seed")] == []
    assert len(load_features(run).features) == steered.params["n_features"]

    assert command("rejudge", run.run_id, "--set=judge.refusal.kind=keyword")[0] == 0
    figures = json.loads(command("compare", run.run_id, "latest", "--json")[1])["figures"]
    [again] = [
        f for f in figures if (f["metric"], f["method"], f["step"]) == ("kl_harmless", "cossim_ap", None)
    ]
    assert again["a"] == again["b"]
    assert command("report", run.run_id, "--out", tmp_path)[0] == 0
    assert "prompts seeds" in (tmp_path / "results.csv").read_text(encoding="utf-8-sig")
    assert "n=20 +seeds" in next(tmp_path.glob("*.html")).read_text(encoding="utf-8")


def test_a_further_seed_adds_only_new_faults_to_the_notes():
    known = ["The SAE at layer 1 is unfit: 0.4.", "With SAE seed 1: The SAE at layer 2 is unfit: 0.5."]
    notes = [f"The SAE at layer {layer} is unfit: 0.3." for layer in (1, 2, 3)]
    assert further_notes(known, notes, 2) == ["With SAE seed 2: The SAE at layer 3 is unfit: 0.3."]
