"""Attention for a batch of prompts. On such short rows, torch's own spends most of its time setting up each head.

The queries that share a head of keys are taken `_LANES` at a time, side by side in vector registers. The scores are
then `keys @ queries`, the output is `values.T @ weights`, and the softmax runs down the columns.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from refusal_bench.benchmark.models.kernels.bits import OPTIONS, Kernel, bits, exp, form_of, rounded, value

_LANES, _ROWS = 32, 4
_HIDDEN = np.float32(-1e30)


@intrinsic
def _multiply_rows(_: Any, a: Any, b: Any, product: Any, first: Any, depth: Any) -> Any:
    """For `_ROWS` rows from `first`: `product[row] = a[row, :depth] @ b[:depth]`, where `b` has `_LANES` columns.

    The sums stay in registers, which the compiler does not arrange for plain loops.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = ir.VectorType(ir.FloatType(), _LANES)
        start, count = arguments[3:]
        rows = [builder.add(start, start.type(row)) for row in range(_ROWS)]

        def address(argument: int, row: Any, column: Any) -> Any:
            kind = signature.args[argument]
            array = context.make_array(kind)(context, builder, arguments[argument])
            return cgutils.get_item_pointer(context, builder, kind, array, [row, column])

        def whole_row(argument: int, row: Any) -> Any:
            return builder.bitcast(address(argument, row, start.type(0)), lanes.as_pointer())

        totals = [cgutils.alloca_once_value(builder, lanes(None)) for _ in rows]
        with cgutils.for_range(builder, count) as loop:
            of_b = builder.load(whole_row(1, loop.index), align=4)
            for row, total in zip(rows, totals, strict=True):
                of_a = builder.load(address(0, row, loop.index))
                spread = builder.insert_element(lanes(None), of_a, ir.IntType(32)(0))
                spread = builder.shuffle_vector(spread, spread, ir.VectorType(ir.IntType(32), _LANES)(None))
                term = builder.fmul(spread, of_b, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for row, total in zip(rows, totals, strict=True):
            builder.store(builder.load(total), whole_row(2, row), align=4)

    return numba.void(a, b, product, numba.intp, numba.intp), build


@numba.njit(**OPTIONS)
def _exponentials(scores: np.ndarray, count: int, largest: np.ndarray, totals: np.ndarray) -> None:
    """Make each column's first `count` scores the softmax's numerators, and `totals` its denominators."""
    for lane in range(len(totals)):
        largest[lane], totals[lane] = _HIDDEN, 1e-30
    for key in range(count):
        for lane in range(len(totals)):
            largest[lane] = max(largest[lane], scores[key, lane])
    for key in range(count):
        for lane in range(len(totals)):
            score = scores[key, lane]
            scores[key, lane] = np.float32(0) if score == _HIDDEN else exp(score - largest[lane])
            totals[lane] += scores[key, lane]


@cache
def _kernel(shift: int, threaded: bool) -> Kernel:
    jobs = numba.prange if threaded else range

    @numba.njit(parallel=threaded, **OPTIONS)
    def attend(
        query: np.ndarray,
        keys: np.ndarray,
        values: np.ndarray,
        mask: np.ndarray,
        scale: np.float32,
        output: np.ndarray,
    ) -> None:
        rows, tokens, heads, width = query.shape
        kv_heads, length, value_width = values.shape[1:]
        group = heads // kv_heads
        for job in jobs(kv_heads * rows):  # each thread takes whole heads, and so rows of every length
            head, row = job // rows, job % rows
            k = np.empty((length + _ROWS, width), np.float32)
            v = np.empty((length, value_width + _ROWS), np.float32)
            for key in range(length):
                for i in range(width):
                    k[key, i] = value(keys[row, head, key, i], shift) * scale
                for i in range(value_width):
                    v[key, i] = value(values[row, head, key, i], shift)
            q, scores = np.empty((width, _LANES), np.float32), np.empty((length + _ROWS, _LANES), np.float32)
            sums = np.empty((value_width + _ROWS, _LANES), np.float32)
            largest, totals = np.empty(_LANES, np.float32), np.empty(_LANES, np.float32)
            for first in range(0, tokens * group, _LANES):
                used, seen = min(_LANES, tokens * group - first), 0
                for lane in range(_LANES):  # spare lanes repeat the last query
                    token, member = divmod(first + min(lane, used - 1), group)
                    for i in range(width):
                        q[i, lane] = value(query[row, token, head * group + member, i], shift)
                for token in range(first // group, (first + used - 1) // group + 1):
                    for key in range(length):
                        seen = max(seen, (key + 1) * mask[row, token, key])
                for key in range(0, seen, _ROWS):
                    _multiply_rows(k, q, scores, key, width)  # type: ignore[call-arg]
                for token in range(first // group, (first + used - 1) // group + 1):
                    for key in range(seen):
                        if not mask[row, token, key]:
                            for lane in range(
                                max(token * group - first, 0), min((token + 1) * group - first, used)
                            ):
                                scores[key, lane] = _HIDDEN
                _exponentials(scores, seen, largest, totals)
                for i in range(0, value_width, _ROWS):
                    _multiply_rows(v.T, scores, sums, i, seen)  # type: ignore[call-arg]
                for lane in range(used):
                    token, member = divmod(first + lane, group)
                    share = np.float32(1) / totals[lane]
                    for i in range(value_width):
                        output[row, token, head * group + member, i] = rounded(sums[i, lane] * share, shift)

    return attend


def attend_prompts(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """As torch's `scaled_dot_product_attention` with grouped heads and a `mask` of `[rows, 1, tokens, keys]`."""
    query = query.transpose(1, 2)
    output = query.new_empty(*query.shape[:3], values.shape[3])
    visible = mask[:, 0].expand(len(query), -1, -1).contiguous().numpy()
    inputs = (bits(x.contiguous()) for x in (query, keys, values))
    _kernel(*form_of(query))(*inputs, visible, np.float32(scale), bits(output))
    return output.transpose(1, 2)
