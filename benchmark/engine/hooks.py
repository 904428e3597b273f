"""Carrying out edits as hooks on the residual stream.

`make_hooks` serves our own batches. `scaling_features` is `Scale` for a user's calls of `generate` and `forward`,
which know nothing of roles, so it finds the template's prefix in the token ids of each pass.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from refusal_bench.benchmark.engine.edits import (
    Ablate,
    AblateError,
    AblationControl,
    Add,
    Clamp,
    CosineMatchedControl,
    Edit,
    FeatureEdit,
    Hold,
    NormMatchedControl,
    Patch,
    Replace,
    Restore,
    Scale,
)
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import ChatFormat, Role, common_start
from refusal_bench.benchmark.models.passes import Batch, Hooks, Positions, collate, streams
from refusal_bench.benchmark.models.subject import Subject, decoder_layers, on_stream
from refusal_bench.benchmark.saes.dictionary import Dictionary, Encoder, Selection, Sources

Change = Callable[[Tensor, Positions], Tensor]
"""From the float32 stream `x` to `x' − x`."""

Target = Callable[[Tensor, Positions], Tensor]
"""From activations `a` to `a'`."""


def _plain_tails(subject: Subject, batch: Batch, edit: Restore, layers: set[int]) -> dict[int, Tensor]:
    """The streams of the source prompts, cut or padded on the left so that their tails line up with the batch's."""
    sources = [
        subject.chat.encode(edit.sources[row], ids[roles == Role.REPLY].tolist())
        for row, ids, roles in zip(batch.rows, batch.ids, batch.roles, strict=True)
    ]
    rows, width = range(len(sources)), batch.ids.shape[1]
    unpadded = subject.route_for(max(map(len, sources))) == "unpadded"
    parts = [
        streams(subject, collate(subject, sources, part, share=True), {}, layers)
        for part in ([[row] for row in rows] if unpadded else [rows])
    ]
    return {
        layer: torch.cat(
            [torch.nn.functional.pad(x, (0, 0, width - x.shape[1], 0)) for x in (p[layer] for p in parts)]
        )
        for layer in layers
    }


def _target(edit: FeatureEdit, features: list[Feature], encode: Encoder, reference: Tensor | None) -> Target:
    if isinstance(edit, Scale):
        return lambda a, _: edit.factor * a
    if isinstance(edit, Clamp):
        return lambda a, _: a.new_tensor([edit.values[f] for f in features]).expand_as(a)
    assert reference is not None
    held = encode(reference)
    return lambda a, at: a if at.generated else held


def _delta_acts(encode: Encoder, target: Target, feature_mask: Tensor, x: Tensor, at: Positions) -> Tensor:
    """Return `a' − a`, `[rows, tokens, features]`, with zeros outside each row's `feature_mask`."""
    acts = encode(x)
    return (target(acts, at) - acts) * feature_mask[at.alive, None]


def _feature_change(delta_acts: Change, W_dec: Tensor, x: Tensor, at: Positions) -> Tensor:
    return delta_acts(x, at) @ W_dec


def _control_change(
    delta_acts: Change, W_dec: Tensor, stand_ins: Tensor, axis: Tensor | None, x: Tensor, at: Positions
) -> Tensor:
    """Return a change along `stand_ins`, `[rows, features, d_model]`, with the norm of the real edit.

    The real edit's part along the unit vector `axis` is kept.
    """
    delta = delta_acts(x, at)
    edit, control = delta @ W_dec, delta @ stand_ins[at.alive]
    if axis is None:
        return normalize(control, dim=-1) * edit.norm(dim=-1, keepdim=True)
    kept = (edit @ axis)[..., None] * axis
    control = control - (control @ axis)[..., None] * axis
    return kept + normalize(control, dim=-1) * (edit - kept).norm(dim=-1, keepdim=True)


def _stand_ins(control: NormMatchedControl, batch: Batch, features: list[Feature]) -> Tensor:
    """Return `[rows, features, d_model]`, with zeros for a feature that has no stand-in."""
    by_row = (control.stand_ins[row if len(control.stand_ins) > 1 else 0] for row in batch.rows)
    vectors = torch.nn.functional.pad(torch.tensor(control.vectors, dtype=torch.float32), (0, 0, 0, 1))
    return vectors[torch.tensor([[chosen.get(f, -1) for f in features] for chosen in by_row])]


