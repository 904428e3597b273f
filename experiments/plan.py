"""Everything about a run that can be settled, or refused, before any weights load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmark import builtin
from benchmark.builtin import BUILTIN
from benchmark.checkpoint import Shape, model_shape
from benchmark.errors import InputError
from benchmark.judges.verdicts import preflight
from benchmark.paths import as_path
from benchmark.readers.prompts import Prompt
from benchmark.readers.sources import load_texts
from benchmark.saes.loading import check_fit
from benchmark.saes.releases import find_release
from benchmark.splits import texts, without
from experiments.data import Data, left_out, load_data
from experiments.registry import EXPERIMENTS
from experiments.settings import JudgeSettings, ModelSettings, SaeSettings
from experiments.suite import Suite

ShapeOf = Callable[[ModelSettings], Shape]


@dataclass(frozen=True)
class Plan:
    """`label` names a folder whose own name would not tell it from others."""

    suite: Suite
    experiments: Sequence[str]
    data: Data
    shape: Shape
    label: str | None = None

    @property
    def baseline_only(self) -> bool:
        return list(self.experiments) == ["baseline"]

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
        chosen = [name for name in self.experiments if not EXPERIMENTS[name].always]
        skipped = [
            n for n in dict.fromkeys([*self.suite.experiments, *self.suite.reserve]) if n not in chosen
        ]
        return self.suite.model_dump(mode="json") | {"experiments": chosen, "reserve": skipped}

    @cached_property
    def _passages(self) -> list[Prompt]:
        sae = self.suite.sae
        if self.baseline_only or sae.release or sae.path or not sae.train.text:
            return []
        return [
            Prompt(t)
            for t in (builtin.passages() if sae.train.text == BUILTIN else load_texts(sae.train.text))
        ]

    @cached_property
    def _unevaluated_passages(self) -> list[Prompt]:
        return without(self._passages, set(self.data.evaluated))

    @property
    def sae_text(self) -> list[str]:
        """The general text that SAEs are trained on here, if there is any."""
        return texts(self._unevaluated_passages[: self.suite.sae.train.max_sequences])

    @property
    def notes(self) -> list[str]:
        shared = len(self._passages) - len(self._unevaluated_passages)
        return left_out(self.data.dropped | {"sae.train.text: shared with evaluated prompts": shared})


def sae_paths(settings: SaeSettings) -> dict[int, Path]:
    if not settings.path:
        return {}
    return {layer: as_path(settings.path.replace("{layer}", str(layer))) for layer in settings.layers}


def sae_ids(settings: SaeSettings) -> dict[int, str]:
    return {n: settings.id.replace("{layer}", str(n)) for n in settings.layers} if settings.id else {}


def shape_of(model: ModelSettings) -> Shape:
    return model_shape(model.id, model.revision)


def check_judges(judges: JudgeSettings) -> None:
    if judges.refusal:
        preflight(judges.refusal, "refusal")
    if judges.harm:
        preflight(judges.harm, "harm")


def check_settings(suite: Suite, experiments: Sequence[str]) -> None:
    """The checks that need neither the prompts nor the model."""
    check_judges(suite.judge)
    if suite.tune.stop_after is not None and not suite.tune.enabled:
        raise InputError("tune.stop_after is set, but there is no tune. Set tune.enabled, or unset it.")
    if list(experiments) == ["baseline"]:
        return
    if not suite.sae.layers:
        raise InputError(
            "sae.layers is not set. List the layers to study, or run the baseline alone with `experiments: []`."
        )
    if suite.sae.release:
        find_release(suite.sae.release, sae_ids(suite.sae).values())


def check_model(suite: Suite, experiments: Sequence[str], shape: Shape) -> None:
    """Refuses layers and SAEs that do not fit the model."""
    if list(experiments) == ["baseline"]:
        return
    used = {"sae.layers": suite.sae.layers, "direction.layers": suite.direction.layers}
    if not suite.holdout:
        used = {"sae.layers": suite.sae.layers, "paper.direction_layer": [suite.paper.direction_layer or 0]}
    for key, layers in used.items():
        if max(layers, default=0) >= shape.layers:
            raise InputError(
                f"{key} has layer {max(layers)}, but {suite.model.id} has layers 0 to {shape.layers - 1}. "
                "Choose among those."
            )
    for layer, path in sae_paths(suite.sae).items():
        check_fit(path, layer, shape.d_model)


def read_section(suite: Suite, name: str, experiments: Sequence[str]) -> Sequence[Prompt]:
    """The prompts that an experiment holds out. If it is one of those to run, its settings are checked too."""
    experiment, section = EXPERIMENTS[name], suite.section(name)
    if name in experiments:
        experiment.check(section, suite.data)
    return experiment.held_out(section)


def _load_data(suite: Suite, experiments: Sequence[str]) -> Data:
    held_out = [p for name in suite.reserving(experiments) for p in read_section(suite, name, experiments)]
    return load_data(suite.data, held_out)


def make_plan(
    suite: Suite, only: Sequence[str] = (), data: Data | None = None, shape: ShapeOf = shape_of
) -> Plan:
    """`data` saves reading the prompts again, where a suite differs from another only in its model."""
    if suite.matrix or suite.checkpoints:
        varied = ", ".join([*suite.matrix, *["model.id"] * bool(suite.checkpoints)])
        raise InputError(f"This suite describes several runs. Choose one by giving {varied} with --set.")
    experiments = suite.to_run(only)
    check_settings(suite, experiments)
    plan = Plan(suite, experiments, data or _load_data(suite, experiments), shape(suite.model))
    if plan._passages and not plan.sae_text:
        raise InputError("Every passage of sae.train.text is a prompt that is evaluated. Give other text.")
    check_model(suite, experiments, plan.shape)
    return plan
