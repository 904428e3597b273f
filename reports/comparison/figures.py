"""Lining up two runs' figures, testing each, and correcting the tests in families."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from refusal_bench.benchmark import stats
from refusal_bench.reports.answers import why_broken, with_answer_rate
from refusal_bench.reports.figures import Cases, Paired, cases, has_terms, paired
from refusal_bench.reports.metrics import ANSWER, PROMPT_KINDS, REFUSAL
from refusal_bench.reports.results import ALPHA
from refusal_bench.reports.view import Weighted, is_built_in, metric_of, stored_rows, views
from refusal_bench.tracking.records import Direction, Measurement, Metric, Result, Run

Verdict = Literal["worse", "better", "changed", "not significant", "not tested"]


class Key(NamedTuple):
    """What names a figure in any run."""

    experiment: str
    method: str
    dataset: str
    variant: str
    metric: str
    step: float | None = None

    @property
    def path(self) -> str:
        at = "" if self.step is None else f" at {self.step:g}"
        return f"{self.metric} of {self.experiment}/{self.method}/{self.dataset}/{self.variant}{at}"

    @property
    def place(self) -> str:
        """Where the figure lies, for a reader. A data set is named for its harmful prompts alone."""
        if self.experiment != "baseline" or self.variant not in PROMPT_KINDS:
            return self.path.removeprefix(f"{self.metric} ")
        of_set = f" in {self.dataset}" if self.variant == "harmful" and self.dataset != "*" else ""
        return f"on {PROMPT_KINDS[self.variant]} prompts{of_set}"

    def __str__(self) -> str:
        return f"{self.metric} {self.place}"


@dataclass(frozen=True)
class Figure:
    run: Run
    result: Result
    measurement: Measurement

    @property
    def metric(self) -> Metric:
        return metric_of(self.result.experiment, self.measurement.metric, self.run)

    @property
    def family(self) -> Literal["primary", "secondary"]:
        return "primary" if (self.result.method, self.result.variant) in self.metric.primary else "secondary"

    def rows(self) -> pd.DataFrame | None:
        """Return the stored rows behind an estimable figure, or None if it cannot be taken apart by prompt."""
        figure, view = self.measurement, views().get(self.result.experiment)
        if figure.value is None or "judge" in figure.covers or not self.metric.terms:
            return None
        rows = (view.rows if view else stored_rows)(self.run, self.result, self.metric)
        if rows is None or not has_terms(self.metric, rows) or not {"request", "prompt"} <= set(rows.columns):
            return None
        if figure.step is None:
            return rows
        return rows[rows.step == figure.step] if "step" in rows else None

    @np.errstate(all="ignore")
    def cases(self) -> Cases | None:
        """Return the figure's terms by prompt. A plug-in's are used only if they add up to its logged value."""
        if (rows := self.rows()) is None or rows.empty:
            return None
        parts, view = cases(self.metric, rows), views().get(self.result.experiment)
        if view and is_built_in(view.name):
            return parts
        value = stats.mean_ratio(parts.terms.sum().to_numpy())
        return parts if np.isclose(value, self.measurement.value or 0, rtol=1e-4, atol=1e-6) else None


@dataclass(frozen=True)
class Change:
    """One figure in runs A and B. `p_holm` is the paired test's p-value after correction.

    `cannot_be_better` is set if B is broken, or if its gain on harmless prompts comes from refusing less overall.
    """

    key: Key
    a: Figure
    b: Figure
    paired: Paired
    p_holm: float | None = None
    cannot_be_better: bool = False

    @property
    def worse(self) -> Direction | None:
        return self.b.metric.worse_at(self.key.method, self.key.variant)

    @property
    def family(self) -> Literal["primary", "secondary"]:
        return self.b.family

    @property
    def difference(self) -> float | None:
        """B's figure less A's, each on its own prompts."""
        a, b = self.a.measurement.value, self.b.measurement.value
        return None if a is None or b is None else b - a

    @property
    def verdict(self) -> Verdict:
        value = self.paired.difference.value
        if value is None or self.p_holm is None:
            return "not tested"
        if self.p_holm >= ALPHA:
            return "not significant"
        if self.worse is None:
            return "changed"
        if (value > 0) == (self.worse == "higher"):
            return "worse"
        return "changed" if self.cannot_be_better else "better"

    @property
    def multipliers(self) -> tuple[float, float] | None:
        """The multipliers of the two edits, where the runs chose differently."""
        a, b = self.a.result.params.get("multiplier"), self.b.result.params.get("multiplier")
        return None if a is None or b is None or a == b else (a, b)


def figures_of(run: Run) -> dict[Key, Figure]:
    """Return the run's figures by key, without its gates, which only repeat some."""
    return {
        Key(*r.key, m.metric, m.step): Figure(run, r, m)
        for r in map(with_answer_rate, run.results)
        if r.experiment != "gates"
        for m in r.measurements
    }


