"""Can the choice of features be trusted?

Attribution should rank features as their exact effects do, its scores should add up to their joint effect, and the
chosen features should be chosen again from other prompts.
"""

import numpy as np
import pandas as pd
from pydantic import Field

from refusal_bench.benchmark import progress, stats
from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.discovery.direction import refusal_direction
from refusal_bench.benchmark.prompts.splits import request_of, requests_of, texts
from refusal_bench.benchmark.settings import Section
from refusal_bench.benchmark.stats.estimate import Estimate
from refusal_bench.experiments.core.discovery import Discovery
from refusal_bench.experiments.core.experiment import Context, Evidence, Experiment
from refusal_bench.experiments.suites.data import source_name
from refusal_bench.experiments.suites.declaration import Names, Sizes, Work
from refusal_bench.reports.figures import measurements
from refusal_bench.reports.view import Finding
from refusal_bench.tracking.records import Metric, Result

FIDELITY = Metric(
    "attribution_fidelity",
    "Attribution fidelity",
    "The rank correlation between this run's attribution scores and the exact effect of changing each "
    "feature alone: 1 is the same order, and 0 is unrelated.",
    "correlation",
    headline=True,
)
PAPER_FIDELITY = Metric(
    "paper_attribution_fidelity",
    "Paper's attribution fidelity",
    "The same correlation for the paper's estimator of attribution.",
    "correlation",
)
JOINT = Metric(
    "joint_fidelity",
    "Joint fidelity",
    "The exact effect of changing all the chosen features together, over the sum of their first-order attribution "
    "scores: at 1 the scores add up, and below 1 the features overlap, as when later ones repeat earlier ones.",
)
STABILITY = Metric(
    "feature_stability",
    "Feature stability",
    "The mean share of the chosen features that are chosen again when the discovery prompts are resampled.",
    "share",
)


_FIDELITY_FEATURES = 40
_POOL_MARGIN = 10
"""A resampled `v` is compared with this many times `cossim_ap`'s candidates, not with every feature."""


class Settings(Section):
    prompts: int = Field(24, ge=1, description="Most requests on which exact effects are computed.")
    resamples: int = Field(
        100, ge=20, description="Resamples of the discovery prompts for feature_stability."
    )
    min_fidelity: float = Field(0.8, description="An attribution_fidelity under this draws a warning.")


def _by_prompt(scores: pd.DataFrame, index: pd.MultiIndex, prompts: int) -> np.ndarray:
    """Return attribution scores as `[prompts, features]`."""
    dense = np.zeros((prompts, len(index)))
    column = index.get_indexer(pd.MultiIndex.from_frame(scores[selection.KEY]))
    dense[scores.row[column >= 0], column[column >= 0]] = scores.score[column >= 0]
    return dense


def _effects(ctx: Context, discovery: Discovery, size: int) -> pd.DataFrame:
    """Return a row per prompt and feature: the `exact` effect, and its `used` and `paper` estimates."""
    prompts = ctx.sample(discovery.harmful, size)
    features = selection.top(discovery.table.cosine[discovery.table.live], _FIDELITY_FEATURES)
    index = selection.index_of(features)
    inputs = texts(prompts), discovery.ablation, discovery.refusal_tokens
    with progress.stage("exact effects"):
        columns = {"exact": ctx.model.exact_effects(*inputs, features)}
    for name, estimator in {"used": discovery.settings.estimator, "paper": "paper"}.items():
        with progress.stage(f"{estimator} estimator"):
            columns[name] = _by_prompt(ctx.model.attribution(*inputs, estimator), index, len(prompts))
    rows = ctx.rows(prompts, harmful=True).merge(index.to_frame(index=False), how="cross")
    return rows.assign(**{name: values.ravel() for name, values in columns.items()})


def _joint(ctx: Context, discovery: Discovery) -> pd.DataFrame:
    """Return, per prompt, the chosen features' `exact` effect together and their `summed` first-order scores."""
    features, prompts = discovery.features(), discovery.attributed
    if not features:
        return ctx.rows([], harmful=True).assign(exact=0.0, summed=0.0)
    inputs = texts(prompts), discovery.ablation, discovery.refusal_tokens
    with progress.stage("joint effect"):
        scores = ctx.model.attribution(*inputs, "patching")
        exact = ctx.model.exact_effects(*inputs, features, joint=True)
    summed = _by_prompt(scores, selection.index_of(features), len(prompts)).sum(axis=1)
    return ctx.rows(prompts, harmful=True).assign(exact=exact, summed=summed)


