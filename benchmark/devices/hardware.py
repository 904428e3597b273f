"""What this machine offers: its device, precision, memory and speed. Importing this does not load torch.

`python -m` with a device and a dtype prints a `Speed` as JSON.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from refusal_bench.benchmark.errors import InputError

_LOG = logging.getLogger(__name__)
_NVIDIA_FILES = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*")
UNUSABLE_GPU = (
    "This machine has an NVIDIA GPU that torch cannot use: this build of torch has no CUDA, or needs a newer driver. "
    "Install the build for your driver from https://pytorch.org/get-started, or set model.device=cpu."
)

TOKENS_PER_ROW = 96
"""Rows longer than this make a batch smaller, so that its memory stays about level."""
_MEMORY_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller, in versions 2 and 1 of Linux's control groups."""


@dataclass(frozen=True)
class Hardware:
    """`device_map` and `max_memory` say where weights lie. That changes no result, so no cache key has them."""

    device: str
    dtype: str
    device_map: str | None = field(default=None, compare=False)
    max_memory: Mapping[str, str] = field(default_factory=dict, compare=False)


def row_bytes(layers: int, d_model: int, vocabulary: int, weight_bytes: int) -> int:
    """About what one row of a batch takes: every layer's state, one layer's MLP, and copies of the next logits."""
    return TOKENS_PER_ROW * (layers + 16) * d_model * weight_bytes + 12 * vocabulary


def reply_slots(rows: int) -> int:
    """The tokens that a batch of that many replies holds: `TOKENS_PER_ROW` for each prompt and for each reply."""
    return 2 * TOKENS_PER_ROW * rows


def main_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or the fewer that a container or a batch job allows this process."""
    limits = [psutil.virtual_memory().total]
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _MEMORY_LIMITS:
            continue
        group = Path(path[1:])
        for folder in (group, *group.parents):
            file = root / "sys/fs/cgroup" / controller / folder / _MEMORY_LIMITS[controller]
            with suppress(OSError, ValueError):
                limits.append(int(file.read_text()))
    return min(limits)


def is_packed(device: str, weight_bytes: int, memory: int) -> bool:
    """Whether the fast route keeps a second copy of the weights, in the layout that a CPU multiplies fastest."""
    return device == "cpu" and weight_bytes <= memory / 5


def batch_rows(device: str, spare_bytes: int, row: int) -> int:
    """The power of two that fills up to a quarter of the memory beside the weights. A CPU gains little past 128."""
    most = 512 if device == "cuda" else 128
    return min(most, 2 ** max(3, (max(0, spare_bytes) // 4 // row).bit_length() - 1))


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """Whether the system shows this process such a GPU, whatever torch makes of it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(any(root.glob(pattern)) for pattern in _NVIDIA_FILES)


@cache
def _warn_once(text: str) -> None:
    _LOG.warning(text)


def choose_hardware(device: str = "auto", dtype: str = "auto") -> Hardware:
    """Resolve `auto` to the best device and its native dtype. That is never float16, which Gemma overflows."""
    import torch

    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device in ("auto", "cuda") and not available["cuda"] and has_nvidia_gpu():
        if device == "cuda":
            raise InputError(f"model.device is cuda. {UNUSABLE_GPU}")
        _warn_once(f"The run is on the CPU. {UNUSABLE_GPU}")
    if device == "auto":
        device = next(name for name, present in available.items() if present)
    elif not available[device]:
        raise InputError(f"model.device is {device}, but torch finds no such device. Set it to auto or cpu.")
    if dtype == "auto":
        if device == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = device == "cpu" and torch.cpu._is_avx512_bf16_supported()
        dtype = "bfloat16" if native else "float32"
    return Hardware(device, dtype)


_WIDTH, _MATRICES, _MANY_ROWS, _FEW_ROWS = 2048, 16, 512, 8


class Speed(NamedTuple):
    """Per second: `flops` on many rows, `weights` met by a few rows, and `calls` of an operation that does no work."""

    device: str
    dtype: str
    memory: int
    flops: float
    weights: float
    calls: float


def measure_speed(device: str, dtype: str) -> Speed:
    import torch

    from refusal_bench.benchmark.devices import backend

    hardware = choose_hardware(device, dtype)

    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(shape, device=hardware.device, dtype=getattr(torch, hardware.dtype))

    def per_second(work: Callable[[], list[torch.Tensor]]) -> float:
        times = []
        for _ in range(10):
            start = time.perf_counter()
            work()[-1][0, 0].item()  # waits for the device
            times.append(time.perf_counter() - start)
        return 1 / min(times)

    matrices = ones(_MATRICES, _WIDTH, _WIDTH)
    many, few, one = ones(_MANY_ROWS, _WIDTH), ones(_FEW_ROWS, _WIDTH), ones(1, 1)
    product: Callable[..., torch.Tensor] = torch.nn.functional.linear
    weights = list(matrices)
    if backend.suits_onednn(matrices[0]):
        product, weights = backend.product, list(map(backend.pack, weights))
    return Speed(
        hardware.device,
        hardware.dtype,
        torch.cuda.mem_get_info()[1] if hardware.device == "cuda" else main_memory(),
        4 * _MANY_ROWS * _WIDTH**2 * per_second(lambda: [product(many, w) for w in weights[:2]]),
        matrices.numel() * per_second(lambda: [product(few, w) for w in weights]),
        1000 * per_second(lambda: [one + one for _ in range(1000)]),
    )


if __name__ == "__main__":
    sys.stdout.write(json.dumps(measure_speed(*sys.argv[1:])))
