"""Setting up the command's own process, before any heavy library is imported."""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from refusal_bench.benchmark import progress

_NO_TELEMETRY = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
}
_DEFAULTS = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # torch and oneDNN each keep a kernel for every number of rows. Their 1,024 would take about a gigabyte.
    "LRU_CACHE_CAPACITY": "64",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
}


_CLEAN_UP_SECONDS = 15
_signals: list[int] = []
_deadlines: list[threading.Timer] = []


def _stop(number: int, _: FrameType | None) -> None:
    """Raise for the signal, and exit soon even if clean-up drags on, as in a wait for a judge's request."""
    _signals.append(number)
    _deadlines.append(deadline := threading.Timer(_CLEAN_UP_SECONDS, os._exit, [128 + number]))
    deadline.daemon = True
    deadline.start()
    heed_signals()


def heed_signals() -> None:
    """Raise again for a signal that has come. Its first exception may have been lost, as in a finalizer."""
    if _signals:
        raise KeyboardInterrupt if _signals[0] == signal.SIGINT else SystemExit(128 + _signals[0])


@contextmanager
def stopping_at_signals() -> Iterator[None]:
    """Ctrl-C and SIGTERM end the block with status 130 and 143, even if a library catches their exceptions."""
    heeded = [signal.SIGTERM]
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        heeded.append(signal.SIGINT)
    before = {number: signal.signal(number, _stop) for number in heeded}
    unraisable = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if _signals else unraisable(lost)
    try:
        with progress.checking(heed_signals):
            yield
    finally:
        sys.unraisablehook = unraisable
        for number, handler in before.items():
            signal.signal(number, handler)
        while _deadlines:
            _deadlines.pop().cancel()
        if _signals:
            status = 128 + _signals[0]
            _signals.clear()
            raise SystemExit(status) from None


@contextmanager
def signal_first() -> Iterator[None]:
    """Raise for a signal in place of an error that follows it, as when the signal cut an import short."""
    try:
        yield
    except Exception:
        heed_signals()
        raise


def quiet_libraries() -> None:
    os.environ.update(_NO_TELEMETRY)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


def prepare_process() -> None:
    quiet_libraries()
    # At the usual 700, collections take over a quarter of the time to import the libraries.
    gc.set_threshold(20_000)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks Linux for huge pages
    os.environ.setdefault("TQDM_DISABLE", "1")  # transformers has no switch for the bar of a GGUF
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it, and it asks for more kernels
    # It logs the traceback of each database error that it raises, which the command then explains.
    logging.getLogger("mlflow.store.db.utils").addFilter(lambda record: not record.exc_info)