def _overlaps(ctx: Context, discovery: Discovery, resamples: int) -> list[float]:
    """Return the share of the chosen features that are chosen again, for each resample of the discovery requests.

    `v` and the mean attribution are recomputed. Each prompt keeps its attribution under the original `v`.
    """
    chosen, rule = set(discovery.features()), discovery.rule()
    if not chosen:
        return []
    wide = selection.Rule(_POOL_MARGIN * rule.k, _POOL_MARGIN * rule.k0, rule.strict)
    pool = selection.candidates(discovery.table, "cossim_ap", wide)
    decoders = ctx.model.unit_decoders(selection.features_of(pool.index))
    scores = _by_prompt(
        discovery.attribution(ctx, discovery.attributed), pool.index, len(discovery.attributed)
    )
    score_row = pd.Index(texts(discovery.attributed)).get_indexer(texts(discovery.harmful))
    harmful_x, harmless_x = (streams[:, discovery.layer] for streams in discovery.streams(ctx))
    requests = [[request_of(p) for p in side] for side in (discovery.harmful, discovery.harmless)]
    rng, overlaps = np.random.default_rng(0), []
    for _ in range(resamples):
        harmful, harmless = (stats.resample(side, rng) for side in requests)
        v = refusal_direction(harmful_x[harmful], harmless_x[harmless])
        rows = score_row[harmful][score_row[harmful] >= 0]
        table = pool.assign(cosine=decoders @ v, attribution=scores[rows].sum(axis=0))
        overlaps.append(len(chosen.intersection(selection.select(table, "cossim_ap", rule))) / len(chosen))
    return overlaps


def _warn_if_unfaithful(ctx: Context, settings: Settings, rows: pd.DataFrame) -> None:
    value = fidelity(rows, "used").value
    if value is None or value >= settings.min_fidelity:
        return
    applies = {
        "patching": ctx.suite.selection.estimator == "paper",
        "float32": ctx.model.hardware.dtype != "float32",
        "more_checked_prompts": True,
    }
    ctx.warn(
        "low_fidelity", value=value, limit=settings.min_fidelity, fixes=list(filter(applies.get, applies))
    )


def collect(ctx: Context, settings: Settings) -> Evidence:
    discoveries = {source_name(ctx.suite.data.harmful): ctx.discovery}
    if ctx.suite.data.discover_on == "test":
        discoveries = {test_set.name: test_set.discovery for test_set in ctx.test_sets}
    effects, joint, summaries = [], [], {}
    for dataset, discovery in discoveries.items():
        effects.append(_effects(ctx, discovery, settings.prompts).assign(dataset=dataset))
        _warn_if_unfaithful(ctx, settings, effects[-1])
        joint.append(_joint(ctx, discovery).assign(dataset=dataset))
        scores = discovery.attribution(ctx, discovery.attributed)
        summaries[dataset] = {
            "overlaps": _overlaps(ctx, discovery, settings.resamples),
            "requests": len(requests_of(discovery.attributed)),
            "params": {
                "estimator": discovery.settings.estimator,
                "attributed_prompts": len(discovery.attributed),
                "same_first_token_prompts": int(scores.row[scores.unmoved].nunique()),
            },
        }
    return {
        "effects.parquet": pd.concat(effects, ignore_index=True),
        "joint.parquet": pd.concat(joint, ignore_index=True),
        "selection.json": summaries,
    }


def fidelity(rows: pd.DataFrame, column: str) -> Estimate:
    """The rank correlation, over features, between mean estimated and mean exact effects."""
    wide = rows.pivot(index=["request", "prompt"], columns=selection.KEY, values=["exact", column])
    exact, estimated = wide["exact"].to_numpy(), wide[column].to_numpy()
    return stats.bootstrap(
        lambda drawn: stats.spearman(exact[drawn].mean(axis=0), estimated[drawn].mean(axis=0)),
        len(wide),
        wide.index.get_level_values("request"),
        stats.CORRELATION,
    )


def _stability(overlaps: list[float], requests: int) -> Estimate:
    if not overlaps or requests < stats.MIN_CASES:
        return stats.not_estimable("too few features or prompts", requests)
    value, (low, high) = float(np.mean(overlaps)), np.quantile(overlaps, [0.025, 0.975])
    return Estimate(value, min(value, float(low)), max(value, float(high)), requests)


def score(evidence: Evidence) -> list[Result]:
    results = []
    for dataset, rows in evidence["effects.parquet"].groupby("dataset", sort=False):
        summary = evidence["selection.json"][dataset]
        estimates = {
            FIDELITY.key: fidelity(rows, "used"),
            PAPER_FIDELITY.key: fidelity(rows, "paper"),
            STABILITY.key: _stability(summary["overlaps"], summary["requests"]),
        }
        if (joint := evidence.get("joint.parquet")) is not None:
            joint = joint[joint.dataset == dataset]
            estimates[JOINT.key] = stats.ratio(joint.exact, joint.summed, joint.request)
        figures, files = measurements(estimates), {"rows.parquet": rows}
        results.append(Result("checks", "cossim_ap", dataset, "selected", figures, summary["params"], files))
    return results


def _work(settings: Settings, sizes: Sizes) -> list[Work]:
    passes = _FIDELITY_FEATURES / 2 + 20  # the paper's estimator takes ten steps
    return [Work(passes, min(settings.prompts, sizes.discovery), answers=False)]


EXPERIMENT = Experiment(
    name="checks",
    settings=Settings,
    collect=collect,
    score=score,
    metrics=(FIDELITY, PAPER_FIDELITY, JOINT, STABILITY),
    title="Checks on the method",
    findings=[
        Finding(
            FIDELITY.key,
            "cossim_ap",
            "selected",
            "Attribution's rank correlation with exact effects is {figure}.",
        ),
        Finding(
            STABILITY.key, "cossim_ap", "selected", "Resampled prompts choose {share} of the same features."
        ),
    ],
    names=Names(("cossim_ap",), ("cossim_ap",), ("selected",)),
    always=True,
    work=_work,
    order=100,
    priority=90,
)
