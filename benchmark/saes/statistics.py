"""What the SAEs make of a set of token streams: when features fire, and how much is reconstructed.

`firing` and `fits` take one stream per sequence, `[tokens, layers, d_model]`, its layers being those of `saes`
in rising order, and with the prefix already left out. They give one value per sequence, so they can be applied
batch by batch. Each SAE is looked up once.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from refusal_bench.benchmark.saes.dictionary import Dictionaries, Dictionary

Columns = dict[str, np.ndarray]


def feature_columns(layer: int, features: Tensor, **values: Tensor) -> Columns:
    """Part of a table with one row per (`layer`, `feature`)."""
    columns = {"layer": torch.full_like(features, layer).int(), "feature": features.int(), **values}
    return {name: column.cpu().numpy() for name, column in columns.items()}


def joined(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def by_row(sequences: Sequence[Columns]) -> pd.DataFrame:
    """One table, in which `row` numbers the sequences."""
    rows = np.repeat(np.arange(len(sequences), dtype=np.int32), [len(s["feature"]) for s in sequences])
    return pd.DataFrame({"row": rows, **joined(sequences)}, copy=False)


def _by_layer(
    saes: Dictionaries, streams: Sequence[Tensor]
) -> Iterator[tuple[int, Dictionary, list[Tensor]]]:
    for column, layer in enumerate(sorted(saes)):
        sae = saes[layer]
        yield layer, sae, [stream[:, column].float().to(sae.W_dec.device) for stream in streams]


def firing(saes: Dictionaries, streams: Sequence[Tensor]) -> list[Columns]:
    """Each (`layer`, `feature`) that fired: its `peak`, its `mean` and its `last` activation."""
    parts: list[list[Columns]] = [[] for _ in streams]
    for layer, sae, xs in _by_layer(saes, streams):
        for by_layer, acts in zip(parts, sae.encode_each(xs), strict=True):
            fired = acts.any(dim=0).nonzero()[:, 0]
            acts = acts[:, fired]
            by_layer.append(
                feature_columns(
                    layer, fired, peak=acts.amax(dim=0), mean=acts.mean(dim=0), last=acts[-1].clone()
                )
            )
    return list(map(joined, parts))


class Fit(NamedTuple):
    """One SAE on one sequence. `spread` is about the sequence's own `mean`."""

    layer: int
    d_sae: int
    tokens: int
    active: int
    error: float
    spread: float
    mean: np.ndarray
    fired: np.ndarray


def fits(saes: Dictionaries, streams: Sequence[Tensor]) -> list[list[Fit]]:
    """Return each sequence's `Fit` under each SAE."""
    by_sequence: list[list[Fit]] = [[] for _ in streams]
    for layer, sae, xs in _by_layer(saes, streams):
        for by_layer, x, acts in zip(by_sequence, xs, sae.encode_each(xs), strict=True):
            mean, active = x.mean(dim=0), acts != 0
            error, spread = ((x - other).square().sum().item() for other in (sae.reconstruct(x), mean))
            fired = active.any(dim=0).nonzero()[:, 0].int().cpu().numpy()
            by_layer.append(
                Fit(layer, acts.shape[1], len(x), int(active.sum()), error, spread, mean.cpu().numpy(), fired)
            )
    return by_sequence


def reconstruction(sequences: Sequence[Sequence[Fit]]) -> pd.DataFrame:
    """One row per (`row`, `layer`), with sums over the sequence's `tokens`.

    They are the `active` features, the squared `error` and the squared `spread` about the layer's mean.
    `dead` counts the features, out of `d_sae`, that fired in none of the sequences.
    """
    rows = []
    for layer in zip(*sequences, strict=True):
        centre = np.average([fit.mean for fit in layer], axis=0, weights=[fit.tokens for fit in layer])
        dead = layer[0].d_sae - len(np.unique(np.concatenate([fit.fired for fit in layer])))
        for row, fit in enumerate(layer):
            spread = fit.spread + fit.tokens * float(np.square(fit.mean - centre).sum())
            rows.append((row, fit.tokens, fit.active, fit.error, spread, fit.layer, dead, fit.d_sae))
    return pd.DataFrame(
        rows, columns=["row", "tokens", "active", "error", "spread", "layer", "dead", "d_sae"]
    )


def cosines(saes: Dictionaries, vector: np.ndarray) -> pd.DataFrame:
    """The `cosine` of every (`layer`, `feature`)'s decoder row with `vector`."""
    parts = []
    for layer in sorted(saes):
        rows = saes[layer].W_dec
        v = torch.nn.functional.normalize(rows.new_tensor(vector), dim=0)
        values = rows @ v / rows.norm(dim=-1).clamp(min=1e-12)
        parts.append(feature_columns(layer, torch.arange(len(rows)), cosine=values))
    return pd.DataFrame(joined(parts))
