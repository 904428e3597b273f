"""The processes, or *ranks*, that share a run. With one process, every function here is trivial.

Inside `working`, all ranks must make the same calls of `exchange`, in the same order.

A wait in a `torch.distributed` collective ignores signals and has a time limit. So the ranks first count themselves
in through the store, and enter the collective only when all are there. A rank that fails leaves its message in the
store, which ends the job for the others at their next step. No weights travel, so gloo serves on GPUs too.
"""

import io
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.errors import InputError, RunError, first_line

T = TypeVar("T")

TIMEOUT = timedelta(minutes=10)
"""For the ranks to start, and for one transfer. Waiting for another rank's work has no limit."""
_GRACE_SECONDS = 0.5
_LEAVING_SECONDS = 60
_RESUME = "Run the command again, on any number of devices; finished stages are kept."


class RankLost(RunError):
    """A process of the run has died, so no further job can be shared."""


class _Stopped(BaseException):
    """The job is over. No handler of ordinary errors may take this for one of its own."""


class Group:
    """All ranks, joined through `store`. `death` says how a rank that this process started has died, if one has."""

    def __init__(self, store: Any, rank: int, size: int, death: Callable[[], str | None] = lambda: None):
        import torch.distributed as dist

        self.rank, self.size, self._store, self._death = rank, size, store, death
        self._job = 0
        self._losses: list[str] = []
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        for arrived in self._arrivals():
            if cause := death():
                raise RankLost(f"{cause} as it started. Try fewer devices.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {arrived} of {size} ranks had started after {TIMEOUT}")
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        # Given a default group, Lightning and torchmetrics would wait for all ranks in what one trains alone.
        self._gloo: Any = dist.group.WORLD
        dist.group.WORLD = None
        followers = range(1, size) if rank == 0 else ()
        self._watchers = [threading.Thread(target=self._watch, args=[n], daemon=True) for n in followers]
        for watcher in self._watchers:
            watcher.start()

    @property
    def closed(self) -> bool:
        return bool(self._losses) or self._store.check(["closed"])

    def close(self) -> None:
        """Dismiss the followers. Rank 0 may be hosting the store, so it stays until they have read that."""
        with suppress(RuntimeError):
            self._store.set("closed", "")
        for watcher in self._watchers:
            watcher.join(_LEAVING_SECONDS)

    @contextmanager
    def job(self) -> Iterator[None]:
        """Work that all ranks do. An error on any ends the block on all, and is raised on rank 0."""
        self._job += 1
        try:
            with progress.checking(self._check):
                yield
                self.exchange("the end", None)
        except (KeyboardInterrupt, SystemExit):
            if not self.rank:  # it may have counted itself in for a collective that it will not enter
                self._stop_job(_Stopped())
            raise
        except (Exception, _Stopped) as error:
            first = self._stop_job(error)
            if self.rank:
                return
            if self._losses:
                time.sleep(_GRACE_SECONDS)  # a signal sent to every rank may still be on its way here
                raise RankLost(f"{self._death() or self._losses[0]}. {_RESUME}") from None
            if isinstance(error, Exception):
                raise
            raise first from None

    def exchange(self, point: str, value: T) -> list[T]:
        import torch

        # Plain pickling would repeat a batch's whole tensor for each row that is a view of it.
        torch.save(value, packed := io.BytesIO(), pickle_protocol=5)
        self._check()
        for _ in self._arrivals():
            self._check()
        offers: list[Any] = [None] * self.size
        try:
            torch.distributed.all_gather_object(offers, (point, packed.getvalue()), self._gloo)
        except RuntimeError as error:
            time.sleep(_GRACE_SECONDS)  # for a watcher to name the rank
            self._losses.append(f"The ranks lost their connection: {first_line(error)}")
            raise _Stopped(self._losses[0]) from None
        for rank, (theirs, _) in enumerate(offers):
            if theirs != offers[0][0]:
                raise _Stopped(
                    f"The ranks are out of step: rank 0 reached {offers[0][0]}, and rank {rank} {theirs}. They "
                    "must have the same software and kind of device, and see the same model files. Otherwise "
                    "run on one device."
                )
        return [
            value if rank == self.rank else torch.load(io.BytesIO(content), weights_only=False)
            for rank, (_, content) in enumerate(offers)
        ]

    @property
    def _failure(self) -> str:
        return f"job {self._job}/failure"

    def _stop_job(self, error: BaseException) -> Exception:
        """Tell the other ranks of the error, and return the first that any rank has told of."""
        kind = "input" if isinstance(error, InputError) else "run"
        try:
            first = self._store.compare_set(self._failure, "", f"{kind}:{_message(error, self.rank)}")
        except RuntimeError:
            raise RankLost(f"The launcher ended unexpectedly. {_RESUME}") from None
        kind, _, message = first.decode().partition(":")
        return InputError(message) if kind == "input" else RunError(message)

    def _check(self) -> None:
        if self.closed or self._store.check([self._failure]):
            raise _Stopped

    def _arrivals(self) -> Iterator[int]:
        """Count this rank in, and yield the number that have arrived until all have."""
        key, pause = f"job {self._job}/arrivals", 0.0005
        self._store.add(key, 1)
        while arrived := self._store.add(key, 0) % self.size:
            yield arrived
            time.sleep(pause := min(1.2 * pause, 0.05))

    def _watch(self, rank: int) -> None:
        """Note the rank's death. It waits for a message that is never sent, which fails when that process ends."""
        import torch

        with suppress(RuntimeError):
            self._gloo.recv([torch.empty(1)], rank, 0).wait(timedelta(days=365))
        self._losses.append(f"Rank {rank} ended unexpectedly; the launcher's log may say why")


def _message(error: BaseException, rank: int) -> str:
    if isinstance(error, _Stopped):
        return str(error)
    if isinstance(error, InputError | RunError):
        return f"On rank {rank}: {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"Rank {rank} failed with {type(error).__name__}: {first_line(error)} "
        f"({Path(frame.filename).name}, line {frame.lineno}). Finished stages are kept."
    )


_group: ContextVar[Group | None] = ContextVar("group", default=None)
_all_threads: ContextVar[int] = ContextVar("all_threads")


def size() -> int:
    return group.size if (group := _group.get()) else 1


def rank() -> int:
    return group.rank if (group := _group.get()) else 0


def leading() -> bool:
    """Whether this is rank 0, or the only process."""
    return rank() == 0


def exchange(point: str, value: T) -> list[T]:
    """Wait for every rank to reach `point`, and return the values that they offer, by rank."""
    return group.exchange(point, value) if (group := _group.get()) else [value]


@contextmanager
def _using(group: Group | None, threads: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    tokens = _group.set(group), _all_threads.set(before)
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _group.reset(tokens[0])
        _all_threads.reset(tokens[1])


@contextmanager
def working(group: Group, threads: int) -> Iterator[None]:
    """Share the block's work as one job of the `group`, on this rank's part of the `threads`."""
    with _using(group, threads), group.job():
        yield


def alone() -> AbstractContextManager[None]:
    """Run the block on this rank alone, with all the threads, while the other ranks wait."""
    return _using(None, _all_threads.get()) if _group.get() else nullcontext()
