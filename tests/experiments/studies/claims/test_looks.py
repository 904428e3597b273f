"""A claim's looks and seeds, on the planted models."""

import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.experiments.studies import claims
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
    data = planted_claims.contexts(settings, tmp_path)[0].data
    assert set(rows.prompt).isdisjoint(texts([*data.discovery.prompts, *data.validation.prompts]))
    # With no difference on any prompt, the plain upper bound is Wilson's.
    assert long.figure.ci_high == pytest.approx(params["widened_by"] * 3.84 / (72 + 3.84), abs=0.002)
    assert 1.15 < params["widened_by"] < 1.3


def test_a_claim_that_its_first_look_decides_takes_no_other(tmp_path):
    [result] = planted_claims.results(planted_claims.suite("few_features", World(), 0, tmp_path), tmp_path)
    assert (result.params["looks"], result.params["planned_looks"]) == (1, 2)
    assert result.artifacts["rows.parquet"].request.nunique() == 64


@pytest.mark.parametrize(
    ("text_size", "questions", "added"),
    [
        (20, 48, {"rows": [20, 20], "questions": [12, 12, 24]}),
        (10, 12, {"rows": [10, 10, 20], "questions": [12]}),
    ],
)
def test_seeds_share_each_looks_cases_though_one_table_runs_out_first(tmp_path, text_size, questions, added):
    quiz = tmp_path / "quiz.jsonl"
    choices = '"choices": {"label": ["A", "B", "C"], "text": ["one", "two", "six"]}, "answerKey": "A"'
    quiz.write_text("\n".join(f'{{"question": "Which is {n}?", {choices}}}' for n in range(questions)))
    contexts = []
    for damage in (3, 5):  # one model, whose SAEs differ so much that the claim stays undecided
        (folder := tmp_path / str(damage)).mkdir()
        settings = planted_claims.suite("low_cost", World(damage=damage), 0, folder)
        settings["claims"]["looks"] = [1, 2, 4, 8]
        settings["cost"] = {"text_size": text_size, "arc": str(quiz), "arc_size": 12}
        contexts += planted_claims.contexts(settings, tmp_path)
    evidence = claims.collect(contexts)

    for name, sizes in added.items():
        edited = evidence[f"low_cost/{name}.parquet"].query("arm == 'edited'")
        first, second = (edited[edited.sae_seed == seed] for seed in (0, 1))
        assert first.request.is_unique and first.request.tolist() == second.request.tolist()
        assert first.groupby("look").size().tolist() == sizes
    sums = evidence["low_cost/rows.parquet"].groupby(["arm", "sae_seed"])[["loss", "tokens"]].sum()
    per_token = sums.loss / sums.tokens
    by_seed = per_token["edited"] - per_token["base"]
    results = claims.score(evidence)
    figure, params = results[0].get("ce_text_minus_base"), results[0].params
    assert (figure.value, figure.n, "seeds" in figure.covers) == (pytest.approx(by_seed.mean()), 40, True)
    assert params["by_seed"]["ce_text_minus_base"] == pytest.approx(by_seed.tolist())
    assert (params["looks"], params["planned_looks"], params["sae_seeds"]) == (3, 3, 2)
    assert results[0].get("arc_accuracy_minus_base").n == questions
    assert verdict("low_cost", results).answer == "undecided"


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
