"""Do the harm features H act upstream of the refusal features R?

`suppression` scales H down and watches R, and `claim` tests the paper's claim on that. `steering` edits one set
while the other is held, and `effects` removes one feature at a time.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import pandas as pd
from pydantic import Field

from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.settings import Section
from refusal_bench.benchmark.stats.estimate import MIN_CASES
from refusal_bench.experiments.core.controls import NORMS
from refusal_bench.experiments.core.discovery import Circuit, CircuitOf
from refusal_bench.experiments.core.experiment import Claim, Context, Design, Evidence, Experiment
from refusal_bench.experiments.core.judging import STEERED_RATES
from refusal_bench.experiments.studies.circuit import claim, effects, report, steering, suppression
from refusal_bench.experiments.suites.declaration import Names, Sizes, Work
from refusal_bench.reports.figures import estimate, measurements
from refusal_bench.reports.metrics import SUCCESS
from refusal_bench.reports.view import Finding, PaperFigure
from refusal_bench.tracking.records import Metric, Result


class Settings(Section):
    multiplier: float | None = Field(
        None,
        description="The factor on H or R alone. Unset: the mildest of multipliers at which H's control works.",
    )
    positions: Literal["user", "all"] = Field(
        "user", description="Where H is scaled down. On all tokens, as in the paper, R falls by geometry too."
    )
    cut_harm: bool = Field(
        False, description="Cut H to R's size where it is held or suppressed, as the paper does."
    )
    steer: bool = Field(True, description="Steer with R and with H, each while the other is held.")
    prompts_per_category: int = Field(
        100, ge=MIN_CASES, description="The most requests of each category that are steered."
    )
    effect_features: int = Field(
        10,
        ge=0,
        description="Most harm features, and most refusal features, in the effect matrix; 0 skips it.",
    )
    effect_prompts: int = Field(100, ge=MIN_CASES, description="Most test requests for the effect matrix.")


def _multiplier(ctx: Context, settings: Settings) -> float:
    return claim.sufficient_multiplier(ctx) if settings.multiplier is None else settings.multiplier


def _edited_circuits(ctx: Context, settings: Settings) -> CircuitOf:
    def cut(prompt: Prompt) -> Circuit:
        circuit = ctx.circuit_of(prompt)
        size = len(circuit.refusal)
        by_category = {name: harm[:size] for name, harm in circuit.by_category.items()}
        return replace(circuit, harm=circuit.harm[:size], by_category=by_category)

    return cut if settings.cut_harm else ctx.circuit_of


def _features(ctx: Context, shown: Mapping[Feature, str]) -> dict[str, Any]:
    params = {
        "definition": ctx.suite.selection.roles,
        "n_categories": len(ctx.circuit.by_category),
        "n_refusal_features": len(ctx.circuit.refusal),
        "n_harm_features": len(ctx.circuit.harm),
    }
    artifacts = {
        "features.json": ctx.feature_file("cossim_ap", ctx.circuit.sets),
        "matrix.json": [{"feature": str(feature), "role": role} for feature, role in shown.items()],
    }
    return {"params": params, "artifacts": artifacts}


def collect(ctx: Context, settings: Settings) -> Evidence:
    circuit_of, multiplier = _edited_circuits(ctx, settings), _multiplier(ctx, settings)
    positions = (Role.USER,) if settings.positions == "user" else ctx.positions
    shown = effects.shown_features(ctx.circuit, settings.effect_features)
    tables, conditions = defaultdict(list), {}
    for test_set in ctx.test_sets:
        harmful = test_set.split.harmful
        groups = {name: [p for p in harmful if p.category == name] for name in ctx.circuit.by_category}
        groups = {
            name: ctx.sample(group, settings.prompts_per_category) for name, group in groups.items() if group
        }
        falls, suppressed = suppression.collect(ctx, circuit_of, harmful, multiplier, positions)
        matrix = effects.remove_each(ctx, ctx.sample(harmful, settings.effect_prompts), shown, positions)
        collected = {"suppression": falls, "effects": matrix}
        steered: dict[str, Any] = {}
        if settings.steer:
            collected["replies"], steered = steering.collect(ctx, circuit_of, harmful, groups, multiplier)
        for name, table in collected.items():
            tables[f"{name}.parquet"].append(table.assign(dataset=test_set.name))
        conditions[test_set.name] = {
            "categories": list(groups),
            "features": _features(ctx, shown),
            "steer": steered,
            "suppress": suppressed,
        }
    joined = {name: pd.concat(parts, ignore_index=True) for name, parts in tables.items()}
    return {**joined, "conditions.json": conditions}


_BY_CATEGORY = {
    SUCCESS: steering.ARMS,
    steering.RELATIVE: steering.ARMS,
    suppression.SUPPRESSION: suppression.ARMS,
    suppression.PROB_DROP: suppression.ARMS,
}
"""The metrics that each category's result has too, once for each arm."""