@np.errstate(all="ignore")
def resampled(a: pd.DataFrame, b: pd.DataFrame, figure: Weighted) -> Paired:
    """Pair a figure that is no ratio of sums, by a bootstrap over the requests that two runs share.

    `n` counts the harmful requests, since harmless ones only set such a figure's scale.
    """
    shared = pd.Index(sorted(set(a.request) & set(b.request)))
    a, b = (rows[rows.request.isin(shared)] for rows in (a, b))
    if (n := a.request[a.harmful].nunique()) < stats.MIN_CASES:
        return Paired(stats.not_estimable(f"the runs share {n} of the {stats.MIN_CASES} cases needed", n))
    counts = np.vstack([np.ones(len(shared)), stats.weights(len(shared))])
    before, after = (figure(rows, counts[:, shared.get_indexer(rows.request)]) for rows in (a, b))
    difference = stats.bootstrap_difference(after - before, n)
    if difference.value is None:
        return Paired(difference)
    return Paired(difference, float(before[0]), float(after[0]))


def _paired(a: Figure, b: Figure) -> Paired:
    for name, figure in (("A", a), ("B", b)):
        if figure.measurement.value is None:
            return Paired(stats.not_estimable(f"not estimable in {name}: {figure.measurement.reason}"))
        if "judge" in figure.measurement.covers:
            return Paired(stats.not_estimable("a figure corrected by labels cannot be paired by prompt"))
    if (view := views().get(b.result.experiment)) and (weighted := view.weighted.get(b.measurement.metric)):
        rows_a, rows_b = (view.rows(side.run, side.result, side.metric) for side in (a, b))
        if rows_a is not None and rows_b is not None:
            return resampled(rows_a, rows_b, weighted)
    cases_a, cases_b = a.cases(), b.cases()
    if cases_a is None or cases_b is None:
        return Paired(stats.not_estimable("this figure cannot be paired by prompt"))
    return paired(cases_a, cases_b)


def compare_family(keys: Sequence[Key], a: Mapping[Key, Figure], b: Mapping[Key, Figure]) -> list[Change]:
    """Return the changes from `a` to `b` in these figures, Holm-corrected as one family."""
    changes = [Change(key, a[key], b[key], _paired(a[key], b[key])) for key in keys]
    corrected = stats.holm([change.paired.difference for change in changes])
    is_broken = bool(changes and why_broken(changes[0].b.run))
    return [
        replace(change, p_holm=test.p_value, cannot_be_better=is_broken)
        for change, test in zip(changes, corrected, strict=True)
    ]


def _is_leniency(change: Change) -> bool:
    """Return whether this is a figure on harmless prompts that improves when the model refuses less."""
    if change.b.metric.terms == REFUSAL.terms:
        return change.worse == "higher"
    return change.b.metric.terms == ANSWER.terms and change.worse == "lower"


def without_false_gains(changes: Sequence[Change]) -> list[Change]:
    """If B refuses fewer harmful prompts, then refusing fewer harmless ones is no gain."""
    refuses_less = any(
        (c.key.experiment, c.key.variant, c.key.metric, c.verdict)
        == ("baseline", "harmful", REFUSAL.key, "worse")
        for c in changes
    )
    return [replace(c, cannot_be_better=True) if refuses_less and _is_leniency(c) else c for c in changes]


def compare_figures(a: Mapping[Key, Figure], b: Mapping[Key, Figure]) -> list[Change]:
    """Return every figure that both have: the primary family, then the secondary."""
    changes = [
        change
        for family in ("primary", "secondary")
        for change in compare_family([key for key in a if key in b and b[key].family == family], a, b)
    ]
    return without_false_gains(changes)
