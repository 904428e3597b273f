import getpass
import multiprocessing
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

import pytest

from refusal_bench.tracking import address
from refusal_bench.tracking.connection import Connection
from refusal_bench.tracking.records import Measurement, Result, StoreError
from refusal_bench.tracking.store import Store

RESULT = Result("e", "m", "d", "v", [Measurement("m", 0.5, 0.4, 0.6, 9)], artifacts={"x.json": [1]})


def add_bare_runs(database, run_ids):
    """Failed parents that never got as far as their record, a second apart."""
    with closing(sqlite3.connect(database)) as db, db:
        for second, run_id in enumerate(run_ids):
            db.execute(
                "INSERT INTO runs (run_uuid, name, user_id, status, start_time, lifecycle_stage,"
                " artifact_uri, experiment_id) VALUES (?, 'bare', '', 'FAILED', ?, 'active', ?, 1)",
                (run_id, second * 1000, (database.parent / run_id).as_uri()),
            )
            db.execute("INSERT INTO tags VALUES ('refusal_bench.kind', 'suite', ?)", (run_id,))


def test_records_need_no_mlflow_and_telemetry_is_off_first():
    code = "import os, sys, refusal_bench.tracking.records; print('mlflow' in sys.modules, os.environ[sys.argv[1]])"
    shown = subprocess.check_output([sys.executable, "-c", code, "MLFLOW_DISABLE_TELEMETRY"], env={})
    assert shown.split() == [b"False", b"true"]


def test_a_missing_store_is_not_created(folder):
    for uri in (None, "sqlite:///typo/mlflow.db"):
        with pytest.raises(StoreError, match="There is no tracking store at"):
            Store(uri)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("create", [False, True])
def test_other_files_are_left_alone(folder, create):
    Path("notes.txt").write_text("Not a database, though long enough to have a header.")
    with closing(sqlite3.connect("other.db")) as db:
        db.execute("CREATE TABLE mine (x)")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for path in before:
        with pytest.raises(StoreError, match=r"not an? (MLflow )?database"):
            Store(f"sqlite:///{path}", create=create)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("mlflow.db", "sqlite:///PATH"),
        ("sqlite://mlflow.db", "sqlite:///PATH"),
        ("sqlite:///:memory:", "sqlite:///PATH"),
        ("postgresql+psycopg2://me:hunter2@127.0.0.1:{port}/runs", "Connection refused"),
        ("postgresql+psycopg2://me@127.0.0.1:{port}/runs?password=hunter2", "Connection refused"),
        ("postgresql+psycopg2://me:a@hunter2@127.0.0.1:{port}/runs", "not a valid database address"),
        ("postgresql+psycopg2://me:hunter2/runs", "not a valid database address"),
        ("postgress://me:hunter2@127.0.0.1:{port}/runs", "MLFLOW_TRACKING_URI"),
        ("me:hunter2@127.0.0.1:{port}", "MLFLOW_TRACKING_URI"),
        ("http://me:hunter2/x@127.0.0.1:{port}", "not a valid server address"),
        ("http://me:hunter2@127.0.0.1:{port}", "Connection refused"),
    ],
)
def test_an_unusable_address_is_explained_without_its_password(folder, free_port, uri, message):
    with pytest.raises(StoreError, match=message) as raised:
        Store(uri.format(port=free_port), create=True)
    assert "hunter2" not in str(raised.value)
    assert list(folder.iterdir()) == []


