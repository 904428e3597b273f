"""A stored run's model and feature sets, for use outside a run."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from refusal_bench.benchmark.engine.user_hooks import Target, editing_features
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature, Features, FeatureSets
from refusal_bench.benchmark.saes.dictionary import Selection
from refusal_bench.benchmark.saes.loading import check_features
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.runs.api import load_run
from refusal_bench.experiments.runs.reopening import (
    RunModel,
    reopen_model,
    reopen_saes,
    run_model,
    studied_model,
    suite_of,
)
from refusal_bench.experiments.runs.weights import features_artifact
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.tracking.records import Result, Run

_FILE = "features.json"
_VARIANTS = ("selected", "features")
_LISTED = 8


def load_model(run: Run | str = "latest", *, overrides: Sequence[str] = ()) -> tuple[Any, Any]:
    """Return the `transformers` model that a run studied, after any safety tune and with no edit, and its tokenizer."""
    run = load_run(run)
    model = studied_model(run, suite_of(run, overrides))
    model.subject.model.name_or_path = str(model.weights.path)  # a merged adapter would bear its base's name
    return model.subject.model, model.chat.tokenizer


@dataclass(frozen=True)
class SavedFeatures:
    """`features` are best first. `multiplier` is the one that the run scaled them by, if it tested one.

    `dataclasses.replace` can give it other features of the run's SAEs, also as (layer, index) pairs or `L16/120`.
    """

    features: Features
    multiplier: float | None
    _model: CachedModel = field(repr=False, compare=False)
    _suite: Suite = field(repr=False, compare=False)
    _belongs_to: RunModel = field(repr=False)
    _selections: Mapping[int, Selection] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        try:
            features = tuple(dict.fromkeys(map(Feature.parse, self.features)))
        except ValueError as error:
            raise InputError(f"{error}.") from None
        check_features(features, {layer: stored.path for layer, stored in self._model.sae_folders.items()})
        object.__setattr__(self, "features", features)
        object.__setattr__(self, "_selections", self._model.saes.select(features))

    def _clamped(self, clamp: float | Mapping[Any, float]) -> Target:
        try:
            given = clamp if isinstance(clamp, Mapping) else dict.fromkeys(self.features, clamp)
            values = {Feature.parse(feature): float(value) for feature, value in given.items()}
        except (TypeError, ValueError) as error:
            raise InputError(
                f"clamp must be a number, or a number for each of some features: {error}."
            ) from None
        if unknown := values.keys() - set(self.features):
            raise InputError(
                f"{min(unknown)} is not in this set. dataclasses.replace can give it other features."
            )
        if not all(map(math.isfinite, values.values())):
            raise InputError("clamp must be finite.")

        def target(layer: int, acts: Tensor) -> Tensor:
            indices = self._selections[layer].indices
            wanted = acts.new_tensor([values.get(Feature(layer, index), math.nan) for index in indices])
            return acts.where(wanted.isnan(), wanted)

        return target

    def _scaled(self, multiplier: float | None) -> Target:
        factor = self.multiplier if multiplier is None else multiplier
        if factor is None:
            raise InputError("The run chose no multiplier for this set. Give one, such as multiplier=0.")
        return lambda _, acts: factor * acts

    def applied(
        self,
        model: Any,
        tokenizer: Any,
        multiplier: float | None = None,
        *,
        clamp: float | Mapping[Any, float] | None = None,
    ) -> AbstractContextManager[None]:
        """Inside the block, every pass through `model` edits the features, at the positions that the run did.

        They are scaled, unless `clamp` gives their activation: one for all, or one for each of some features.
        """
        if clamp is not None and multiplier is not None:
            raise InputError("Give multiplier or clamp, not both.")
        target = self._scaled(multiplier) if clamp is None else self._clamped(clamp)
        self._belongs_to.check(model, "This set of features")
        finds_prefix = None if self._suite.edit_prefix else tokenizer
        return editing_features(model, self._selections, target, finds_prefix, self._suite.model.system)


def _one(what: str, wanted: str | None, options: Sequence[str], run: Run) -> str:
    """Return `wanted`, or the only option if nothing is."""
    options = list(dict.fromkeys(options))
    if wanted in options or (wanted is None and len(options) == 1):
        return options[0] if wanted is None else wanted
    more = f" and {len(options) - _LISTED} more" if len(options) > _LISTED else ""
    listed = ", ".join(map(repr, options[:_LISTED])) + more
    problem = "several feature sets" if wanted is None else f"no feature set with {what} {wanted!r}"
    raise InputError(f"Run {run.run_id[:8]} has {problem}. Give {what} as one of {listed}.")


def _result(run: Run, **wanted: str | None) -> Result:
    results = [r for r in run.results if r.variant in _VARIANTS and _FILE in r.artifacts]
    if not results:
        raise InputError(f"Run {run.run_id[:8]} saved no features. Give a run of steering or circuit.")
    for what, value in wanted.items():
        chosen = _one(what, value, [getattr(result, what) for result in results], run)
        results = [result for result in results if getattr(result, what) == chosen]
    return results[0]


def load_features(
    run: Run | str = "latest",
    method: str = "cossim_ap",
    *,
    experiment: str = "steering",
    dataset: str | None = None,
    key: str | None = None,
    sae_seed: int = 0,
    overrides: Sequence[str] = (),
) -> SavedFeatures:
    """Return one feature set of a run. `dataset` and `key` are needed only where there are several.

    The SAEs are the run's own. Published ones or the user's are found by its suite, changed by `overrides`, and are
    refused unless their digest is the run's.
    """
    run = load_run(run)
    prepared = run.artifacts.get(features_artifact(sae_seed))
    if sae_seed and not prepared:
        raise InputError(
            f"Run {run.run_id[:8]} saved no features of sae_seed {sae_seed}. Seeds count from 0."
        )
    if prepared and experiment == "circuit":
        saved, multiplier = prepared, None
    else:
        result = _result(run, experiment=experiment, method=method, dataset=dataset)
        saved, multiplier = result.artifacts[_FILE], result.params.get("multiplier")
        if sae_seed:
            saved, key = prepared, method
    sets = FeatureSets.from_json(saved).sets
    features = sets[_one("key", key, list(sets), run)]
    suite = suite_of(run, overrides)
    model = reopen_model(run, suite)
    belongs_to = run_model(run, suite, model)
    model = model.with_saes(reopen_saes(run, suite, model, sae_seed))
    return SavedFeatures(features, multiplier, model, suite, belongs_to)
