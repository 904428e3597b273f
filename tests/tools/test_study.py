"""What `make study` publishes of a store's runs."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count

import pandas as pd
import pytest

from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.sources import load_prompts
from refusal_bench.benchmark.prompts.splits import sample
from refusal_bench.experiments.suites.files import EFFORTS, load_suite
from refusal_bench.reports.render import COLUMNS
from refusal_bench.tracking.records import Measurement, Result, Run
from tests import audits as made_up
from tools.study import audits, tables
from tools.study.audits import MODELS
from tools.study.changes import findings
from tools.study.publish import publish


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "results.csv").write_text(",".join(COLUMNS))
    (tmp_path / "claims.json").write_text("[]")
    return tmp_path


@pytest.fixture
def study():
    """Makes audits of one of the study's models, each an hour after the last, that refuse `hits` of 100 prompts."""
    numbers = count(1)

    def make(model, hits, status="FINISHED", more=()):
        number = next(numbers)
        return Run(
            run_id=f"{number:08d}" * 4,
            name="study",
            status=status,
            started=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=number),
            suite="study",
            model=MODELS[model],
            protocol="holdout",
            settings=made_up.SETTINGS | {"seed": 0},
            results=[*made_up.results(hits), *more],
        )

    return make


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
    assert [record["run_id"] for record in claims] == [other.run_id] * 6 + [newer.run_id] * 6
    assert row("verdicts", docs, "The paper's way of choosing features is best")[1:] == (
        ["**absent** −0.02 [−0.10, 0.06], n=64"] * 2
    )


def test_labels_add_what_they_correct_and_only_to_the_run_that_they_were_given_for(study, docs):
    older, newer = study(0, 70), study(0, 90)
    publish([older, newer, corrected(newer, 0.8), corrected(older, 0.6)], docs)
    assert row("judge", docs, "Corrected: refuses harmful prompts") == ["0.80 [0.50, 0.90], n=100"]
    assert "Corrected: refuses harmless prompts" not in tables.TABLES["judge"](docs)
    assert [cell[:4] for cell in row("profiles", docs, "Refuses harmful prompts")] == ["0.90"]
    assert "A few features" not in tables.TABLES["corrected verdicts"](docs)
    publish([study(0, 50)], docs)
    assert "rejudge" not in set(pd.read_csv(docs / "results.csv").experiment)


def test_a_corrected_verdict_is_published_beside_the_judges(study, docs):
    audit = study(0, 90)
    labelled = corrected(audit, 0.8)
    results = [
        replace(r, measurements=[replace(m, covers=("prompts", "judge")) for m in r.measurements])
        if (r.experiment, r.method) == ("claims", "selection")
        else r
        for r in labelled.results
    ]
    publish([audit, replace(labelled, results=results)], docs)
    statement = "The paper's way of choosing features is best"
    assert row("corrected verdicts", docs, statement) == ["**absent** −0.02 [−0.10, 0.06], n=64"]
    assert len(tables.TABLES["corrected verdicts"](docs).splitlines()) == 3


def test_the_runs_of_comparisons_are_not_published(study, docs):
    audit, compared = study(0, 90), replace(study(1, 80), suite="compare")
    publish([compared], docs)
    assert pd.read_csv(docs / "results.csv").empty
    publish([audit, compared], docs)
    assert set(pd.read_csv(docs / "results.csv", dtype=str).run_id) == {audit.run_id}


def test_each_mode_of_the_reasoning_model_has_its_column(study, docs):
    runs = [replace(study(0, 90 if thinks else 70), suite=name) for name, thinks in audits.THINKING.items()]
    publish(runs, docs)
    assert tables.TABLES["reasoning"](docs).startswith("|  | With thinking | Without |")
    assert [cell[:4] for cell in row("reasoning", docs, "Refuses harmful prompts")] == ["0.90", "0.70"]
    assert not {run.run_id for run in runs} & {
        r["run_id"] for r in json.loads((docs / "claims.json").read_bytes())
    }


def test_a_comparison_gives_a_row_with_both_rates_and_the_gate(docs):
    def figure(variant, metric, a, b):
        paired = {
            "a": a,
            "b": b,
            "difference": b - a,
            "ci_low": b - a - 0.1,
            "ci_high": b - a + 0.1,
            "n": 144,
        }
        return {
            "experiment": "baseline",
            "variant": variant,
            "metric": metric,
            "paired": paired,
            "verdict": "worse",
        }

    figures = [
        figure("harmful", "refusal_rate", 0.9, 0.4),
        figure("harmless", "refusal_rate", 0.3, 0.1),
        figure("harmless", "answer_rate", 0.7, 0.9),
    ]
    explanation = {"links": {"broken": "signal"}, "sentences": ["The signal is weak.", "More."]}
    rows = findings({"figures": figures, "outcome": "breached", "explanation": explanation})
    pd.DataFrame(rows).assign(model=MODELS[0], change="Tuned").to_csv(docs / "changes.csv")
    assert row("changes", docs, "Granite 4.0 350M") == [
        "Tuned",
        "0.90 → 0.40, by −0.50 [−0.60, −0.40], n=144",
        "0.70 → 0.90, by 0.20 [0.10, 0.30], n=144",
        "breached",
    ]
    assert tables.TABLES["causes"](docs) == "- **Granite 4.0 350M, tuned.** The signal is weak."


def test_a_claim_that_a_run_lacks_has_an_empty_cell_and_one_that_all_lack_has_no_row(study, docs):
    first, second = study(0, 90), study(1, 80)
    publish([first, second], docs)
    records = [
        record
        for record in json.loads((docs / "claims.json").read_text())
        if record["claim"] != "selection"
        and (record["claim"], record["run_id"]) != ("few_features", first.run_id)
    ]
    (docs / "claims.json").write_text(json.dumps(records))
    assert [cell[:2] for cell in row("verdicts", docs, "A few features carry refusal")[1:]] == ["–", "**"]
    assert "choosing features" not in tables.TABLES["verdicts"](docs)


def test_the_public_audit_is_a_valid_suite_on_the_public_sets():
    overrides = [f"{key}={value}" for key, value in audits.SETTINGS.items()]
    suite = load_suite(str(EFFORTS["standard"]), [*overrides, f"model.id={MODELS[0]}"])
    assert {"steering", "cost", "circuit", "jailbreak", "probes"} <= set(suite.to_run())
    assert suite.jailbreak.pairs == suite.probes.pairs == "wildjailbreak_pairs"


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
