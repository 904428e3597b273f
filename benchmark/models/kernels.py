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
def _attention_kernel(key_width: int, value_width: int, shift: int) -> Callable[..., None]:
    """The sizes are constants to the compiler, which then unrolls each product into a few vector operations."""

    @numba.njit(parallel=True, fastmath=_FAST_MATH, cache=True)
    def attend(
        queries: np.ndarray, keys: np.ndarray, values: np.ndarray, slots: np.ndarray, output: np.ndarray
    ) -> None:
        rows, kv_heads, group, _ = queries.shape
        for job in numba.prange(kv_heads * rows):  # each thread takes whole heads, and so rows of every length
            head, row = job // rows, job % rows
            visible = slots[row][slots[row] > 0]
            weights = np.empty((group, len(visible)), np.float32)
            for token, slot in enumerate(visible):
                for member in range(group):
                    score = np.float32(0)
                    for i in range(key_width):
                        key = np.uint32(keys[head, slot, i] << shift).view(np.float32)
                        score += queries[row, head, member, i] * key
                    weights[member, token] = score
            for member in range(group):
                largest, total = weights[member].max(), np.float32(0)
                sums = np.zeros(value_width, np.float32)
                for token, slot in enumerate(visible):
                    weight = np.exp(weights[member, token] - largest)
                    total += weight
                    for i in range(value_width):
                        sums[i] += weight * np.uint32(values[head, slot, i] << shift).view(np.float32)
                for i in range(value_width):
                    output[row, head, member, i] = sums[i] / total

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
    output = queries.new_empty(*queries.shape[:3], values.shape[2])
    kernel = _attention_kernel(keys.shape[2], values.shape[2], 32 - 8 * keys.itemsize)
    bits = DTYPES[keys.dtype]
    _use_torchs_threads()
    kernel(queries.numpy(), keys.view(bits).numpy(), values.view(bits).numpy(), slots.numpy(), output.numpy())
    return output.to(query.dtype).view(rows, heads, 1, -1)
