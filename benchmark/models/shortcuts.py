"""Three ways to make a pass cheaper without changing its result. Each lasts for one model call.

- An MLP reads one token at a time, so it need not run on padding.
- Layers up to the first hook give the same output under every condition, so they run once per batch.
- On a CPU, each weight is packed once into oneDNN's layout, where torch would pack it again for every product. The
  packed weights are a second copy, so a model that would then crowd the memory goes through oneDNN unpacked.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.devices.backend import pack, page_out, product, suits_onednn
from refusal_bench.benchmark.devices.hardware import is_packed, main_memory
from refusal_bench.benchmark.models.attention import KeysValues
from refusal_bench.benchmark.models.fusing import StandIn, fused_parts

_LEAST_BYTES = 160 * 2**20
_SHARE_OF_WEIGHTS = 1 / 10
_LEAST_PADDING = 0.03
_SMALLEST = 2**16


@contextmanager
def replaced(owner: Any, function: Callable[..., Any], name: str = "forward") -> Iterator[None]:
    """Replace a module's `forward` in the block. Its hooks still run, and accelerate's `forward` is put back."""
    before = vars(owner).get(name)
    vars(owner)[name] = function
    try:
        yield
    finally:
        if before is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before


def _at_tokens(forward: Callable[[Tensor], Tensor], index: Tensor, x: Tensor) -> Tensor:
    flat = x.flatten(0, 1)
    y = forward(flat.index_select(0, index.to(x.device)))
    return y.new_zeros(flat.shape).index_copy_(0, index.to(y.device), y).view(x.shape)


@contextmanager
def mlps_only_at(layers: nn.ModuleList, needed: Tensor) -> Iterator[None]:
    """Dense MLPs give zeros wherever `needed`, `[rows, tokens]`, is false."""
    index = needed.flatten().nonzero()[:, 0]
    with ExitStack() as stack:
        for layer in layers if len(index) < (1 - _LEAST_PADDING) * needed.numel() else ():
            mlp: Any = getattr(layer, "mlp", getattr(layer, "shared_mlp", None))
            if hasattr(mlp, "down_proj") or hasattr(mlp, "output_linear"):
                stack.enter_context(replaced(mlp, partial(_at_tokens, mlp.forward, index)))
        yield


@dataclass
class _Unedited:
    """One batch's `streams` at the layers where hooks have begun, and its `states` up to the last of them."""

    streams: dict[int, Tensor] = field(default_factory=dict)
    states: dict[int, KeysValues] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(
            t.nbytes for t in [*self.streams.values(), *(t for pair in self.states.values() for t in pair)]
        )


class LowerLayers:
    """The unedited lower layers of recent batches.

    Batches that generate keep their keys and values, and would push all others out. So each kind has a
    pool of its own, of a tenth of the memory that the weights take. A pass with no hook notes its stream at the
    `expected` layer, where later edits will begin.
    """

    def __init__(self) -> None:
        self._pools: defaultdict[bool, OrderedDict[Hashable, _Unedited]] = defaultdict(OrderedDict)
        self.expected: int | None = None

    def clear(self) -> None:
        self._pools.clear()

    @contextmanager
    def shared(
        self,
        layers: nn.ModuleList,
        key: Hashable,
        first_hook: int | None,
        state: dict[int, KeysValues] | None,
    ) -> Iterator[None]:
        """Skip what is known of the batch `key`, and note the rest up to the output of layer `first_hook`.

        `state` gathers each layer's keys and values if tokens will be generated, since they attend to the skipped
        layers too. Enter this after attaching the hooks, so that the stream is noted before they change it.
        """
        generates = state is not None
        known = self._pools[generates].pop(key, None) or _Unedited()
        last = len(layers) - 1 if first_hook is None else first_hook
        resume = max((layer for layer in known.streams if layer <= last), default=-1)
        if state is not None:
            state |= {layer: kept for layer, kept in known.states.items() if layer <= resume}

        def skip(*_: Any, **__: Any) -> Tensor:
            return known.streams[resume]

        noted = self.expected if first_hook is None else first_hook

        def note(layer: int, _module: Any, _inputs: Any, x: Tensor) -> None:
            known.states |= state or {}
            known.streams[layer] = x

        with ExitStack() as stack:
            stack.callback(self._remember, generates, key, known, layers)
            for layer in range(resume + 1):
                stack.enter_context(replaced(layers[layer], skip))
            if noted is not None and noted > max(resume, 0):
                stack.enter_context(layers[noted].register_forward_hook(partial(note, noted), prepend=True))
            yield

    def _remember(self, generates: bool, key: Hashable, known: _Unedited, layers: nn.ModuleList) -> None:
        if not known.streams:
            return
        pool = self._pools[generates]
        pool[key] = known
        weights = len(layers) * sum(weight.nbytes for weight in layers[0].parameters())
        excess = sum(b.nbytes for b in pool.values()) - max(_LEAST_BYTES, _SHARE_OF_WEIGHTS * weights)
        while excess > 0:
            excess -= pool.popitem(last=False)[1].nbytes


class _Frozen(torch.autograd.Function):
    """The product with a gradient for its input alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: nn.Linear, packed: Tensor) -> Tensor:
        ctx.weight = linear.weight
        return product(x, packed, linear.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return product(gradient.contiguous(), ctx.weight.T), None, None


def _packed_forward(linear: nn.Linear, packed: Tensor, x: Tensor) -> Tensor:
    return _Frozen.apply(x, linear, packed) if x.requires_grad else product(x, packed, linear.bias)


def _is_packable(module: nn.Module) -> TypeGuard[nn.Linear]:
    """A module with a `forward` of its own is accelerate's, which may have to fetch its weights."""
    if type(module) is not nn.Linear or "forward" in vars(module):
        return False
    return module.weight.numel() >= _SMALLEST and suits_onednn(module.weight)


class PackedWeights:
    """A model's packed weights and fused parts, made at its first pass. Whoever changes weights must `clear` them."""

    def __init__(self) -> None:
        self._stand_ins: list[StandIn] | None = None
        self._originals: list[Tensor] = []
        """The weights that have a packed copy."""
        self._in_use = False

    def clear(self) -> None:
        self._stand_ins, self._originals = None, []

    def page_out_originals(self) -> None:
        """Call it after a plain or a backward pass, which brings the unpacked weights back into memory."""
        for weight in self._originals:
            page_out(weight)

    def free_originals(self, model: nn.Module) -> None:
        """Pack now, and keep only the packed weights. Any later pass that needs an original fails."""
        with self.used(model):
            for weight in self._originals:
                weight.data = weight.new_empty(0)

    def _packed_linears(self, model: nn.Module) -> list[StandIn]:
        linears = list(filter(_is_packable, model.modules()))
        weights = [linear.weight.data for linear in linears]
        size = sum(weight.nbytes for weight in model.parameters())
        if is_packed("cpu", size, main_memory() // ranks.size()):
            self._originals, weights = [linear.weight for linear in linears], list(map(pack, weights))
        return [
            StandIn(linear, partial(_packed_forward, linear, weight))
            for linear, weight in zip(linears, weights, strict=True)
        ]

    @contextmanager
    def used(self, model: nn.Module) -> Iterator[None]:
        """A model in training keeps its own products. It can be entered again, at no cost."""
        if self._stand_ins is None and not model.training:
            self._stand_ins = [*self._packed_linears(model), *fused_parts(model)]
        with ExitStack() as stack:
            if not self._in_use:
                for stand_in in self._stand_ins or ():
                    stack.enter_context(replaced(*stand_in))
                self._in_use = True
                stack.callback(setattr, self, "_in_use", False)
            yield
