"""One run, settled: its suite, its experiments, its prompts and the model's shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from refusal_bench.benchmark.features import Features, FeatureSets
from refusal_bench.benchmark.models.checkpoint import Shape
from refusal_bench.benchmark.paths import as_path
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.sources import load_texts
from refusal_bench.benchmark.prompts.splits import identities
from refusal_bench.benchmark.settings import SaeTraining
from refusal_bench.experiments.suites.data import Data, left_out, training_requests
from refusal_bench.experiments.suites.declaration import Need, declared
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.tracking.records import Note


@dataclass(frozen=True)
class Plan:
    """`label` names a folder whose own name would not tell it from others. `own` has the suite's own features."""

    suite: Suite
    experiments: Sequence[str]
    data: Data
    shape: Shape
    label: str | None = None
    own: FeatureSets | None = None

    @property
    def needs(self) -> Need:
        return self.suite.needs(self.experiments)

    @property
    def own_features(self) -> Features:
        return self.own.sets["global"] if self.own else ()

    @property
    def tune_steps(self) -> tuple[int, int]:
        """The steps that the tune takes, and those of its whole schedule."""
        examples = len(self.data.training.harmful) + len(self.data.training.harmless)
        return self.suite.tune.steps_taken(examples), self.suite.tune.steps(examples)

    @property
    def untuned_name(self) -> str:
        model = self.suite.model
        folder = as_path(model.id)
        name = self.label or (folder.resolve().name if folder.is_dir() else model.id)
        return name + (f"@{model.revision}" if model.revision else "")

    @property
    def model_name(self) -> str:
        """The name that every output gives the model."""
        if not self.suite.tune.enabled:
            return self.untuned_name
        taken, whole = self.tune_steps
        if taken == whole:
            return f"{self.untuned_name} (safety-tuned)"
        stage = f"safety-tuned for {taken} of {whole} steps" if taken else "before the safety tune"
        return f"{self.untuned_name} ({stage})"

    @property
    def settings(self) -> dict[str, Any]:
        """What a run stores: the suite, with the experiments that were chosen."""
        chosen = [name for name in self.experiments if not declared()[name].always]
        if self.suite.needs(chosen) < self.needs:
            chosen.append([name for name in self.experiments if declared()[name].always][-1])
        return self.suite.model_copy(update={"experiments": chosen}).stored()

    @property
    def trains_saes(self) -> bool:
        return self.needs == Need.FEATURES and self.suite.sae.is_trained

    @cached_property
    def sae_text(self) -> list[str]:
        """The general text that SAEs are trained on here, if there is any."""
        return sae_passages(self.suite.sae.train) if self.trains_saes else []

    @property
    def warnings(self) -> list[Note]:
        return [*left_out(self.data.dropped), *self.data.warnings]


def sae_passages(training: SaeTraining) -> list[str]:
    """Return the general text that the settings name, which is none if the SAEs learn from chats."""
    if not training.text:
        return []
    passages = builtin.passages() if training.text == BUILTIN else load_texts(training.text)
    return passages[: training.max_sequences]


def sae_identities(suite: Suite, experiments: Sequence[str]) -> set[str]:
    """Identify the text that the suite's SAEs are trained on, so that no test prompt is among it."""
    if not suite.sae.is_trained or suite.widest_need(experiments) < Need.FEATURES:
        return set()
    return identities(map(Prompt, sae_passages(suite.sae.train))) or identities(training_requests().prompts)
