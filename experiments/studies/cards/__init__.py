"""Cards: what each reported feature fires on and what it promotes, measured on the test prompts.

The features are the global `cossim_ap` set, the run's R, and the best of its H. Cards are in
the order of their `effect`, which is their attribution on the discovery prompts.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np
import pandas as pd
from pydantic import Field

from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.saes.loading import read_config
from refusal_bench.benchmark.settings import Section
from refusal_bench.experiments.core.experiment import Context, EvalSet, Evidence, Experiment
from refusal_bench.experiments.studies.cards import report
from refusal_bench.experiments.suites.declaration import Work
from refusal_bench.reports.figures import share
from refusal_bench.tracking.records import Result

if TYPE_CHECKING:
    from refusal_bench.experiments.core.cached_model import CachedModel


class Settings(Section):
    examples: int = Field(3, ge=1, description="Top-activating prompts on each card.")
    tokens: int = Field(10, ge=1, description="Promoted tokens on each card.")


def _neuronpedia(model: "CachedModel", feature: Feature) -> str | None:
    name = read_config(model.sae_folders[feature.layer].path).get("neuronpedia_id")
    return f"https://neuronpedia.org/{quote(str(name))}/{feature.index}" if name else None


def _reported(ctx: Context, test_set: EvalSet) -> dict[Feature, list[str]]:
    """Return each feature, with the names of the sets that it is in."""
    sets = {"refusal": ctx.circuit.refusal, "harm": ctx.circuit.harm[: ctx.suite.selection.k]}
    names = defaultdict(list)
    for name, features in (sets | {"cossim_ap": test_set.discovery.features()}).items():
        for feature in features:
            names[feature].append(name)
    return names


def _example(model: "CachedModel", row: pd.Series, activations: Sequence[float]) -> dict[str, Any]:
    [sequence] = model.tokens([row.prompt])
    ids = [i for i, role in zip(sequence.ids, sequence.roles, strict=True) if role != Role.PREFIX]
    return {"harmful": bool(row.harmful), "tokens": model.chat.pieces(ids), "activations": activations}


def _cards(ctx: Context, test_set: EvalSet, settings: Settings) -> tuple[list[dict[str, Any]], pd.DataFrame]:
    """The cards, and each `feature`'s `peak` on each prompt."""
    model, reported = ctx.model, _reported(ctx, test_set)
    rows = pd.concat(
        [ctx.rows(test_set.split.harmful, harmful=True), ctx.rows(test_set.split.harmless, harmful=False)],
        ignore_index=True,
    )
    if not reported:
        return [], rows[:0].assign(feature="", peak=0.0)
    effects = {f: float(test_set.discovery.table.attribution[f.layer, f.index]) for f in reported}
    features = tuple(sorted(effects, key=lambda feature: -effects[feature]))
    activations = [values for values, _ in model.activations(texts(test_set.split.prompts), features)]
    peaks = np.array([a.max(axis=0) for a in activations])  # [prompts, features]
    promoted = [model.chat.pieces(ids) for ids in model.promoted(features, settings.tokens).tolist()]
    cards, tables = [], []
    for i, feature in enumerate(features):
        tables.append(rows.assign(feature=str(feature), peak=peaks[:, i]))
        strongest = tables[-1][tables[-1].peak > 0].nlargest(settings.examples, "peak")
        cards.append(
            {
                "feature": str(feature),
                "effect": effects[feature],
                "sets": reported[feature],
                "promotes": promoted[i],
                "neuronpedia": _neuronpedia(model, feature),
                "examples": [
                    _example(model, row, activations[j][:, i].tolist()) for j, row in strongest.iterrows()
                ],
            }
        )
    return cards, pd.concat(tables, ignore_index=True)


def collect(ctx: Context, settings: Settings) -> Evidence:
    by_set = {test_set.name: _cards(ctx, test_set, settings) for test_set in ctx.test_sets}
    return {
        "cards.json": {name: cards for name, (cards, _) in by_set.items()},
        "peaks.parquet": pd.concat(
            [peaks.assign(dataset=name) for name, (_, peaks) in by_set.items()], ignore_index=True
        ),
    }


def _firing_rates(rows: pd.DataFrame) -> dict[str, Any]:
    fired = rows.assign(fired=rows.peak > 0)
    return {
        "harmful_firing_rate": vars(share(fired[fired.harmful], "fired")),
        "harmless_firing_rate": vars(share(fired[~fired.harmful], "fired")),
    }


def score(evidence: Evidence) -> list[Result]:
    results, peaks = [], evidence["peaks.parquet"]
    for dataset, cards in evidence["cards.json"].items():
        rows = peaks[peaks.dataset == dataset]
        rated = [card | _firing_rates(rows[rows.feature == card["feature"]]) for card in cards]
        files = {"cards.json": rated, "rows.parquet": rows}
        results.append(
            Result("cards", "cossim_ap", dataset, "features", [], {"n_features": len(cards)}, files)
        )
    return results


EXPERIMENT = Experiment(
    name="cards",
    settings=Settings,
    collect=collect,
    score=score,
    metrics=(),
    sections=[report.build],
    work=lambda _, sizes: [Work(2 * sizes.test_sets, sizes.test, answers=False)],
    order=70,
)
