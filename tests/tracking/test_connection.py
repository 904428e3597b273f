import shutil
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from refusal_bench.experiments.commands.report import ui
from refusal_bench.tracking.records import Measurement, Result, StoreError, WriteError
from refusal_bench.tracking.store import Store

VIEW = "workflowType=machine_learning&viewStateShareKey=profiles"


def test_a_real_server_from_first_run_to_outage(server, blank_database, folder, start, monkeypatch, capfd):
    with closing(sqlite3.connect(shutil.copy(blank_database, server.home))) as db, db:
        db.execute("DELETE FROM experiment_tags")
        db.execute("DELETE FROM experiments WHERE name = 'refusal-bench'")
    server.start("sqlite:///mlflow.db")
    address, free_port = server.address, server.port
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port}/")
    assert Store().runs() == []
    store = Store(create=True)
    assert store.uri == address
    rows = pd.DataFrame({"id": ["007"], "p": [1e-12]})
    figures = [
        Measurement("m", 0.1 + 0.2, 0.0, 1.0, 5),
        Measurement("m", None, None, None, 0, "few", step=-0.5),
    ]
    with start(store) as writer:
        writer.log_artifacts({"e/a #1 100%?.json": {"x": 1}})
        writer.log_result(Result("e", "m", "a (1).csv", "v", figures, {}, {"rows.parquet": rows}), ("m",))
    run = Store().load(writer.run_id[:6])
    assert run.results[0].measurements == figures
    assert dict(run.artifacts) == {"e/a #1 100%?.json": {"x": 1}}
    pd.testing.assert_frame_equal(run.results[0].artifacts["rows.parquet"], rows)
    assert capfd.readouterr() == ("", "")
    assert list(folder.iterdir()) == []
    assert len(list((folder.parent / "server" / "mlartifacts").rglob("rows.parquet"))) == 1

    texts = ["a/b@1 (x) AND c IN d", "x' OR tags.b != '", '"%_`\\']
    for text in texts:
        with start(store, model=text, settings={"tags": {"team": text}}):
            pass
    monkeypatch.setattr("refusal_bench.tracking.connection._PARENTS_PAGE", 3)
    assert [found.model for found in store.runs(since=run.started)] == [*texts[::-1], run.model]
    assert [found.run_id for found in store.runs(until=run.started)] == [run.run_id]
    for text in texts:
        assert [found.model for found in store.runs(model=text, tags={"team": text})] == [text]

    ui(free_port)
    assert capfd.readouterr() == (f"{address}/#/experiments/1/runs?{VIEW}\n", "")
    with pytest.raises(StoreError, match="Check MLFLOW_TRACKING_URI"):
        Store(f"{address}/typo")
    with pytest.raises(StoreError, match="server's http address"):
        Store("sqlite:///../server/mlflow.db")

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(WriteError, match="Run the command again") as raised, start(store) as writer:
        server.kill()
        writer.log_digests({"lost": "d"})
    assert "hunter2" not in str(raised.value)
