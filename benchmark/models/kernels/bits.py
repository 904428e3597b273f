"""What the kernels share. They take tensors by their bits, since numba has no bfloat16, and compute in float32."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

Kernel = Callable[..., None]
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    "cache": True,
}
_BITS = {torch.bfloat16: torch.uint16, torch.float32: torch.uint32}


def suits_kernels(x: Tensor) -> bool:
    """Kernels have no gradient."""
    return x.is_cpu and x.dtype in _BITS and not x.requires_grad


def bits(x: Tensor) -> np.ndarray:
    return x.view(_BITS[x.dtype]).numpy()


@cache
def _use_threads(threads: int) -> None:
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    torch.set_num_threads(threads)  # the two share OpenMP, and numba sets it as it starts


def form_of(x: Tensor) -> tuple[int, bool]:
    """Return the `shift` that makes a float32 of its bits, and whether a kernel should be `threaded`.

    A process with one thread must start none, as numba's would not survive a fork.
    """
    threads = torch.get_num_threads()
    if threads > 1:
        _use_threads(threads)
    return 32 - 8 * x.itemsize, threads > 1


@numba.njit(inline="always", **OPTIONS)
def value(stored: Any, shift: int) -> Any:
    return np.uint32(stored << shift).view(np.float32)


@numba.njit(inline="always", **OPTIONS)
def rounded(number: Any, shift: int) -> Any:
    """Return the bits of the nearest number that can be stored. A tie goes to the even one."""
    whole = np.float32(number).view(np.uint32)
    return np.uint32(whole + 0x7FFF + ((whole >> 16) & 1)) >> 16 if shift else whole


@numba.njit(inline="always", **OPTIONS)
def exp(x: np.float32) -> np.float32:
    """`e^x` as `2^n · e^r`, with a series for `e^r`. Unlike the C library's, it runs on whole vectors.

    `x` is held between bounds that keep products of the result clear of subnormal numbers, which are slow.
    """
    f = np.float32
    x = min(max(x, f(-60)), f(60))
    n = np.floor(x * f(1 / math.log(2)) + f(0.5))
    r = x - n * f(math.log(2))
    series = f(1) + r * (
        f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * (f(1 / 24) + r * (f(1 / 120) + r * f(1 / 720)))))
    )
    return series * np.int32((np.int32(n) + 127) << 23).view(np.float32)
