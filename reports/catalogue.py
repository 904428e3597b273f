"""The installed experiments, and the record of any metric that a run has logged."""

from functools import cache
from typing import Any

from refusal_bench.plugins import Group
from refusal_bench.reports.view import View
from refusal_bench.tracking.records import Metric, Run


def _accept(name: str, view: Any) -> View:
    if not isinstance(view, View):
        raise TypeError(f"it is a {type(view).__name__}, not an Experiment")
    if view.name != name:
        raise ValueError(f"its name is {view.name}, which the entry point must have too")
    if (view.always or view.alias or view.profile) and not is_built_in(name):
        raise ValueError("only a built-in experiment may set always, alias or profile")
    return view


_INSTALLED = Group("experiments", _accept)


def is_built_in(name: str) -> bool:
    return _INSTALLED.is_built_in(name)


@cache
def views(by: str = "order") -> dict[str, View]:
    """Return the installed views by the name that their results have, sorted by `order` or `priority`."""
    ordered = sorted(_INSTALLED().values(), key=lambda view: (not is_built_in(view.name), getattr(view, by)))
    return {view.logged_as: view for view in ordered}


def metrics_of(experiment: str, run: Run | None = None) -> dict[str, Metric]:
    """Return an experiment's metrics by key. Those that the run stored stand in for any not installed."""
    stored = run.metrics.get(experiment, ()) if run else ()
    installed = view.metrics if (view := views().get(experiment)) else ()
    return {metric.key: metric for metric in (*stored, *installed)}


def metric_of(experiment: str, key: str, run: Run | None = None) -> Metric:
    """Return a metric's record, or a bare one if neither the run nor an installed experiment describes it."""
    return metrics_of(experiment, run).get(key) or Metric(key, key, "")


def home(metric: str) -> str | None:
    """Return the experiment that a metric belongs to when none is named."""
    return next((experiment for experiment in views("priority") if metric in metrics_of(experiment)), None)


@cache
def counts() -> set[str]:
    """Return the keys of the metrics whose figures are whole numbers."""
    return {metric.key for view in views().values() for metric in view.metrics if metric.unit == "count"}
