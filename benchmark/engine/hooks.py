"""Carrying out edits as hooks on the residual stream of a batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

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
    Level,
    NormMatchedControl,
    Patch,
    Replace,
    Restore,
    RestoreStream,
    Roles,
    Scale,
)
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.passes import Batch, Hooks, Positions, collate, streams
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.saes.dictionary import Dictionary, Encoder, Sources

Change = Callable[[Tensor, Positions], Tensor]
"""From the float32 stream `x` to `x' − x`."""

Target = Callable[[Tensor, Positions], Tensor]
"""From activations `a` to `a'`."""


class _LayerEdit(NamedTuple):
    """One layer's part of a feature edit. `delta_acts` gives `a' − a`, `[rows, tokens, features]`."""

    features: list[Feature]
    delta_acts: Change
    W_dec: Tensor

    def change(self, x: Tensor, at: Positions) -> Tensor:
        return self.delta_acts(x, at) @ self.W_dec


def _has_role(at: Positions, roles: Roles) -> Tensor:
    """Return a mask of `[rows, tokens, 1]`."""
    return torch.isin(at.roles, at.roles.new_tensor(roles))[..., None]


def _plain_tails(
    subject: Subject, batch: Batch, edit: Restore | RestoreStream, layers: set[int]
) -> dict[int, Tensor]:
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


def _layer_edits(subject: Subject, saes: Sources, batch: Batch, edit: FeatureEdit) -> dict[int, _LayerEdit]:
    """Return the edit's parts, by the decoder layer whose output each changes."""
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
    parts = {}
    for layer, selection in selections.items():
        features, site = by_layer[layer], layer + selection.offset
        feature_mask = torch.tensor(
            [[f in row_set for f in features] for row_set in sets], device=subject.device
        )
        target = _target(edit, features, selection.encode, references.get(site))
        delta_acts = partial(_delta_acts, selection.encode, target, feature_mask)
        parts[site] = _LayerEdit(features, delta_acts, selection.W_dec)
    return parts


def _deltas_under(
    subject: Subject, batch: Batch, parts: Mapping[int, _LayerEdit], roles: Roles
) -> dict[int, Tensor]:
    """Return each layer's `a' − a` in a pass under the whole edit."""
    deltas = {}

    def change(site: int, x: Tensor, at: Positions) -> Tensor:
        deltas[site] = parts[site].delta_acts(x, at)
        return deltas[site] @ parts[site].W_dec

    streams(
        subject, batch, {site: partial(_apply, [(roles, partial(change, site))]) for site in parts}, parts
    )
    return deltas


def _as_treated(part: _LayerEdit, treated: Tensor, roles: Roles) -> Change:
    """Return a `delta_acts` that is `treated` on the prompt, and keeps that proportion on generated tokens."""
    proportion = treated.new_ones(len(treated))

    def norm(delta: Tensor, at: Positions) -> Tensor:
        return (delta @ part.W_dec * _has_role(at, roles)).norm(dim=(1, 2))

    def delta_acts(x: Tensor, at: Positions) -> Tensor:
        untreated = part.delta_acts(x, at)
        if at.generated:
            return untreated * proportion[at.alive, None, None]
        proportion[:] = (norm(treated, at) / norm(untreated, at)).nan_to_num(nan=1, posinf=1)
        return treated

    return delta_acts


def _control_change(
    part: _LayerEdit, vectors: Tensor, stand_ins: Tensor, axis: Tensor | None, x: Tensor, at: Positions
) -> Tensor:
    """Return a change along other `vectors`, with the real edit's norm, and with its part along the unit `axis`.

    `stand_ins` is `[rows, features]`, and has each feature's row of `vectors`.
    """
    delta = part.delta_acts(x, at)
    amounts = delta.new_zeros(*delta.shape[:2], len(vectors))
    amounts.scatter_add_(2, stand_ins[at.alive, None].expand_as(delta), delta)
    edit, control = delta @ part.W_dec, amounts @ vectors
    if axis is None:
        return normalize(control, dim=-1) * edit.norm(dim=-1, keepdim=True)
    kept = (edit @ axis)[..., None] * axis
    control = control - (control @ axis)[..., None] * axis
    return kept + normalize(control, dim=-1) * (edit - kept).norm(dim=-1, keepdim=True)


def _stand_ins(control: NormMatchedControl, batch: Batch, part: _LayerEdit) -> tuple[Tensor, Tensor]:
    """Return the vectors that this batch uses, and each feature's row of them. One with no stand-in gets zeros."""
    by_row = (control.stand_ins[row if len(control.stand_ins) > 1 else 0] for row in batch.rows)
    wanted = torch.tensor([[chosen.get(f, -1) for f in part.features] for chosen in by_row])
    used, places = wanted.unique(return_inverse=True)
    vectors = torch.tensor(control.vectors[used.numpy()]) * (used >= 0)[:, None]
    return vectors.to(part.W_dec), places.to(part.W_dec.device)


def _norm_matched(
    subject: Subject, saes: Sources, batch: Batch, control: NormMatchedControl
) -> Iterator[tuple[int, Change]]:
    parts = _layer_edits(subject, saes, batch, control.edit)
    roles = control.roles
    if len(parts) > 1:
        for site, treated in _deltas_under(subject, batch, parts, roles).items():
            parts[site] = parts[site]._replace(delta_acts=_as_treated(parts[site], treated, roles))
    for site, part in parts.items():
        axis = None
        if isinstance(control, CosineMatchedControl):
            axis = normalize(part.W_dec.new_tensor(control.axis), dim=0)
        yield site, partial(_control_change, part, *_stand_ins(control, batch, part), axis)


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


def _levelling(edit: Level, x: Tensor, _: Positions) -> Tensor:
    unit = normalize(x.new_tensor(edit.vector), dim=0)
    return -edit.dose * ((x - x.new_tensor(edit.origin)) @ unit)[..., None] * unit


def _restoration(tails: Tensor, x: Tensor, at: Positions) -> Tensor:
    return torch.zeros_like(x) if at.generated else tails - x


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
    elif isinstance(edit, Level):
        yield edit.layer, partial(_levelling, edit)
    elif isinstance(edit, AblationControl):
        yield from _ablation_control(subject, batch, edit)
    elif isinstance(edit, NormMatchedControl):
        yield from _norm_matched(subject, saes, batch, edit)
    elif isinstance(edit, RestoreStream):
        for layer, tails in _plain_tails(subject, batch, edit, set(edit.layers)).items():
            yield layer, partial(_restoration, tails)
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
        for site, part in _layer_edits(subject, saes, batch, edit).items():
            yield site, part.change


def _apply(changes: Sequence[tuple[Roles, Change]], x: Tensor, at: Positions) -> Tensor:
    edited = stream = x.float()
    for roles, change in changes:
        if not at.generated:
            edited = torch.where(_has_role(at, roles), edited + change(stream, at), edited)
        elif Role.REPLY in roles:
            edited = edited + change(stream, at)
    return edited.to(x.dtype)


def make_hooks(subject: Subject, saes: Sources, batch: Batch, edits: Sequence[Edit]) -> Hooks:
    """Return the hooks that apply `edits` to this batch."""
    by_layer: dict[int, list[tuple[Roles, Change]]] = defaultdict(list)
    for edit in edits:
        if batch.shared and Role.PREFIX in edit.roles:
            raise ValueError("an edit of the prefix needs a batch that does not share it")
        for layer, change in _changes(subject, saes, batch, edit):
            by_layer[layer].append((edit.roles, change))
    return {layer: partial(_apply, changes) for layer, changes in by_layer.items()}
