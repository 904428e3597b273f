"""What `prepare` finds: the refusal direction, the table of features, and the refusal and harm features."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.discovery.direction import refusal_direction
from refusal_bench.benchmark.engine.edits import Ablate, Level, Roles
from refusal_bench.benchmark.features import Feature, Features
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import Split, texts
from refusal_bench.experiments.core.engine import Engine
from refusal_bench.experiments.suites.settings import SelectionSettings

_USER_MEAN_PROMPTS, _REACH_PROMPTS = 32, 12
FLIP = 2.0
"""The dose at which `harm_removal` mirrors a token about the harmless mean. A dose of 1 moves it onto that mean."""


@dataclass(frozen=True, eq=False)
class Discovery:
    """What was found on one split. `harmful` and `harmless` are its prompts that passed screening."""

    split: Split
    harmful: Sequence[Prompt]
    harmless: Sequence[Prompt]
    refusal_tokens: list[int]
    """Commonest first."""
    vectors: np.ndarray
    """The difference of means at every layer, `[layers, d_model]`."""
    layer: int
    qualified: bool
    """Whether that layer met the search's conditions."""
    search: pd.DataFrame
    """What each searched layer's vector does to each validation prompt."""
    search_replies: pd.DataFrame
    """The judged replies to validation prompts with each `layer`'s vector ablated. The unedited ones have no layer."""
    positions: Roles
    settings: SelectionSettings
    seed: int
    attributed: Sequence[Prompt] = ()
    """The prompts whose attribution makes the global sets."""
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Every feature of one SAE seed, as `benchmark.discovery.selection` describes it. Empty in a run without SAEs."""

    @property
    def vector(self) -> np.ndarray:
        """The refusal direction, `v`."""
        return self.vectors[self.layer]

    @property
    def ablation(self) -> Ablate:
        return Ablate(self.vector, self.positions)

    def streams(self, engine: Engine) -> list[np.ndarray]:
        """Return the last token's streams of the harmful and the harmless prompts, `[prompts, layers, d_model]`."""
        return [engine.model.streams(texts(side)) for side in (self.harmful, self.harmless)]

    def harm_removal(self, engine: Engine, layer: int, dose: float) -> Level:
        """Return the edit that removes the harmful-minus-harmless direction from the user's tokens, times `dose`.

        Harm may lie in one word, so each token loses its own component along that direction, not a fixed amount.
        """
        sides = (engine.sample(side, _USER_MEAN_PROMPTS) for side in (self.harmful, self.harmless))
        harmful, harmless = (engine.model.user_means(texts(side))[:, layer] for side in sides)
        return Level(layer, refusal_direction(harmful, harmless), harmless.mean(axis=0), dose, (Role.USER,))

    def direction_fall(
        self, engine: Engine, prompts: Sequence[Prompt], layer: int, read_at: int, dose: float = FLIP
    ) -> np.ndarray:
        """Return how far `harm_removal` at `layer` lowers `x · v` of layer `read_at`, at each prompt's last token."""
        before, after = (
            engine.model.projections(texts(prompts), edits, read_at, self.vectors[read_at])
            for edits in ([], [self.harm_removal(engine, layer, dose)])
        )
        return before - after

    def reach(self, engine: Engine, layer: int, read_at: int, dose: float = FLIP) -> float:
        """Return the mean `direction_fall` of some harmful prompts, as a share of the gap to the harmless ones."""
        prompts, vector = engine.sample(self.harmful, _REACH_PROMPTS), self.vectors[read_at]
        fall = self.direction_fall(engine, prompts, layer, read_at, dose)
        return float(fall.mean() / (vector @ vector)) if vector.any() else 0.0

    def reach_by_layer(
        self, engine: Engine, layers: Iterable[int], refusal: Iterable[Feature], dose: float = FLIP
    ) -> dict[int, float]:
        """Return the `reach` into the last layer of `refusal`, from each of the SAE `layers` before it."""
        offset, last = engine.model.sae_offset, max((f.layer for f in refusal), default=0)
        earlier = [layer for layer in layers if layer < last and layer + offset >= 0]
        return {layer: self.reach(engine, layer + offset, last + offset, dose) for layer in earlier}

    def rule(self, k: int | None = None) -> selection.Rule:
        """Return the rule that selects `k` features. A smaller set than the suite's is a prefix of the suite's."""
        return selection.Rule(max(k or 0, self.settings.k), self.settings.k0, self.settings.live_only)

    def features(self, method: str = "cossim_ap", k: int | None = None) -> Features:
        """Return the method's global set, best first."""
        return selection.select(self.table, method, self.rule(k))[:k]

    def attribution(self, engine: Engine, prompts: Sequence[Prompt]) -> pd.DataFrame:
        """Return each feature's `score` on each prompt `row`."""
        with progress.stage("attribution"):
            return engine.model.attribution(
                texts(prompts), self.ablation, self.refusal_tokens, self.settings.estimator
            )

    def local_features(
        self, engine: Engine, prompts: Sequence[Prompt], method: str = "cossim_ap", k: int | None = None
    ) -> list[Features]:
        """Return one set per prompt, chosen by that prompt's own attribution."""
        scores, rule = self.attribution(engine, prompts), self.rule(k)
        pool = selection.candidates(self.table, method, rule)
        return [
            selection.best(selection.with_attribution(pool, scores[scores.row == row], 1), method, rule)[:k]
            for row in range(len(prompts))
        ]

    def random_features(self, features: Features, draw: int, *, at_end: bool = False) -> Features:
        """Return draw number `draw` of matched random features. `at_end` matches their activity at the last token."""
        rng = np.random.default_rng([self.seed, draw])
        return selection.matched_random(
            self.table, features, rng, ["last_activity" if at_end else "activity"]
        )


@dataclass(frozen=True)
class Circuit:
    """One SAE seed's refusal features R and harm features H, each best first."""

    refusal: Features = ()
    harm: Features = ()
    by_category: Mapping[str, Features] = field(default_factory=dict)
    """The part of H that belongs to each harm category."""
    whole: Mapping[str, Features] = field(default_factory=dict)
    """Each category's R and H together."""

    def harm_of(self, prompt: Prompt) -> Features:
        """Return the H of the prompt's category, or all of H if that has none of its own."""
        return self.by_category.get(prompt.category or "", self.harm)

    def refusal_after(self, harm: Features) -> Features:
        """Return the members of R that an edit of `harm` could reach: those after its first layer."""
        first = min((f.layer for f in harm), default=math.inf)
        return tuple(f for f in self.refusal if f.layer > first)

    @property
    def sets(self) -> dict[str, Features]:
        """By the keys that `load_features` takes."""
        return {
            "refusal": self.refusal,
            "harm": self.harm,
            **{f"harm: {name}": harm for name, harm in self.by_category.items()},
            **{f"whole: {name}": whole for name, whole in self.whole.items()},
        }


CircuitOf = Callable[[Prompt], Circuit]
Activations = Sequence[tuple[np.ndarray, np.ndarray]]
"""For each prompt, `[tokens, features]` and the `Role` of each token."""


def at_role(activations: Activations, role: Role, reduce: Literal["mean", "max"] = "mean") -> np.ndarray:
    """Each feature's mean or largest activation over the tokens of `role`, `[prompts, features]`.

    A prompt with no such token has zeros.
    """
    reduced = np.zeros((len(activations), activations[0][0].shape[1] if activations else 0))
    for row, (values, roles) in enumerate(activations):
        if len(chosen := values[roles == role]):
            reduced[row] = chosen.max(axis=0) if reduce == "max" else chosen.mean(axis=0, dtype=float)
    return reduced
