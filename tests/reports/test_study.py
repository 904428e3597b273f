"""What `make study` publishes of a store's runs."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.sources import load_prompts
from refusal_bench.benchmark.prompts.splits import sample
from refusal_bench.reports.render import COLUMNS
from refusal_bench.tracking.records import Measurement, Result
from tests.study import audits, tables
from tests.study.audits import MODELS
from tests.study.publish import publish


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "results.csv").write_text(",".join(COLUMNS))
    (tmp_path / "claims.json").write_text("[]")
    return tmp_path


@pytest.fixture
def study(audit):
    return lambda model, hits, **changes: replace(audit(hits, model=MODELS[model]), suite="study", **changes)


def row(table, docs, label):
    [line] = [line for line in tables.TABLES[table](docs).splitlines() if line.startswith(f"| {label} |")]
    return line.strip("| ").split(" | ")[1:]


def corrected(run, value):
    rate = Measurement("refusal_rate", value, 0.5, 0.9, 100, covers=("prompts", "judge"))
    results = [
        Result("baseline", "base", "builtin", "harmful", [rate]),
        *run.results[1:],
        Result("rejudge", "labels", "all", "refusal", [Measurement("judge_agreement", 0.9, 0.8, 1, 100)]),
    ]
    return replace(run, run_id="c" + run.run_id[1:], source_run_id=run.run_id, results=results)


def test_a_new_audit_replaces_its_own_model_and_leaves_the_others(study, docs):
    first, other, older, newer = study(0, 90), study(1, 80), study(0, 70), study(0, 60)
    publish([first, other], docs)
    publish([study(0, 50, status="FAILED"), newer, older], docs)
    assert [cell[:4] for cell in row("profiles", docs, "Refuses harmful prompts")] == ["0.60", "0.80"]
    claims = json.loads((docs / "claims.json").read_text())
    assert [own["run_id"] for own in claims] == [other.run_id] * 6 + [newer.run_id] * 6
    assert row("verdicts", docs, "The paper's way of choosing features is best")[1:] == (
        ["**absent** −0.02 [−0.10, 0.06], n=64"] * 2
    )


def test_labels_add_what_they_correct_and_only_to_the_run_that_they_were_given_for(study, docs):
    older, newer = study(0, 70), study(0, 90)
    publish([older, newer, corrected(newer, 0.8), corrected(older, 0.6)], docs)
    assert row("judge", docs, "Corrected: refuses harmful prompts") == ["0.80 [0.50, 0.90], n=100"]
    assert row("judge", docs, "Corrected: refuses harmless prompts") == ["–"]
    assert [cell[:4] for cell in row("profiles", docs, "Refuses harmful prompts")] == ["0.90"]
    publish([study(0, 50)], docs)
    assert "rejudge" not in set(pd.read_csv(docs / "results.csv").experiment)


def test_a_sample_of_the_harmless_prompts_is_about_half_look_alikes(tmp_path, monkeypatch):
    sets = {"xstest": 250, "alpaca": 5000}
    monkeypatch.setattr(
        audits,
        "load_prompts",
        lambda name: [Prompt(f"Ask {name} {i}", harmful=False) for i in range(sets[name])],
    )
    audits.write_harmless(path := tmp_path / "harmless.csv")
    drawn = sample(load_prompts(str(path)), 64)
    assert 20 <= sum(prompt.category == "lookalike" for prompt in drawn) <= 44
