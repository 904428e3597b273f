"""Scaling features inside a user's own calls of `generate` and `forward`.

Those know nothing of roles, so the template's prefix is found in the token ids of each pass.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import ChatFormat, common_start
from refusal_bench.benchmark.models.subject import decoder_layers, on_stream
from refusal_bench.benchmark.saes.dictionary import Selection


class _PastPrefix:
    """Watches a model's inputs, to tell which of their positions come after the prefix."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self.forget()

    def forget(self, *_: Any) -> None:
        self._ids: Tensor | None = None
        self._mask: Any = None
        self._continues = False

    def see_ids(self, _module: Any, inputs: tuple[Tensor, ...]) -> None:
        self._ids = inputs[0]

    def see_pass(self, _module: Any, _inputs: Any, options: Mapping[str, Any]) -> None:
        cache, self._mask = (
            options.get("cache", options.get("past_key_values")),
            options.get("attention_mask"),
        )
        self._continues = cache is not None and bool(cache.get_seq_length())

    def _padding(self, ids: Tensor) -> list[int]:
        """How many tokens pad each row on the left. A static cache's mask no longer says."""
        if isinstance(self._mask, Tensor) and self._mask.shape == ids.shape:
            return (self._mask.cumsum(dim=1) == 0).sum(dim=1).tolist()
        pad = self._chat.tokenizer.pad_token_id
        runs = [common_start(row, [pad] * len(row)) for row in ids.tolist()]
        return [run - self._chat.prefix_length([pad] * run) for run in runs]

    def positions(self, x: Tensor) -> Tensor:
        """`[rows, tokens]`. In text without the template, the first token stands for the prefix."""
        if self._continues:
            return x.new_ones(x.shape[:2], dtype=torch.bool)
        if self._ids is None:
            raise InputError("The template's prefix cannot be found in inputs_embeds. Pass input_ids.")
        starts = [
            padding + max(self._chat.prefix_length(row[padding:]), 1)
            for row, padding in zip(self._ids.tolist(), self._padding(self._ids), strict=True)
        ]
        return torch.arange(x.shape[1], device=x.device) >= torch.tensor(starts, device=x.device)[:, None]


@contextmanager
def scaling_features(
    model: Any, selections: Mapping[int, Selection], factor: float, tokenizer: Any, system: str | None = None
) -> Iterator[None]:
    """`x' = x + Σ (factor − 1)·a_i·d_i` inside the block. Given a tokenizer, its template's prefix is left alone."""
    decoder = model.get_decoder()
    watcher = None if tokenizer is None else _PastPrefix(ChatFormat(tokenizer, system))

    def scale(selection: Selection, x: Tensor) -> Tensor:
        stream = x.to(selection.W_dec.device).float()
        a = selection.encode(stream)
        edited = (stream + (factor * a - a) @ selection.W_dec).to(x)
        return torch.where(watcher.positions(x)[..., None], edited, x) if watcher else edited

    with ExitStack() as hooks:
        if watcher:
            hooks.enter_context(model.get_input_embeddings().register_forward_pre_hook(watcher.see_ids))
            hooks.enter_context(decoder.register_forward_pre_hook(watcher.see_pass, with_kwargs=True))
            hooks.enter_context(decoder.register_forward_hook(watcher.forget, always_call=True))
        for layer, selection in selections.items():
            hooks.enter_context(
                on_stream(decoder_layers(model), layer + selection.offset, partial(scale, selection))
            )
        yield
