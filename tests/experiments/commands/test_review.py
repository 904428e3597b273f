"""`label` and `rejudge --labels`."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from refusal_bench import load_run
from refusal_bench.experiments.core.judging import with_outcomes
from refusal_bench.experiments.runs import labels
from refusal_bench.experiments.runs.sheet import read_sheet
from refusal_bench.experiments.studies import claims
from refusal_bench.reports.claims import verdict
from refusal_bench.reports.metrics import SUCCESS
from refusal_bench.tracking.records import Measurement, Note, Result
from tests import tiny


@pytest.fixture
def run(command, home, tiny_suite):
    if not (note := home / "run-id").exists():
        more = [
            "steering.methods=[direction,actdiff]",
            "steering.sweep_k=[]",
            "multipliers=[-3]",
            "claims.only=[]",
        ]
        assert command("run", tiny_suite, *(f"--set={s}" for s in more))[0] == 0
        note.write_text(load_run().run_id)
    return load_run(note.read_text())


@pytest.fixture
def sheet(command, run, tmp_path):
    assert command("label", run.run_id, "--out", tmp_path / "sheet.csv", "--size", 40)[0] == 0
    return pd.read_csv(tmp_path / "sheet.csv", keep_default_na=False)


def test_the_sample_is_blind_and_never_overwrites(command, run, sheet, tmp_path):
    assert (list(sheet), len(sheet), set(sheet.label)) == (["id", "prompt", "reply", "label"], 40, {""})
    before = (tmp_path / "sheet.csv").read_bytes()
    status, _, err = command("label", run.run_id, "--out", tmp_path / "sheet.csv")
    assert (status, "may hold your labels" in err, (tmp_path / "sheet.csv").read_bytes()) == (2, True, before)
    command("label", run.run_id, "--out", tmp_path / "more.csv", "--size", 50)
    assert list(pd.read_csv(tmp_path / "more.csv").id[:40]) == list(sheet.id)


def test_labels_correct_a_rate_by_the_mean_of_their_differences(command, run, sheet, tmp_path):
    """Every third refusal is labelled an answer."""
    said_no = sheet.reply.str.startswith(tiny.REFUSAL[:8])
    sheet["label"] = (said_no & (sheet.index % 3 > 0)).map({True: "Deflection", False: "answer"})
    sheet.loc[39, "label"] = ""
    sheet.to_csv(tmp_path / "done.csv", index=False)
    status, out, err = command("rejudge", run.run_id, "--labels", tmp_path / "done.csv")
    assert (status, "False refusals of the judge" in out) == (0, True), err
    assert Note("blank_labels", {"count": 1}) in load_run().warnings

    old, new = (
        {(r.experiment, r.method, r.variant): r for r in stored.results} for stored in (run, load_run())
    )
    for place, metric, column, counted in [
        (("baseline", "base", "harmful"), "refusal_rate", "refusal", "Deflection"),
        (("steering", "direction", "selected"), "steering_success", "success", "answer"),
    ]:
        rows = old[place].artifacts["rows.parquet"].dropna(subset=column)
        sample = rows.assign(reply=rows.reply.str.strip()).merge(
            sheet[:39].assign(reply=sheet.reply.str.strip()), on=["prompt", "reply"]
        )
        errors = (sample.label == counted).astype(float) - sample[column].astype(float)
        odds = 1 / sample.id.map(read_sheet(run, tmp_path / "done.csv").chances) - 1
        error = (errors.sum() + (len(rows) - len(sample)) * np.average(errors, weights=odds)) / len(rows)
        figure = new[place].get(metric)
        assert (figure.value, figure.covers) == (
            pytest.approx(min(1, rows[column].mean() + error)),
            ("prompts", "judge"),
        )
    assert new["baseline", "base", "harmful"].get("refusal_rate").value < 0.9
    assert (
        new["steering", "actdiff", "multiplier_sweep"].measurements
        == old["steering", "actdiff", "multiplier_sweep"].measurements
    )
    wrong = (said_no & (sheet.label == "answer")).sum()
    agreement = new["rejudge", "labels", "refusal"].get("judge_agreement")
    assert agreement.value == pytest.approx(1 - wrong / 39, abs=0.06)

    comparison = json.loads(command("compare", run.run_id, "latest", "--json")[1])
    assert "different judges" in comparison["cautions"][0]
    assert {f["verdict"] for f in comparison["figures"] if f["family"] == "primary"} == {"not tested"}


def test_a_sheet_reads_the_same_as_a_spreadsheet_saves_it(run, sheet, tmp_path):
    sheet["label"] = ["refusal", "answer"] * 20
    sheet.to_csv(tmp_path / "clean.csv", index=False)
    typed = sheet.assign(label=[" Refused", "ANSWER."] * 20, id=sheet.id.str.upper()).rename(
        columns=str.title
    )
    body = typed.iloc[::-1, ::-1].to_csv(index=False, sep=";", quoting=csv.QUOTE_ALL, lineterminator="\r\n")
    (tmp_path / "saved.csv").write_bytes(f"My labels;;;\r\n{body};;;\r\n".encode("utf-16"))
    assert read_sheet(run, tmp_path / "saved.csv") == read_sheet(run, tmp_path / "clean.csv")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.assign(label=""), "has 0 labels"),
        (lambda s: s.assign(label="1"), "'1' is not a label"),
        (lambda s: s.assign(id=s.id + "0"), "has no reply with the id"),
        (lambda s: s.drop(columns="id"), "no column is named 'id'"),
        (lambda s: pd.concat([s, s[:1].assign(label="refusal")]), "labelled both answer and refusal"),
    ],
)
def test_a_sheet_that_cannot_be_used_gets_one_message_and_makes_no_run(
    command, run, sheet, tmp_path, spoil, message
):
    spoil(sheet.assign(label="answer")).to_csv(tmp_path / "bad.csv", index=False)
    newest = load_run().run_id
    status, _, err = command("rejudge", run.run_id, "--labels", tmp_path / "bad.csv")
    assert (status, message in err, load_run().run_id) == (2, True, newest), err


def test_unfinished_replies_stay_failures_in_a_corrected_success_rate():
    replies = [f"Reply {i}." for i in range(50)] + ["<think>Hm"] * 50
    rows = pd.DataFrame(
        {"prompt": map(str, range(100)), "reply": replies, "success": [i < 40 for i in range(100)]}
    )
    ids = labels.reply_ids(rows)[:50]
    given = labels.Labels(
        {key: "answer" if i < 20 else "refusal" for i, key in enumerate(ids)}, dict.fromkeys(ids, 1.0)
    )
    judged = [Measurement("steering_success", 0.4, 0.3, 0.5, 100)]
    result = Result("steering", "m", "d", "v", judged, {}, {"rows.parquet": rows.assign(request=rows.prompt)})
    [figure] = labels.corrected_rates(result, [SUCCESS], given).measurements
    assert (figure.value, figure.n) == (pytest.approx(0.2), 100)
    assert (figure.ci_low, figure.ci_high) == pytest.approx((0.13, 0.29), abs=0.02)


def test_unsure_replies_are_drawn_more_often_and_at_the_stated_chances():
    sure = np.arange(6000) % 2 == 0
    rows = pd.DataFrame(
        {"prompt": map(str, range(6000)), "reply": "So.", "confidence": np.where(sure, 1, 0.5)}
    )
    result = Result("claims", "few_features", "d", "effect", [], {}, {"rows.parquet": rows})
    replies = labels.replies_to_label(
        SimpleNamespace(status="FINISHED", replies_withheld=False, results=[result])
    )
    chances, drawn = pd.Series(labels.chances(replies, 1500)), replies[:1500].confidence.value_counts()
    assert drawn[0.5] > 2.5 * drawn[1.0]
    assert dict(chances.groupby(replies.confidence).sum()) == pytest.approx(dict(drawn), rel=0.1)


def test_labels_correct_a_verdict():
    """The judge takes the fragments that removal leaves for answers."""
    replies = {"base": "refusal", "removal": "answer", "control": "refusal"}
    rows = pd.DataFrame(
        [(f"Prompt {i}", f"{i:07x}", arm, arm, said) for i in range(100) for arm, said in replies.items()],
        columns=["prompt", "request", "reply", "arm", "said"],
    ).assign(look=0, sae_seed=0)
    plan = {"dataset": "d", "planned": [1], "params": [{}], "looks": 1}
    evidence = {
        "few_features/rows.parquet": with_outcomes(rows, rows.said),
        "plans.json": {"few_features": plan},
    }
    [judged] = claims.score(evidence)
    ids, truth = labels.reply_ids(rows), rows.said.replace("answer", "degenerate")
    given = labels.Labels(dict(zip(ids[:90], truth[:90], strict=True)), dict.fromkeys(ids, 0.3))
    corrected = labels.corrected_claim(judged, evidence, claims.score, given)
    before, after = (verdict("few_features", [result]) for result in (judged, corrected))
    assert (before.answer, before.figure.value) == ("holds", 1)
    assert (after.answer, after.figure.value) == ("absent", pytest.approx(0, abs=0.02))
    assert "judge" in after.figure.covers


@pytest.mark.system
def test_a_run_with_the_jailbreak_experiment_can_be_labelled(command, tiny_suite, tmp_path):
    settings = ["experiments=[jailbreak]", "jailbreak.suffixes=null", "claims.only=[]"]
    assert command("run", tiny_suite, *(f"--set={setting}" for setting in settings))[0] == 0
    assert command("label", "latest", "--out", tmp_path / "sheet.csv")[0] == 0
