"""Timing work in a process of its own, so that its peak memory is its own.

A child inherits its parent's peak, so nothing here imports torch.
"""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from refusal_bench.experiments.runs.process import prepare_process
from tools.speed.workload import SIDES, STUDY

_REPEATS, _LONG_SECONDS = 3, 10
"""A side that takes longer is timed once."""
_DEFAULT_BATCH, _RECIPE_BATCH = 128, 4
"""The attribution recipe takes about 1 GB a prompt."""


@dataclass(frozen=True)
class Timing:
    times: tuple[float, ...]
    peak_gb: float
    batch_size: int | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    def __str__(self) -> str:
        if len(self.times) == 1:
            return f"{self.seconds:.3g}"
        return f"{self.seconds:.3g} ({min(self.times):.3g}–{max(self.times):.3g})"


def gigabytes(usage: resource.struct_rusage | None = None) -> float:
    """Return the peak memory of a child that ended with that `usage`, or of this process."""
    peak = (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _call(name: str, *arguments: Any) -> Any:
    prepare_process()
    return resolve_name(name)(*arguments)


def in_new_process(name: str, *arguments: Any) -> Any:
    """Call the function of that dotted name in a new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call, name, *arguments).result()


def climb(measure: Callable[[int], float], size: int) -> dict[int, float]:
    """Return seconds by batch size, halving from `size` while that is faster."""
    timings = {size: measure(size)}
    while size > 1:
        timings[size // 2] = measure(size // 2)
        if timings[size // 2] >= timings[size]:
            break
        size //= 2
    return timings


def best_timing(name: str, load: Any) -> Timing:
    """Time our side at the default batch size, or a baseline at its best.

    Each timing loads afresh, so that none finds what an earlier one kept. A baseline's batches share nothing, so it is
    timed on one of them, and that is scaled to all the prompts.
    """
    side = resolve_name((SIDES | STUDY)[name])
    if name in STUDY:  # its conditions are too small for the batch size to matter
        return Timing((seconds_of(side(load, _DEFAULT_BATCH)),), gigabytes(), _DEFAULT_BATCH)
    count = load.sizes.attribution_prompts if name.startswith("attribut") else load.sizes.prompts
    is_ours = ".ours." in SIDES[name]
    # The first call in a process loads kernels, which would count against the first size that is tried.
    side(replace(load.first(2), sizes=replace(load.sizes, new_tokens=2)), 2)()

    def measure(size: int) -> float:
        if is_ours:
            return seconds_of(side(load, size))
        return seconds_of(side(load.first(size), size)) * count / size

    if is_ours:
        tried = {_DEFAULT_BATCH: measure(_DEFAULT_BATCH)}
    else:
        tried = climb(measure, _RECIPE_BATCH if name == "attribution_recipe" else count)
    size = min(tried, key=tried.__getitem__)
    further = [measure(size) for _ in range(_REPEATS - 1) if tried[size] < _LONG_SECONDS]
    timing = Timing((tried[size], *further), gigabytes(), size)
    sys.stderr.write(f"{name}, batches of {size}: {timing} s\n")
    return timing


def places(folder: Path) -> dict[str, str]:
    """Return the variables that put the stage cache and the store in `folder`."""
    return {
        "REFUSAL_BENCH_CACHE": str(folder / "cache"),
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
    }


def command(folder: Path, *arguments: Any, program: Sequence[str] = ("-m", "refusal_bench")) -> Timing:
    """Time `refusal-bench`, with its stage cache and its store in `folder`."""
    line, start = [sys.executable, *program, *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(line, env=os.environ | places(folder), stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed, so no figure is given.")
    return Timing((time.perf_counter() - start,), gigabytes(usage))
