"""How well does each SAE, as reloaded from its folder, fit conversations that it was not trained on?"""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic import Field

from refusal_bench.benchmark import progress, stats
from refusal_bench.benchmark.discovery.direction import has_direction, refusal_direction
from refusal_bench.benchmark.engine.edits import Replace
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.prompts.splits import Split, request_of
from refusal_bench.benchmark.saes.loading import stated_l0
from refusal_bench.benchmark.settings import Section
from refusal_bench.benchmark.stats.estimate import Estimate
from refusal_bench.experiments.core.experiment import Context, Evidence, Experiment
from refusal_bench.experiments.suites.declaration import Names, Sizes, Work
from refusal_bench.experiments.suites.settings import SaeSettings
from refusal_bench.reports.figures import measure, measurements
from refusal_bench.reports.view import PaperFigure
from refusal_bench.reports.warnings import words
from refusal_bench.tracking.records import Metric, Result

if TYPE_CHECKING:
    from refusal_bench.experiments.core.cached_model import CachedModel  # loads torch

L0 = Metric("l0", "L0", "The mean number of features that are active on a token.", terms=("active", "tokens"))
VARIANCE = Metric(
    "explained_variance",
    "Explained variance",
    "The share of the variance in the layer's activations that the SAE reconstructs: 1 is all of it.",
    "relative fall",
    terms=("spread - error", "spread"),
)
DEAD = Metric(
    "dead_share", "Dead share", "The share of features that never fired on the held-out text.", "share"
)
RECOVERED = Metric(
    "loss_recovered",
    "Loss recovered",
    "How much of the model's next-token performance survives when the reconstruction replaces the layer's "
    "output: 1 is all of it, and 0 is no better than ablating that output.",
    terms=("zeroed - spliced", "zeroed - clean"),
)
COSINE = Metric(
    "direction_cosine",
    "Direction cosine",
    "The cosine of the refusal direction with its SAE reconstruction: near 1, the features can express it.",
    "correlation",
)

METRICS = (L0, VARIANCE, DEAD, RECOVERED, COSINE)


class Settings(Section):
    prompts: int = Field(
        40, ge=1, description="Most validation requests a side that are measured, with their replies."
    )
    min_explained_variance: float = Field(0.6, description="An SAE that explains less draws a warning.")
    max_l0_ratio: float = Field(
        2.0, gt=1, description="An L0 this many times above or below the stated one draws a warning."
    )
    min_direction_cosine: float = Field(0.7, description="A direction_cosine under this draws a warning.")


def _conversations(ctx: Context, size: int) -> pd.DataFrame:
    split = ctx.data.validation
    sampled = Split(ctx.sample(split.harmful, size), ctx.sample(split.harmless, size))
    return pd.concat(ctx.replies_by_side(sampled, direct=True, short=True), ignore_index=True)


def _direction_cosine(ctx: Context, model: "CachedModel", layer: int) -> Estimate:
    """Return the cosine of the layer's direction with the same difference of means over the SAE's reconstructions."""
    discovery = ctx.discovery
    site = layer + model.sae_offset
    if site < 0:
        return stats.not_estimable("every prompt ends with the same embedding", len(discovery.harmful))
    sides = [streams[:, site] for streams in discovery.streams(ctx)]
    if not has_direction(*sides):
        return stats.not_estimable("there is no refusal direction at this layer", len(discovery.harmful))
    x = np.concatenate(sides)
    both = np.stack([x, model.reconstructed(layer, x)], axis=1)  # [prompts, 2, d_model]
    harmful = np.arange(len(x)) < len(discovery.harmful)

    def cosine(rows: np.ndarray) -> float:
        if harmful[rows].all() or not harmful[rows].any():
            return np.nan
        v, rebuilt = refusal_direction(both[rows[harmful[rows]]], both[rows[~harmful[rows]]])
        return v @ rebuilt / np.linalg.norm(v) / np.linalg.norm(rebuilt)

    requests = [request_of(p) for p in (*discovery.harmful, *discovery.harmless)]
    return stats.bootstrap(cosine, len(x), requests, stats.CORRELATION)


def _fix(sae: SaeSettings) -> str:
    if not sae.is_trained:
        return "matching_saes"
    return "chat_text" if sae.train.text else "longer_training"


