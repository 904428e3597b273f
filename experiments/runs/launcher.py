"""A run on several devices. Rank 0 is the ordinary command, which plans, logs and prints.

Every other rank is a *follower*: it is sent one plan at a time, collects its evidence alongside, and keeps nothing.
`--devices` starts the followers with torch's elastic launcher, which runs this module with rank 0's process id.
"""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.devices.ranks import Group, RankLost
from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.experiments.cache import Cache, digest
from refusal_bench.experiments.core.experiment import Evidence
from refusal_bench.experiments.preflight.planning import baseline_plan
from refusal_bench.experiments.runs import placement
from refusal_bench.experiments.runs.collecting import collect_evidence
from refusal_bench.experiments.runs.judge_trials import Trials
from refusal_bench.experiments.runs.placement import Place, meet
from refusal_bench.experiments.runs.runner import run_plan
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.tracking.records import Run
from refusal_bench.tracking.store import Store
from refusal_bench.tracking.writer import RunWriter


class Launcher(ExitStack):
    """Runs plans on rank 0, sharing the work with any followers. They end when its `with` block does."""

    def __init__(self) -> None:
        super().__init__()
        self._group: Group | None = None
        self._trials = Trials()
        self._baselines: dict[str, Run] = {}

    def join(self, place: Place) -> None:
        """Meet the ranks of torchrun or srun. Call it before anything can fail, or they would be left waiting."""
        self._place, self._threads, self._group = place, placement.thread_share(place), meet(place)
        self.callback(self._group.close)

    def prepare(self, plans: Sequence[Plan], devices: int) -> None:
        """Check that the plans can run on several devices, and start the followers unless torchrun or srun did."""
        self._trials = Trials(plan.suite for plan in plans)
        if not plans or (devices == 1 and not self._group):
            return
        if self._group and devices not in (1, self._place.size, self._place.local_size):
            raise InputError(
                f"--devices is {devices}, but the launcher started {self._place.size} processes. Leave it out."
            )
        self._device = placement.common_device(plans)
        if not self._group:
            placement.check_count(self._device, devices)
            try:
                self._start(devices)
            except OSError as error:
                raise RunError(
                    f"Cannot start {devices} processes: {error.strerror}. Lower --devices."
                ) from error
        placement.take_device(self._device, self._place)

    def _baseline(self, plan: Plan, store: Store, cache: Cache) -> Run | None:
        """Run the model that the plan's gates name, once for all the plans that measure alike."""
        if not (reference := baseline_plan(plan)):
            return None
        if (key := digest(reference.settings)) not in self._baselines:
            self._baselines[key] = self.run(reference, store, cache)
        return self._baselines[key]

    def run(self, plan: Plan, store: Store, cache: Cache, baseline: Run | None = None) -> Run:
        """Run the plan, after any baseline model and the judges' trials, and return the stored run."""
        baseline = baseline or self._baseline(plan, store, cache)
        self._trials.before(plan.suite)
        return run_plan(plan, store, cache, baseline, partial(self._collect, plan, cache))

    def _collect(self, plan: Plan, cache: Cache, writer: RunWriter) -> dict[str, Evidence]:
        if not self._group:
            return collect_evidence(plan, cache, writer)
        with ranks.working(self._group, self._threads):
            ranks.exchange("the start", (plan, cache.root, self._device))
            return collect_evidence(plan, cache, writer)

    def _start(self, size: int) -> None:
        """Start the followers, each in a new session, so that Ctrl-C reaches only rank 0."""
        import torch
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes

        logging.getLogger(start_processes.__module__).setLevel(logging.CRITICAL)
        server = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._place = Place(0, size, 0, size, *server.getsockname())
        self._threads = max(1, min(torch.get_num_threads(), os.cpu_count() or 1) // size)
        # With -P and this process's path, a follower imports nothing from the working folder that it would not.
        arguments = "-P", "-m", __name__, os.getpid()
        common = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": str(self._threads)}
        envs = {rank - 1: common | placement.local_variables(self._place, rank) for rank in range(1, size)}
        logs = DefaultLogsSpecs(self.enter_context(TemporaryDirectory(prefix="refusal-bench-")), Std.ALL)
        with ThreadPoolExecutor() as thread:  # on the main thread, torch would replace our signal handlers
            self._followers = thread.submit(
                start_processes, "follower", sys.executable, dict.fromkeys(envs, arguments), envs, logs
            ).result()
        self.callback(self._stop)
        self._group = meet(self._place, server.detach(), self._death)

    def _stop(self) -> None:
        self._followers.close(signal.SIGKILL)
        if self._group:
            self._group.close()

    def _death(self) -> str | None:
        """Return how a follower died, or None if none has."""
        if not ((result := self._followers.wait(0)) and result.failures):
            return None
        # At the first failure, torch ends the other followers with SIGTERM.
        failure = min(result.failures.values(), key=lambda failed: failed.exitcode == -signal.SIGTERM)
        rank, status = failure.local_rank + 1, failure.exitcode
        if status == -signal.SIGKILL:
            return f"Rank {rank} was killed by SIGKILL, as happens when memory runs out"
        ending = f"was killed by {failure.signal_name()}" if status < 0 else f"exited with status {status}"
        log = Path(result.stderrs[failure.local_rank]).read_text(errors="replace")
        last = log.strip().rpartition("\n")[2][:300]
        return f"Rank {rank} {ending}" + (f" ({last})" if last else "")


def free_memory() -> None:
    """Free the weights of a failed run, which the cycles in its traceback hold until they are collected."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def follow(place: Place) -> int:
    """Work until rank 0 ends, and return the exit status. Errors in the work are for rank 0 to report."""
    import torch

    logging.disable()
    warnings.simplefilter("ignore")
    group = meet(place)
    try:
        while not group.closed:
            with ranks.working(group, placement.thread_share(place)):
                nothing: Any = None
                plan, cache_root, device = ranks.exchange("the start", nothing)[0]
                placement.take_device(device, place)
                free_memory()
                collect_evidence(plan, Cache(cache_root))
    except (RankLost, torch.distributed.DistError):  # the store has gone
        if place.rank > 1:
            return 1
        raise RunError(
            "Rank 0 ended unexpectedly. Run the command again; finished stages are kept."
        ) from None
    return 0


def _end_with(parent: int) -> None:
    """Exit once the parent has died, which torch's launcher cannot arrange after a SIGKILL."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=[int(sys.argv[1])], daemon=True).start()
    os._exit(follow(placement.torchrun_place()))
