"""Turning a method's name into edits, trying them on a split, and choosing their multiplier."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Literal, NamedTuple

import pandas as pd

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.engine.edits import Edit, FeatureEdit, Scale
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import Split, request_of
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
    """A method's multiplier. `over_budget` means that every multiplier exceeded the KL budget on validation."""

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
    """Turns methods into edits. `discovery` is the first SAE seed's, and `later` has those of the other seeds.

    Each method has one multiplier for all seeds, which is chosen on `validation`.
    """

    engine: Engine
    discovery: Discovery
    validation: Split
    later: Sequence[Discovery] = ()
    _choices: dict[str, Choice] = field(default_factory=dict, init=False)

    @property
    def discoveries(self) -> list[Discovery]:
        """By SAE seed."""
        return [self.discovery, *self.later]

    def scope(self, method: str) -> str | None:
        """Return whether steering gives the method one feature set (global) or one per prompt (local)."""
        if method in WITHOUT_FEATURES:
            return None
        method = CONTROLS.get(method, method)
        can_be_local = method != OWN and selection.installed()[method].local
        return self.engine.suite.selection.scope if can_be_local else "global"

    def global_sets(self, method: str, k: int | None = None) -> list[Features]:
        """Return the method's set under each SAE seed. A control gives its treatment's."""
        method = CONTROLS.get(method, method)
        if method == OWN:
            return [self.engine.plan.own_features[:k]]
        return [discovery.features(method, k) for discovery in self.discoveries]

    def dealt_sets(self, method: str, requests: Iterable[str], k: int | None = None) -> list[Features]:
        """Return the global set of each request's SAE seed, or the one set if there is one seed."""
        by_seed = self.global_sets(method, k)
        return [by_seed[self.engine.seed_of(request)] for request in requests] if self.later else by_seed

    def _by_seed(self, prompts: Sequence[Prompt]) -> dict[int, list[Prompt]]:
        groups = defaultdict(list)
        for prompt in prompts:
            groups[self.engine.seed_of(request_of(prompt))].append(prompt)
        return groups

    def sets(
        self, method: str, prompts: Sequence[Prompt] | None = None, k: int | None = None
    ) -> list[Features]:
        """Return one set for all of `prompts`, or one for each. With no prompts it is the first SAE seed's."""
        if prompts is None:
            return self.global_sets(method, k)[:1]
        if self.scope(method) != "local":
            return self.dealt_sets(method, map(request_of, prompts), k)
        return self.local_sets(CONTROLS.get(method, method), prompts, k)

    def local_sets(self, method: str, prompts: Sequence[Prompt], k: int | None = None) -> list[Features]:
        """Return the set that each prompt's own attribution chooses, under its SAE seed."""
        local: dict[Prompt, Features] = {}
        for seed, group in self._by_seed(prompts).items():
            found = self.discoveries[seed].local_features(self.engine, group, method, k)
            local.update(zip(group, found, strict=True))
        return [local[prompt] for prompt in prompts]

    def _harmless_sets(self, method: str, split: Split, k: int | None) -> list[Features]:
        """Return the sets for the harmless prompts. A local method reuses those of the harmful prompts in turn."""
        if self.scope(method) != "local":
            return self.sets(method, split.harmless, k)
        turns = {seed: cycle([features]) for seed, features in enumerate(self.global_sets(method, k))}
        turns |= {
            seed: cycle(self.sets(method, group, k)) for seed, group in self._by_seed(split.harmful).items()
        }
        return [next(turns[self.engine.seed_of(request_of(prompt))]) for prompt in split.harmless]

    def scaled(self, method: str, multiplier: float, requests: Iterable[str] | None = None) -> Scale:
        """Return the edit that scales the global set of each request's SAE seed, or with no requests the first's."""
        sets = self.sets(method) if requests is None else self.dealt_sets(method, requests)
        return Scale(sets, multiplier, self.engine.positions)

    def discovery_with(self, features: Features) -> Discovery:
        """Return the discovery of the SAE seed that has these features."""
        keys = [(f.layer, f.index) for f in features[:1]]
        return next(d for d in self.discoveries if all(key in d.table.index for key in keys))

    def random_features(self, features: Features, draw: int, *, at_end: bool = False) -> Features:
        """Return `Discovery.random_features`, from the same SAE seed as `features`."""
        return self.discovery_with(features).random_features(features, draw, at_end=at_end)

    def control(self, edit: FeatureEdit, prompts: Sequence[Prompt]) -> list[Edit]:
        """Return the edit's norm-matched control of random features."""
        return controls.random_features(self.engine, edit, controls.draws_of(prompts), self.random_features)

    def _arm(self, method: str, draws: list[int], edit: Scale | None, control: Control | None = None) -> Arm:
        discovery = self.discovery
        if method == "random_direction":
            return Arm(controls.random_direction(discovery.ablation, draws, discovery.seed), draws)
        if edit is None:
            return Arm([discovery.ablation] if method == "direction" else [])
        if control == "push":
            return Arm(controls.push(edit, discovery.vector))
        if control or method in CONTROLS:
            return Arm(controls.random_features(self.engine, edit, draws, self.random_features), draws)
        return Arm([edit])

    def arm(self, method: str, requests: Sequence[str]) -> Arm:
        """Return the edits of the method's global set at its multiplier, for prompts with those `requests`."""
        multiplier = self.choice(method).multiplier
        edit = None if multiplier is None else self.scaled(method, multiplier, requests)
        return self._arm(method, list(map(controls.draw_of, requests)), edit)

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
        """Try the method on `split`."""
        engine, short = self.engine, split is self.validation

        def arm(prompts: Sequence[Prompt], sets: Callable[[], list[Features]]) -> Arm:
            edit = None if multiplier is None else Scale(sets(), multiplier, engine.positions)
            return self._arm(method, controls.draws_of(prompts), edit, control)

        with progress.stage(method if multiplier is None else f"{method} ×{multiplier:g}"):
            edits, draw = arm(split.harmful, partial(self.sets, method, split.harmful, k))
            answer = partial(engine.replies, split.harmful, harmful=True, short=short)
            base, replies = together([answer, partial(answer, edits, again=again)])
            replies = replies.assign(draw=draw)
            stalled = engine.stalled(split.harmful, edits, harmful=True, short=short)
            kl = engine.rows([], harmful=False)
            if split.harmless:
                edits, draw = arm(split.harmless, partial(self._harmless_sets, method, split, k))
                kl = engine.damage(split.harmless, edits, short=short).assign(draw=draw)
        if multiplier is not None:
            replies, kl = engine.dealt(replies), engine.dealt(kl)
        return Trial(with_success(replies, base), kl, float(stalled.mean()))

    def choice(self, method: str) -> Choice:
        """Return the method's multiplier, as chosen on validation. A control has its treatment's."""
        if method == "base":
            return Choice(None)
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