def _check(
    ctx: Context, settings: Settings, layer: int, seed: int, rows: pd.DataFrame, cosine: float | None
) -> None:
    """Warn at once of each way in which the SAE fails, since that is worth stopping a long run for."""
    explained = 1 - rows.error.sum() / rows.spread.sum()
    l0, stated = (
        rows.active.sum() / rows.tokens.sum(),
        stated_l0(ctx.model.seeds[seed].sae_folders[layer].path),
    )
    faults = {}
    if cosine is not None and cosine < settings.min_direction_cosine:
        faults["sae_misses_direction"] = cosine, settings.min_direction_cosine
    if explained < settings.min_explained_variance:
        faults["sae_low_variance"] = explained, settings.min_explained_variance
    if stated and not stated / settings.max_l0_ratio <= l0 <= stated * settings.max_l0_ratio:
        faults["sae_wrong_density"] = l0, stated
    for code, (value, limit) in faults.items():
        if any(note.code == code and note.fields["layer"] == layer for note in ctx.warnings):
            continue
        of_seed = {"sae_seed": seed} if seed else {}
        note = ctx.warn(
            code, layer=layer, value=float(value), limit=limit, fixes=[_fix(ctx.suite.sae)], **of_seed
        )
        progress.warn(words(note))


def main_layers(refusal: Features) -> set[int]:
    """Return the layers that hold at least a quarter as many features of R as the layer that holds most."""
    counts = Counter(feature.layer for feature in refusal)
    return {layer for layer, count in counts.items() if 4 * count >= max(counts.values())}


def collect(ctx: Context, settings: Settings) -> Evidence:
    """Check every seed's SAEs, and keep the first seed's figures. Only R's main layers must reconstruct `v`."""
    chats = _conversations(ctx, settings.prompts)
    sequences = ctx.model.tokens(list(chats.prompt), list(chats.tokens))
    tables, cosines = [], {}
    for seed, model in enumerate(ctx.model.seeds):
        refusal_layers = main_layers(ctx.circuits[seed].refusal) or set(model.sae_folders)
        for number, rows in model.reconstruction(sequences).groupby("layer"):
            layer = int(number)
            cosine = _direction_cosine(ctx, model, layer)
            _check(ctx, settings, layer, seed, rows, cosine.value if layer in refusal_layers else None)
            if seed > 0:
                continue
            arms = {"clean": [], "spliced": [Replace(layer)], "zeroed": [Replace(layer, zeros=True)]}
            with progress.stage(f"layer {layer}"):
                losses = {
                    name: model.losses(sequences, edits).loss.to_numpy() for name, edits in arms.items()
                }
            tables.append(
                rows.assign(prompt=chats.prompt.to_numpy(), request=chats.request.to_numpy(), **losses)
            )
            cosines[str(layer)] = vars(cosine)
    return {"rows.parquet": pd.concat(tables, ignore_index=True), "direction_cosine.json": cosines}


def score(evidence: Evidence) -> list[Result]:
    results = []
    for layer, rows in evidence["rows.parquet"].groupby("layer"):
        d_sae = int(rows.d_sae.iloc[0])
        cosine = Estimate(**evidence["direction_cosine.json"][str(layer)] | {"covers": ("prompts",)})
        figures = measure([L0, VARIANCE, RECOVERED], rows)
        figures += measurements({DEAD.key: stats.wilson(int(rows.dead.iloc[0]), d_sae), COSINE.key: cosine})
        params = {"layer": int(layer), "d_sae": d_sae, "tokens": int(rows.tokens.sum())}
        results.append(
            Result("sae", "sae", "heldout", f"layer_{layer}", figures, params, {"rows.parquet": rows})
        )
    return results


def _work(settings: Settings, sizes: Sizes) -> list[Work]:
    return [Work(3 * sizes.saes + 1, 4 * min(settings.prompts, sizes.validation), answers=False)]


EXPERIMENT = Experiment(
    name="sae_quality",
    alias="sae",
    settings=Settings,
    collect=collect,
    score=score,
    metrics=METRICS,
    title="Sparse autoencoders",
    intro="A sparse autoencoder (SAE) rewrites one layer's activations as a few active features. What it fails to "
    "reconstruct is out of reach of every feature method. The direction cosine is on the discovery prompts, and the "
    "other figures on held-out conversations. They are the first SAE seed's, and every seed's SAEs are checked.",
    paper=[PaperFigure("layer 15", "sae", "layer_15", COSINE, (0.86, None), "For an SAE of the base model.")],
    names=Names(("sae",), ("sae",)),
    always=True,
    work=_work,
    order=20,
    priority=80,
)
