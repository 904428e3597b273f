"""What torch does differently on each device: freeing memory, running out of it, and products on a CPU."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_PAGE_OUT = 21
_USUAL_ROWS = 64


@cache
def _glibc() -> ctypes.CDLL | None:
    """Return glibc, set to keep the memory that a layer frees for the next layer, or None on other systems."""
    if sys.platform != "linux" or not hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        return None
    library.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
    library.mallopt(_TRIM_THRESHOLD, 512 * 2**20)
    return library


def give_back() -> None:
    """Return freed memory to the system. Otherwise a long run would grow with every batch."""
    if library := _glibc():
        library.malloc_trim(0)


def page_out(weight: Tensor) -> None:
    """Let Linux take back the memory of a weight that is mapped from its file. A later read fetches it again."""
    if (library := _glibc()) and not weight.untyped_storage().resizable():
        start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        library.madvise(ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes), _PAGE_OUT)


def exhausted(error: BaseException | None) -> bool:
    """Whether the error, or one that caused it, is a GPU running out of memory."""
    if error is None:
        return False
    on_mps = isinstance(error, RuntimeError) and str(error).startswith("MPS backend out of memory")
    return isinstance(error, torch.OutOfMemoryError) or on_mps or exhausted(error.__cause__)


def suits_onednn(weight: Tensor) -> bool:
    """Whether oneDNN can multiply by it, which on a CPU is faster than torch's default, most of all with few rows."""
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    native = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return native or weight.dtype == torch.float32


def pack(weight: Tensor) -> Tensor:
    """Return a copy of the weight in oneDNN's layout. The original is seldom read again, so its pages may go."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    page_out(weight)
    return packed


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight that is packed or not."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class ProductsByOneDnn(TorchFunctionMode):
    """In this block, another library's `x @ weight` goes through oneDNN if it suits and needs no gradient."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.matmul and args[1].ndim == 2 and suits_onednn(args[1]):
            x, weight = args
            if x.ndim > 1 and x.numel() and not (x.requires_grad or weight.requires_grad):
                return product(x.contiguous(), weight.T)
        return func(*args, **kwargs or {})
