import json

import pytest

from refusal_bench import load_features, load_run
from refusal_bench.experiments.core.experiment import installed
from refusal_bench.experiments.prepare import saes


def test_figures_deal_the_sae_seeds_and_cover_them(command, tiny_suite, tmp_path, monkeypatch):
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
    assert (status, "Intervals also cover the SAEs' seed for cossim_ap." in out) == (0, True), err
    assert len(passes) == 1, "one pass of the model serves every seed's training"
    run = load_run()
    results = {(r.experiment, r.method, r.variant): r for r in run.results}
    rows = run.artifacts["steering/kl.parquet"].query("method == 'cossim_ap' and variant == 'selected'")
    steered = results["steering", "cossim_ap", "selected"]
    kl = steered.get("kl_harmless")
    assert rows.request.is_unique and set(rows.dealt_seed) == {0, 1, 2}
    assert (kl.value, kl.n, kl.covers) == (pytest.approx(rows.kl.mean(), 1e-4), 20, ("prompts", "seeds"))
    assert results["baseline", "base", "harmful"].get("refusal_rate").covers == ("prompts",)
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


@pytest.mark.parametrize(
    ("study", "table", "columns"),
    [
        ("steering", "kl", ["kl"]),
        ("steering", "replies", ["reply"]),
        ("cost", "text", ["loss"]),
        ("induction", "replies", ["reply"]),
        ("circuit", "suppression", ["before", "after"]),
        ("circuit", "replies", ["reply"]),
        ("jailbreak", "prompts", ["harm_level", "refusal_level"]),
        ("jailbreak", "restored", ["reply"]),
    ],
)
def test_a_request_gets_what_its_own_seeds_saes_alone_would_give_it(
    context, monkeypatch, study, table, columns
):
    settings = [
        "multipliers=[-1]",
        "test_new_tokens=4",
        "steering={methods: [cossim_ap, random], sweep_k: []}",
    ]
    settings += [
        "cost={methods: [cossim_ap, random], chat: null, arc: null, over_refusal: null, text_size: 12}"
    ]
    settings += ["circuit.effect_features=0", "jailbreak.suffixes=null", "induction.strengths=[4]"]
    experiment = installed()[study]

    def rows(seeds):
        ctx = context(*settings, f"sae.train.seeds={seeds}")
        return experiment.collect(ctx, ctx.suite.section(study))[f"{table}.parquet"]

    dealt = rows(2)
    monkeypatch.setattr(saes, "_training_seed", lambda seed, _, real=saes._training_seed: real(seed, 1))
    keys = [key for key in ("prompt", "method", "variant", "step", "arm", "form") if key in dealt]
    both = dealt[dealt.dealt_seed == 1].merge(rows(1), on=keys, suffixes=("", "_alone"))
    assert len(both) > 0 and set(dealt.dealt_seed.dropna()) == {0, 1}
    for column in columns:
        assert list(both[column]) == pytest.approx(list(both[f"{column}_alone"]), abs=1e-3, nan_ok=True)
