"""What an experiment is: a step that needs the model, a step that needs only what that kept, and any claims."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from refusal_bench.benchmark.engine.edits import Edit
from refusal_bench.benchmark.errors import RunError
from refusal_bench.benchmark.features import Features, FeatureSets
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import Split, request_of, texts
from refusal_bench.benchmark.stats.estimate import Estimate
from refusal_bench.experiments.core.discovery import Circuit, Discovery
from refusal_bench.experiments.core.engine import Engine
from refusal_bench.experiments.core.methods import Methods
from refusal_bench.experiments.suites.declaration import Declaration, declared
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.tracking.records import OWN, OWN_RANDOM, Measurement, Metric, Result


@dataclass(frozen=True, eq=False)
class EvalSet:
    """One test set, with what was found for it and the ways to edit the model with that."""

    name: str
    split: Split
    _methods: Methods | None = None

    @property
    def methods(self) -> Methods:
        if self._methods is None:
            raise RunError(
                "This run found no direction. Give the experiment that asks for one a higher `needs`."
            )
        return self._methods

    @property
    def discovery(self) -> Discovery:
        return self.methods.discovery


@dataclass(frozen=True, eq=False)
class Context(Engine):
    """All that `prepare` found. An experiment that brings its own test prompts uses the first of `test_sets`."""

    test_sets: Sequence[EvalSet]
    circuit: Circuit = field(default_factory=Circuit)
    """The first SAE seed's R and H, which are empty without SAEs."""
    later_circuits: Sequence[Circuit] = ()
    intersections: Sequence[Circuit] = ()
    """Under `claims.further_controls`, each SAE seed's R and H as the paper defines them."""
    random_dictionary: Methods | None = None
    """Likewise, the same methods with SAEs whose decoders are random."""

    @property
    def circuits(self) -> list[Circuit]:
        """By SAE seed."""
        return [self.circuit, *self.later_circuits]

    def circuit_of(self, prompt: Prompt) -> Circuit:
        """Return the R and H under which the prompt is tested."""
        return self.circuits[self.seed_of(request_of(prompt))]

    def refusal_sets(self, prompts: Sequence[Prompt]) -> list[Features]:
        return [self.circuit_of(prompt).refusal for prompt in prompts]

    @property
    def methods(self) -> Methods:
        """Those of the first test set."""
        return self.test_sets[0].methods

    @property
    def discovery(self) -> Discovery:
        return self.methods.discovery

    @property
    def validation(self) -> Split:
        """The prompts on which choices are made."""
        return self.methods.validation

    def refusal_log_odds(self, prompts: Sequence[Prompt], edits: Sequence[Edit] = ()) -> np.ndarray:
        """Return the log-odds that the reply to each prompt opens with a refusal token."""
        return self.model.log_odds(texts(prompts), edits, self.discovery.refusal_tokens)

    def with_own(self, methods: Sequence[str]) -> list[str]:
        """Return those methods, and the suite's own features with their control."""
        return [*methods, OWN, OWN_RANDOM] if self.suite.has_own else list(methods)

    def feature_file(
        self, method: str, sets: Mapping[str, Features], scope: str = "global"
    ) -> dict[str, Any]:
        """Return the content of a `features.json`."""
        return FeatureSets(method, scope, sets, self.digests).to_json()


Evidence = Mapping[str, Any]
"""Files by name: a DataFrame for `.parquet`, plain data for `.json`, bytes for anything else."""
Tables = Mapping[str, pd.DataFrame]
"""A claim's rows, by name. `rows` is the table behind its effect."""

PREPARED = "prepared"
"""The folder of a run's artifacts that holds what `prepare` found, and is no experiment's evidence."""
_TAKEN = ("extends", "figures", "rejudge", "protocol", "paper", "reserve", PREPARED)
NO_FEATURES = "no feature qualified"
LEAST_CASES = 20
"""A claim about successful jailbreaks needs this many, and one about probes as many of each outcome."""


@dataclass(frozen=True)
class Design:
    """The test of a claim, settled before any test prompt is seen."""

    dataset: str
    looks: Sequence[Callable[[], Tables]] = ()
    """For each look that the data allow, a function that measures the rows that it adds."""
    params: Mapping[str, Any] = field(default_factory=dict)
    """What was chosen."""
    obstacle: str | None = None
    """Why no number of prompts could test the claim."""


@dataclass(frozen=True, kw_only=True)
class Claim:
    """One of the paper's claims, as its study states it. `reports.claims` has its effect and threshold."""

    name: str
    design: Callable[[Context, Any], Design | None]
    """Given a context and the study's settings. None if the settings leave out what it is about."""
    effect: Callable[[Tables], dict[str, Estimate]]
    """The effect, its positive control and its parts, over every look so far."""
    metrics: Sequence[Metric]
    """Those of the parts, and of the figures beside the effect."""
    beside: Callable[[Tables], dict[str, list[Measurement]]] = lambda _: {}
    """By variant, figures that decide nothing, from the first look."""
    remark: Callable[[Mapping[str, Measurement], Mapping[str, Any]], str] = lambda *_: ""
    """Given its figures and params, what a reader of the verdict must know."""


@dataclass(frozen=True, kw_only=True)
class Scored(Declaration):
    score: Callable[[Evidence], Sequence[Result]]
    """Turns labelled evidence into results. Judging a run again repeats only the labelling and this."""


@dataclass(frozen=True, kw_only=True)
class Experiment(Scored):
    """An experiment. Reports read only its `View` fields, suites its `Declaration` fields, and a run all of them."""

    collect: Callable[[Context, Any], Evidence]
    """Given a context and its settings, runs the model. The evidence is stored with the run, once the judges have
    labelled every table of it that has a `reply` column (see `judging`)."""
    claims: Sequence[Claim] = ()
    forewarn: Callable[[Context, Any], None] = lambda *_: None
    """Given a context that has no SAEs yet and its settings, warns of what would make the long run a waste."""

    def __post_init__(self) -> None:
        if self.name in (*_TAKEN, *Suite.model_fields) or hasattr(Suite, self.name):
            raise ValueError(
                f"{self.name} has another use in suites or runs, so it cannot name an experiment"
            )
        if len({metric.key for metric in self.metrics}) < len(self.metrics):
            raise ValueError(f"{self.name} has two metrics with one key")
        self.settings()


def installed() -> dict[str, Experiment]:
    """Return the experiments by name."""
    return {name: record for name, record in declared().items() if isinstance(record, Experiment)}


def scored() -> dict[str, Scored]:
    """Return all that can score evidence: the experiments, and the claims that they state."""
    return {name: record for name, record in declared().items() if isinstance(record, Scored)}
