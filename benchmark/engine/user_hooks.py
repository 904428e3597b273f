"""Editing features, and reading streams, inside a user's own calls of `generate` and `forward`.

Those know nothing of roles, so the template's prefix and tail are found in the token ids of each pass.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import ChatFormat, common_start
from refusal_bench.benchmark.models.subject import decoder_layers, on_stream
from refusal_bench.benchmark.saes.dictionary import Selection

Target = Callable[[int, Tensor], Tensor]
"""From an SAE's layer and its selected activations `a` to `a'`."""


class _Watcher:
    """Notes the inputs of the pass that is under way. It `continues` if it has the state of earlier tokens."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self, *_: Any) -> None:
        self._ids: Tensor | None = None
        self._mask: Any = None
        self._continues = False

    def _see_ids(self, _module: Any, inputs: tuple[Tensor, ...]) -> None:
        self._ids = inputs[0]

    def _see_pass(self, _module: Any, _inputs: Any, options: Mapping[str, Any]) -> None:
        cache = options.get("cache", options.get("past_key_values"))
        self._mask = options.get("attention_mask")
        self._continues = cache is not None and bool(cache.get_seq_length())

    @contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        decoder = model.get_decoder()
        with (
            model.get_input_embeddings().register_forward_pre_hook(self._see_ids),
            decoder.register_forward_pre_hook(self._see_pass, with_kwargs=True),
            decoder.register_forward_hook(self._forget, always_call=True),
        ):
            yield


class _PastPrefix(_Watcher):
    """Tells which positions of a pass come after the prefix."""

    def __init__(self, chat: ChatFormat) -> None:
        super().__init__()
        self._chat = chat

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
def editing_features(
    model: Any, selections: Mapping[int, Selection], target: Target, tokenizer: Any, system: str | None = None
) -> Iterator[None]:
    """`x' = x + Σ (a'_i − a_i)·d_i` inside the block. Given a tokenizer, its template's prefix is left alone."""
    watcher = None if tokenizer is None else _PastPrefix(ChatFormat(tokenizer, system))

    def edit(layer: int, x: Tensor) -> Tensor:
        selection = selections[layer]
        stream = x.to(selection.W_dec.device).float()
        acts = selection.encode(stream)
        edited = (stream + (target(layer, acts) - acts) @ selection.W_dec).to(x)
        return torch.where(watcher.positions(x)[..., None], edited, x) if watcher else edited

    with ExitStack() as hooks:
        if watcher:
            hooks.enter_context(watcher.watching(model))
        for layer, selection in selections.items():
            hooks.enter_context(
                on_stream(decoder_layers(model), layer + selection.offset, partial(edit, layer))
            )
        yield


class PromptEnds(_Watcher):
    """Keeps the streams at the last token of each row's prompt, which is where the template's `tail` last ends."""

    def __init__(self, tail: Sequence[int]) -> None:
        super().__init__()
        self._tail = list(tail[1:] or tail)  # its first token may merge with the user's last
        self._kept: dict[int, Tensor] = {}

    def _ends(self) -> Tensor:
        """Return where each row's prompt ends, or -1."""
        assert self._ids is not None
        ids = torch.nn.functional.pad(self._ids, (len(self._tail) - 1, 0), value=-1)
        is_end = (ids.unfold(1, len(self._tail), 1) == ids.new_tensor(self._tail)).all(dim=2)
        return torch.where(is_end, torch.arange(is_end.shape[1], device=ids.device), -1).amax(dim=1)

    def keep(self, site: int, x: Tensor) -> Tensor:
        if self._continues and x.shape[1] == 1:
            return x
        if self._ids is not None and (ends := self._ends()).min() >= 0:
            self._kept[site] = x.detach()[torch.arange(len(x), device=x.device), ends.to(x.device)]
        else:
            self._kept.clear()  # or the verdicts of earlier prompts would pass for these
        return x

    def streams(self) -> dict[int, Tensor]:
        """Return `[rows, d_model]` by decoder layer."""
        if not self._kept:
            raise InputError(
                "The last pass had no prompt, or a row that does not end as the run's prompts did. Pass input_ids "
                "from apply_chat_template with add_generation_prompt=True, and with any reasoning off."
            )
        return dict(self._kept)


@contextmanager
def reading_prompt_ends(model: Any, sites: Sequence[int], tail: Sequence[int]) -> Iterator[PromptEnds]:
    ends = PromptEnds(tail)
    with ends.watching(model), ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(on_stream(decoder_layers(model), site, partial(ends.keep, site)))
        yield ends
