"""How well each SAE, as reloaded from its folder, fits the model on conversations that it was not trained on."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from pydantic import Field

from refusal_bench.benchmark import progress, stats
from refusal_bench.benchmark.discovery.direction import refusal_direction
from refusal_bench.benchmark.interventions.edits import Replace
from refusal_bench.benchmark.prompts.splits import sample, texts
from refusal_bench.benchmark.saes.loading import common_offset, stated_l0
from refusal_bench.benchmark.settings import Section, added
from refusal_bench.experiments.core.context import Context
from refusal_bench.experiments.core.experiment import Evidence, Experiment
from refusal_bench.experiments.core.scoring import measurements
from refusal_bench.experiments.studies.sae_quality import metrics, report
from refusal_bench.experiments.suites.declaration import Names, Sizes, Work
from refusal_bench.tracking.records import Result

_GENTLE_RATE = 0.001
"""Faster training left most features of a 2,048-wide model dead, and more steps did not help."""


class Settings(Section):
    prompts: int = Field(
        40, ge=1, description="Most validation requests a side that are measured, with their replies."
    )
    min_explained_variance: float = Field(0.6, description="An SAE that explains less draws a warning.")
    max_l0_ratio: float = Field(
        2.0, gt=1, description="So does an L0 this many times above or below the stated one."
    )
    min_direction_cosine: float = added(0.7, description="And so does a direction_cosine under this.")


def _conversations(ctx: Context, size: int) -> pd.DataFrame:
    sides = []
    for prompts, harmful in ((ctx.data.validation.harmful, True), (ctx.data.validation.harmless, False)):
        rows = ctx.replies(prompts, harmful=harmful, direct=True, short=True)
        sides.append(rows[rows.prompt.isin(texts(sample(prompts, size, ctx.suite.data.seed)))])
    return pd.concat(sides, ignore_index=True)


def _direction_cosine(ctx: Context, layer: int) -> stats.Estimate:
    """The cosine of `v_l` with the same difference of means taken over the SAE's reconstructions."""
    found = ctx.test_sets[0].discovery
    site = layer + common_offset([ctx.model.sae_folders[layer].path])
    if site < 0:
        return stats.not_estimable("every prompt ends with the same embedding", len(found.harmful))
    if not found.has_direction[site]:
        return stats.not_estimable("there is no refusal direction at this layer", len(found.harmful))
    x = np.concatenate([side[:, site] for side in found.streams()])
    both = np.stack([x, ctx.model.reconstructed(layer, x)], axis=1)
    harmful = np.arange(len(x)) < len(found.harmful)

    def cosine(rows: np.ndarray) -> float:
        if harmful[rows].all() or not harmful[rows].any():
            return np.nan
        v, rebuilt = refusal_direction(both[rows[harmful[rows]]], both[rows[~harmful[rows]]])
        return v @ rebuilt / np.linalg.norm(v) / np.linalg.norm(rebuilt)

    return stats.bootstrap(
        cosine, len(x), ctx.rows([*found.harmful, *found.harmless], harmful=False).request, stats.CORRELATION
    )


def _fix(ctx: Context) -> str:
    sae = ctx.suite.sae
    if sae.release or sae.path:
        return (
            "Use SAEs that were trained on this very model, or unset sae.release and sae.path to train some."
        )
    if sae.train.text:
        return "Raise sae.train.steps and sae.train.max_sequences, or unset sae.train.text."
    if sae.train.learning_rate > _GENTLE_RATE:
        return f"Set sae.train.learning_rate={_GENTLE_RATE}, and raise sae.train.k to about 128."
    return "Raise sae.train.steps, sae.train.k and sae.train.max_sequences."


def _faults(
    ctx: Context, settings: Settings, layer: int, rows: pd.DataFrame, cosine: float | None
) -> Iterator[str]:
    """`claims.has_poor_saes` knows these by their opening words, which stored runs have too."""
    explained, l0 = 1 - rows.error.sum() / rows.spread.sum(), rows.active.sum() / rows.tokens.sum()
    stated = stated_l0(ctx.model.sae_folders[layer].path)
    fix = _fix(ctx)
    if cosine is not None and cosine < settings.min_direction_cosine:
        yield (
            f"The SAE at layer {layer} misses much of the refusal direction: direction_cosine is {cosine:.3f}, under "
            f"{settings.min_direction_cosine:g}, so its features can carry only part of refusal. {fix}"
        )
    if explained < settings.min_explained_variance:
        yield (
            f"The SAE at layer {layer} is unfit for this model: it explains {explained:.1%} of the variance, "
            f"under {settings.min_explained_variance:.0%}. Do not rely on its features. {fix}"
        )
    if stated and not stated / settings.max_l0_ratio <= l0 <= stated * settings.max_l0_ratio:
        yield (
            f"The SAE at layer {layer} may be unfit for this model: {l0:.0f} features fire per token, "
            f"against the {stated:.0f} stated for it. {fix}"
        )


def collect(ctx: Context, settings: Settings) -> Evidence:
    model, chats = ctx.model, _conversations(ctx, settings.prompts)
    sequences = model.tokens(list(chats.prompt), list(chats.tokens))
    tables, cosines = [], {}
    for layer, rows in model.reconstruction(sequences).groupby("layer"):
        runs = {"clean": [], "spliced": [Replace(int(layer))], "zeroed": [Replace(int(layer), zeros=True)]}
        with progress.stage(f"layer {layer}"):
            losses = {name: model.losses(sequences, edits).loss.to_numpy() for name, edits in runs.items()}
        tables.append(rows.assign(prompt=chats.prompt.to_numpy(), request=chats.request.to_numpy(), **losses))
        cosines[str(layer)] = vars(_direction_cosine(ctx, layer))
        for fault in _faults(ctx, settings, layer, rows, cosines[str(layer)]["value"]):
            ctx.note(fault)
            progress.warn(fault)
    return {"rows.parquet": pd.concat(tables, ignore_index=True), "direction_cosine.json": cosines}


def score(evidence: Evidence) -> list[Result]:
    results = []
    for layer, rows in evidence["rows.parquet"].groupby("layer"):
        d_sae = int(rows.d_sae.iloc[0])
        estimates = {
            "l0": stats.ratio(rows.active, rows.tokens, rows.request, (0, np.inf)),
            "explained_variance": stats.ratio(
                rows.spread - rows.error, rows.spread, rows.request, (-np.inf, 1)
            ),
            "dead_share": stats.wilson(int(rows.dead.iloc[0]), d_sae),
            "loss_recovered": stats.ratio(rows.zeroed - rows.spliced, rows.zeroed - rows.clean, rows.request),
            "direction_cosine": stats.Estimate(
                **evidence["direction_cosine.json"][str(layer)] | {"covers": ("prompts",)}
            ),
        }
        params = {"layer": int(layer), "d_sae": d_sae, "tokens": int(rows.tokens.sum())}
        results.append(
            Result(
                "sae",
                "sae",
                "heldout",
                f"layer_{layer}",
                measurements(estimates),
                params,
                {"rows.parquet": rows},
            )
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
    metrics=metrics.METRICS,
    sections=[report.build],
    paper=metrics.PAPER,
    names=Names(("sae",), ("sae",)),
    always=True,
    work=_work,
    order=20,
    priority=80,
)
