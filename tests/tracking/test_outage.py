"""The `run` command against a server that is away, or goes away."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from sqlalchemy import NullPool, create_engine, inspect, text

from refusal_bench.experiments.commands import cli
from refusal_bench.reports.view import views
from refusal_bench.tracking.records import StoreError
from refusal_bench.tracking.store import Store


@pytest.fixture
def command(folder, monkeypatch, capfd):
    handler = signal.getsignal(signal.SIGTERM)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["refusal-bench", *arguments])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return (ending.value.code, *capfd.readouterr())

    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def postgres():
    """The URI of a new PostgreSQL cluster that listens only on a socket in its own folder."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert initdb, "Install PostgreSQL."
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with TemporaryDirectory() as home:

        def call(program, *options):
            path = Path(initdb).resolve().with_name(program)
            subprocess.run(
                [path, "-D", "data", *options], cwd=home, user=user, check=True, stdout=subprocess.DEVNULL
            )

        if user:
            shutil.chown(home, user)
        call("initdb", "--username=bench", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        call("pg_ctl", "start", "--wait", "--log=log", "-o", f"-k {home} -h '' -F")
        try:
            yield f"postgresql+psycopg2://bench@/postgres?host={home}"
        finally:
            call("pg_ctl", "stop", "--mode=immediate")


def test_an_unreachable_server_is_reported_before_any_computing(
    command, tiny_suite, server, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.address)
    status, out, err = command("run", tiny_suite)
    assert (status, out) == (2, "")
    assert err == (
        f"Error: Cannot open the tracking store at {server.address}: Connection refused. "
        "Check MLFLOW_TRACKING_URI.\n"
    )
    assert not list((tmp_path / "cache").rglob("*"))


@pytest.mark.system
def test_postgresql_takes_runs_directly_and_is_never_changed_by_opening(postgres, folder, start):
    engine = create_engine(postgres, poolclass=NullPool)
    with pytest.raises(StoreError, match="no tracking store"):
        Store(postgres)
    assert inspect(engine).get_table_names() == []
    with start(Store(postgres, create=True)) as writer:
        pass
    run = Store(postgres).load(writer.run_id[:8])
    assert (run.status, run.replies_withheld) == ("FINISHED", True)
    with engine.begin() as db:
        db.execute(text("UPDATE alembic_version SET version_num = 'other'"))
    with pytest.raises(StoreError, match="mlflow db upgrade"):
        Store(postgres, create=True)


@pytest.mark.system
def test_a_server_on_postgresql_drops_mid_run_and_no_stage_is_lost(
    command, tiny_suite, postgres, server, folder, monkeypatch, caplog
):
    server.start(postgres)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.address)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    steering = views()["steering"]
    arguments = [
        "run",
        tiny_suite,
        "--only",
        "steering",
        "--set",
        "tags.team=é'%",
        "--set=upload_replies=true",
    ]

    def collect(*given):
        server.kill()
        return steering.collect(*given)

    with monkeypatch.context() as patch:
        patch.setitem(views(), "steering", replace(steering, collect=collect))
        status, out, err = command(*arguments)
    assert (status, out, caplog.messages) == (1, "", [])
    [message] = [line for line in err.splitlines() if "refused" in line.lower() or "error" in line.lower()]
    assert message.startswith(f"Error: Cannot write to the tracking store at {server.address}: Connection")

    server.start(postgres)
    monkeypatch.setattr("refusal_bench.experiments.core.opened_model.load_subject", None)
    monkeypatch.setattr("refusal_bench.benchmark.saes.dictionary.load_sae", None)
    assert command(*arguments)[0] == 0
    finished, dropped = Store().runs(tags={"team": "é'%"})
    assert (finished.status, dropped.status) == ("FINISHED", "RUNNING")
    base = next(r for r in finished.results if (r.experiment, r.method) == ("steering", "base"))
    assert base.get("refusal_rate").value == base.artifacts["rows.parquet"].refusal.mean()
    assert list((server.home / "mlartifacts").rglob("figures/*.svg"))
    assert list(folder.iterdir()) == []

    assert command("rejudge", finished.run_id[:8], "--set", "judge.refusal.kind=keyword")[0] == 0
    assert command("report", finished.run_id)[0] == 0
    assert "cossim_ap" in (folder / "report" / "report.html").read_text(encoding="utf-8")
