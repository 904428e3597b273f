"""Ways to make a pass over a batch cheaper without changing its result.

Layers up to the first hook give the same output under every condition, so they run once per batch. An MLP
reads one token at a time, so it need not run on padding. Each shortcut lasts for one model call.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from refusal_bench.benchmark.models.attention import AttentionState, KeysValues
from refusal_bench.benchmark.models.layout import replaced

_LEAST_BYTES = 160 * 2**20
_SHARE_OF_WEIGHTS = 1 / 10
_LEAST_PADDING = 0.03


def _packed(forward: Callable[[Tensor], Tensor], index: Tensor, x: Tensor) -> Tensor:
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
                stack.enter_context(replaced(mlp, partial(_packed, mlp.forward, index)))
        yield


@dataclass
class _Unedited:
    """One batch's `streams` at the layers where hooks have begun, and its `states` up to the last of them."""

    streams: dict[int, Tensor] = field(default_factory=dict)
    states: list[KeysValues] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in [*self.streams.values(), *(t for pair in self.states for t in pair)])


class LowerLayers:
    """The unedited lower layers of recent batches.

    Batches that generate are far larger than those of one pass, and would push them all out. So each kind has a
    pool of its own, of a tenth of the memory that the weights take.
    """

    def __init__(self) -> None:
        self._pools: defaultdict[bool, OrderedDict[Hashable, _Unedited]] = defaultdict(OrderedDict)

    def clear(self) -> None:
        self._pools.clear()

    @contextmanager
    def shared(
        self, layers: nn.ModuleList, key: Hashable, first_hook: int | None, state: AttentionState | None
    ) -> Iterator[None]:
        """Skip what is known of the batch `key`, and note the rest up to the output of layer `first_hook`.

        `state` is given if tokens will be generated, since they attend to the skipped layers too. Enter
        this after attaching the hooks, so that the stream is noted before they change it.
        """
        generates = state is not None
        known = self._pools[generates].pop(key, None) or _Unedited()
        last = len(layers) - 1 if first_hook is None else first_hook
        resume = max((layer for layer in known.streams if layer <= last), default=-1)
        start = state.get_seq_length() if state is not None else 0

        def skip(layer: int, *_: Any, **__: Any) -> Tensor:
            if state is not None:
                state.update(*known.states[layer], layer)
            return known.streams[resume]

        def note(_module: Any, _inputs: Any, x: Tensor) -> None:
            if state is not None:
                known.states += [state.copy(layer, start) for layer in range(len(known.states), last + 1)]
            known.streams[last] = x

        with ExitStack() as stack:
            stack.callback(self._remember, generates, key, known, layers)
            for layer in range(resume + 1):
                stack.enter_context(replaced(layers[layer], partial(skip, layer)))
            if first_hook is not None and first_hook > max(resume, 0):
                stack.enter_context(layers[last].register_forward_hook(note, prepend=True))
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
