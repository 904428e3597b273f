"""The keys and values of replies that are being written, in pages that any row may take and give back.

A token's state lies in a *slot*, at the same place in every layer. A row is a list of slots, so rows of any length can
join and leave a batch with nothing copied, and can share a prefix. Every layer keeps its whole past: a sliding window
is left to the model's own mask.
"""

import math
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache

from refusal_bench.benchmark.models.attention import HookedLayer, KeysValues
from refusal_bench.benchmark.models.kernels import step
from refusal_bench.benchmark.models.kernels.bits import bits, suits_kernels

PAGE = 16
"""Slots in a page. The first page is never lent, so slot 0 can stand for padding."""


def whole_pages(tokens: int) -> int:
    """Return the slots that a row of that many tokens takes."""
    return PAGE * math.ceil(tokens / PAGE)


class Pages:
    """Room for `capacity` tokens. The lowest pages are lent first, so a CPU never commits the others' memory."""

    def __init__(self, capacity: int) -> None:
        self._size = PAGE + whole_pages(capacity)
        self._free = list(reversed(range(PAGE, self._size, PAGE)))
        self.layers: dict[int, tuple[Tensor, ...]] = {}
        """Keys and values, each `[slots, heads, head_dim]`."""

    def extend(self, slots: list[int], count: int = 1) -> list[int]:
        """Give a row's `slots` so many more, and return them all."""
        for _ in range(count):
            slots.append(slots[-1] + 1 if len(slots) % PAGE else self._free.pop())
        return slots

    def release(self, slots: Sequence[int]) -> None:
        self._free += slots[::PAGE]

    def write(self, layer: int, slots: Tensor, *state: Tensor) -> None:
        """Store keys and values, each `[tokens, heads, head_dim]`, in the tokens' `slots`."""
        if layer not in self.layers:
            self.layers[layer] = tuple(new.new_empty(self._size, *new.shape[1:]) for new in state)
            for pool in self.layers[layer]:
                pool[0] = 0
        for pool, new in zip(self.layers[layer], state, strict=True):
            if suits_kernels(new):  # numpy copies whole rows, and torch one number at a time
                bits(pool)[slots.numpy()] = bits(new)
            else:
                pool.index_copy_(0, slots.to(pool.device), new)


class StepState:
    """The attention state of one step, for `rows` whose last slots are those of their new tokens.

    The model sees them padded on the left. The `plain_layers` are handed no keys or values, only stand-ins of their
    shape, since `attend` reads the pages itself.
    """

    def __init__(
        self, pages: Pages, rows: Sequence[Sequence[int]], plain_layers: Collection[int], device: torch.device
    ) -> None:
        table = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
        for padded, slots in zip(table, rows, strict=True):
            padded[-len(slots) :] = slots
        self.slots = torch.from_numpy(table).to(device)
        self._pages, self._plain_layers = pages, plain_layers
        self._stand_ins: dict[Tensor, int] = {}

    def as_cache(self, layers: int) -> Cache:
        length = self.slots.shape[1] - 1
        return Cache(layers=[HookedLayer(partial(self._update, i), length) for i in range(layers)])

    def _gathered(self, layer: int) -> KeysValues:
        keys, values = self._pages.layers[layer]
        slots = self.slots.to(keys.device)
        return keys[slots].transpose(1, 2), values[slots].transpose(1, 2)

    def _update(self, layer: int, keys: Tensor, values: Tensor) -> KeysValues:
        self._pages.write(layer, self.slots[:, -1], keys[:, :, 0], values[:, :, 0])
        if layer not in self._plain_layers or not suits_kernels(keys):
            return self._gathered(layer)
        keys, values = (new.expand(-1, -1, self.slots.shape[1], -1) for new in (keys, values))
        self._stand_ins[keys] = layer
        return keys, values

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, is_plain: bool
    ) -> Tensor | KeysValues:
        layer = self._stand_ins.get(key)
        if layer is None:
            return key, value
        if not is_plain:
            return self._gathered(layer)
        keys, values = self._pages.layers[layer]
        visible = self.slots if mask is None else self.slots * mask[:, 0, 0]
        return step.attend_in_place(query, keys, values, visible, scale)
