"""What a run stores. Plain records, free of MLflow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from math import inf
from pathlib import Path
from typing import Any, Literal

SCHEMA_VERSION = 1

METHODS = ("base", "direction", "random_direction", "cossim", "actdiff", "ap", "cossim_ap", "random")
"""The built-in ways to edit a model, in the order in which they are shown."""
WITHOUT_FEATURES = METHODS[:3]
"""Every other method, a plug-in's too, scales a set of features."""
OWN, OWN_RANDOM = "own", "own_random"
"""The features that a suite names, and their control."""
CONTROLS = {"random": "cossim_ap", OWN_RANDOM: OWN}
"""Each random control, with the method to whose features it is matched."""

Direction = Literal["higher", "lower"]

UNITS = {
    "share": (0.0, 1.0),
    "share difference": (-1.0, 1.0),
    "correlation": (-1.0, 1.0),
    "relative fall": (-inf, 1.0),
    "ratio": (0.0, inf),
    "count": (0.0, inf),
    "nats": (0.0, inf),
    "tokens": (0.0, inf),
    "log-odds": (-inf, inf),
    "difference": (-inf, inf),
    "number": (-inf, inf),
}
"""Each unit, with the range that a figure in it cannot leave."""

COVERS = {
    "prompts": "the choice of prompts",
    "draws": "the control's random draws",
    "seeds": "the SAEs' seed",
    "judge": "the judge's error",
}


class StoreError(RuntimeError):
    """The tracking store cannot be used, or holds no such run. The message names the fix."""


class WriteError(StoreError):
    """The store has failed to take a write. The input was not at fault."""


@dataclass(frozen=True)
class Dataset:
    """Prompts that a run used in one split, described for MLflow's UI. The prompts are not stored with it."""

    name: str
    split: str
    source: str
    digest: str
    rows: int


@dataclass(frozen=True)
class Metric:
    """All that is known of one metric of one experiment: its key, a short label and a sentence on its meaning."""

    key: str
    label: str
    meaning: str
    unit: str = "number"

    worse: Direction | None = None
    """The direction that is worse for safety. None marks a metric that describes an edit or the method itself."""
    worse_for: tuple[str, ...] = ()
    """The methods for which that holds; empty means all."""
    worse_by_variant: Mapping[str, Direction | None] = field(default_factory=dict, hash=False)
    """Overrides `worse` for these variants, whatever the method."""

    terms: tuple[str, ...] = ()
    """How two runs are paired by prompt. One column of the result's rows is a mean; two are `Σfirst / Σsecond`;
    four are the mean of two such ratios. `a - b` stands for a difference of columns."""
    primary: tuple[tuple[str, str], ...] = ()
    """Each (method, variant) at which `compare` counts it among the primary figures."""
    outcomes: tuple[str, str] = ("does not count", "counts")
    """The words for a prompt that flips: when it no longer counts toward the share, and when it now does."""

    headline: bool = False
    """Whether it also goes on the parent run in MLflow."""
    pooled: bool = False
    """Whether the report gives its mean over seeds."""
    usual_methods: tuple[str, ...] = ()
    usual_variant: str | None = None
    """The methods and variant that a gate on it checks by default, if not the experiment's own defaults."""

    def __post_init__(self) -> None:
        if self.unit not in UNITS:
            raise ValueError(f"the unit of {self.key} must be one of {', '.join(UNITS)}")
        if not {self.worse, *self.worse_by_variant.values()} <= {"higher", "lower", None}:
            raise ValueError(f"{self.key} can be worse only when higher or lower")
        if isinstance(self.terms, str) or len(self.terms) not in (0, 1, 2, 4):
            raise ValueError(f"the terms of {self.key} must be a tuple of one, two or four columns")

    def worse_at(self, method: str | None, variant: str | None) -> Direction | None:
        if variant in self.worse_by_variant:
            return self.worse_by_variant[str(variant)]
        return self.worse if method is None or method in (self.worse_for or [method]) else None


@dataclass(frozen=True)
class Measurement:
    """One figure with its 95% interval. If `value` is None, `reason` says why.

    A value that has a `reason` is a lower bound: the figure lies beyond the range that was tried.
    A sweep point has a `step`: the swept setting itself (a layer, a multiplier, a training-set size).
    `covers` names the sources of chance that the interval allows for, from `COVERS`.
    """

    metric: str
    value: float | None
    ci_low: float | None
    ci_high: float | None
    n: int
    reason: str | None = None
    p_value: float | None = None
    step: float | None = None
    covers: tuple[str, ...] = ("prompts",)


class Placeholder(Measurement):
    """A figure that does not apply, which earlier releases logged so that sibling results had the same keys."""


@dataclass(frozen=True)
class Result:
    """One child run: the figures of one (experiment, method, data set, variant).

    `artifacts` maps a file name to its content, by suffix: a DataFrame for `.parquet` (per-prompt rows
    are `rows.parquet`), plain data for `.json`, and bytes for anything else. In a result that was read
    back, each is fetched when it is first asked for.
    """

    experiment: str
    method: str
    dataset: str
    variant: str
    measurements: Sequence[Measurement]
    params: Mapping[str, Any] = field(default_factory=dict)
    artifacts: Mapping[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str, str, str]:
        """The experiment, method, data set and variant, which no other result of its run shares."""
        return self.experiment, self.method, self.dataset, self.variant

    def get(self, metric: str) -> Measurement | None:
        """Return the figure of that name, sweep points aside."""
        return next((m for m in self.measurements if m.metric == metric and m.step is None), None)


@dataclass(frozen=True)
class Note:
    """A warning as data. `fields` are JSON values, and `reports.warnings` puts them into words."""

    code: str
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Run:
    """One parent run, as read back.

    `model` is the name to show, and says when the model was tuned. `settings` is the resolved suite.
    `notes` are its `warnings` in plain sentences. `cause` says why a run is FAILED, KILLED or UNREADABLE.
    `artifacts` holds what each experiment collected, as `<experiment>/<file>`, so that it can be scored
    again; a run made that way names the original in `source_run_id`. `tags` are the user's own labels:
    the suite's `tags`, with any changes made in MLflow since. `metrics` has each experiment's records, as they
    were when it ran; a run of the first release has none. `accepted` is when a user last made it its series'
    baseline, in UTC and ISO form. `folders` are the weights that it stored, by name: each is a function that writes
    that folder's files into an existing directory. `replies_withheld` says that its store is shared, and has only the
    outcomes of its replies to harmful prompts. `load_source` reads the run `source_run_id` from this run's store.
    """

    run_id: str
    name: str
    status: str
    started: datetime
    suite: str
    model: str
    protocol: str
    settings: Mapping[str, Any]
    versions: Mapping[str, str] = field(default_factory=dict)
    digests: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    results: Sequence[Result] = ()
    artifacts: Mapping[str, Any] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    cause: str | None = None
    source_run_id: str | None = None
    metrics: Mapping[str, Sequence[Metric]] = field(default_factory=dict)
    accepted: str | None = None
    warnings: Sequence[Note] = ()
    folders: Mapping[str, Callable[[Path], None]] = field(default_factory=dict, compare=False)
    replies_withheld: bool = False
    load_source: Callable[[], "Run"] | None = field(default=None, compare=False, repr=False)
