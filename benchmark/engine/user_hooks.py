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
from refusal_bench.benchmark.models.shortcuts import replaced
from refusal_bench.benchmark.models.subject import decoder_layers, on_stream
from refusal_bench.benchmark.saes.dictionary import Selection

Target = Callable[[int, Tensor], Tensor]
"""From an SAE's layer and its selected activations `a` to `a'`."""


class _Watcher:
    """Notes the inputs of the pass that is under way. `_past` counts the earlier tokens whose state it has."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self, *_: Any) -> None:
        self._ids: Tensor | None = None
        self._mask: Any = None
        self._past = 0

    def _see_ids(self, _module: Any, inputs: tuple[Tensor, ...]) -> None:
        self._ids = inputs[0]

    def _see_pass(self, _module: Any, _inputs: Any, options: Mapping[str, Any]) -> None:
        cache = options.get("cache", options.get("past_key_values"))
        self._mask = options.get("attention_mask")
        self._past = 0 if cache is None else int(cache.get_seq_length())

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
        if self._past:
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
    """Keeps the streams at the last token of each prompt, which must end in the template's `tail`."""

    def __init__(self, tail: Sequence[int]) -> None:
        super().__init__()
        self._tail = list(tail[1:] or tail)  # its first token may merge with the user's last
        self._kept: dict[int, Tensor] = {}
        self._asked: Tensor | None = None

    def generate(self, own: Callable[..., Any], *given: Any, **options: Any) -> Any:
        """Note the prompts, since `generate` may repeat their rows, read them in parts or add guessed tokens."""
        self._asked = given[0] if given else options.get("input_ids", options.get("inputs"))
        self._kept.clear()
        try:
            return own(*given, **options)
        finally:
            self._asked = None

    def _are_tails(self, ids: Tensor, ends: Tensor) -> bool:
        padded = torch.nn.functional.pad(ids, (len(self._tail) - 1, 0), value=-1)
        endings = padded.unfold(1, len(self._tail), 1)[torch.arange(len(ids)), ends]
        return bool((endings == ids.new_tensor(self._tail)).all())

    def _last_real(self, ids: Tensor) -> Tensor:
        is_2d = isinstance(self._mask, Tensor) and self._mask.ndim == 2
        real = self._mask[:, -ids.shape[1] :] if is_2d else torch.ones_like(ids)
        return real.cumsum(dim=1).argmax(dim=1).cpu()

    def keep(self, site: int, x: Tensor) -> Tensor:
        if (asked := self._asked) is not None:
            end = asked.shape[1] - 1 - self._past
            if 0 <= end < x.shape[1] and self._are_tails(asked, torch.tensor(-1)):
                self._kept[site] = x.detach()[:: len(x) // len(asked), end].clone()
        elif not (self._past and x.shape[1] == 1):
            self._kept.pop(site, None)  # or the verdicts of earlier prompts would pass for these
            if self._ids is not None and self._are_tails(self._ids, ends := self._last_real(self._ids)):
                self._kept[site] = x.detach()[torch.arange(len(x)), ends]
        return x

    def streams(self) -> dict[int, Tensor]:
        """Return `[rows, d_model]` by decoder layer."""
        if not self._kept:
            raise InputError(
                "The last pass had no prompt, or a row that does not end as the run's prompts did. Pass input_ids "
                "from apply_chat_template with add_generation_prompt=True, any reasoning off, and for generate "
                "padding on the left."
            )
        return dict(self._kept)


@contextmanager
def reading_prompt_ends(model: Any, sites: Sequence[int], tail: Sequence[int]) -> Iterator[PromptEnds]:
    ends = PromptEnds(tail)
    generate = partial(ends.generate, model.generate)
    with ends.watching(model), replaced(model, generate, "generate"), ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(on_stream(decoder_layers(model), site, partial(ends.keep, site)))
        yield ends
