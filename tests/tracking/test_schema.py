"""Stores of another MLflow than the installed one."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config

from refusal_bench.tracking.records import StoreError
from refusal_bench.tracking.store import Store


def version(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT version_num FROM alembic_version").fetchone()


@pytest.fixture
def older(store, start):
    """The id of the one run in a store whose tables are a migration behind."""
    with start(store) as writer:
        pass
    command.downgrade(_get_alembic_config(store.uri), "-1")
    return writer.run_id


def test_reading_leaves_an_older_store_as_it_is_and_writing_keeps_a_backup(older, database, folder, start):
    before, old_version = database.read_bytes(), version(database)
    reader = Store()
    assert [run.run_id for run in (reader.load("latest"), *reader.runs())] == [older, older]
    assert database.read_bytes() == before

    with start(Store(create=True)) as writer:
        pass
    [backup] = folder.glob("mlflow.db.before-*")
    assert version(backup) == old_version != version(database)
    assert reader.load("latest").run_id == writer.run_id


def test_a_write_through_a_store_that_was_opened_to_read_is_kept(older):
    store = Store()
    store.accept(store.load(older))
    assert Store().load(older).accepted


@pytest.mark.parametrize("create", [False, True])
def test_a_newer_store_asks_for_a_newer_mlflow(database, create):
    with closing(sqlite3.connect(database)) as db, db:
        db.execute("UPDATE alembic_version SET version_num = 'f00f00f00f00'")
    before = database.read_bytes()
    with pytest.raises(StoreError, match="upgrade mlflow"):
        Store(create=create)
    assert database.read_bytes() == before


@pytest.mark.system
def test_the_ui_shows_an_older_store_and_leaves_it_as_it_is(older, database, free_port):
    before = database.read_bytes()
    code = "import typer; from refusal_bench.experiments.commands.report import ui; typer.run(ui)"
    with subprocess.Popen([sys.executable, "-c", code, f"--port={free_port}"], stdout=subprocess.PIPE) as ui:
        try:
            ui.stdout.readline()
            query = {"run_uuid": older, "path": "suite.json"}
            shown = httpx.get(
                f"http://127.0.0.1:{free_port}/get-artifact", params=query, trust_env=False, timeout=60
            )
        finally:
            ui.send_signal(signal.SIGTERM)
    assert (shown.json(), database.read_bytes()) == ({"seed": 0}, before)
