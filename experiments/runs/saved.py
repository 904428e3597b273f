"""A stored run's model, feature sets and probes, for use outside a run."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.engine.user_hooks import scaling_features
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature, Features, FeatureSets
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.checkpoint import Shape
from refusal_bench.benchmark.probes.probe import Probe
from refusal_bench.benchmark.saes.dictionary import Selection
from refusal_bench.benchmark.saes.loading import check_features
from refusal_bench.experiments.cache import digest
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.core.readings import ModelReadings
from refusal_bench.experiments.runs.api import load_run
from refusal_bench.experiments.runs.reopening import (
    check_model,
    reopen_model,
    reopen_saes,
    shape_of,
    suite_of,
)
from refusal_bench.experiments.runs.weights import features_artifact
from refusal_bench.experiments.studies.probes.figures import INPUTS, TARGETS, probe_name
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.reports.inspection import Inspection, Reading
from refusal_bench.reports.warnings import words
from refusal_bench.tracking.records import Result, Run

_FILE = "features.json"
_VARIANTS = ("selected", "features")
_LISTED = 8


def load_model(run: Run | str = "latest", *, overrides: Sequence[str] = ()) -> tuple[Any, Any]:
    """Return the `transformers` model that a run studied, after any safety tune and with no edit, and its tokenizer."""
    run = load_run(run)
    model = reopen_model(run, suite_of(run, overrides))
    check_model(model, run)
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
    _model_names: tuple[str, ...] = field(repr=False)
    _selections: Mapping[int, Selection] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        try:
            features = tuple(dict.fromkeys(map(Feature.parse, self.features)))
        except ValueError as error:
            raise InputError(f"{error}.") from None
        check_features(features, {layer: stored.path for layer, stored in self._model.sae_folders.items()})
        object.__setattr__(self, "features", features)
        object.__setattr__(self, "_selections", self._model.saes.select(features))

    def applied(
        self, model: Any, tokenizer: Any, multiplier: float | None = None
    ) -> AbstractContextManager[None]:
        """Inside the block, every pass through `model` scales the features, at the positions that the run did."""
        factor = self.multiplier if multiplier is None else multiplier
        if factor is None:
            raise InputError("The run chose no multiplier for this set. Give one, such as multiplier=0.")
        config, shape = model.config.get_text_config(), shape_of(self._model)
        if Shape(config.num_hidden_layers, config.hidden_size) != shape:
            raise InputError(
                f"These features belong to a model with {shape.layers} layers of width {shape.d_model}, not "
                f"{config.num_hidden_layers} of width {config.hidden_size}. Use the model that load_model gives."
            )
        if model.name_or_path not in self._model_names:
            warnings.warn(
                f"These features were found in {self._model_names[0]}, and may mean something else in "
                f"{model.name_or_path or 'this model'}. load_model gives the run's own model.",
                stacklevel=2,
            )
        finds_prefix = None if self._suite.edit_prefix else tokenizer
        return scaling_features(model, self._selections, factor, finds_prefix, self._suite.model.system)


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
    names = [run.model]
    if model.weights.digest == run.digests.get("model"):
        names += (
            [str(model.weights.path)] if suite.tune.enabled else [str(model.weights.path), suite.model.id]
        )
    model = model.with_saes(reopen_saes(run, suite, model, sae_seed))
    return SavedFeatures(features, multiplier, model, suite, tuple(names))


_last_scored: dict[str, CachedModel] = {}


def _kept(model: CachedModel, suite: Suite) -> CachedModel:
    """Return the last call's model if it is the same, so that its weights are not loaded again."""
    key = digest([model.weights.digest, suite.model, str(model.cache.root)])
    if key not in _last_scored:
        _last_scored.clear()
    return _last_scored.setdefault(key, model)


def score_prompts(
    run: Run | str,
    prompts: Sequence[str],
    *,
    target: str = "harm",
    method: str = "sparse",
    draw: int = 0,
    overrides: Sequence[str] = (),
) -> pd.DataFrame:
    """Return each `prompt` with its `score`, a logit, and whether it is `predicted` to be harmful, or to be refused.

    `run` is a loaded run, an id, a unique start of one, or "latest". The model and SAEs are those of its suite,
    changed by `overrides` as by `--set`, and are refused unless their digests are the run's. The model stays
    loaded until a call needs another.
    """
    if isinstance(prompts, str) or not all(isinstance(p, str) and p.strip() for p in prompts):
        raise InputError("prompts must be a list of texts, none of them empty.")
    run = load_run(run)
    name = f"probes/{probe_name(target, method, draw)}"
    if f"{name}.json" not in run.artifacts:
        raise InputError(
            f"Run {run.run_id} has no {method} probe (draw {draw}) for the {target} target. Give a run of the "
            f"probes experiment that could fit it, a target among {', '.join(TARGETS)}, and a method among "
            f"{', '.join(INPUTS)}."
        )
    probe = Probe.from_files(run.artifacts[f"{name}.json"], run.artifacts[f"{name}.safetensors"])
    suite = suite_of(run, overrides)
    model = reopen_model(run, suite)
    check_model(model, run)
    model = _kept(model, suite)
    if probe.input.features:
        model = model.with_saes(reopen_saes(run, suite, model))
    texts = list(prompts)
    scores = probe.scores(ModelReadings(model, [texts]), np.arange(len(texts))) if texts else np.zeros(0)
    return pd.DataFrame({"prompt": texts, "score": scores, "predicted": scores > probe.threshold})


def inspect_prompts(ctx: Context, prompts: Sequence[str]) -> Inspection:
    """Each prompt runs alone, so that its figures do not depend on the other."""
    model, harm, refusal = ctx.model, ctx.circuit.harm, ctx.circuit.refusal

    def read(prompt: str) -> Reading:
        [(values, roles)] = model.activations([prompt], (*harm, *refusal))
        [log_odds] = model.log_odds([prompt], (), ctx.discovery.refusal_tokens)
        tokens = model.chat.pieces(model.chat.encode(prompt).ids[-len(roles) :])
        of_harm, of_refusal = values[:, : len(harm)], values[:, len(harm) :]
        return Reading(tokens, roles == Role.TAIL, of_harm, of_refusal, float(expit(log_odds)))

    with progress.stage("reading"):
        readings = [read(prompt) for prompt in prompts]
    names = {"Harm": [str(f) for f in harm], "Refusal": [str(f) for f in refusal]}
    return Inspection(ctx.plan.model_name, names, readings, list(map(words, ctx.warnings)))