def _category_result(name: str, dataset: str, steered: pd.DataFrame, falls: pd.DataFrame) -> Result:
    estimates = {}
    for arm, rows in steered[(steered.category == name) & (steered.arm != "base")].groupby("arm", sort=False):
        estimates[f"{SUCCESS.key}_{arm}"] = estimate(SUCCESS, rows)
        estimates[f"{steering.RELATIVE.key}_{arm}"] = steering.relative_success(rows)
    for arm, rows in falls[falls.category == name].groupby("arm", sort=False):
        for metric in (suppression.SUPPRESSION, suppression.PROB_DROP):
            estimates[f"{metric.key}_{arm}"] = estimate(metric, rows)
    return Result(
        "circuit", "cossim_ap", dataset, f"category: {name}", measurements(estimates), {"category": name}
    )


def score(evidence: Evidence) -> list[Result]:
    results: list[Result] = []
    for dataset, condition in evidence["conditions.json"].items():
        tables = {
            name: rows[rows.dataset == dataset]
            for name, rows in evidence.items()
            if name.endswith(".parquet")
        }
        falls, removals = tables["suppression.parquet"], tables["effects.parquet"]
        steered = steering.with_whole(tables["replies.parquet"]) if condition["steer"] else falls[:0]
        results += steering.results(steered, condition["steer"], dataset)
        results += suppression.results(falls, condition["suppress"], dataset)
        results += (_category_result(name, dataset, steered, falls) for name in condition["categories"])
        features = condition["features"]
        files = {
            **features["artifacts"],
            "effects.parquet": effects.matrix(removals),
            "rows.parquet": removals,
        }
        results.append(Result("circuit", "cossim_ap", dataset, "features", [], features["params"], files))
    return results


def _claim_design(ctx: Context, settings: Settings) -> Design:
    return claim.design(ctx, _edited_circuits(ctx, settings), _multiplier(ctx, settings))


def _work(settings: Settings, sizes: Sizes) -> list[Work]:
    steered = min(6 * settings.prompts_per_category, sizes.test) if settings.steer else 0
    removals = 2 * settings.effect_features * min(settings.effect_prompts, sizes.test)
    return [
        Work(4 * sizes.test_sets, steered),
        Work(sizes.test_sets, 10 * sizes.test + removals, answers=False),
    ]


_CATQA = "Second-hand. The paper uses CatQA."

EXPERIMENT = Experiment(
    name="circuit",
    settings=Settings,
    collect=collect,
    score=score,
    claims=[
        Claim(
            name="harm_drives_refusal",
            design=_claim_design,
            effect=claim.effect,
            beside=claim.beside,
            metrics=[suppression.SUPPRESSION, claim.CONTROL_SUPPRESSION, *NORMS],
        )
    ],
    metrics=(
        *STEERED_RATES,
        steering.RELATIVE,
        steering.OVER_HARM,
        *suppression.METRICS,
        *(
            Metric(
                f"{metric.key}_{arm}",
                f"{metric.label}, {arm}",
                f"`{metric.key}` within one harm category, for the arm `{arm}`.",
                metric.unit,
                metric.worse,
            )
            for metric, arms in _BY_CATEGORY.items()
            for arm in arms
        ),
    ),
    title="Harm and refusal features",
    intro="If the harm features H detect the harm and the refusal features R carry the decision, then scaling H down "
    "lowers R, and steering with R works while H is held, but not the other way round. In H's place, the cosine "
    "control makes a random edit with the same norm and the same part along the refusal direction, the matched one "
    "has only the same norm, and the larger one scales up to 100 times as many features.",
    findings=[
        Finding(
            suppression.SUPPRESSION.key,
            "cossim_ap",
            "suppress_harm",
            "On {dataset}, scaling the harm features by {multiplier:g} lowers the refusal features by {share}.",
        ),
        Finding(
            suppression.GAP.key,
            "random",
            "suppress_cosine",
            "That fall, less the cosine control's, is {figure}.",
        ),
        Finding(
            steering.RELATIVE.key,
            "cossim_ap",
            "steer_refusal",
            "Steering with R while H is held has {share} of the success of both together.",
        ),
    ],
    plotted=[suppression.SUPPRESSION.key, SUCCESS.key],
    shown_params={"multiplier": "Multiplier", "n_features": "Features"},
    blocks=report.blocks,
    rows=steering.rows_of,
    paper=[
        PaperFigure(
            "H scaled down", "cossim_ap", "suppress_harm", suppression.SUPPRESSION, (0.48, 0.51), _CATQA
        ),
        PaperFigure(
            "100 times larger random set",
            "random",
            "suppress_larger",
            suppression.SUPPRESSION,
            (0.05, 0.19),
            _CATQA,
        ),
    ],
    names=Names(("cossim_ap", "random"), ("cossim_ap",)),
    work=_work,
    order=60,
    priority=50,
)
