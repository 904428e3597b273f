"""Running the command in other processes, forked from one that has done the slow imports."""

import multiprocessing
import os
import pickle
import resource
import signal
import socket
import sys
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from refusal_bench.benchmark.devices.ranks import Group, working
from refusal_bench.experiments.suites.declaration import declared

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # as the command does before it imports torch
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "refusal_bench.experiments.prepare",
        "refusal_bench.experiments.runs.runner",
        "mlflow.store.tracking.sqlalchemy_store",
        "sae_lens",
        "seaborn",
        "transformers.models.llama.modeling_llama",
    ]
)
_PATIENCE = 600
SMALL = [
    *("--set", "data={discovery_size: 25, validation_size: 5, test_size: 7}"),
    *("--set", "model.batch_size=32"),
    *("--set", "sae.train={steps: 30, max_sequences: 61}"),
    *("--set", "steering={methods: [cossim_ap], sweep_k: []}"),
]
TUNED = [*SMALL, "--set", "tune={enabled: true, epochs: 1, batch_size: 100, learning_rate: 1e-5}"]
OFFLINE = ["judge.refusal.kind=rules", "data.max_similarity=1", "test_new_tokens=12"]
EVERYTHING = (f"experiments={[name for name, study in declared().items() if not study.always]}", *OFFLINE)


@dataclass(frozen=True)
class Ended:
    status: int
    out: str
    err: str
    moments: list[str]


def _watch(log, moment, action):
    """Name each step of a stage, each entry's completion and each write to the store. Act at `moment`."""
    from refusal_bench.benchmark import progress
    from refusal_bench.experiments import cache
    from refusal_bench.experiments.core.replies import ReplyStore
    from refusal_bench.tracking.writer import RunWriter

    building, seen = ["none"], Counter()

    def reach(what):
        nonlocal moment
        seen[name := f"{building[-1]} {what}"] += 1
        log.write(f"{name} {seen[name]}\n")
        if moment in (f"{name} {seen[name]}", f"{building[-1].partition('/')[0]} {what}"):
            moment = None
            action()

    def folder(self, stage, inputs, write, *prepare, original=cache.Cache.folder):
        building.append(stage if stage == "digest" else f"{stage}/{cache.digest(inputs)}")
        try:
            return original(self, stage, inputs, lambda path: (write(path), reach("written")), *prepare)
        finally:
            building.pop()

    def serve(self, orders, original=ReplyStore._serve):
        building.append(f"replies/{cache.digest([order.keys for order in orders])}")
        try:
            original(self, orders)
        finally:
            building.pop()

    def store(*arguments, original=RunWriter._log, **options):
        reach("logging")
        original(*arguments, **options)

    cache.Cache.folder, ReplyStore._serve, RunWriter._log = folder, serve, store
    return progress.checking(lambda: reach("step"))


def _main(home, name, arguments, variables, moment, fault, room):
    if room:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    os.chdir(home)
    os.environ.update({"REFUSAL_BENCH_CACHE": str(home / "cache"), **variables})
    for stream, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(home / f"{name}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["refusal-bench", *arguments]

    import torch

    from refusal_bench.experiments.commands import cli

    def act():
        if isinstance(fault, Exception):
            raise fault
        signal.raise_signal(fault)

    torch.set_num_threads(1)
    with (home / f"{name}.moments").open("w", buffering=1) as log, _watch(log, moment, act):
        cli.main()


def _take_part(work, rank, size, folder):
    from torch.distributed import FileStore

    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    group, outcome = Group(FileStore(str(folder / "store")), rank, size), None
    try:
        outcome = work(group)
    except Exception as error:
        outcome = error
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))
    while rank and not group.closed:
        time.sleep(0.01)
    group.close()


def in_group(work, size=3, start="fork"):
    """What `work(group)` gives or raises on each rank. Forks of this very process need no imports."""
    with TemporaryDirectory() as name:
        calls = [(work, rank, size, Path(name)) for rank in range(size)]
        statuses = side_by_side(_take_part, calls, multiprocessing.get_context(start))
        return [status or pickle.loads(Path(name, str(n)).read_bytes()) for n, status in enumerate(statuses)]


def _one_job(work, group):
    with working(group, 1):
        return work(group.rank)


def together(work, size=3, start="fork"):
    """What `work(rank)` gives on each rank, in one job. Rank 0's error is raised."""
    outcomes = in_group(partial(_one_job, work), size, start)
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes


def side_by_side(target, calls, context=_CONTEXT) -> list[int]:
    """Call `target` with each tuple of arguments, in a process of its own, and give their exit statuses."""
    started = [context.Process(target=target, args=arguments) for arguments in calls]
    for process in started:
        process.start()
    try:
        for process in started:
            process.join(_PATIENCE)
            assert process.exitcode is not None, "a process did not end"
    finally:
        for process in started:
            process.kill()
    return [process.exitcode for process in started]


def run(
    home: Path, arguments, *, ranks=1, moment=None, fault=signal.SIGKILL, victim=0, room=None
) -> list[Ended]:
    """Run as the tasks of one srun step. The `victim` gets the `fault`, a signal or an error, at the `moment`.

    No file can grow beyond `room` bytes.
    """
    home.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    step = {"STEP_NUM_TASKS": ranks, "STEP_NODELIST": "127.0.0.1", "JOB_ID": 1}
    calls = []
    for rank in range(ranks):
        task = {**step, "PROCID": rank, "LOCALID": rank}
        variables = {
            "MASTER_PORT": str(port),
            **{f"SLURM_{name}": str(value) for name, value in task.items()},
        }
        calls.append(
            (home, f"rank{rank}", arguments, variables, moment if rank == victim else None, fault, room)
        )
    statuses = side_by_side(_main, calls)

    def text(rank, suffix):
        return (home / f"rank{rank}.{suffix}").read_text()

    return [
        Ended(status, text(rank, "out"), text(rank, "err"), text(rank, "moments").splitlines())
        for rank, status in enumerate(statuses)
    ]


def runs(home: Path):
    from refusal_bench.tracking.store import Store

    return Store(f"sqlite:///{home / 'mlflow.db'}").runs()


def assert_same(run, expected):
    """The same weights, figures and per-prompt rows, to the last bit."""
    assert run.status == expected.status == "FINISHED"
    assert run.digests == expected.digests
    for result, wanted in zip(run.results, expected.results, strict=True):
        assert repr(result.measurements) == repr(wanted.measurements), (result.experiment, result.method)
    tables = [name for name in expected.artifacts if name.endswith(".parquet")]
    assert tables
    for name in tables:
        pd.testing.assert_frame_equal(run.artifacts[name], expected.artifacts[name], check_exact=True)
