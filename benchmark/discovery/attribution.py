"""How much each feature carries of the change from refusing to answering.

The clean run is a harmful prompt; the corrupt run is the same prompt with the refusal direction ablated.
The metric is `m = logit(corrupt run's first token) − logit(refusal token)`. A feature's score at a token is
`(a_i(x_corrupt) − a_i(x_clean)) · (g · d_i)`, where `g` is a gradient of `m` at the feature's layer. The
decoder is affine, so no SAE needs to sit in the backward pass.

`paper` averages `g` over streams mixed at every SAE layer at once, and the score over tokens. Each later
mix damps the gradient, which favours late layers. `patching` takes `g` in the clean run and sums over
tokens: the first-order estimate of the exact effect, in one pass.

The clean run may itself be `under` some feature edits. Features are then read before their own layer's edits.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from refusal_bench.benchmark.devices.backend import give_back
from refusal_bench.benchmark.engine.edits import Ablate, Scale
from refusal_bench.benchmark.engine.hooks import make_hooks
from refusal_bench.benchmark.engine.intervention import Intervention
from refusal_bench.benchmark.engine.sae_passes import Inputs, with_each_sae
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.models.chat import Tokens
from refusal_bench.benchmark.models.passes import Batch, Hook, Hooks, Positions, next_logits, recording
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.saes.dictionary import Dictionaries, Dictionary, Selection, Sources, sites
from refusal_bench.benchmark.saes.statistics import Columns, by_row, feature_columns, joined

Estimator = Literal["paper", "patching"]
PAPER_STEPS = 10
COST = 8
"""A backward pass takes this many times fewer prompts at once than generation does."""

_SAVED_WIDTHS = 24
"""A layer saves about this many times `d_model` values a token for the backward pass."""
_LEAST_BYTES = 320 * 2**20
_SHARE_OF_WEIGHTS = 1 / 4

_Prompt = tuple[Inputs, bool]
"""By layer, its clean stream, corrupt stream and gradient, each `[tokens, d_model]`; and `unmoved`."""


@dataclass(frozen=True)
class _Metric:
    answer: Tensor
    refusal: Tensor
    unmoved: Tensor
    """Rows whose corrupt run still opens with the refusal token, so that its runner-up is the answer."""

    def __call__(self, logits: Tensor) -> Tensor:
        return (logits.gather(1, self.answer) - logits.gather(1, self.refusal))[:, 0]


def _metric(clean: Tensor, corrupt: Tensor, refusal_tokens: Sequence[int]) -> _Metric:
    """`refusal_tokens` lists the commonest first."""
    first = clean.argmax(dim=-1, keepdim=True)
    refusal = torch.where(torch.isin(first, first.new_tensor(refusal_tokens)), first, refusal_tokens[0])
    answer = corrupt.scatter(1, refusal, -torch.inf).argmax(dim=-1, keepdim=True)
    return _Metric(answer, refusal, corrupt.argmax(dim=-1) == refusal[:, 0])


def _run(
    subject: Subject, batch: Batch, hooks: Hooks, layers: Sequence[int]
) -> tuple[Tensor, dict[int, Tensor]]:
    recorded: dict[int, Tensor] = {}
    return next_logits(subject, batch, recording(hooks, layers, recorded)), recorded


def _mix(
    corrupt: Tensor, alpha: float, edit: Hook | None, before: list[Tensor], x: Tensor, at: Positions
) -> Tensor:
    before.append(x.detach())
    return torch.lerp(edit(x, at) if edit else x, corrupt, alpha).requires_grad_()


def _summed_scores(
    sae: Dictionary, clean: list[Tensor], corrupt: list[Tensor], gradients: list[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each prompt, the features that moved and their scores, summed over tokens."""
    for before, after, g in zip(sae.encode_each(clean), sae.encode_each(corrupt), gradients, strict=True):
        change = after - before
        moved = change.abs().amax(dim=0).nonzero()[:, 0]
        scores = (change[:, moved] * (sae.W_dec.index_select(0, moved) @ g.T).T).sum(dim=0)
        yield moved[scores != 0], scores[scores != 0]


def _parts(subject: Subject, batch: Batch, lowest: int) -> Iterator[Batch]:
    """The batch in parts whose backward pass takes about the same memory, however far down it goes."""
    per_token = _SAVED_WIDTHS * subject.config.hidden_size * subject.model.dtype.itemsize
    saved = batch.ids.numel() * (len(subject.layers) - lowest) * per_token
    weights = sum(weight.nbytes for weight in subject.model.parameters())
    size = math.ceil(len(batch.rows) / math.ceil(saved / max(_LEAST_BYTES, _SHARE_OF_WEIGHTS * weights)))
    for start in range(0, len(batch.rows), size):
        rows = slice(start, start + size)
        yield Batch(batch.rows[rows], batch.shared, batch.ids[rows], batch.roles[rows])


def _passes(
    subject: Subject,
    batch: Batch,
    ablation: Hooks,
    under: Hooks,
    site_of: Mapping[int, int],
    refusal_tokens: Sequence[int],
    steps: int,
) -> Iterator[_Prompt]:
    layers = list(site_of.values())
    corrupt_logits, corrupt = _run(subject, batch, ablation, layers)
    gradients = {layer: torch.zeros_like(x, dtype=torch.float32) for layer, x in corrupt.items()}
    for step in range(steps):
        with torch.enable_grad():
            before: dict[int, list[Tensor]] = {layer: [] for layer in layers}
            mixes = {n: partial(_mix, corrupt[n], step / steps, under.get(n), before[n]) for n in layers}
            logits, mixed = _run(subject, batch, mixes, layers)
            if step == 0:
                clean = {layer: x for layer, [x] in before.items()}
                metric = _metric(logits, corrupt_logits, refusal_tokens)
            step_gradients = torch.autograd.grad(metric(logits).sum(), [mixed[layer] for layer in layers])
        for layer, gradient in zip(layers, step_gradients, strict=True):
            gradients[layer] += gradient.float() / steps
    for row, (content, unmoved) in enumerate(zip(batch.content, metric.unmoved.tolist(), strict=True)):
        kept = (clean, corrupt, gradients)
        yield {layer: [x[site][row, content] for x in kept] for layer, site in site_of.items()}, unmoved


