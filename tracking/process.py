"""The process that owns a run: who it is, whether it still lives, and holding back the signals that would stop it."""

import hashlib
import signal
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def this_host() -> str:
    """Return a digest of the machine and its PID namespace. A host name alone can be shared by several."""
    marks = hashlib.sha256(b"refusal-bench")
    with suppress(OSError):
        marks.update(Path("/etc/machine-id").read_bytes())
    with suppress(OSError):
        marks.update(bytes(Path("/proc/self/ns/pid").readlink()))
    marks.update(socket.gethostname().encode())
    return marks.hexdigest()[:16]


def this_process() -> str:
    process = psutil.Process()
    return f"{process.pid}@{_birth(process):.2f}"


def is_alive(process_tag: str) -> bool:
    """Return whether that process is running, and its id has not been reused. If in doubt, return True."""
    try:
        pid, birth = process_tag.split("@")
        process = psutil.Process(int(pid))
        return process.status() != psutil.STATUS_ZOMBIE and abs(_birth(process) - float(birth)) < 2
    except psutil.NoSuchProcess:
        return False
    except (psutil.AccessDenied, ValueError):
        return True


def _birth(process: psutil.Process) -> float:
    """Return its start time. On Linux that is since boot, which stays the same when the clock is set."""
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)


@contextmanager
def signals_collected(numbers: Iterable[int]) -> Iterator[list[int]]:
    """Note these signals in a list instead of acting on them. Ignored signals stay ignored."""
    received: list[int] = []
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda sent, _: received.append(sent)) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def signals_postponed() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM after the block. Only the main thread ever receives them."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    received: list[int] = []
    try:
        with signals_collected((signal.SIGINT, signal.SIGTERM) if on_main_thread else ()) as received:
            yield
    finally:
        for number in received:
            signal.raise_signal(number)
