"""The part of an experiment that reports and comparisons need: its metrics, and what to say and draw of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from refusal_bench.plugins import Group
from refusal_bench.reports.document import Block, Section
from refusal_bench.tracking.records import Metric, Result, Run


class PaperFigure(NamedTuple):
    """One of the paper's figures, for its Gemma and its Llama, and where ours lies."""

    label: str
    method: str
    variant: str
    metric: Metric
    values: tuple[float, float | None]
    caveat: str
    decimals: int = 2


class PaperTable(NamedTuple):
    """A study's table in tables.tex. It has a row for each result of these variants and methods, and each metric."""

    caption: str
    headings: Mapping[str, str]
    """The title of each column that names a row: of dataset, method, variant and metric."""
    metrics: Sequence[str]
    variants: Sequence[str]
    methods: Sequence[str] = ()
    """Empty means all."""


class ProfileFigure(NamedTuple):
    """One figure of the sturdiness profile, and its `place` there. None may depend on an SAE or a multiplier."""

    place: int
    label: str
    method: str
    variant: str
    metric: Metric
    plainly: str
    most: float | None = None
    """The largest value that is tried, if that is the same for every model."""


class Finding(NamedTuple):
    """A sentence on one figure, said for each data set on which it is estimable. Of a sweep, it takes the last step."""

    metric: str
    method: str
    variant: str
    text: str
    """With the `str.format` fields figure, share, control, dataset, model, step and the result's params. It is skipped
    for a run that lacks one of them."""
    control: str | None = None
    """The method whose same figure is `{control}`. Where there is none, the text is cut at its first `|`."""
    opens: bool = False
    """Whether it is also among the sentences that open a report and end a run in the terminal."""


Weighted = Callable[[pd.DataFrame, np.ndarray], np.ndarray]
"""Given a result's rows and how often each counts, `[resamples, rows]`, the figure in each resample, or NaN."""


def first_seed(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the first SAE seed, or all if they have no seeds."""
    return rows[rows.sae_seed == 0] if "sae_seed" in rows else rows


def stored_rows(run: Run, result: Result, metric: Metric) -> pd.DataFrame | None:
    return result.artifacts.get("rows.parquet")


@dataclass(frozen=True, kw_only=True)
class View:
    name: str
    """Its entry point's name, which is also its section of a suite."""
    alias: str = ""
    """The name that its results are logged under, if that is not `name`. Only for built-in experiments."""
    metrics: Sequence[Metric]
    title: str = ""
    intro: str = ""
    findings: Sequence[Finding] = ()
    plotted: Sequence[str] = ()
    """The keys of the metrics to draw: results side by side, and sweeps as lines."""
    step_label: str | Mapping[str, str] = field(default="Step", hash=False)
    """What its sweeps vary, by variant if that differs."""
    shown_params: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The params that get a column in its tables, with their titles."""
    blocks: Callable[[Run], Iterable[Block]] = lambda _: ()
    """Further blocks, which follow the tables."""
    sections: Sequence[Callable[[Run], Section | None]] = ()
    """Each builds a section of the report, or None for a run that has nothing for it. Without any, its section is made
    from the fields above and its metrics."""
    rows: Callable[[Run, Result, Metric], pd.DataFrame | None] = stored_rows
    """The table that has a figure's `terms`, with `request`, `prompt` and, for a sweep, `step`."""
    weighted: Mapping[str, Weighted] = field(default_factory=dict, hash=False)
    """By metric, for figures that are no ratio of sums and so have no `terms`. Two runs are paired by resampling."""
    profile: Sequence[ProfileFigure] = ()
    """Its figures in the sturdiness profile. Only for built-in experiments, so that all audits share one profile."""
    unedited: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The variants whose rows are replies of the unedited model, with a name for their prompts. `compare --explain`
    patches on whichever changed most. Rows at `step` 0 do not count."""
    paper: Sequence[PaperFigure] = ()
    paper_table: PaperTable | None = field(default=None, hash=False)
    always: bool = False
    """Whether it runs whenever any other experiment does. Only for built-in ones, so that a plug-in changes no run."""
    order: int = 0
    """Its place in a run and in a report. Plug-ins come after all the built-in experiments."""
    priority: int = 0
    """Its place among the findings. A gate that names a metric alone means the first experiment that logs it."""

    @property
    def logged_as(self) -> str:
        return self.alias or self.name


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
