"""Describing every SAE feature, and finding the run's refusal features R and harm features H.

By `position`, R has the largest effect at the tail, and H fires on the user's tokens of harmful prompts and much less
on look-alikes. By `intersection`, as in the paper, R is what the harm categories' sets share, and H the rest of each.
"""

from collections.abc import Sequence
from dataclasses import replace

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
_MOST_ON_LOOKALIKES = 0.5
"""Of its mean activation on harmful prompts, the share that a harm feature may have on look-alikes."""


def describe_features(engine: Engine, discovery: Discovery) -> Discovery:
    """Return the discovery with its `table` of features."""
    harmful, harmless = (
        selection.mean_by_feature(engine.model.firing(texts(side)), ["peak", "mean", "last"], len(side))
        for side in (discovery.harmful, discovery.harmless)
    )
    table = selection.feature_table(engine.model.cosines(discovery.vector), harmful, harmless)
    attributed = engine.sample(discovery.harmful, discovery.settings.attribution_prompts)
    table = selection.with_attribution(table, discovery.attribution(engine, attributed), len(attributed))
    return replace(discovery, attributed=attributed, table=table)


def _categories(engine: Engine, discovery: Discovery) -> dict[str, list[Prompt]]:
    """Return the harmful prompts of each category that has enough of them."""
    names = discovery.settings.categories or sorted({p.category for p in discovery.harmful if p.category})
    groups = {name: [p for p in discovery.harmful if p.category == name] for name in names}
    if small := [name for name, prompts in groups.items() if len(prompts) < MIN_CASES]:
        engine.warn("small_categories", needed=MIN_CASES, categories=", ".join(small))
    return {name: prompts for name, prompts in groups.items() if name not in small}


def _by_intersection(engine: Engine, discovery: Discovery) -> Circuit:
    categories = _categories(engine, discovery)
    if len(categories) < 2:
        engine.warn("no_categories")
        return Circuit(discovery.features())
    sets = {}
    for name, prompts in categories.items():
        with progress.stage(f"features of {name}"):
            within = replace(discovery, harmful=prompts)
            within = replace(within, vectors=refusal_direction(*within.streams(engine)))
            sets[name] = describe_features(engine, within).features()
    roles = common_features(sets)
    if roles.threshold < len(sets):
        counts = {"categories": len(sets), "features": len(roles.refusal), "threshold": roles.threshold}
        engine.warn("relaxed_intersection", needed=FEWEST_COMMON, **counts)
    return Circuit(roles.refusal, roles.all_harm, roles.harm, sets)


def _tail_features(engine: Engine, discovery: Discovery) -> Features:
    """Return `cossim_ap`'s set when `v` is ablated at the tail alone."""
    ablation = Ablate(discovery.vector, (Role.TAIL,))
    prompts = texts(discovery.attributed)
    with progress.stage("attribution at the tail"):
        scores = engine.model.attribution(prompts, ablation, discovery.refusal_tokens, "patching")
    table = selection.with_attribution(discovery.table, scores, len(prompts))
    return selection.select(table, "cossim_ap", discovery.rule())


def _shortlist(table: pd.DataFrame, refusal: Features) -> Features:
    """An edit of the user's tokens reaches the tail only in later layers, so H lies before the last of R."""
    earlier = table.index.get_level_values("layer") < max((f.layer for f in refusal), default=0)
    pool = table.actdiff[earlier & (table.actdiff > 0) & ~table.index.isin(selection.index_of(refusal))]
    ranks = pool.groupby("layer").rank(method="first", ascending=False)
    return selection.features_of(pool.index[ranks <= _SHORTLIST_PER_LAYER])


def _by_position(engine: Engine, discovery: Discovery) -> Circuit:
    refusal = _tail_features(engine, discovery)
    shortlist = _shortlist(discovery.table, refusal)
    if not shortlist:
        return Circuit(refusal)
    lookalikes = [p for p in discovery.harmless if p.category == LOOKALIKE]
    if len(lookalikes) < MIN_CASES:
        lookalikes = list(discovery.harmless)

    def on_user_tokens(prompts: Sequence[Prompt]) -> pd.DataFrame:
        acts = at_role(engine.model.activations(texts(prompts), shortlist), Role.USER)  # [prompts, features]
        return pd.DataFrame(acts, columns=selection.index_of(shortlist))

    harmful_acts = on_user_tokens(discovery.harmful)
    lookalike_mean = on_user_tokens(lookalikes).mean()
    decoder_norms = np.linalg.norm(engine.model.decoders(shortlist), axis=1)

    def specific(acts: pd.DataFrame) -> pd.Series:
        """Return how much more each feature writes on these prompts, for those that are specific to them."""
        excess = (acts.mean() - lookalike_mean) * decoder_norms
        return excess[lookalike_mean < _MOST_ON_LOOKALIKES * acts.mean()]

    harm = selection.top(specific(harmful_acts), _HARM_FEATURES_PER_K * discovery.settings.k)
    by_category = {}
    for name in _categories(engine, discovery):
        excess = specific(harmful_acts[[p.category == name for p in discovery.harmful]])
        by_category[name] = selection.top(excess[excess.index.isin(selection.index_of(harm))], len(harm))
    whole = {name: (*refusal, *features) for name, features in by_category.items()}
    return Circuit(refusal, harm, by_category, whole)


def find_circuit(engine: Engine, discovery: Discovery) -> Circuit:
    """Return R and H, by the suite's definition of them."""
    define = _by_position if discovery.settings.roles == "position" else _by_intersection
    return define(engine, discovery)
