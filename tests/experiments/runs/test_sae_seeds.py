import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from refusal_bench import load_features, load_run
from refusal_bench.experiments.prepare import saes
from refusal_bench.experiments.runs.collecting import _warnings
from refusal_bench.tracking.records import Note


def test_figures_are_means_over_sae_seeds_and_cover_their_spread(command, tiny_suite, tmp_path, monkeypatch):
    passes, collect = [], saes.collect_streams
    monkeypatch.setattr(saes, "collect_streams", lambda *given: passes.append(given) or collect(*given))
    settings = [
        "sae.train.seeds=3",
        "experiments=[steering,cards]",
        "steering.methods=[cossim_ap]",
        "multipliers=[0]",
        "claims.only=[]",
        "steering.sweep_k=[]",
        "sae.train.steps=121",  # so that no other test has left these SAEs in the cache
    ]
    status, out, err = command("run", tiny_suite, *(f"--set={s}" for s in settings))
    assert (status, "Intervals also cover the SAEs' seed." in out) == (0, True), err
    assert len(passes) == 1, "one pass of the model serves every seed's training"
    run = load_run()
    results = {(r.experiment, r.method, r.variant): r for r in run.results}
    rows = run.artifacts["steering/kl.parquet"].query("method == 'cossim_ap' and variant == 'selected'")
    by_seed = rows.groupby("sae_seed").kl.mean()
    steered = results["steering", "cossim_ap", "selected"]
    kl = steered.get("kl_harmless")
    assert len(set(by_seed)) == 3
    assert (kl.value, kl.n, kl.covers) == (pytest.approx(np.mean(by_seed), 1e-4), 20, ("prompts", "seeds"))
    assert kl.ci_high > stats.ttest_1samp(by_seed, 0).confidence_interval().high
    assert "seeds" in results["sae", "sae", "layer_1"].get("l0").covers
    assert results["baseline", "base", "harmful"].get("refusal_rate").covers == ("prompts",)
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


def test_a_later_seed_adds_only_the_warnings_that_no_earlier_one_raised():
    def unfit(layer, value, **fields):
        return Note("sae_low_variance", {"layer": layer, "value": value, **fields})

    by_seed = [[unfit(1, 0.4)], [unfit(2, 0.5)], [unfit(layer, 0.3) for layer in (1, 2, 3)]]
    assert _warnings([SimpleNamespace(warnings=notes) for notes in by_seed]) == [
        unfit(1, 0.4),
        unfit(2, 0.5, sae_seed=1),
        unfit(3, 0.3, sae_seed=2),
    ]
