"""The plan of one run: its suite, its experiments, its prompts and the model's shape."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Features, FeatureSets
from refusal_bench.benchmark.models.checkpoint import Shape, is_local
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.sources import load_texts
from refusal_bench.benchmark.prompts.splits import identities
from refusal_bench.benchmark.saes.releases import listed_ids
from refusal_bench.benchmark.settings import SaeTraining, as_path
from refusal_bench.experiments.suites.data import Data, left_out, training_requests
from refusal_bench.experiments.suites.declaration import Need, declared
from refusal_bench.experiments.suites.settings import SaeSettings
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.tracking.records import Note

_MOST_PASSAGES = 1000


@dataclass(frozen=True)
class Plan:
    """`label` replaces the model's name where two folders share one. `own` has the features that the suite names."""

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
        place = folder.resolve() if folder.is_dir() else folder  # a file from the Hub links to its hash
        name = self.label or (place.name if is_local(model.id) else model.id)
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
    return passages[: training.max_sequences or _MOST_PASSAGES]


def sae_identities(suite: Suite, experiments: Sequence[str]) -> set[str]:
    """Identify the text that the suite's SAEs are trained on, so that no test prompt is among it."""
    if not suite.sae.is_trained or suite.widest_need(experiments) < Need.FEATURES:
        return set()
    return identities(map(Prompt, sae_passages(suite.sae.train))) or identities(training_requests().prompts)


def _at(name: str, layer: int) -> str:
    return name.replace("{layer}", str(layer))


def sae_paths(settings: SaeSettings) -> dict[int, Path]:
    return {n: as_path(_at(settings.path, n)) for n in settings.layers} if settings.path else {}


def sae_ids(settings: SaeSettings) -> dict[int, str]:
    return {n: _at(settings.id, n) for n in settings.layers} if settings.id else {}


def _available(settings: SaeSettings, depth: int) -> Sequence[int]:
    layers: Sequence[int] = range(depth)
    if not (name := settings.id or settings.path):
        return layers
    if settings.path:
        layers = [n for n in layers if as_path(_at(name, n)).is_dir()]
    elif listed := listed_ids(str(settings.release)):
        layers = [n for n in layers if _at(name, n) in listed]
    if not layers or "{layer}" not in name:
        raise InputError(
            f"sae.layers is not set, and {name!r} gives no SAEs to choose among. List the layers, or correct that "
            "name, with {layer} for the layer number."
        )
    return layers


def _around(layer: int, count: int, free: set[int], depth: int) -> set[int]:
    """Return that many of the `free` layers, a tenth of the model apart, and more of them below `layer` than above."""
    step, chosen = max(1, round(depth / 10)), set[int]()
    offsets = sorted(range(-depth, depth), key=lambda steps: 1.6 * steps if steps > 0 else -steps)
    for steps in offsets[: min(count, len(free))]:
        chosen.add(min(sorted(free - chosen), key=lambda other: abs(other - layer - steps * step)))
    return chosen


def placed(
    settings: SaeSettings, depth: int, direction: int, harm: int | None = None, wanted: Collection[int] = ()
) -> SaeSettings:
    """Return the settings with `layers` filled in if it is empty: the `wanted` layers, and `count` more.

    A third of those lie around the layer where `harm` is read, for H, and the rest around the `direction`'s, for R.
    """
    if settings.layers:
        return settings
    free = set(_available(settings, depth))
    if not settings.id and not settings.path and len(free) > settings.count:
        free.remove(depth - 1)  # an edit of the last layer's output reaches no later token
    for_harm = set() if harm is None else _around(harm, round(settings.count / 3), free - {direction}, depth)
    for_refusal = _around(direction, settings.count - len(for_harm), free - for_harm, depth)
    return settings.model_copy(update={"layers": sorted({*wanted, *for_harm, *for_refusal})})


def foreseen(settings: SaeSettings, depth: int) -> SaeSettings:
    """Return the settings with a guess at the layers, for checks and estimates before the direction is found."""
    return placed(settings, depth, 2 * depth // 3, depth // 3)
