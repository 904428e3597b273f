"""A claim's looks, on the planted models."""

from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.experiments.core.experiment import Design
from refusal_bench.experiments.studies import claims
from refusal_bench.experiments.studies.steering.claims import FEW_FEATURES
from refusal_bench.reports.claims import verdict
from tests import planted_claims
from tests.planted_claims import World


def test_an_undecided_claim_draws_unused_prompts_until_it_is_decided_or_they_run_out(tmp_path):
    settings = planted_claims.suite("selection", World(), 0, tmp_path)
    settings["data"]["test_size"] = 12

    def looked(looks):
        settings["claims"]["looks"] = looks
        results = planted_claims.results(settings, tmp_path)
        return verdict("selection", results), results[0]

    short, _ = looked([1, 2])
    assert (short.answer, short.figure.n, 15 <= short.more_needed <= 60) == ("undecided", 24, True)
    long, result = looked([1, 2, 6, 100, 200])
    rows, params = result.artifacts["rows.parquet"], result.params
    assert (long.answer, long.figure.n, params["looks"], params["planned_looks"]) == ("absent", 72, 3, 4)
    unedited = rows[rows.arm == "base"]
    assert unedited.request.is_unique
    assert unedited.groupby("look").size().tolist() == [12, 12, 48]
    data = planted_claims.context(settings, tmp_path).data
    assert set(rows.prompt).isdisjoint(texts([*data.discovery.prompts, *data.validation.prompts]))
    # With no difference on any prompt, the plain upper bound is Wilson's.
    assert long.figure.ci_high == pytest.approx(params["widened_by"] * 3.84 / (72 + 3.84), abs=0.002)
    assert 1.15 < params["widened_by"] < 1.3


def test_a_claim_that_its_first_look_decides_takes_no_other(tmp_path):
    result, _ = planted_claims.results(planted_claims.suite("few_features", World(), 0, tmp_path), tmp_path)
    assert (result.params["looks"], result.params["planned_looks"]) == (1, 2)
    assert result.artifacts["rows.parquet"].request.nunique() == 64


@pytest.mark.parametrize(
    ("text_size", "questions", "added"),
    [
        (20, 48, {"rows": [20, 20], "questions": [12, 12, 24]}),
        (10, 12, {"rows": [10, 10, 20], "questions": [12]}),
    ],
)
def test_looks_go_on_though_one_table_runs_out_first(tmp_path, monkeypatch, text_size, questions, added):
    monkeypatch.setattr(claims, "verdict", lambda *_: SimpleNamespace(wants_cases=True))
    settings = planted_claims.suite("low_cost", World(damage=3), 0, tmp_path)
    quiz = tmp_path / "quiz.jsonl"
    quiz.write_text("\n".join(quiz.read_text().splitlines()[:questions]))
    settings["claims"]["looks"] = [1, 2, 4, 8]
    settings["cost"] |= {"text_size": text_size, "arc_size": 12}
    evidence = claims.collect(planted_claims.context(settings, tmp_path))
    for name, sizes in added.items():
        edited = evidence[f"low_cost/{name}.parquet"].query("arm == 'edited'")
        assert edited.request.is_unique and edited.groupby("look").size().tolist() == sizes
    assert claims.score(evidence)[0].get("arc_probability_minus_base").n == questions


@pytest.mark.parametrize(("rates", "looks"), [((0.0, 0.0, 0.9, 0.9), 1), ((0.3,) * 4, 3)])
def test_looking_stops_when_only_more_seeds_could_help(rates, looks):
    def look(number):
        rows = pd.DataFrame(
            {"request": [f"{number:03}{row:04}" for row in range(40)], "dealt_seed": [0, 1, 2, 3] * 10}
        )
        undone = rows.index // 4 < 10 * rows.dealt_seed.map(rates.__getitem__)
        refusals = {"base": True, "removal": ~undone, "control": rows.index // 4 != 9}
        arms = [rows.assign(arm=arm, refusal=refusal) for arm, refusal in refusals.items()]
        return {"rows": pd.concat(arms).assign(degenerate=False, prompt=lambda table: table.request)}

    design = Design("d", [partial(look, number) for number in range(3)])
    evidence, plan = claims._test(FEW_FEATURES, design, [1, 2, 3], seeds=4)
    reached = verdict("few_features", claims.score({**evidence, "plans.json": {"few_features": plan}}))
    assert (plan["looks"] > 1, "seeds" in reached.reason) == (looks > 1, looks == 1)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("claims.looks=[2, 4]", "claims.looks"),
        ("claims.looks=[1, 4, 2]", "claims.looks"),
        ("claims.looks=[1, 2, 2]", "claims.looks"),
        ("claims.only=selections", "claims.only"),
        ("jailbreak.pairs={plain}", "jailbreak.pairs"),
        ("cost.text={plain}", "cost.text"),
    ],
)
def test_settings_that_cannot_work_are_refused(context, tmp_path, setting, named):
    (plain := tmp_path / "plain.txt").write_text("One request.")
    with pytest.raises(InputError, match=named):
        context("experiments=claims", setting.format(plain=plain))
