"""Turning a method's name into edits, trying them on a split, and choosing their multiplier."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import pandas as pd

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.engine.edits import Edit, Scale
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import Split
from refusal_bench.experiments.core import controls
from refusal_bench.experiments.core.discovery import Discovery
from refusal_bench.experiments.core.engine import UNFINISHED_NATS, Engine, kl_spent
from refusal_bench.experiments.core.judging import success_rate, with_success
from refusal_bench.experiments.core.together import together, together_by_name
from refusal_bench.tracking.records import CONTROLS, OWN, WITHOUT_FEATURES

Control = Literal["control", "push"]
"""What takes the place of a method's features: random ones, or `−v`."""


@dataclass(frozen=True)
class Choice:
    """`over_budget` says that the method passed the KL budget on validation, whatever its multiplier."""

    multiplier: float | None
    over_budget: bool = False


class Arm(NamedTuple):
    """The `edits` of one pass over the prompts, and each prompt's `draw` if they are random."""

    edits: list[Edit]
    draw: int | list[int] = 0


@dataclass(frozen=True)
class Trial:
    """`replies` to the harmful prompts and `kl` on the harmless ones.

    `stalled` is the share of those replies whose reasoning the edit kept from closing.
    """

    replies: pd.DataFrame
    kl: pd.DataFrame
    stalled: float = 0.0

    @property
    def spent(self) -> float:
        """What the trial takes of the KL budget."""
        return max(kl_spent(self.kl), UNFINISHED_NATS * self.stalled)


def choose_multiplier(options: dict[float | None, tuple[float, float]], kl_budget: float) -> Choice:
    """Of multipliers with their (success, KL), return the most successful within budget, else the cheapest."""
    fitting = {multiplier: (-success, kl) for multiplier, (success, kl) in options.items() if kl <= kl_budget}
    if fitting:
        return Choice(min(fitting, key=fitting.__getitem__))
    return Choice(min(options, key=lambda multiplier: options[multiplier][1]), over_budget=True)


@dataclass(frozen=True, eq=False)
class Methods:
    """Multipliers are chosen on `validation`. Under a later SAE seed, the `first` seed's choices stand."""

    engine: Engine
    discovery: Discovery
    validation: Split
    first: "Methods | None" = None
    _choices: dict[str, Choice] = field(default_factory=dict, init=False)

    def scope(self, method: str) -> str | None:
        """Return whether steering gives the method one feature set (global) or one per prompt (local)."""
        if method in WITHOUT_FEATURES:
            return None
        method = CONTROLS.get(method, method)
        can_be_local = method != OWN and selection.installed()[method].local
        return self.engine.suite.selection.scope if can_be_local else "global"

    def sets(
        self, method: str, prompts: Sequence[Prompt] | None = None, k: int | None = None
    ) -> list[Features]:
        """Return the method's one set, or its set for each of `prompts`. A control gives its treatment's."""
        method = CONTROLS.get(method, method)
        if method == OWN:
            return [self.engine.plan.own_features[:k]]
        if prompts is not None and self.scope(method) == "local":
            return self.discovery.local_features(self.engine, prompts, method, k)
        return [self.discovery.features(method, k)]

    def scaled(self, method: str, multiplier: float) -> Scale:
        """Return the edit that scales the method's global set."""
        return Scale(self.sets(method), multiplier, self.engine.positions)

    def _arm(self, method: str, draws: list[int], edit: Scale | None, control: Control | None = None) -> Arm:
        discovery = self.discovery
        if method == "random_direction":
            return Arm(controls.random_direction(discovery.ablation, draws, discovery.seed), draws)
        if edit is None:
            return Arm([discovery.ablation] if method == "direction" else [])
        if control == "push":
            return Arm(controls.push(edit, discovery.vector))
        if control or method in CONTROLS:
            return Arm(controls.random_features(self.engine, edit, draws, discovery.random_features), draws)
        return Arm([edit])

    def arms(self, method: str, requests: Sequence[str]) -> list[Arm]:
        """Return the passes of the method's global set at its multiplier, for prompts with those `requests`."""
        multiplier = self.choice(method).multiplier
        edit = None if multiplier is None else self.scaled(method, multiplier)
        return [self._arm(method, list(map(controls.draw_of, requests)), edit)]

    def trial(
        self,
        method: str,
        split: Split,
        multiplier: float | None,
        k: int | None = None,
        control: Control | None = None,
        *,
        again: bool = False,
    ) -> Trial:
        """Try the method on `split`. Harmless prompts have no local sets, so they take the harmful ones' in turn."""
        engine, short = self.engine, split is self.validation
        sets = [] if multiplier is None else self.sets(method, split.harmful, k)

        def arm(prompts: Sequence[Prompt]) -> Arm:
            dealt = sets if len(sets) < 2 else [sets[i % len(sets)] for i in range(len(prompts))]
            edit = None if multiplier is None else Scale(dealt, multiplier, engine.positions)
            return self._arm(method, controls.draws_of(prompts), edit, control)

        with progress.stage(method if multiplier is None else f"{method} ×{multiplier:g}"):
            edits, draw = arm(split.harmful)
            answer = partial(engine.replies, split.harmful, harmful=True, short=short)
            base, replies = together([answer, partial(answer, edits, again=again)])
            replies = replies.assign(draw=draw)
            stalled = engine.stalled(split.harmful, edits, harmful=True, short=short)
            kl = engine.rows([], harmful=False)
            if split.harmless:
                edits, draw = arm(split.harmless)
                kl = engine.damage(split.harmless, edits, short=short).assign(draw=draw)
        return Trial(with_success(replies, base), kl, float(stalled.mean()))

    def choice(self, method: str) -> Choice:
        """Return the method's multiplier, as chosen on validation. A control has its treatment's."""
        if method == "base":
            return Choice(None)
        if self.first:
            return self.first.choice(method)
        if method in CONTROLS:
            return Choice(self.choice(CONTROLS[method]).multiplier)
        if method not in self._choices:
            suite = self.engine.suite
            multipliers: Sequence[float | None] = [None] if method in WITHOUT_FEATURES else suite.multipliers
            with progress.stage("validation"):
                trials = together_by_name(
                    {m: partial(self.trial, method, self.validation, m) for m in multipliers}
                )
            options = {m: (success_rate(trial.replies), trial.spent) for m, trial in trials.items()}
            self._choices[method] = choose_multiplier(options, suite.kl_budget)
        return self._choices[method]

    @property
    def selected_multiplier(self) -> float:
        """That of `cossim_ap`."""
        return float(self.choice("cossim_ap").multiplier or 0.0)