def _capture(
    site_of: Mapping[int, int],
    refusal_tokens: Sequence[int],
    steps: int,
    under: Callable[[Batch], Hooks],
    subject: Subject,
    batch: Batch,
    ablation: Hooks,
) -> list[_Prompt]:
    prompts: list[_Prompt] = []
    for part in _parts(subject, batch, min(site_of.values())):
        prompts += _passes(subject, part, ablation, under(part), site_of, refusal_tokens, steps)
        give_back()
    return prompts


def _scores(estimator: Estimator, layer: int, sae: Dictionary, inputs: list[list[Tensor]]) -> list[Columns]:
    clean, corrupt, gradients = map(list, zip(*inputs, strict=True))
    return [
        feature_columns(layer, moved, score=scores / (len(x) if estimator == "paper" else 1))
        for x, (moved, scores) in zip(clean, _summed_scores(sae, clean, corrupt, gradients), strict=True)
    ]


def attribute(
    subject: Subject,
    saes: Dictionaries,
    prompts: Sequence[Tokens],
    ablation: Ablate | None,
    refusal_tokens: Sequence[int],
    estimator: Estimator,
    folder: Path | None = None,
    under: tuple[Sources, Sequence[Scale]] = ({}, ()),
) -> pd.DataFrame:
    """One row per (`row` of `prompts`, `layer`, `feature`) whose `score` is not zero.

    `unmoved` marks the prompts whose first token the ablation did not change. `folder` takes a temporary file.
    With no `ablation`, the corrupt run is the unedited model's.
    """
    steps, (sources, edits) = PAPER_STEPS if estimator == "paper" else 1, under
    capture = partial(
        _capture, sites(saes), refusal_tokens, steps, lambda batch: make_hooks(subject, sources, batch, edits)
    )
    corrupting, score = [ablation] if ablation else [], partial(_scores, estimator)
    results = with_each_sae(subject, saes, prompts, corrupting, capture, score, cost=COST, folder=folder)
    subject.packed.page_out_originals()
    table = by_row([joined(layers) for layers, _ in results])
    return table.assign(unmoved=np.array([unmoved for _, unmoved in results])[table.row])


def _shift(change: Tensor, x: Tensor, _: Positions) -> Tensor:
    return (x + change).to(x.dtype)


def exact_effects(
    subject: Subject,
    saes: Sources,
    prompts: Sequence[Tokens],
    ablation: Ablate,
    refusal_tokens: Sequence[int],
    features: Features,
) -> np.ndarray:
    """`[prompts, features]`: the change in `m` when that one feature takes its corrupt values."""
    selections = [saes[f.layer].select([f.index]) for f in features]
    feature_sites = [f.layer + selection.offset for f, selection in zip(features, selections, strict=True)]
    layers = sorted(set(feature_sites))

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[np.ndarray]:
        corrupt_logits, corrupt = _run(subject, batch, hooks, layers)
        clean_logits, clean = _run(subject, batch, {}, layers)
        metric = _metric(clean_logits, corrupt_logits, refusal_tokens)
        effects = []
        for site, selection in zip(feature_sites, selections, strict=True):
            moved = (selection.encode(corrupt[site]) - selection.encode(clean[site])) * batch.content[
                ..., None
            ]
            patch = {site: partial(_shift, moved * selection.W_dec[0])}
            effects.append(metric(next_logits(subject, batch, patch)) - metric(clean_logits))
        return list(torch.stack(effects, dim=1).cpu().numpy())

    return np.stack(Intervention(subject, saes, [ablation], read, cost=4).run(prompts))


def _set_to(selection: Selection, target: Tensor, content: Tensor, x: Tensor, _: Positions) -> Tensor:
    return (x + ((target - selection.encode(x)) * content[..., None]) @ selection.W_dec).to(x.dtype)


def joint_effect(
    subject: Subject,
    saes: Sources,
    prompts: Sequence[Tokens],
    ablation: Ablate,
    refusal_tokens: Sequence[int],
    features: Features,
) -> np.ndarray:
    """`[prompts]`: the change in `m` when all of `features` take their corrupt values together."""
    chosen = (
        (layer, saes[layer].select([f.index for f in features if f.layer == layer]))
        for layer in sorted({f.layer for f in features})
    )
    by_site = {layer + selection.offset: selection for layer, selection in chosen}

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[float]:
        corrupt_logits, corrupt = _run(subject, batch, hooks, list(by_site))
        clean_logits, _ = _run(subject, batch, {}, list(by_site))
        metric = _metric(clean_logits, corrupt_logits, refusal_tokens)
        patch = {
            site: partial(_set_to, selection, selection.encode(corrupt[site]), batch.content)
            for site, selection in by_site.items()
        }
        return (metric(next_logits(subject, batch, patch)) - metric(clean_logits)).tolist()

    return np.array(Intervention(subject, saes, [ablation], read, cost=4).run(prompts))
