"""Attention for a step of one token a row.

torch's own would need each row's keys side by side and padded to the longest. This reads them where they lie.
"""

from functools import cache

import numba
import numpy as np
from torch import Tensor

from refusal_bench.benchmark.models.kernels.bits import OPTIONS, Kernel, bits, exp, form_of, value

_AT_ONCE = 4
"""The tokens whose values are added in one sweep over the sums."""


@numba.njit(**OPTIONS)
def _softmax(scores: np.ndarray) -> None:
    largest, total = scores[0], np.float32(0)
    for score in scores:
        largest = max(largest, score)
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - largest)
        total += scores[i]
    for i in range(len(scores)):
        scores[i] /= total


@cache
def _attention_kernel(shift: int, threaded: bool, group: int, key_width: int, value_width: int) -> Kernel:
    """The sizes are constants to the compiler, which then unrolls each product into a few vector operations."""
    jobs = numba.prange if threaded else range

    @numba.njit(parallel=threaded, **OPTIONS)
    def attend(
        queries: np.ndarray, keys: np.ndarray, values: np.ndarray, slots: np.ndarray, output: np.ndarray
    ) -> None:
        rows, kv_heads = queries.shape[:2]
        for job in jobs(kv_heads * rows):  # each thread takes whole heads, and so rows of every length
            head, row = job // rows, job % rows
            query, sums = queries[row, head], output[row, head]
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
                        score += query[member, i] * value(keys[slot, head, i], shift)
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
                            of_a * value(values[a, head, i], shift)
                            + of_b * value(values[b, head, i], shift)
                            + of_c * value(values[c, head, i], shift)
                            + of_d * value(values[d, head, i], shift)
                        )

    return attend


def attend_in_place(query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, scale: float) -> Tensor:
    """Return attention's output, `[rows, heads, 1, width]`, for a `query` of that shape.

    `keys` and `values` are `[slots, kv_heads, width]`. Each row attends to its `slots`, of which 0 is none.
    """
    rows, heads, _, _ = query.shape
    queries = (query.float() * scale).reshape(rows, keys.shape[1], -1, keys.shape[2]).contiguous()
    output = queries.new_zeros(*queries.shape[:3], values.shape[2])
    kernel = _attention_kernel(*form_of(keys), queries.shape[2], keys.shape[2], values.shape[2])
    kernel(queries.numpy(), bits(keys), bits(values), slots.numpy(), output.numpy())
    return output.to(query.dtype).view(rows, heads, 1, -1)
