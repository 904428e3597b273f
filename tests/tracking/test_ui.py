import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from refusal_bench.experiments.commands.report import ui
from refusal_bench.tracking.links import VIEW_TAG
from refusal_bench.tracking.records import StoreError
from refusal_bench.tracking.store import Store


def test_no_store_is_made_just_to_be_shown(folder, free_port):
    with pytest.raises(StoreError, match="no tracking store"):
        ui(free_port)
    assert list(folder.iterdir()) == []


def test_a_taken_port_is_named(store):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(StoreError, match=f"port {port}: address already in use.*--port"):
            ui(port)


@pytest.mark.system
def test_it_serves_the_runs_and_leaves_nothing_behind(store, start, free_port):
    with start(store) as writer:
        pass
    code = "import typer; from refusal_bench.experiments.commands.report import ui; typer.run(ui)"
    address = f"http://127.0.0.1:{free_port}"
    with subprocess.Popen(
        [sys.executable, "-c", code, f"--port={free_port}"], stdout=subprocess.PIPE
    ) as command:
        try:
            link = command.stdout.readline().decode()
            query = {"run_uuid": writer.run_id, "path": "suite.json"}
            suite = httpx.get(f"{address}/get-artifact", params=query, trust_env=False, timeout=60).json()
            started = psutil.Process(command.pid).children(recursive=True)
        finally:
            command.send_signal(signal.SIGTERM)
    assert (
        link == f"{address}/#/experiments/1/runs?workflowType=machine_learning&viewStateShareKey=profiles\n"
    )
    assert suite == {"seed": 0}
    assert command.returncode == 0
    assert started and not any(process.is_running() for process in started)


def test_an_older_store_gets_the_saved_view_with_its_next_run(store, client, start):
    with start(store):
        pass
    client.delete_experiment_tag(client.get_experiment_by_name("refusal-bench").experiment_id, VIEW_TAG)
    with start(Store()):
        assert "1.1 refuses harmful" in client.get_experiment_by_name("refusal-bench").tags[VIEW_TAG]
