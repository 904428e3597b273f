"""What an experiment is handed: the engine, and all that `prepare` found, under one seed of the SAEs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from refusal_bench.benchmark.errors import RunError
from refusal_bench.benchmark.features import Features, FeatureSets
from refusal_bench.benchmark.prompts.splits import Split
from refusal_bench.experiments.core.discovery import Circuit, Discovery
from refusal_bench.experiments.core.engine import Engine
from refusal_bench.experiments.core.methods import Methods
from refusal_bench.tracking.records import OWN, OWN_RANDOM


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
    """Experiments that bring their own test prompts use the first of `test_sets`."""

    test_sets: Sequence[EvalSet]
    circuit: Circuit = field(default_factory=Circuit)
    """The run's one R and H, which are empty without SAEs."""
    first: "Context | None" = None
    """Under a later SAE seed, the first seed's context, whose choices on validation prompts stand."""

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

    def with_own(self, methods: Sequence[str]) -> list[str]:
        """Return those methods, and the suite's own features with their control."""
        return [*methods, OWN, OWN_RANDOM] if self.suite.has_own else list(methods)

    def feature_file(
        self, method: str, sets: Mapping[str, Features], scope: str = "global"
    ) -> dict[str, Any]:
        """Return the content of a `features.json`."""
        return FeatureSets(method, scope, sets, self.digests).to_json()
