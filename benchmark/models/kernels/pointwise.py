"""The work between a layer's products: its norms, and the rotation of its queries and keys."""

import math
from functools import cache

import numba
import numpy as np
from torch import Tensor

from refusal_bench.benchmark.models.kernels.bits import OPTIONS, Kernel, bits, form_of, rounded, value


@cache
def _norm_kernel(shift: int, threaded: bool) -> Kernel:
    jobs = numba.prange if threaded else range

    @numba.njit(parallel=threaded, **OPTIONS)
    def normalise(x: np.ndarray, weight: np.ndarray, epsilon: float, output: np.ndarray) -> None:
        rows, width = x.shape
        for row in jobs(rows):
            squares = np.float32(0)
            for i in range(width):
                squares += value(x[row, i], shift) * value(x[row, i], shift)
            scale = np.float32(1 / math.sqrt(squares / width + epsilon))
            for i in range(width):
                output[row, i] = rounded(value(x[row, i], shift) * scale * value(weight[i], shift), shift)

    return normalise


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    rows = bits(x.contiguous()).reshape(-1, len(weight))
    output = x.new_empty(x.shape)
    _norm_kernel(*form_of(x))(rows, bits(weight), epsilon, bits(output).reshape(rows.shape))
    return output


@cache
def _rotation_kernel(shift: int, threaded: bool, half: int) -> Kernel:
    jobs = numba.prange if threaded else range

    @numba.njit(parallel=threaded, **OPTIONS)
    def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, output: np.ndarray) -> None:
        for token in jobs(len(x)):
            for head in range(x.shape[1]):
                for i in range(half):
                    straight = value(x[token, head, i], shift) * value(cos[token, i], shift)
                    across = value(x[token, head, half + i], shift) * value(sin[token, i], shift)
                    output[token, head, i] = rounded(straight - across, shift)
                for i in range(half):
                    straight = value(x[token, head, half + i], shift) * value(cos[token, half + i], shift)
                    across = value(x[token, head, i], shift) * value(sin[token, half + i], shift)
                    output[token, head, half + i] = rounded(straight + across, shift)

    return rotate


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each head's two halves. `x` is `[rows, heads, tokens, width]`, and the others `[rows, tokens, width]`."""
    rows, heads, tokens, width = x.shape
    given = bits(x.transpose(1, 2).contiguous()).reshape(-1, heads, width)
    angles = (bits(part.contiguous()).reshape(-1, width) for part in (cos, sin))
    output = x.new_empty(rows, tokens, heads, width)
    _rotation_kernel(*form_of(x), width // 2)(given, *angles, bits(output).reshape(given.shape))
    return output.transpose(1, 2)
