"""Which runs are repeats of one another (a setup), and what a report calls each setup and group."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from refusal_bench.reports.comparison_key import ComparisonKey, canonical, comparison_key, trains_saes
from refusal_bench.reports.figures import pool
from refusal_bench.reports.view import metric_of
from refusal_bench.tracking.records import Measurement, Result, Run

_T = TypeVar("_T")
_K = TypeVar("_K", bound=Hashable)
_CHANGE_NO_FIGURE = ("tags", "gates", "matrix", "checkpoints", "upload_replies")
_PLACEMENT = ("batch_size", "fast", "device", "device_map", "max_memory")
_LONGEST_MARK = 28


@dataclass(frozen=True)
class Setup:
    """Runs that differ only in `seed`: the newest of each seed, newest first."""

    runs: Sequence[Run]

    @property
    def newest(self) -> Run:
        return self.runs[0]


class Place(NamedTuple):
    """Where a figure lies in a run."""

    experiment: str
    method: str
    dataset: str
    variant: str
    metric: str

    def result(self, run: Run) -> Result | None:
        key = self.experiment, self.method, self.dataset, self.variant
        return next((result for result in run.results if result.key == key), None)

    def read(self, run: Run) -> Measurement | None:
        result = self.result(run)
        return result.get(self.metric) if result else None

    def pooled(self, setup: Setup) -> Measurement | None:
        """Return the figure's mean over the setup's seeds."""
        unit = metric_of(self.experiment, self.metric, setup.newest).unit
        return pool([self.read(run) for run in setup.runs], unit)


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    groups: dict[_K, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_dataset(results: Iterable[Result]) -> dict[str, list[Result]]:
    return grouped(results, lambda result: result.dataset)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield nested settings as text under dotted keys."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _text(value)


def is_tuned(run: Run) -> bool:
    return bool(run.settings.get("tune", {}).get("enabled"))


def deciding_settings(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.settings.items() if key not in _CHANGE_NO_FIGURE}


def repeated_settings(run: Run) -> dict[str, Any]:
    """Return the settings that a repeat of the run shares. Judges are known by their digests."""
    model = {key: value for key, value in run.settings.get("model", {}).items() if key not in _PLACEMENT}
    return deciding_settings(run) | {"model": model, "judge": None}


def _identity(run: Run) -> dict[str, Any]:
    """Return what the runs of a setup share: all settings but the seed, and the digests that no seed changes.

    The digests tell apart two models, SAEs or prompt files that were saved in turn to one place.
    """
    unseeded = {
        "model": not is_tuned(run),
        "saes": not trains_saes(run),
        "harm_judge": True,
        "dtype": True,
        "evaluated": True,
    }
    digests = {f"{name} digest": run.digests.get(name) for name, kept in unseeded.items() if kept}
    return repeated_settings(run) | {"seed": None, "checkpoint": run.tags.get("checkpoint")} | digests


def setups(runs: Iterable[Run]) -> list[Setup]:
    """Return the setups of finished runs, the most recently run first."""
    newest_first = sorted(runs, key=lambda run: run.started, reverse=True)
    groups = grouped(newest_first, lambda run: (comparison_key(run), run.model, canonical(_identity(run))))
    return [
        Setup([reruns[0] for reruns in grouped(group, lambda run: run.settings.get("seed")).values()])
        for group in groups.values()
    ]


def model_name(run: Run) -> str:
    """Return the model, with its checkpoint unless its name gives it already."""
    checkpoint = run.tags.get("checkpoint")
    if checkpoint is None or checkpoint in re.findall(r"[\w.]+", run.model):
        return run.model
    return f"{run.model}, checkpoint {checkpoint}"


def _short_names(models: Collection[str]) -> dict[str, str]:
    """Return each model's name with only as many folders as tell it from the others."""
    shortest: dict[str, str] = {}
    for kept in range(1, max((model.count("/") for model in models), default=0) + 2):
        ends = {model: "/".join(model.split("/")[-kept:]) for model in models}
        counts = Counter(ends.values())
        shortest = {model: end for model, end in ends.items() if counts[end] == 1 and end} | shortest
    return shortest


def _marks(runs: Sequence[Run]) -> list[str]:
    """Return a label for each run: a short setting in which they all differ, or else its id."""
    flat = [dict(flatten(deciding_settings(run))) for run in runs]
    for key in dict.fromkeys(key for values in flat for key in values if key not in ("seed", "name")):
        marks = [f"{key}={values.get(key, 'unset')}" for values in flat]
        if len(set(marks)) == len(runs) and all(len(mark) <= _LONGEST_MARK for mark in marks):
            return marks
    return [f"run {run.run_id[:8]}" for run in runs]


def names(rivals: Sequence[Setup]) -> dict[str, str]:
    """Return a short name per setup, by its newest run's id. Setups of one model also say what sets them apart."""
    groups, by_run = grouped((setup.newest for setup in rivals), model_name), dict[str, str]()
    for model, name in _short_names(groups).items():
        runs = groups[model]
        labels = [f"{name} ({mark})" for mark in _marks(runs)] if len(runs) > 1 else [name]
        by_run |= {run.run_id: label for run, label in zip(runs, labels, strict=True)}
    return by_run


def group_numbers(all_setups: Iterable[Setup]) -> dict[ComparisonKey, int]:
    """Return each comparison key's group number in the report. Group 1 is the most recently run."""
    return {
        key: i for i, key in enumerate(dict.fromkeys(comparison_key(setup.newest) for setup in all_setups), 1)
    }