def test_three_processes_create_one_store(folder, start, tmp_path):
    home = tmp_path / "a b%20#é"
    uri = f"sqlite:///{quote(str(home))}/runs.db"
    context = multiprocessing.get_context("fork")
    together = context.Barrier(3)

    def work():
        together.wait()
        with start(Store(uri, create=True)) as writer:
            writer.log_result(RESULT)

    processes = [context.Process(target=work) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [run.status for run in Store(uri).runs()] == ["FINISHED"] * 3
    assert len(list(home.rglob("x.json"))) == 3
    assert list(folder.iterdir()) == []


def test_references(store, start, database, children):
    with pytest.raises(StoreError, match="no finished run"):
        store.load("latest")
    with start(store):
        pass
    with start(store) as finished:
        finished.log_result(RESULT)
    with pytest.raises(RuntimeError), start(store) as failed:
        raise RuntimeError
    add_bare_runs(database, ["a" * 31 + "1", "a" * 31 + "2"])
    assert store.load("latest").run_id == finished.run_id
    assert store.load(failed.run_id[:8].upper()).status == "FAILED"
    child_id = children(finished.run_id)[0].info.run_id
    for ref, message in [("a" * 9, "Give more of the id"), (child_id, f"parent: {finished.run_id}")]:
        with pytest.raises(StoreError, match=message):
            store.load(ref)
    for ref in ("0" * 32, "", "%", "it's"):
        with pytest.raises(StoreError, match="There is no run"):
            store.load(ref)


def test_over_a_thousand_runs_are_listed_newest_first(store, start, database):
    bare = [f"{index:032x}" for index in range(1001)]
    add_bare_runs(database, bare)
    with start(store) as writer:
        writer.log_result(RESULT)
    assert [run.run_id for run in store.runs()] == [writer.run_id, *reversed(bare)]


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_carried_store_reads_and_takes_new_runs(store, start, folder, tmp_path, monkeypatch, carry):
    from mlflow import MlflowClient

    with start(store) as old:
        old.log_result(RESULT)
    monkeypatch.chdir(tmp_path)
    new_home = Path(carry(folder, tmp_path / "new"))
    left_behind = sorted(folder.rglob("*"))
    carried = Store("sqlite:///new/mlflow.db")
    assert carried.load("latest").results[0].artifacts["x.json"] == [1]
    with start(carried) as new:
        new.log_result(RESULT)
    assert [run.results[0].artifacts["x.json"] for run in carried.runs()] == [[1], [1]]
    assert sorted(folder.rglob("*")) == left_behind
    assert MlflowClient(carried.uri).get_run(old.run_id).info.artifact_uri.startswith(new_home.as_uri())


def test_a_store_that_has_moved_names_the_variable_that_finds_it(store, start, folder, tmp_path):
    with pytest.raises(StoreError, match=r"no finished run.*MLFLOW_TRACKING_URI"):
        store.load("latest")
    with pytest.raises(StoreError, match=r"no run 'abc'.*MLFLOW_TRACKING_URI"):
        store.load("abc")
    with start(store):
        pass
    shutil.move(folder / "mlruns", tmp_path / "elsewhere")
    with pytest.raises(StoreError, match=r"mlruns folder beside mlflow\.db.*MLFLOW_TRACKING_URI"):
        store.load("latest")


def test_artifacts_are_fetched_late_and_losses_are_named(store, start, folder):
    with start(store) as writer:
        writer.log_result(RESULT)
    next(folder.rglob("x.json")).unlink()
    artifacts = store.load("latest").results[0].artifacts
    assert "x.json" in artifacts
    with pytest.raises(StoreError, match=r"has lost its x\.json"):
        artifacts["x.json"]
    record = next(folder.rglob("run.json"))
    record.write_text("{")
    with pytest.raises(StoreError, match="is damaged"):
        store.load("latest")
    record.unlink()
    with pytest.raises(StoreError, match=r"has lost its run\.json"):
        store.load("latest")


def test_runs_that_cannot_be_read_are_marked_and_spoil_no_others(store, start, folder, monkeypatch):
    ids = []
    for version in (1, 1, 1, 99):
        monkeypatch.setattr("refusal_bench.tracking.writer.SCHEMA_VERSION", version)
        with start(store, settings={"tags": {"team": "a"}}) as writer:
            ids.append(writer.run_id)
    next(folder.rglob(f"{ids[1]}/artifacts/run.json")).write_text("[]")
    next(folder.rglob(f"{ids[2]}/artifacts/run.json")).unlink()
    *broken, sound = store.runs(suite="quick", tags={"team": "a"})
    assert (sound.run_id, sound.status) == (ids[0], "FINISHED")
    for run, cause in zip(broken, ("schema version 99", "has lost its run", "is damaged"), strict=True):
        assert (run.status, run.model, run.tags) == ("UNREADABLE", "tiny (tuned)", {"team": "a"})
        assert cause in run.cause
        with pytest.raises(StoreError, match=cause):
            store.load(run.run_id)


def test_filters_match_exact_text_and_read_only_the_records_they_need(store, start, monkeypatch):
    texts = ["a/b@1 (x)", "A/b@1 (x)", "x' AND tags.b != '", '"%_`\\\n', "a AND b IN (c) ", ""]
    for text in texts:
        with start(store, suite=text, model=text, settings={"tags": {text: "1", "team": text}}):
            pass
    runs = store.runs()[::-1]
    read, download = [], Connection.download
    monkeypatch.setattr(Connection, "download", lambda *given: read.append(1) or download(*given))
    for text, run in zip(texts, runs, strict=True):
        for wanted in ({"suite": text}, {"model": text}, {"tags": {text: "1"}}, {"tags": {"team": text}}):
            assert [found.run_id for found in store.runs(**wanted)] == [run.run_id]
    assert len(read) == 4 * len(texts)
    assert store.runs(suite=texts[0], model=texts[1]) == []
    assert store.runs(since=runs[1].started, until=runs[2].started) == [runs[2], runs[1]]
    assert store.runs(since=runs[-1].started + timedelta(microseconds=1)) == []


def test_tags_cannot_replace_ours_and_follow_changes_made_in_mlflow(store, start, client, children):
    tags = {"model": "x", "user.model": "y", "refusal_bench.kind": "z", "é?": "w" * 9000, "a": "1", "b": "2"}
    with start(store, settings={"tags": tags}) as writer:
        writer.log_result(RESULT)
    assert store.load("latest").tags == tags
    assert len(store.runs(model="tiny (tuned)", tags=tags)) == 1
    assert store.runs(tags={"model": "tiny (tuned)"}) == store.runs(tags={"é?": "w" * 9001}) == []
    assert children(writer.run_id)[0].data.tags["a"] == "1"
    client.set_tag(writer.run_id, "a", "changed")
    client.set_tag(writer.run_id, "added/later", "yes")
    client.delete_tag(writer.run_id, "b")
    del tags["b"]
    tags |= {"a": "changed", "added/later": "yes"}
    assert [run.tags for run in store.runs(tags=tags)] == [tags]


def test_a_missing_database_driver_is_named(folder, free_port, monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    with pytest.raises(StoreError, match="pip install pymysql") as raised:
        Store(f"mysql+pymysql://me:hunter2@127.0.0.1:{free_port}/runs", create=True)
    assert "hunter2" not in str(raised.value)


def test_a_missing_artifact_driver_is_named_before_a_run_starts(client, monkeypatch):
    experiment_id = client.create_experiment("team", "s3://bucket/runs")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(StoreError, match="pip install boto3") as raised:
        Store(create=True)
    assert (type(raised.value), client.search_runs([experiment_id])) == (StoreError, [])


def test_a_named_experiment_has_its_own_runs_and_keeps_its_own_folder(
    store, start, client, tmp_path, monkeypatch
):
    with start(store) as usual:
        pass
    theirs = client.create_experiment("theirs", (tmp_path / "theirs").as_uri())
    for name in ("new", "theirs"):
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
        with start(Store(create=True)) as writer:
            writer.log_result(RESULT)
        [run] = Store().runs()
        assert (run.run_id, run.results[0].artifacts["x.json"]) == (writer.run_id, [1])
        assert client.get_experiment(client.get_run(run.run_id).info.experiment_id).name == name
    assert client.get_experiment(theirs).artifact_location == (tmp_path / "theirs").as_uri()
    assert len(list((tmp_path / "theirs").rglob("x.json"))) == 1
    with pytest.raises(StoreError, match="MLFLOW_EXPERIMENT_NAME"):
        Store().load(usual.run_id)


def test_runs_name_their_user_and_source(store, start, client, children):
    with start(store) as writer:
        writer.log_result(RESULT)
    for run in (client.get_run(writer.run_id), *children(writer.run_id)):
        assert run.info.user_id == run.data.tags["mlflow.user"] == getpass.getuser()
        assert run.data.tags["mlflow.source.name"] == sys.argv[0]
    assert store.load("latest").tags == {}


def test_a_file_store_works_where_mlflow_allows_it(folder, start, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    with pytest.raises(StoreError, match="no tracking store"):
        Store("runs")
    assert list(folder.iterdir()) == []
    with start(Store("runs", create=True)) as writer:
        writer.log_result(RESULT)
    assert Store((folder / "runs").as_uri()).load(writer.run_id[:6]).results[0].artifacts["x.json"] == [1]


def test_another_process_is_told_the_store_and_the_experiment_but_no_login(monkeypatch):
    monkeypatch.setenv(
        "MLFLOW_TRACKING_URI", "postgresql://me:hunter2@127.0.0.1/runs?sslmode=require&password=x"
    )
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    told = address.environment()
    assert told == {
        "MLFLOW_TRACKING_URI": "postgresql://127.0.0.1/runs?sslmode=require",
        "MLFLOW_EXPERIMENT_NAME": "team",
    }
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "a@b")
    assert (
        address.resolve(told["MLFLOW_TRACKING_URI"]).full
        == "postgresql://me:a%40b@127.0.0.1/runs?sslmode=require"
    )


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile"])
def test_a_databricks_address_is_left_as_it_is(uri):
    assert address.resolve(uri) == address.Address("service", uri, uri)


def test_a_deleted_run_is_left_out(store, start, client):
    with start(store) as writer:
        pass
    client.delete_run(writer.run_id)
    assert store.runs() == []


def test_a_deleted_experiment_is_explained(store, client):
    client.delete_experiment(client.get_experiment_by_name("refusal-bench").experiment_id)
    with pytest.raises(StoreError, match="mlflow experiments restore"):
        Store(create=True)
