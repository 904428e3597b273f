"""CPU kernels for a step of one token a row, compiled by numba when they are first used.

torch's own attention would need each row's keys side by side and padded to the longest. This reads them where they lie.
"""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np
import torch
from torch import Tensor

DTYPES = {torch.bfloat16: torch.uint16, torch.float32: torch.uint32}
"""Those that the kernels read, by way of their bits. A bfloat16 is the upper half of a float32."""
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp", "afn"}


@cache
def _attention_kernel(
    group: int, key_width: int, value_width: int, shift: int, threaded: bool
) -> Callable[..., None]:
    """The sizes are constants to the compiler, which then unrolls each product into a few vector operations."""
    jobs = numba.prange if threaded else range  # numba's threads would not survive a fork

    @numba.njit(parallel=threaded, fastmath=_FAST_MATH, error_model="numpy", cache=True)
    def attend(
        queries: np.ndarray, keys: np.ndarray, values: np.ndarray, slots: np.ndarray, output: np.ndarray
    ) -> None:
        rows, kv_heads = queries.shape[:2]
        for job in jobs(kv_heads * rows):  # each thread takes whole heads, and so rows of every length
            head, row = job // rows, job % rows
            query, own_keys, own_values = queries[row, head], keys[head], values[head]
            visible, tokens = np.empty(slots.shape[1], np.uint32), 0
            for slot in slots[row]:
                visible[tokens] = slot
                tokens += slot > 0
            weights = np.empty((group, tokens), np.float32)
            for token in range(tokens):
                slot = visible[token]
                for member in range(group):
                    score = np.float32(0)
                    for i in range(key_width):
                        score += query[member, i] * np.uint32(own_keys[slot, i] << shift).view(np.float32)
                    weights[member, token] = score
            for member in range(group):
                _softmax(weights[member])
            sums = np.zeros((group, value_width), np.float32)
            for token in range(tokens):
                slot = visible[token]
                for member in range(group):
                    weight = weights[member, token]
                    for i in range(value_width):
                        sums[member, i] += weight * np.uint32(own_values[slot, i] << shift).view(np.float32)
            for member in range(group):
                for i in range(value_width):
                    output[row, head, member, i] = sums[member, i]

    return attend


@numba.njit(fastmath=_FAST_MATH, error_model="numpy", cache=True)
def _softmax(scores: np.ndarray) -> None:
    largest, total = scores.max(), np.float32(0)
    for i in range(len(scores)):
        scores[i] = np.exp(scores[i] - largest)
        total += scores[i]
    for i in range(len(scores)):
        scores[i] /= total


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
    output = queries.new_empty(*queries.shape[:3], values.shape[2])
    threaded = torch.get_num_threads() > 1
    if threaded:
        _use_torchs_threads()
    sizes = queries.shape[2], keys.shape[2], values.shape[2]
    kernel = _attention_kernel(*sizes, 32 - 8 * keys.itemsize, threaded)
    bits = DTYPES[keys.dtype]
    kernel(queries.numpy(), keys.view(bits).numpy(), values.view(bits).numpy(), slots.numpy(), output.numpy())
    return output.to(query.dtype).view(rows, heads, 1, -1)
