"""Choosing features by a ranking method or as a random control, and telling refusal from harm features.

Methods work on a table of features, indexed by (`layer`, `feature`), with these columns:

- `cosine`: cos(d_i, v);
- `actdiff`: harmful minus harmless mean of each prompt's largest activation;
- `activity`: mean activation per token of the harmful prompts;
- `last_activity`: mean activation at their last token;
- `live`: whether it fired on any discovery prompt;
- `attribution`: its estimated effect on refusal.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature, Features
from refusal_bench.plugins import Group

KEY = ["layer", "feature"]
FEWEST_COMMON = 3
_CANDIDATES_PER_PICK = 5
_NEIGHBOURS = 8


@dataclass(frozen=True)
class Rule:
    """Pick `k` features. `cossim_ap` first shortlists `k0` in each layer.

    A `strict` rule, as in the holdout protocol, takes only live features with a positive score.
    """

    k: int
    k0: int
    strict: bool

    def per_layer(self, layers: int) -> int:
        return max(self.k0, math.ceil(_CANDIDATES_PER_PICK * self.k / layers)) if self.strict else self.k0


@dataclass(frozen=True)
class Method:
    """A way to choose features: those of its `candidates` with the highest `score`."""

    score: Callable[[pd.DataFrame], pd.Series]
    """Given a table of features, a score for each row. Under holdout only a positive one can be chosen."""
    description: str = ""
    """Follows its name in the report, as in "takes the features that ..."."""
    candidates: Callable[[pd.DataFrame, Rule], pd.Series] | None = None
    """Given the table of all features, which of them may be chosen."""
    local: bool = False
    """Whether it can choose for a single prompt, by that prompt's own attribution."""


def _accept(name: str, method: Any) -> Method:
    if name in ("base", "direction", "random_direction", "random", "own", "own_random"):
        raise ValueError(f"the name {name} is taken")
    if not (isinstance(method, Method) or callable(method)):
        raise TypeError(f"it is a {type(method).__name__}, not a Method or a function")
    return method if isinstance(method, Method) else Method(method)


installed = Group("methods", _accept)


def index_of(features: Sequence[Feature]) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([[f.layer for f in features], [f.index for f in features]], names=KEY)


def features_of(index: pd.MultiIndex) -> Features:
    return tuple(Feature(int(layer), int(i)) for layer, i in index)


def feature_table(cosines: pd.DataFrame, harmful: pd.DataFrame, harmless: pd.DataFrame) -> pd.DataFrame:
    """`harmful` and `harmless` hold each feature's means over prompts: of `peak`, `mean` and `last` activation."""
    table = cosines.set_index(KEY)
    harmful, harmless = (side.reindex(table.index, fill_value=0.0) for side in (harmful, harmless))
    return table.assign(
        actdiff=harmful["peak"] - harmless["peak"],
        activity=harmful["mean"],
        last_activity=harmful["last"],
        live=(harmful["peak"] > 0) | (harmless["peak"] > 0),
    )


def mean_by_feature(rows: pd.DataFrame, columns: list[str], prompts: int) -> pd.DataFrame:
    """Means over prompts of a table that leaves out its zeros."""
    return rows.groupby(KEY)[columns].sum() / prompts


def with_attribution(table: pd.DataFrame, scores: pd.DataFrame, prompts: int) -> pd.DataFrame:
    means = mean_by_feature(scores, ["score"], prompts)["score"]
    return table.assign(attribution=means.reindex(table.index, fill_value=0.0))


def candidates(table: pd.DataFrame, method: str, rule: Rule) -> pd.DataFrame:
    """The rows of `table` among which the method chooses."""
    kept = table.live if rule.strict else pd.Series(True, table.index)
    narrow = installed()[method].candidates
    return table[kept & narrow(table, rule)] if narrow else table[kept]


def top(scores: pd.Series, k: int) -> Features:
    return tuple(
        Feature(int(layer), int(i), float(score)) for (layer, i), score in scores.nlargest(k).items()
    )


def best(pool: pd.DataFrame, method: str, rule: Rule) -> Features:
    """Return the features of `pool` that the method scores highest."""
    scores = installed()[method].score(pool.copy(deep=False))
    by_row = (
        isinstance(scores, pd.Series) and len(scores) == len(pool) and scores.index.isin(pool.index).all()
    )
    if not (by_row and scores.dtype.kind in "fiu" and np.isfinite(scores).all()):
        raise InputError(
            f"The method {method} must return a Series with a finite number for each row of its table."
        )
    return top(scores[scores > 0] if rule.strict else scores, rule.k)