def _feature_changes(
    subject: Subject,
    saes: Sources,
    batch: Batch,
    edit: FeatureEdit,
    control: NormMatchedControl | None = None,
) -> Iterator[tuple[int, Change]]:
    sets = [frozenset(edit.sets[row if len(edit.sets) > 1 else 0]) for row in batch.rows]
    chosen = sorted(frozenset().union(*sets))
    by_layer = {layer: [f for f in chosen if f.layer == layer] for layer in {f.layer for f in chosen}}
    selections = {layer: saes[layer].select([f.index for f in by_layer[layer]]) for layer in by_layer}
    sites = {layer + selection.offset for layer, selection in selections.items()}
    references: dict[int, Tensor] = {}
    if isinstance(edit, Hold):
        references = streams(subject, batch, {}, sites)
    elif isinstance(edit, Restore):
        references = _plain_tails(subject, batch, edit, sites)
    for layer, selection in selections.items():
        features, site = by_layer[layer], layer + selection.offset
        feature_mask = torch.tensor(
            [[f in row_set for f in features] for row_set in sets], device=subject.device
        )
        target = _target(edit, features, selection.encode, references.get(site))
        delta_acts = partial(_delta_acts, selection.encode, target, feature_mask)
        if control is None:
            yield site, partial(_feature_change, delta_acts, selection.W_dec)
            continue
        axis = None
        if isinstance(control, CosineMatchedControl):
            axis = normalize(selection.W_dec.new_tensor(control.axis), dim=0)
        stand_ins = _stand_ins(control, batch, features).to(subject.device)
        yield site, partial(_control_change, delta_acts, selection.W_dec, stand_ins, axis)


def _ablation_control(subject: Subject, batch: Batch, edit: AblationControl) -> Iterator[tuple[int, Change]]:
    unit = normalize(torch.tensor(edit.vector, dtype=torch.float32, device=subject.device), dim=0)
    others = unit.new_tensor(edit.others[list(batch.rows)])
    others = normalize(others - (others @ unit)[:, None] * unit, dim=-1)
    # One call of a model may show a hook the prompt and the new tokens in turn, so each has its entry.
    below: dict[bool, Tensor] = {}

    def change(layer: int, x: Tensor, at: Positions) -> Tensor:
        along = x @ unit
        written = along - below[at.generated] if layer else along
        below[at.generated] = along
        return -written[..., None] * others[at.alive, None]

    for layer in range(len(subject.layers)):
        yield layer, partial(change, layer)


def _replacement(sae: Dictionary | None, x: Tensor, _: Positions) -> Tensor:
    return -x if sae is None else sae.reconstruct(x) - x


def _error_along(sae: Dictionary, unit: Tensor, x: Tensor, _: Positions) -> Tensor:
    return ((sae.reconstruct(x) - x) @ unit)[..., None] * unit


def _patch(edit: Patch, batch: Batch, x: Tensor, at: Positions) -> Tensor:
    if at.generated:
        return torch.zeros_like(x)
    given = torch.cat([x.new_tensor(edit.streams[row]) for row in batch.rows])
    return x.masked_scatter(batch.content[..., None], given) - x


def _changes(subject: Subject, saes: Sources, batch: Batch, edit: Edit) -> Iterator[tuple[int, Change]]:
    if isinstance(edit, Ablate | Add):
        vector = torch.tensor(edit.vector, dtype=torch.float32, device=subject.device)
        if isinstance(edit, Add):
            yield edit.layer, lambda x, _: vector.expand_as(x)
        else:
            unit = normalize(vector, dim=0)
            for layer in range(len(subject.layers)):
                yield layer, lambda x, _: -(x @ unit)[..., None] * unit
    elif isinstance(edit, AblationControl):
        yield from _ablation_control(subject, batch, edit)
    elif isinstance(edit, NormMatchedControl):
        yield from _feature_changes(subject, saes, batch, edit.edit, edit)
    elif isinstance(edit, Replace):
        sae = saes[edit.layer]
        assert isinstance(sae, Dictionary)
        yield edit.layer + sae.offset, partial(_replacement, None if edit.zeros else sae)
    elif isinstance(edit, AblateError):
        sae = saes[edit.layer]
        assert isinstance(sae, Dictionary)
        unit = normalize(sae.W_dec.new_tensor(edit.vector), dim=0)
        yield edit.layer + sae.offset, partial(_error_along, sae, unit)
    elif isinstance(edit, Patch):
        yield edit.layer, partial(_patch, edit, batch)
    else:
        yield from _feature_changes(subject, saes, batch, edit)


def _apply(changes: Sequence[tuple[Tensor, Change]], x: Tensor, at: Positions) -> Tensor:
    edited = stream = x.float()
    for roles, change in changes:
        edited = torch.where(torch.isin(at.roles, roles)[..., None], edited + change(stream, at), edited)
    return edited.to(x.dtype)


def make_hooks(subject: Subject, saes: Sources, batch: Batch, edits: Sequence[Edit]) -> Hooks:
    """Return the hooks that apply `edits` to this batch."""
    by_layer: dict[int, list[tuple[Tensor, Change]]] = defaultdict(list)
    for edit in edits:
        if batch.shared and Role.PREFIX in edit.roles:
            raise ValueError("an edit of the prefix needs a batch that does not share it")
        roles = torch.tensor(edit.roles, device=subject.device)
        for layer, change in _changes(subject, saes, batch, edit):
            by_layer[layer].append((roles, change))
    return {layer: partial(_apply, changes) for layer, changes in by_layer.items()}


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
