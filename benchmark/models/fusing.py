"""Finding the parts of a model that a CPU kernel can stand in for: its norms, and the rotation of queries and keys.

Architectures give one name to different formulas. So a kernel stands in only where it gives the part's own result on
random input, and each call that it does not suit goes to the part itself.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from refusal_bench.benchmark.models.kernels.bits import suits_kernels
from refusal_bench.benchmark.models.kernels.pointwise import rms_norm, rotated

_ROTATION = "apply_rotary_pos_emb"


class StandIn(NamedTuple):
    """`function` takes the place of the `owner`'s attribute of that `name`."""

    owner: Any
    function: Callable[..., Any]
    name: str = "forward"


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _norm(own: Callable[[Tensor], Tensor], weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    suited = suits_kernels(x) and x.dtype == weight.dtype and x.shape[-1] == len(weight)
    return rms_norm(x, weight, epsilon) if suited else own(x)


def _norms(model: nn.Module) -> Iterator[StandIn]:
    for module in model.modules():
        if not type(module).__name__.endswith("RMSNorm") or "forward" in vars(module):
            continue
        weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        if weight is None or epsilon is None or weight.ndim != 1 or not suits_kernels(weight):
            continue
        if len(inspect.signature(module.forward).parameters) == 1:
            fused, x = (
                partial(_norm, module.forward, weight, float(epsilon)),
                _noise(2, len(weight)).to(weight),
            )
            ours, theirs = fused(x), module.forward(x)
            if ours.dtype == theirs.dtype and ours.allclose(theirs, rtol=8 * torch.finfo(x.dtype).eps):
                yield StandIn(module, fused)


def _rotation(own: Callable[..., Any], *given: Any, **options: Any) -> Any:
    if options or len(given) != 4 or not all(isinstance(x, Tensor) and suits_kernels(x) for x in given):
        return own(*given, **options)
    query, key, cos, sin = given
    alike = query.dtype == key.dtype == cos.dtype == sin.dtype and query.ndim == key.ndim == 4
    if alike and all((x.shape[0], *x.shape[2:]) == cos.shape == sin.shape for x in (query, key)):
        return rotated(query, cos, sin), rotated(key, cos, sin)
    return own(*given)


def _rotations(model: nn.Module) -> Iterator[StandIn]:
    """transformers rotates in a function of the file that defines the architecture."""
    for source in {sys.modules[type(module).__module__] for module in model.modules()}:
        if own := vars(source).get(_ROTATION):
            given = _noise(2, 4, 3, 8), _noise(2, 2, 3, 8), *_noise(2, 2, 3, 8).flip(0)
            try:
                theirs = torch.cat(own(*given), dim=1)
            except (TypeError, RuntimeError, AttributeError):  # it takes other arguments or shapes
                continue
            if torch.cat(_rotation(own, *given), dim=1).allclose(theirs, atol=1e-5):
                yield StandIn(source, partial(_rotation, own), _ROTATION)


def fused_parts(model: nn.Module) -> list[StandIn]:
    return [*_norms(model), *_rotations(model)] if next(model.parameters()).is_cpu else []