def select(table: pd.DataFrame, method: str, rule: Rule) -> Features:
    """The method's features, best first. A strict rule may find fewer than `k`."""
    return best(candidates(table, method, rule), method, rule)


def matched_random(
    table: pd.DataFrame, features: Features, rng: np.random.Generator, on: Sequence[str] = ("activity",)
) -> Features:
    """For each of `features`, another of its layer, drawn from those nearest to it in the columns `on`.

    Nearness is measured in standard deviations of each column within the layer. A live feature is
    matched to a live one while any is left.
    """
    pools = {layer: table.loc[layer] for layer in {f.layer for f in features}}
    columns = {layer: pool[list(on)].to_numpy() for layer, pool in pools.items()}
    spreads = {layer: pool[list(on)].std().replace(0, 1).to_numpy() for layer, pool in pools.items()}
    free = {
        layer: ~pool.index.isin([f.index for f in features if f.layer == layer])
        for layer, pool in pools.items()
    }
    chosen = []
    for f in features:
        pool, values = pools[f.layer], columns[f.layer]
        place, live = pool.index.get_loc(f.index), pool["live"].to_numpy()
        alike = free[f.layer] & (live == live[place])
        if not len(rows := np.flatnonzero(alike if alike.any() else free[f.layer])):
            continue
        distance = (((values[rows] - values[place]) / spreads[f.layer]) ** 2).sum(axis=1)
        last = min(_NEIGHBOURS, len(rows)) - 1
        near = np.flatnonzero(distance <= np.partition(distance, last)[last])
        row = rng.choice(rows[near[np.argsort(distance[near], kind="stable")]])
        free[f.layer][row] = False
        chosen.append(Feature(f.layer, int(pool.index[row])))
    return tuple(chosen)


@dataclass(frozen=True)
class FeatureRoles:
    """The `refusal` features R are those in the `whole` sets of at least `threshold` harm categories.

    The rest of a category's set are its `harm` features H. All sets are best first.
    """

    refusal: Features
    whole: Mapping[str, Features]
    threshold: int

    @property
    def harm(self) -> dict[str, Features]:
        return {
            name: tuple(f for f in chosen if f not in self.refusal) for name, chosen in self.whole.items()
        }

    @property
    def all_harm(self) -> Features:
        """Every category's harm features together, for prompts of no known category."""
        return _ranked(self.harm)


def _ranked(sets: Mapping[str, Features]) -> Features:
    """The features of all sets, scored by their mean score over the sets."""
    totals: dict[Feature, float] = {}
    for f in (f for chosen in sets.values() for f in chosen):
        totals[f] = totals.get(f, 0.0) + (f.score or 0.0) / len(sets)
    return tuple(Feature(f.layer, f.index, totals[f]) for f in sorted(totals, key=lambda f: (-totals[f], f)))


def common_features(sets: Mapping[str, Features]) -> FeatureRoles:
    """Take as R the features in every set. If there are under three, fewer sets will do, down to a majority."""
    counts = Counter(f for chosen in sets.values() for f in chosen)
    threshold = len(sets)
    while sum(n >= threshold for n in counts.values()) < FEWEST_COMMON and threshold - 1 > len(sets) / 2:
        threshold -= 1
    return FeatureRoles(tuple(f for f in _ranked(sets) if counts[f] >= threshold), sets, threshold)


def _nearest_the_direction(table: pd.DataFrame, rule: Rule) -> pd.Series:
    """Each layer's features with the highest cosine; under a strict rule, among the live ones."""
    cosines = table.cosine.where(table.live) if rule.strict else table.cosine
    layers = table.index.get_level_values("layer").nunique()
    return cosines.groupby("layer").rank(method="first", ascending=False) <= rule.per_layer(layers)


COSSIM = Method(
    lambda table: table.cosine, "takes the features that point most nearly along the refusal direction"
)
ACTDIFF = Method(
    lambda table: table.actdiff, "takes the features that fire more on harmful than on harmless prompts"
)
AP = Method(
    lambda table: table.attribution,
    "takes the features with the highest attribution, an estimate of their effect on refusal",
    local=True,
)
COSSIM_AP = Method(
    lambda table: table.attribution,
    "takes those with the highest attribution among features near the direction",
    _nearest_the_direction,
    local=True,
)
