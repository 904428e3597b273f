"""Attention on the fast route: a key-value cache that copies nothing without need, and kernels for a CPU.

Every layer keeps its whole past. A sliding window is left to the model's own mask.

On a CPU, torch's kernel spends most of its time setting up each head of each row. In a step of one token, both
products are weighted sums of a table's rows, so `embedding_bag` does them for the whole batch at once. In a longer
pass, the heads that share their keys are taken as one head with more queries.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention
from transformers.cache_utils import Cache, DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

KeysValues = tuple[Tensor, Tensor]
"""One layer's state, each `[rows, heads, tokens, head_dim]`."""

_BLOCK = 16


def _columns(keys: Tensor) -> Tensor:
    """A float32 copy in which tokens lie side by side. Its spare room is read at every step, so there is little."""
    rows, heads, tokens, width = keys.shape
    buffer = keys.new_zeros(rows, heads, width, (tokens // _BLOCK + 1) * _BLOCK, dtype=torch.float32).mT
    buffer[:, :, :tokens] = keys
    return buffer


class _Layer(DynamicLayer):
    """With no `room` for further tokens, a pass stores nothing. With it, they go into buffers."""

    def __init__(self, prefix: KeysValues | None, room: int) -> None:
        super().__init__()
        self._prefix, self._room = prefix, room
        self._length = prefix[0].shape[2] if prefix else 0
        self.buffers: list[Tensor] = []
        self.handed: KeysValues | None = None
        self.is_initialized = prefix is not None

    def get_seq_length(self) -> int:
        return self._length

    def _after_prefix(self, part: int, new: Tensor) -> Tensor:
        if not self._prefix:
            return new
        return torch.cat([self._prefix[part].expand(len(new), -1, -1, -1), new], dim=2)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> KeysValues:
        keys, values = key_states, value_states
        if not self._room:
            return self._after_prefix(0, keys), self._after_prefix(1, values)
        start, self._length = self._length, self._length + keys.shape[2]
        if not self.buffers:
            size = self._length + self._room
            self.buffers = [new.new_empty(*new.shape[:2], size, new.shape[3]) for new in (keys, values)]
            for buffer, shared in zip(self.buffers, self._prefix or (), strict=False):
                buffer[:, :, :start] = shared
            self.is_initialized = True
        if self._length > self.buffers[0].shape[2]:
            self.buffers[0] = _columns(self.buffers[0])
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[:, :, start : self._length] = new
        self.handed = self.since(0)
        return self.handed

    def by_column(self) -> Tensor:
        if self.buffers[0].stride(3) == 1:
            self.buffers[0] = _columns(self.since(0)[0])
        return self.since(0)[0]

    def since(self, start: int) -> KeysValues:
        return self.buffers[0][:, :, start : self._length], self.buffers[1][:, :, start : self._length]

    def keep(self, holes: Tensor, movers: Tensor, rows: int) -> None:
        for buffer in self.buffers:
            used = buffer[:, :, : self._length]
            used[holes.to(buffer.device)] = used[movers.to(buffer.device)]
        self.buffers = [buffer[:rows] for buffer in self.buffers]


class AttentionState(Cache):
    """`prefix` is each layer's state for the tokens that all rows share, and `room` the tokens to be generated."""

    def __init__(self, prefix: Sequence[KeysValues | None], room: int) -> None:
        self._states = [_Layer(state, room) for state in prefix]
        super().__init__(layers=list(self._states))

    def copy(self, layer: int, start: int) -> KeysValues:
        keys, values = self._states[layer].since(start)
        return keys.clone(), values.clone()

    def by_column(self, keys: Tensor, values: Tensor) -> Tensor | None:
        """If these are just what a layer handed out, its keys as `_columns`. It keeps them so from then on."""
        for layer in self._states:
            if layer.handed and layer.handed[0] is keys and layer.handed[1] is values:
                return layer.by_column()
        return None

    def keep(self, running: Tensor) -> Tensor:
        """Drop the other rows by moving the last ones into their places. Returns each kept row's old place."""
        rows = int(running.sum())
        holes, movers = (~running[:rows]).nonzero()[:, 0], running[rows:].nonzero()[:, 0] + rows
        for layer in self._states:
            layer.keep(holes, movers, rows)
        return torch.arange(rows, device=running.device).index_put((holes,), movers)


_UNUSUAL = ("dropout", "position_bias", "softcap", "s_aux")


@lru_cache(maxsize=4)
def _bags(tables: int, spacing: int, length: int, group: int) -> Tensor:
    """The first `length` rows of tables that start `spacing` rows apart, once for each head of a `group`."""
    starts = torch.arange(tables, dtype=torch.int32).repeat_interleave(group) * spacing
    return starts[:, None] + torch.arange(length, dtype=torch.int32)


def _weighted_rows(weights: Tensor, tables: Tensor) -> Tensor:
    """`weights @ tables`, where each of `tables` is the top left corner of its part of one buffer."""
    rows, heads, length, width = tables.shape
    stride, spacing = tables.stride(2), tables.stride(1) // tables.stride(2)
    buffer = tables.as_strided((rows * heads * spacing, stride), (stride, 1))
    bags = _bags(rows * heads, spacing, length, weights.shape[1] // heads)
    sums = embedding_bag(
        bags, buffer, mode="sum", per_sample_weights=weights.reshape(-1, length).to(tables.dtype)
    )
    return sums.view(rows, -1, 1, stride)[..., :width]


def _one_token(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = _weighted_rows(query.float() * scale, key.mT)
    if mask is not None:
        scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return _weighted_rows(scores.softmax(dim=-1), value)


def _grouped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    rows, heads, tokens, width = query.shape
    queries, masks = query.reshape(rows, key.shape[1], -1, width), mask.repeat(1, 1, heads // key.shape[1], 1)
    return scaled_dot_product_attention(queries, key, value, masks, scale=scale).reshape(
        rows, heads, tokens, -1
    )


def _attend(
    state: AttentionState,
    usual: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    mask, scale = attention_mask, options.get("scaling") or query.shape[-1] ** -0.5
    unusual = any(torch.is_tensor(options.get(name)) or options.get(name) for name in _UNUSUAL)
    if query.is_cpu and not unusual:
        if query.shape[2] == 1 and (columns := state.by_column(key, value)) is not None:
            return _one_token(query, columns, value, mask, scale).transpose(1, 2), None
        if mask is not None and mask.shape[1:3] == (1, query.shape[2]):
            return _grouped(query, key, value, mask, scale).transpose(1, 2).contiguous(), None
    return usual(module, query, key, value, mask, **options)


@contextmanager
def cpu_attention(state: AttentionState) -> Iterator[None]:
    """Stands in for `sdpa` during one call of a model whose keys and values are `state`."""
    ALL_ATTENTION_FUNCTIONS["sdpa"] = partial(_attend, state, ALL_ATTENTION_FUNCTIONS["sdpa"])
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
