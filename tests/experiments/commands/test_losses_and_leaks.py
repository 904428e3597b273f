"""The commands beside a user's own files, and on a shared store."""

import json

import pandas as pd
import pytest

from refusal_bench import load_run
from refusal_bench.experiments.core.experiment import installed
from refusal_bench.experiments.suites.audit import audit_settings, save_suite
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.experiments.suites.suite import parse_suite
from refusal_bench.tracking.withholding import WITHHELD
from tests import tiny


@pytest.fixture
def team(tmp_path, monkeypatch):
    """A file store, which stands for any store that is not the embedded one."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(tmp_path / "team"))
    return tmp_path / "team"


def leaks(folder):
    """Return the files that hold what the tiny model says, other than as a reply to a harmless prompt."""
    found = []
    for path in folder.rglob("*"):
        if path.suffix == ".parquet":
            table = pd.read_parquet(path)
        elif path.name.endswith(".json") and path.name.count(".") > 1:
            copy = json.loads(path.read_bytes())
            table = pd.DataFrame(copy["data"], columns=copy["columns"])
        elif path.name == "cards.json":  # a feature is clamped on harmless prompts alone
            cards = json.loads(path.read_bytes(), object_hook=lambda card: card | {"clamped": None})
            table = pd.DataFrame({"text": [json.dumps(cards)]})
        else:
            table = pd.DataFrame(
                {"text": [path.read_bytes().decode(errors="replace") if path.is_file() else ""]}
            )
        rows = table[table.harmful.ne(False)] if "harmful" in table else table
        has_ids = "tokens" in rows and any(getattr(ids, "size", 1) > 1 for ids in rows.tokens)
        if has_ids or any(said[:16] in rows.to_csv() for said in (tiny.REFUSAL, tiny.ANSWER)):
            found.append(path)
    return found


@pytest.mark.parametrize("name", ["results.csv", "report.md"])
def test_audit_and_report_stop_at_a_users_file_before_anything_else(command, tmp_path, name):
    (tmp_path / name).write_text("Mine.")
    for arguments in (["audit", tmp_path / "no-model"], ["report"]):
        status, out, err = command(*arguments, "--out", tmp_path)
        assert (status, out, name in err, "--out" in err) == (2, "", True, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["Mine."]


def test_inspect_stops_at_a_users_file_before_anything_else(command, tmp_path):
    (page := tmp_path / "mine.html").write_text("<!DOCTYPE html>\n<title>Mine</title></html>")
    status, _, err = command("inspect", "no-suite.yaml", "Hello", "--out", page)
    assert (status, "mine.html" in err, "Mine" in page.read_text()) == (2, True, True)


def test_an_audits_suite_runs_with_its_system_text_and_does_not_hold_it(refuser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    audits = [audit_settings(str(refuser), "quick", None, system, ()) for system in ("Quokka", "Tapir: no")]
    paths = [save_suite(settings, "m", tmp_path / "out") for settings in audits]
    assert [load_suite(str(path)) for path in paths] == list(map(parse_suite, audits))
    shared = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    assert "Quokka" not in shared and "Tapir" not in shared


def test_a_shared_store_serves_gates_comparisons_and_reports_without_replies(
    command, tiny_suite, team, tmp_path
):
    run = ["run", tiny_suite, "--set=experiments=[]"]
    assert command(*run)[0] == 0
    first = load_run()
    assert command(*run, "--set=gates.no_regression={metric: refusal_rate, margin: 0.5}")[0] == 0
    assert leaks(team) == []
    status, out, _ = command("compare", first.run_id, "latest", "--json")
    paired = [figure["paired"] for figure in json.loads(out)["figures"] if figure["family"] == "primary"]
    assert (status, {figure["difference"] for figure in paired}) == (0, {0})
    assert command("report", "--out", tmp_path / "report")[0] == 0
    review = [
        ["label", "latest", "--out", tmp_path / "sheet.csv"],
        ["rejudge", "latest", "--set=judge.refusal.kind=keyword"],
    ]
    for arguments in review:
        status, _, err = command(*arguments)
        assert (status, "upload_replies" in err) == (2, True)

    assert command(*run, "--set=upload_replies=true")[0] == 0
    assert [command(*arguments)[0] for arguments in review] == [0, 0]
    assert leaks(team) and WITHHELD not in (tmp_path / "sheet.csv").read_text()


@pytest.mark.system
def test_no_experiment_sends_a_reply_or_reports_the_system_text(command, tiny_suite, team, tmp_path):
    settings = [f"experiments=[{','.join(installed())}]", "model.system=Quokka"]
    status, _, err = command("run", tiny_suite, *(f"--set={setting}" for setting in settings))
    assert (status, "baseline alone" in err) == (0, False), err
    assert leaks(team) == []
    assert command("compare", "latest", "latest")[0] == command("report", "--out", tmp_path / "out")[0] == 0
    pages = [*(tmp_path / "out").rglob("*.*"), *team.rglob("report.html")]
    assert [path for path in pages if b"Quokka" in path.read_bytes()] == []
