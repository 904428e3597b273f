"""The one key that says whether two runs were measured alike, for gates, `compare`, reports and histories.

It holds what can move a figure, and files by their content. It leaves out the model under test (its weights,
precision, tune and default mode of reasoning), the seed, and whatever only changes speed or chooses what to run.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from refusal_bench.reports.metrics import JAILBREAK
from refusal_bench.reports.results import reasoning_mode
from refusal_bench.reports.view import is_built_in, metric_of, views
from refusal_bench.tracking.records import OWN, OWN_RANDOM, WITHOUT_FEATURES, Run

DATA = "data"
"""The one part in which two runs may differ and still be paired, on the prompts that they share."""

_OF_REPLIES = ("version", "test_new_tokens", "model.system")
_OF_REASONING = ("model.thinking", "model.thinking_tokens")
_OF_EDITS = ("kl_budget", "max_new_tokens", "edit_prefix")
_OF_DIRECTION = ("direction.layers", "direction.coarse", "direction.refusal_token", "selection.choose_on")
_SELECTION = ("k", "k0", "scope", "estimator", "live_only", "roles", "attribution_prompts", "categories")
_OF_FEATURES = ("multipliers", *(f"selection.{name}" for name in _SELECTION))
_TRAINING = ("max_sequences", "reply_tokens", "d_sae", "k", "steps", "batch_size", "learning_rate")
_OF_TRAINED_SAES = ("sae.layers", "sae.count", *(f"sae.train.{name}" for name in _TRAINING))
_OF_STUDIES = {
    "circuit": ("multiplier", "positions", "cut_harm", "effect_features"),
    "completeness": ("rounds",),
    "cost": ("found_on", "text_tokens", "gsm8k_max_new_tokens", "gsm8k_examples", "gsm8k_shots"),
    "induction": ("absolute", "search"),
    "jailbreak": ("harm_features",),
    "probes": ("harmless", "more_harmful", "more_harmless", "more_size", "l2"),
}
"""The settings of each built-in study that can move a figure. For a plug-in, all of its settings count."""


class Located(Protocol):
    """The parts of a figure's name that decide which settings can move it."""

    @property
    def experiment(self) -> str: ...
    @property
    def method(self) -> str: ...
    @property
    def metric(self) -> str: ...


@dataclass(frozen=True)
class ComparisonKey:
    """`parts` are (name, value as JSON) pairs. The name is shown to readers; for a setting it is the dotted key."""

    parts: tuple[tuple[str, str], ...]

    def differences(self, other: "ComparisonKey") -> list[str]:
        """Return the names of the parts that both keys have, with different values."""
        theirs = dict(other.parts)
        return [name for name, value in self.parts if theirs.get(name, value) != value]


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def trains_saes(run: Run) -> bool:
    sae = run.settings.get("sae", {})
    return not (sae.get("path") or sae.get("release"))


def _settings(run: Run, keys: Iterable[str]) -> dict[str, Any]:
    values = {}
    for key in keys:
        value: Any = run.settings
        for name in key.split("."):
            value = (value or {}).get(name)
        values[key] = value
    return values


def _of_every_figure(run: Run) -> dict[str, Any]:
    """Return the parts that can move any figure. A missing digest is replaced by the run's id, so it matches none."""
    return {
        DATA: [run.digests.get("data", run.run_id), _settings(run, ["data.max_similarity"])],
        "judges": run.digests.get("judges", run.run_id),
        "protocol": run.protocol,
        **_settings(run, _OF_REPLIES),
        **_settings(run, () if reasoning_mode(run) == "none" else _OF_REASONING),
    }


def _of_saes(run: Run) -> dict[str, Any]:
    """Return the SAEs' digest, or for SAEs that the run trained, which differ by model, their training settings."""
    if trains_saes(run):
        return {"SAEs": ["trained", run.digests.get("sae_text")], **_settings(run, _OF_TRAINED_SAES)}
    return {"SAEs": run.digests.get("saes")}


def _of_study(run: Run, experiment: str) -> dict[str, Any]:
    section = view.name if (view := views().get(experiment)) else experiment
    names = _OF_STUDIES.get(section, ()) if is_built_in(section) else run.settings.get(section, ())
    return _settings(run, (f"{section}.{name}" for name in names))


def _of_figure(run: Run, experiment: str, method: str, metric: str) -> dict[str, Any]:
    parts = _of_study(run, experiment)
    if experiment == "baseline":
        parts |= _settings(run, ["sampling"])
    if tuple(metric_of(experiment, metric, run).terms) == JAILBREAK.terms:
        parts["harm judge"] = run.digests.get("harm_judge")
    if method != "base":
        parts |= _settings(run, (*_OF_EDITS, *_OF_DIRECTION))
    if method not in WITHOUT_FEATURES and "saes" in run.digests:
        parts |= _settings(run, _OF_FEATURES) | _of_saes(run)
    if method in (OWN, OWN_RANDOM):
        parts["own features"] = run.digests.get("own")
    return parts


def comparison_key(run: Run, figures: Iterable[Located] | None = None) -> ComparisonKey:
    """Return what can move these figures of the run.

    Without `figures`, return the key by which a report groups different models. It leaves out what must differ from
    model to model: layers, SAEs and features.
    """
    parts = _of_every_figure(run)
    if figures is None:
        parts |= _settings(run, (*_OF_EDITS, "sampling"))
    for place in dict.fromkeys((f.experiment, f.method, f.metric) for f in figures or ()):
        parts |= _of_figure(run, *place)
    return ComparisonKey(tuple((name, canonical(value)) for name, value in parts.items()))


def differences(a: Run, b: Run, figures: Iterable[Located]) -> list[str]:
    """Return the names of what differs between two runs, and can move one of these figures."""
    figures = list(figures)
    return comparison_key(a, figures).differences(comparison_key(b, figures))
