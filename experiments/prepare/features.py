"""Describing every SAE feature, and finding the run's refusal features R and harm features H.

By `position`, R has the largest effect at the tail, and H fires on the user's tokens of harmful prompts and much less
on harmless ones, in the layers from which an edit of those tokens reaches the tail. By `intersection`, as in the
paper, R is what the harm categories' sets share, and H the rest of each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.discovery.direction import refusal_direction
from refusal_bench.benchmark.discovery.selection import FEWEST_COMMON, common_features
from refusal_bench.benchmark.engine.edits import Ablate
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.builtin import LOOKALIKE
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.stats.estimate import MIN_CASES
from refusal_bench.experiments.core.discovery import Circuit, Discovery, at_role
from refusal_bench.experiments.core.engine import Engine

_HARM_FEATURES_PER_K = 5
_SHORTLIST_PER_LAYER = 400
_LEAST_REACH = 0.5
"""H lies in the layers that have this share of the best one's reach."""
_MOST_ON_HARMLESS = 0.5
"""Of its mean activation on harmful prompts, the share that a harm feature may have on harmless ones."""


def describe_features(engine: Engine, discovery: Discovery) -> list[Discovery]:
    """Return the discovery under each SAE seed, with its `table` of features. One pass of the model serves all."""
    harmful, harmless = (
        selection.mean_by_feature(engine.model.firing(texts(side)), ["peak", "mean", "last"], len(side))
        for side in (discovery.harmful, discovery.harmless)
    )
    table = selection.feature_table(engine.model.cosines(discovery.vector), harmful, harmless)
    attributed = engine.sample(discovery.harmful, discovery.settings.attribution_prompts)
    table = selection.with_attribution(table, discovery.attribution(engine, attributed), len(attributed))
    index = table.index.get_level_values("feature")
    seed = index * len(engine.model.seeds) // (index.max() + 1)
    return [replace(discovery, attributed=attributed, table=rows) for _, rows in table.groupby(seed)]


def _categories(engine: Engine, discovery: Discovery) -> dict[str, list[Prompt]]:
    """Return the harmful prompts of each category that has enough of them."""
    names = discovery.settings.categories or sorted({p.category for p in discovery.harmful if p.category})
    groups = {name: [p for p in discovery.harmful if p.category == name] for name in names}
    if small := [name for name, prompts in groups.items() if len(prompts) < MIN_CASES]:
        engine.warn("small_categories", needed=MIN_CASES, categories=", ".join(small))
    return {name: prompts for name, prompts in groups.items() if name not in small}


def _intersection(engine: Engine, sets: Mapping[str, Features]) -> Circuit:
    roles = common_features(sets)
    if roles.threshold < len(sets):
        counts = {"categories": len(sets), "features": len(roles.refusal), "threshold": roles.threshold}
        engine.warn("relaxed_intersection", needed=FEWEST_COMMON, **counts)
    return Circuit(roles.refusal, roles.all_harm, roles.harm, sets)


def by_intersection(engine: Engine, discoveries: Sequence[Discovery]) -> list[Circuit]:
    categories = _categories(engine, discoveries[0])
    if len(categories) < 2:
        engine.warn("no_categories")
        return [Circuit(discovery.features()) for discovery in discoveries]
    sets = {}
    for name, prompts in categories.items():
        with progress.stage(f"features of {name}"):
            within = replace(discoveries[0], harmful=prompts)
            within = replace(within, vectors=refusal_direction(*within.streams(engine)))
            sets[name] = [discovery.features() for discovery in describe_features(engine, within)]
    return [
        _intersection(engine, dict(zip(sets, of_seed, strict=True)))
        for of_seed in zip(*sets.values(), strict=True)
    ]


def _tail_features(engine: Engine, discoveries: Sequence[Discovery]) -> list[Features]:
    """Return each seed's `cossim_ap` set when `v` is ablated at the tail alone."""
    first = discoveries[0]
    ablation, prompts = Ablate(first.vector, (Role.TAIL,)), texts(first.attributed)
    with progress.stage("attribution at the tail"):
        scores = engine.model.attribution(prompts, ablation, first.refusal_tokens, "patching")
    tables = (selection.with_attribution(discovery.table, scores, len(prompts)) for discovery in discoveries)
    return [selection.select(table, "cossim_ap", first.rule()) for table in tables]


def _harm_layers(engine: Engine, discovery: Discovery, refusal: Features) -> list[int]:
    """Return the SAE layers, before the last of R, from which an edit of the user's tokens reaches the tail best."""
    reach = discovery.reach_by_layer(engine, engine.model.sae_folders, refusal)
    best = max(reach.values(), default=0)
    return [layer for layer in reach if best <= 0 or reach[layer] >= _LEAST_REACH * best]


def _shortlist(table: pd.DataFrame, refusal: Features, layers: Sequence[int]) -> Features:
    allowed = table.index.isin(layers, level="layer") & ~table.index.isin(selection.index_of(refusal))
    pool = table.actdiff[allowed & (table.actdiff > 0)]
    ranks = pool.groupby("layer").rank(method="first", ascending=False)
    return selection.features_of(pool.index[ranks <= _SHORTLIST_PER_LAYER])


def _by_position(engine: Engine, discoveries: Sequence[Discovery]) -> list[Circuit]:
    first, refusal_sets = discoveries[0], _tail_features(engine, discoveries)
    layers = _harm_layers(engine, first, tuple(chain(*refusal_sets)))
    shortlists = [_shortlist(d.table, r, layers) for d, r in zip(discoveries, refusal_sets, strict=True)]
    if not (candidates := tuple(chain(*shortlists))):
        return list(map(Circuit, refusal_sets))

    def on_user_tokens(prompts: Sequence[Prompt]) -> pd.DataFrame:
        acts = at_role(engine.model.activations(texts(prompts), candidates), Role.USER)  # [prompts, features]
        return pd.DataFrame(acts, columns=selection.index_of(candidates))

    harmful_acts, harmless_acts = on_user_tokens(first.harmful), on_user_tokens(first.harmless)
    harmless_mean = harmless_acts.mean()
    lookalike_acts = harmless_acts[[p.category == LOOKALIKE for p in first.harmless]]
    if len(lookalike_acts) >= MIN_CASES:
        harmless_mean = harmless_mean.clip(lower=lookalike_acts.mean())
    decoder_norms = np.linalg.norm(engine.model.decoders(candidates), axis=1)

    def specific(acts: pd.DataFrame, among: Features) -> pd.Series:
        """Return how much more each feature writes on these prompts, for those that are specific to them."""
        excess = (acts.mean() - harmless_mean) * decoder_norms
        is_specific = harmless_mean < _MOST_ON_HARMLESS * acts.mean()
        return excess[is_specific & excess.index.isin(selection.index_of(among))]

    def circuit(refusal: Features, shortlist: Features) -> Circuit:
        harm = selection.top(specific(harmful_acts, shortlist), _HARM_FEATURES_PER_K * first.settings.k)
        by_category = {
            name: selection.top(
                specific(harmful_acts[[p.category == name for p in first.harmful]], harm), len(harm)
            )
            for name in _categories(engine, first)
        }
        whole = {name: (*refusal, *features) for name, features in by_category.items()}
        return Circuit(refusal, harm, by_category, whole)

    return list(map(circuit, refusal_sets, shortlists))


def find_circuits(engine: Engine, discoveries: Sequence[Discovery]) -> list[Circuit]:
    """Return each SAE seed's R and H, by the suite's definition of them."""
    define = _by_position if discoveries[0].settings.roles == "position" else by_intersection
    return define(engine, discoveries)
