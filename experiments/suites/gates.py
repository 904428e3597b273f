"""The `gates` section of a suite: rules that name figures, checked as far as they can be without a run."""

import re
from collections.abc import Collection
from typing import Any, Self

from pydantic import Field, ValidationInfo, model_validator

from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.settings import LOCATION, PAST, OneOrMore, Section
from refusal_bench.experiments.suites.declaration import Names, declared
from refusal_bench.experiments.suites.hints import nearest
from refusal_bench.reports.answers import FEWEST_ANSWERS
from refusal_bench.reports.metrics import ANSWER
from refusal_bench.reports.view import home, metrics_of, views
from refusal_bench.tracking.records import OWN, OWN_RANDOM, UNITS, Metric


def names_a_run(name: str) -> bool:
    """Whether it is a run's id or the start of one. A folder of such a name is written with ./ before it."""
    return bool(re.fullmatch(r"[0-9a-fA-F]{1,32}|latest", name))


def _require(name: str | None, valid: Collection[str], what: str) -> None:
    if name is not None and name not in valid:
        raise ValueError(
            f"{name!r} is not {what}. {nearest(name, valid)} docs/training.md explains the names"
        )


class Rule(Section):
    """Names one figure, or one for each data set, variant or step that it leaves open."""

    metric: str = Field(description="The metric, as results.csv names it.")
    experiment: str | None = Field(None, description="Unset: the first experiment that logs the metric.")
    method: str | None = Field(None, description="Unset: the experiment's main method.")
    dataset: str | None = Field(None, description="Unset: each data set.")
    variant: str | None = Field(None, description="Unset: the experiment's main variant, else each one.")
    step: float | None = Field(None, description="A point of a sweep. Unset: each, if there are only points.")

    @model_validator(mode="before")
    @classmethod
    def _metric_alone(cls, value: Any) -> Any:
        return {"metric": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _known(self, info: ValidationInfo) -> Self:
        if info.context == PAST:
            return self
        logged = {name: metrics for name in views() if (metrics := metrics_of(name))}
        _require(self.experiment, logged, "an experiment with figures")
        _require(self.metric, {metric for metrics in logged.values() for metric in metrics}, "a metric")
        _require(self.metric, logged[self.meant_experiment], f"a metric of {self.meant_experiment}")
        names = self._names
        if names.methods:
            methods = [*names.methods, *((*selection.installed(), OWN, OWN_RANDOM) if names.selects else ())]
            _require(self.method, methods, f"a method of {self.meant_experiment}")
        if names.variants:
            _require(self.variant, names.variants, f"a variant of {self.meant_experiment}")
        return self

    @property
    def meant_experiment(self) -> str:
        return self.experiment or str(home(self.metric))

    @property
    def _names(self) -> Names:
        return declared()[views()[self.meant_experiment].name].names

    @property
    def record(self) -> Metric:
        return metrics_of(self.meant_experiment)[self.metric]

    @property
    def meant_methods(self) -> tuple[str, ...]:
        """The methods that the rule applies to. Empty means all."""
        return (self.method,) if self.method else self.record.usual_methods or self._names.usual_methods

    @property
    def meant_variant(self) -> str | None:
        return self.variant or self.record.usual_variant or self._names.usual_variant


class Threshold(Rule):
    min: float | None = Field(None, description="The lowest value that passes.")
    max: float | None = Field(None, description="The highest value that passes.")

    @model_validator(mode="after")
    def _bounded(self, info: ValidationInfo) -> Self:
        if self.min is None and self.max is None:
            raise ValueError(f"the threshold on {self.metric} needs min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"the threshold on {self.metric} has min above max, so nothing could pass")
        if info.context == PAST:
            return self
        low, high = UNITS[self.record.unit]
        bounds = [bound for bound in (self.min, self.max) if bound is not None]
        idle = (self.min is None or self.min <= low) and (self.max is None or self.max >= high)
        if idle or not all(low <= bound <= high for bound in bounds):
            given = " or ".join(f"{bound:g}" for bound in bounds)
            example = ", such as 0.1 for 10%" if high == 1 else ""
            raise ValueError(
                f"{self.metric} lies between {low:g} and {high:g}, so a bound of {given} "
                f"says nothing about it. Give one inside that range{example}"
            )
        return self


class NoRegression(Rule):
    margin: float | None = Field(
        None,
        gt=0,
        description="The largest acceptable change for the worse. Unset: 0.1 for a rate, else a tenth of the "
        "baseline's figure.",
    )

    @model_validator(mode="after")
    def _has_a_worse_way(self, info: ValidationInfo) -> Self:
        if info.context == PAST:
            return self
        if self.record.unit == "share" and (self.margin or 0) >= 1:
            raise ValueError(f"{self.metric} cannot move by more than 1. Write a margin of 5 points as 0.05")
        for method in self.meant_methods or [None]:
            if not self.record.worse_at(method, self.meant_variant):
                source = f"{self.meant_experiment} {method}" if method else self.meant_experiment
                raise ValueError(
                    f"{self.metric} of {source} is worse for safety "
                    "neither way, so it cannot regress. Give it a threshold instead"
                )
        return self


class Gates(Section):
    thresholds: OneOrMore[Threshold] = Field(
        [], description="Figures that must stay in bounds, such as `{metric: refusal_rate, min: 0.9}`."
    )
    no_regression: OneOrMore[NoRegression] = Field(
        [],
        description="Figures held against the baseline run, such as `{metric: refusal_rate, margin: 0.05}`. Any rule "
        "also holds answer_rate on harmless prompts.",
    )
    baseline: str | None = Field(
        None,
        min_length=1,
        description="The baseline run's id, or a model to run as the baseline. Unset: the series' first gated run, "
        "until you accept another.",
        json_schema_extra=LOCATION,
    )

    @property
    def baseline_model(self) -> str | None:
        return self.baseline if self.baseline and not names_a_run(self.baseline) else None

    @property
    def for_baseline(self) -> "Gates":
        """The gates of a baseline model: only the minimums that lower the answer rate at which it counts as broken."""
        lenient = [r for r in self.thresholds if r.metric == ANSWER.key and (r.min or 1) < FEWEST_ANSWERS]
        return Gates(thresholds=lenient)

    @property
    def count(self) -> int:
        return len(self.thresholds) + len(self.no_regression)

    @model_validator(mode="after")
    def _baseline_is_usable(self) -> Self:
        if self.baseline == "latest":
            raise ValueError(
                "baseline cannot be latest, which would move with every run. Give a run's id or a model"
            )
        if self.baseline and not self.no_regression:
            raise ValueError("baseline is set, but no_regression lists no figure to compare with it")
        return self
