"""MLflow's web interface for a store: one worker, no job runners, on loopback only."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from tempfile import TemporaryFile
from typing import IO

import httpx

from refusal_bench.tracking import links, process
from refusal_bench.tracking.connection import Connection
from refusal_bench.tracking.records import StoreError

_LOG = logging.getLogger(__name__)
_HOST = "127.0.0.1"
_START_SECONDS = 180
_STOP_SECONDS = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(port: int, announce: Callable[[str, bool], None]) -> None:
    """Serve the default store until a stop signal comes. A store that is a server already needs nothing.

    `announce` gets the link to the runs table once it works, and whether a server was started for it.
    """
    connection = Connection(None, create=False)
    with connection.errors("read"):
        page = f"/{links.parents_link(connection.experiment())}"
    if connection.address.kind == "server":
        announce(connection.uri + page, False)
        return
    if connection.address.kind == "service":
        raise StoreError(
            f"{connection.uri} has a web interface of its own. Open the experiment {connection.experiment_name} there."
        )
    _require_free(port)
    # A read-only store can still be browsed.
    with suppress(StoreError), process.signals_postponed(), connection.errors("write to"):
        connection.follow_move()
    if connection.copy:
        _LOG.warning(
            "Note: the store is an older MLflow's, so this shows a copy, and changes made in it are not kept. "
            "The next run brings the store up to date."
        )
    with (
        process.signals_collected(_STOP_SIGNALS) as stops,
        TemporaryFile() as log,
        _server(connection, port, log) as server,
    ):
        tail = partial(_tail, connection, log)
        address, deadline = f"http://{_HOST}:{port}", time.monotonic() + _START_SECONDS
        while not stops and not _answers(address):
            _pause(server, tail)
            if time.monotonic() > deadline:
                raise StoreError(f"The MLflow UI did not start in {_START_SECONDS} seconds. {tail()}")
        if not stops:
            announce(address + page, True)
        while not stops:
            _pause(server, tail)


def _require_free(port: int) -> None:
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise StoreError(f"Cannot use port {port}: {reason}. Choose another with --port.") from None


@contextmanager
def _server(connection: Connection, port: int, log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    """Yield the server in a process group of its own, all of which is gone on leaving."""
    options = ["--host", _HOST, "--port", str(port), "--workers", "1"]
    settings = {
        "MLFLOW_BACKEND_STORE_URI": connection.backend,  # any user can read a command's arguments
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONSAFEPATH": "1",
    }
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *options],
        cwd=connection.database.parent if connection.database else None,
        env={**os.environ, **settings},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        yield server
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(address: str) -> bool:
    try:
        return httpx.get(f"{address}/health", timeout=1, trust_env=False).is_success
    except httpx.TransportError:
        return False


def _pause(server: subprocess.Popen[bytes], tail: Callable[[], str]) -> None:
    time.sleep(0.2)
    if server.poll() is not None:
        raise StoreError(f"The MLflow UI stopped with status {server.returncode}. {tail()}")


def _tail(connection: Connection, log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").splitlines()[-5:]
    return "Its last output was:\n" + connection.address.hide("\n".join(lines))
