"""Attention on the fast route, in the pass that reads a batch of prompts.

The keys and values of the template's prefix are given once for all rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from refusal_bench.benchmark.models.kernels.bits import suits_kernels
from refusal_bench.benchmark.models.kernels.prompt import attend_prompts

KeysValues = tuple[Tensor, Tensor]
"""One layer's state, each `[rows, heads, tokens, head_dim]`."""

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, float, bool], Tensor | KeysValues]
"""Given the query, keys, values, mask and scale, and whether the attention `is_plain`.

It returns the output `[rows, heads, tokens, head_dim]`, or the keys and values on which torch's own kernel should run.
"""

_SHORT = 128
_UNUSUAL = ("dropout", "position_bias", "softcap", "s_aux")


def _is_plain(query: Tensor, mask: Tensor | None, options: Mapping[str, Any]) -> bool:
    """Whether it is a softmax of scaled products on a CPU, with no more than some tokens hidden."""
    if any(torch.is_tensor(options.get(name)) or options.get(name) for name in _UNUSUAL):
        return False
    only_hides = mask is None or (mask.dtype == torch.bool and mask.shape[1:3] == (1, query.shape[2]))
    return query.is_cpu and only_hides


def _by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attention written out. On `_SHORT` rows its backward pass is much faster than that of torch's fused kernel."""
    rows, heads, tokens, width = query.shape
    grouped = query.float().reshape(rows, key.shape[1], -1, width)
    scores = (grouped @ key.float().mT).view(rows, heads, tokens, -1) * scale
    weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(dim=-1)
    output = weights.view(*grouped.shape[:3], -1) @ value.float()
    return output.view(rows, heads, tokens, -1).to(query.dtype)


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Let `attend` stand in for transformers' `sdpa` during one call of a model."""
    usual = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def sdpa(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        result = attend(query, key, value, attention_mask, scale, _is_plain(query, attention_mask, options))
        if isinstance(result, Tensor):
            return result.transpose(1, 2).contiguous(), None
        return usual(module, query, *result, attention_mask, **options)

    ALL_ATTENTION_FUNCTIONS["sdpa"] = sdpa
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


class HookedLayer(DynamicLayer):
    """One layer of a transformers `Cache` whose state lies elsewhere. `length` is the tokens before the new ones."""

    def __init__(self, update: Callable[[Tensor, Tensor], KeysValues], length: int) -> None:
        super().__init__()
        self._update, self._length = update, length
        self.is_initialized = length > 0

    def get_seq_length(self) -> int:
        return self._length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> KeysValues:
        return self._update(key_states, value_states)


class PromptState:
    """The attention state of one pass over prompts. `prefix` is each layer's, for the tokens that all rows share.

    If it `keeps`, then `kept` has each layer's keys and values of the other tokens, and `plain_layers` has the
    layers whose keys and values went unchanged into plain attention.
    """

    def __init__(self, prefix: Sequence[KeysValues], layers: int, *, keeps: bool) -> None:
        self.prefix, self.keeps = prefix, keeps
        self.kept: dict[int, KeysValues] = {}
        self.plain_layers: set[int] = set()
        self._layers = layers
        self._latest: tuple[int, Tensor, Tensor] | None = None

    def as_cache(self) -> Cache:
        length = self.prefix[0][0].shape[2] if self.prefix else 0
        return Cache(layers=[HookedLayer(partial(self._update, i), length) for i in range(self._layers)])

    def _update(self, layer: int, keys: Tensor, values: Tensor) -> KeysValues:
        if self.keeps:
            self.kept[layer] = keys, values
        if self.prefix:
            keys, values = (
                torch.cat([shared.expand(len(new), -1, -1, -1), new], dim=2)
                for shared, new in zip(self.prefix[layer], (keys, values), strict=True)
            )
        self._latest = layer, keys, values
        return keys, values

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, is_plain: bool
    ) -> Tensor | KeysValues:
        if is_plain and self._latest and self._latest[1] is key and self._latest[2] is value:
            self.plain_layers.add(self._latest[0])
        if is_plain and mask is not None and all(map(suits_kernels, (query, key, value))):
            return attend_prompts(query, key, value, mask, scale)
        if is_plain and mask is not None and query.requires_grad and key.shape[2] <= _SHORT:
            return _by_products(query, key, value, mask, scale)
        return key, value
