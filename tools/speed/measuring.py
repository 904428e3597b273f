"""Timing work in a process of its own, so that its peak memory is its own.

A child inherits its parent's peak, so nothing here imports torch.
"""

import os
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from refusal_bench.experiments.runs.process import prepare_process

_REPEATS, _LONG = 3, (30, 120)
"""A side is timed once less for each of `_LONG` that its seconds pass."""


@dataclass(frozen=True)
class Timing:
    times: tuple[float, ...]
    peak_gb: float
    output: Any = field(repr=False)

    @property
    def seconds(self):
        return statistics.median(self.times)

    def __str__(self):
        if len(self.times) == 1:
            return f"{self.seconds:.3g}"
        return f"{self.seconds:.3g} {min(self.times):.3g}–{max(self.times):.3g}"


def gigabytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _call(name, *arguments):
    prepare_process()
    return resolve_name(name)(*arguments)


def in_new_process(name, *arguments):
    """Call the function of that dotted name in a new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call, name, *arguments).result()


def _once(side, load, batch_size):
    """Each timing loads afresh, so that none finds what an earlier one has kept."""
    work = resolve_name(side)(load, batch_size)
    start = time.perf_counter()
    output = work()
    return time.perf_counter() - start, output


def timed(side, load, batch_size, repeats=1):
    times, outputs = zip(*(_once(side, load, batch_size) for _ in range(repeats)), strict=True)
    return Timing(times, gigabytes(resource.getrusage(resource.RUSAGE_SELF)), outputs[0])


def repeated(first, measure):
    """`first`, with further timings from `measure(repeats)`."""
    further = _REPEATS - 1 - sum(first.seconds > most for most in _LONG)
    return replace(first, times=first.times + measure(further).times) if further else first


def command(folder, *arguments):
    """Time `refusal-bench`, with its stage cache and its store in `folder`."""
    places = {
        "REFUSAL_BENCH_CACHE": str(folder / "cache"),
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
    }
    line, start = [Path(sys.executable).with_name("refusal-bench"), *arguments], time.perf_counter()
    with subprocess.Popen(line, env=os.environ | places) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed, so no figure is given.")
    return Timing((time.perf_counter() - start,), gigabytes(usage), None)


def climb(measure, size):
    """Timings by batch size: halving from `size` while that is faster."""
    timings = {size: measure(size)}
    while size > 1:
        timings[size // 2] = measure(size // 2)
        if timings[size // 2].seconds >= timings[size].seconds:
            break
        size //= 2
    return timings
