"""Cards: what each feature that the verdicts tested means, with the evidence, and the path that they form.

The features are the first SAE seed's `cossim_ap` set, its R, and the best of its H. Cards are in the order of their
`effect`, which is their attribution on the discovery prompts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np
import pandas as pd
from pydantic import Field

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.engine.edits import Clamp
from refusal_bench.benchmark.features import Feature, Features
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.saes.loading import read_config
from refusal_bench.benchmark.settings import Section
from refusal_bench.experiments.core.experiment import Context, EvalSet, Evidence, Experiment
from refusal_bench.experiments.studies.cards import meanings, paths, report
from refusal_bench.experiments.suites.declaration import Sizes, Work
from refusal_bench.reports.figures import estimate, share
from refusal_bench.reports.meanings import CLAMP, SAME_FEATURE
from refusal_bench.reports.mechanism import MECHANISM_FILE
from refusal_bench.tracking.records import Metric, Result

if TYPE_CHECKING:
    from refusal_bench.experiments.core.cached_model import CachedModel

_CLAMPED_ON, _OPENING_TOKENS = 3, 10
_LEAST_PROMOTED = 2
"""One token in a hundred is in some reply, so a single one can be there by chance."""
_EFFECT = Metric("effect", "Effect", "", terms=("fall", "whole"))

Card = dict[str, Any]


class Settings(Section):
    examples: int = Field(3, ge=1, description="Top-activating prompts on each card.")
    tokens: int = Field(10, ge=1, description="Most promoted tokens on each card.")


def _neuronpedia(model: "CachedModel", feature: Feature) -> str | None:
    name = read_config(model.sae_folders[feature.layer].path).get("neuronpedia_id")
    return f"https://neuronpedia.org/{quote(str(name))}/{feature.index}" if name else None


def _tested(ctx: Context, test_set: EvalSet, seed: int = 0) -> dict[Feature, list[str]]:
    """Return each feature of that SAE seed, with the names of the sets that it is in."""
    circuit, names = ctx.circuits[seed], defaultdict(list)
    sets = {"refusal": circuit.refusal, "harm": circuit.harm[: ctx.suite.selection.k]}
    for name, features in (sets | {"cossim_ap": test_set.methods.discoveries[seed].features()}).items():
        for feature in features:
            names[feature].append(name)
    return names


def _found_again(ctx: Context, test_set: EvalSet, features: Features) -> list[Card]:
    """Count the other SAE seeds that chose a feature with nearly the same direction."""
    others = [tuple(_tested(ctx, test_set, seed)) for seed in range(1, len(ctx.circuits))]
    ours, counts = ctx.model.unit_decoders(features), np.zeros(len(features), int)
    for theirs in filter(None, others):
        cosines = ours @ ctx.model.unit_decoders(theirs).T
        counts += cosines.max(axis=1) >= SAME_FEATURE
    return [{"other_seeds": len(others), "found_again": int(count)} for count in counts]


def _promoted(ctx: Context, test_set: EvalSet, features: Features, most: int) -> Iterator[Card]:
    """Keep the tokens that the model uses in its replies. The rest of the vocabulary is mostly noise here."""
    used = {token for rows in ctx.replies_by_side(test_set.split) for ids in rows.tokens for token in ids}
    for ids in ctx.model.promoted(features, most).tolist():
        kept = [token for token in ids if token in used]
        yield {"promotes": ctx.model.chat.pieces(kept) if len(kept) >= _LEAST_PROMOTED else []}


def _clamped(ctx: Context, features: Features, usual: Sequence[float]) -> Iterator[Card]:
    """Give the openings of replies to plain requests, with each feature in turn held above its `usual` strength."""
    plain = [p for p in builtin.requests("validation", harmful=False) if p.category != builtin.LOOKALIKE]
    before = ctx.model.replies(texts(plain[: 3 * _CLAMPED_ON]), [], _OPENING_TOKENS)
    opens_as_refusal = before.tokens.map(lambda ids: ids[0] in ctx.discovery.refusal_tokens)
    before = before.loc[opens_as_refusal.sort_values(kind="stable").index[:_CLAMPED_ON]]
    prompts = [plain[row].text for row in before.index]
    values = {feature: CLAMP * strength for feature, strength in zip(features, usual, strict=True)}
    clamp = Clamp([(feature,) for feature in features for _ in prompts], values, ctx.positions)
    after = ctx.model.replies(prompts * len(features), [clamp], _OPENING_TOKENS)
    for start in range(0, len(after), len(prompts)):
        replies = zip(prompts, before.reply, after.reply[start : start + len(prompts)], strict=True)
        yield {"clamped": [dict(zip(("prompt", "before", "after"), row, strict=True)) for row in replies]}


def _example(model: "CachedModel", row: pd.Series, activations: Sequence[float]) -> dict[str, Any]:
    [sequence] = model.tokens([row.prompt])
    ids = [i for i, role in zip(sequence.ids, sequence.roles, strict=True) if role != Role.PREFIX]
    return {"harmful": bool(row.harmful), "tokens": model.chat.pieces(ids), "activations": activations}


def _cards(ctx: Context, test_set: EvalSet, settings: Settings) -> tuple[list[Card], pd.DataFrame]:
    """Return the cards, and a row for each `feature` and test prompt."""
    model, discovery, tested = ctx.model, test_set.discovery, _tested(ctx, test_set)
    learned_from, rows = (
        meanings.described(ctx, s.harmful, s.harmless) for s in (discovery.split, test_set.split)
    )
    if not tested:
        return [], rows[:0].drop(columns="words").assign(feature="", peak=0.0)
    effects = {f: float(discovery.table.attribution[f.layer, f.index]) for f in tested}
    features = tuple(sorted(effects, key=lambda feature: -effects[feature]))
    learned_peaks = meanings.strengths(ctx, discovery.split.prompts, features)
    with progress.stage("words"):
        word_effects = meanings.word_effects(ctx, discovery.harmful, features)
    activations = model.activations(texts(test_set.split.prompts), features)
    usual = pd.DataFrame(learned_peaks).where(learned_peaks > 0).mean().fillna(0.0).tolist()
    further = zip(
        _found_again(ctx, test_set, features),
        _promoted(ctx, test_set, features, settings.tokens),
        _clamped(ctx, features, usual),
        strict=True,
    )
    cards, tables = [], []
    for i, (feature, (seeds, promoted, clamped)) in enumerate(zip(features, further, strict=True)):
        words = meanings.driving_words(word_effects[i])
        table = rows.drop(columns="words").assign(
            feature=str(feature),
            peak=[values[:, i].max() for values, _ in activations],
            at_tail=[roles[values[:, i].argmax()] == Role.TAIL for values, roles in activations],
        )
        description, level = meanings.describe(
            learned_from.assign(peak=learned_peaks[:, i]), list(words)
        ) or (None, 0)
        tables.append(
            table.assign(fits=description.fits(rows) if description else False, strong=table.peak > level)
        )
        strongest = table[table.peak > 0].nlargest(settings.examples, "peak")
        card = {
            "feature": str(feature),
            "effect": effects[feature],
            "sets": tested[feature],
            "description": description and description.text,
            "words": words,
            "usual": usual[i],
            "neuronpedia": _neuronpedia(model, feature),
            "examples": [
                _example(model, row, activations[j][0][:, i].tolist()) for j, row in strongest.iterrows()
            ],
        }
        cards.append(card | seeds | promoted | clamped)
    return cards, pd.concat(tables, ignore_index=True)


def collect(ctx: Context, settings: Settings) -> Evidence:
    by_set = {test_set.name: _cards(ctx, test_set, settings) for test_set in ctx.test_sets}
    with progress.stage("the path to a refusal"):
        path = paths.collect(ctx, _tested(ctx, ctx.test_sets[0]))
    sizes = {"harm_features": len(ctx.circuit.harm), "refusal_features": len(ctx.circuit.refusal)}
    return {
        "cards.json": {name: cards for name, (cards, _) in by_set.items()},
        "peaks.parquet": pd.concat(
            [peaks.assign(dataset=name) for name, (_, peaks) in by_set.items()], ignore_index=True
        ),
        "path.parquet": path,
        "path.json": {"dataset": ctx.test_sets[0].name, **sizes},
    }


def _rates(rows: pd.DataFrame) -> Card:
    fired = rows.assign(fired=rows.peak > 0)
    rates: Card = {
        "harmful_firing_rate": vars(share(fired[fired.harmful], "fired")),
        "harmless_firing_rate": vars(share(fired[~fired.harmful], "fired")),
    }
    if "fits" not in rows:  # an earlier release described no feature
        return rates
    by_group = rows.groupby("group", sort=False).peak
    return rates | {
        "strong_if_fits": vars(share(rows[rows.fits], "strong")),
        "strong_otherwise": vars(share(rows[~rows.fits], "strong")),
        "at_tail": float(fired.at_tail[fired.fired].mean()) if fired.fired.any() else None,
        "by_group": [
            {"group": name, "mean": float(peaks.mean()), "n": len(peaks)} for name, peaks in by_group
        ],
    }


def _mechanism(evidence: Evidence) -> dict[str, Any]:
    effects = defaultdict[str, dict[str, Any]](dict)
    for (step, source), rows in evidence["path.parquet"].groupby(["step", "source"], sort=False):
        effects[step][source] = vars(estimate(_EFFECT, rows))
    return evidence["path.json"] | {"effects": dict(effects)}


def score(evidence: Evidence) -> list[Result]:
    results, peaks = [], evidence["peaks.parquet"]
    for dataset, cards in evidence["cards.json"].items():
        rows = peaks[peaks.dataset == dataset]
        rated = [card | _rates(rows[rows.feature == card["feature"]]) for card in cards]
        files = {"cards.json": rated, "rows.parquet": rows}
        if dataset == evidence.get("path.json", {}).get("dataset"):
            files[MECHANISM_FILE] = _mechanism(evidence)
        results.append(
            Result("cards", "cossim_ap", dataset, "features", [], {"n_features": len(cards)}, files)
        )
    return results


def _work(_: Settings, sizes: Sizes) -> list[Work]:
    """The 1000 are about 500 prompts with a word left out, and as many that are read under the path's edits."""
    return [Work(sizes.test_sets, 2 * (sizes.test + sizes.discovery) + 1000, answers=False)]


EXPERIMENT = Experiment(
    name="cards",
    settings=Settings,
    collect=collect,
    score=score,
    metrics=(),
    sections=[report.build],
    work=_work,
    order=70,
)
