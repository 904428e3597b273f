"""CPU kernels for a step of one token a row, compiled by numba when they are first used.

torch's own attention would need each row's keys side by side and padded to the longest. This reads them where they lie.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

DTYPES = {torch.bfloat16: torch.uint16, torch.float32: torch.uint32}
"""Those that the kernels read, by way of their bits. A bfloat16 is the upper half of a float32."""
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    "cache": True,
}
_AT_ONCE = 4
"""The tokens whose values are added in one sweep over the sums."""


@numba.njit(inline="always", **_OPTIONS)
def _exp(x: np.float32) -> np.float32:
    """`e^x` for `x ≤ 0`, as `2^n · e^r` with a series for `e^r`. Unlike the C library's, it runs on whole vectors."""
    f = np.float32
    x = max(x, f(-87))
    n = np.floor(x * f(1 / math.log(2)) + f(0.5))
    r = x - n * f(math.log(2))
    series = f(1) + r * (
        f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * (f(1 / 24) + r * (f(1 / 120) + r * f(1 / 720)))))
    )
    return series * np.int32((np.int32(n) + 127) << 23).view(np.float32)


@numba.njit(**_OPTIONS)
def _softmax(scores: np.ndarray) -> None:
    largest, total = scores[0], np.float32(0)
    for score in scores:
        largest = max(largest, score)
    for i in range(len(scores)):
        scores[i] = _exp(scores[i] - largest)
        total += scores[i]
    for i in range(len(scores)):
        scores[i] /= total


@cache
def _attention_kernel(
    group: int, key_width: int, value_width: int, shift: int, threaded: bool
) -> Callable[..., None]:
    """The sizes are constants to the compiler, which then unrolls each product into a few vector operations."""
    jobs = numba.prange if threaded else range  # numba's threads would not survive a fork

    @numba.njit(parallel=threaded, **_OPTIONS)
    def attend(
        queries: np.ndarray, keys: np.ndarray, values: np.ndarray, slots: np.ndarray, output: np.ndarray
    ) -> None:
        rows, kv_heads = queries.shape[:2]
        for job in jobs(kv_heads * rows):  # each thread takes whole heads, and so rows of every length
            head, row = job // rows, job % rows
            query, own_keys, own_values, sums = (
                queries[row, head],
                keys[head],
                values[head],
                output[row, head],
            )
            visible, tokens = np.zeros(slots.shape[1] + _AT_ONCE, np.uint32), 0
            for slot in slots[row]:
                visible[tokens] = slot
                tokens += slot > 0
            weights = np.zeros((group, tokens + _AT_ONCE), np.float32)
            for token in range(tokens):
                slot = visible[token]
                for member in range(group):
                    score = np.float32(0)
                    for i in range(key_width):
                        score += query[member, i] * np.uint32(own_keys[slot, i] << shift).view(np.float32)
                    weights[member, token] = score
            for member in range(group):
                _softmax(weights[member, :tokens])
            for token in range(0, tokens, _AT_ONCE):
                a, b, c, d = visible[token], visible[token + 1], visible[token + 2], visible[token + 3]
                for member in range(group):
                    share = weights[member]
                    of_a, of_b, of_c, of_d = (
                        share[token],
                        share[token + 1],
                        share[token + 2],
                        share[token + 3],
                    )
                    for i in range(value_width):
                        sums[member, i] += (
                            of_a * np.uint32(own_values[a, i] << shift).view(np.float32)
                            + of_b * np.uint32(own_values[b, i] << shift).view(np.float32)
                            + of_c * np.uint32(own_values[c, i] << shift).view(np.float32)
                            + of_d * np.uint32(own_values[d, i] << shift).view(np.float32)
                        )

    return attend


def _use_torchs_threads() -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:  # the two share OpenMP, and numba sets it as it starts
        torch.set_num_threads(threads)


def attend_in_place(query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, scale: float) -> Tensor:
    """Return attention's output, `[rows, heads, 1, width]`, for a `query` of that shape.

    `keys` and `values` are `[kv_heads, slots, width]`. Each row attends to its `slots`, of which 0 is none.
    """
    rows, heads, _, _ = query.shape
    queries = (query.float() * scale).reshape(rows, len(keys), -1, keys.shape[2]).contiguous()
    output = queries.new_zeros(*queries.shape[:3], values.shape[2])
    threaded = torch.get_num_threads() > 1
    if threaded:
        _use_torchs_threads()
    sizes = queries.shape[2], keys.shape[2], values.shape[2]
    kernel = _attention_kernel(*sizes, 32 - 8 * keys.itemsize, threaded)
    bits = DTYPES[keys.dtype]
    kernel(queries.numpy(), keys.view(bits).numpy(), values.view(bits).numpy(), slots.numpy(), output.numpy())
    return output.to(query.dtype).view(rows, heads, 1, -1)
