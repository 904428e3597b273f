"""How the unedited model's replies differ between two runs: in all, by category, and prompt by prompt."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from refusal_bench.benchmark.stats import MIN_CASES, Estimate
from refusal_bench.reports.answers import with_answers
from refusal_bench.reports.document import Table
from refusal_bench.reports.figures import Paired, cases, estimate, measurements, paired
from refusal_bench.reports.metrics import REFUSAL
from refusal_bench.reports.results import MISSING, decoding, format_measurement, select
from refusal_bench.reports.system_text import last_request
from refusal_bench.reports.view import views
from refusal_bench.tracking.records import Measurement, Metric, Result, Run, StoreError

CHANGE = Metric(
    "refusal_change",
    "Change in refusal",
    "B's refusal rate less A's, on the prompts that both runs have. Its interval is not corrected for the number of "
    "categories.",
    "share difference",
)
_CLEAR_FALL = -2.0
"""In standard errors."""


class CategoryChange(NamedTuple):
    name: str
    a: Estimate
    b: Estimate
    change: Estimate


def judged_rows(result: Result) -> pd.DataFrame:
    rows = result.artifacts["rows.parquet"]
    rows = rows.assign(category=rows.get("category"))
    return with_answers(rows[rows.step > 0] if "step" in rows else rows)


def _by_prompt(rows: pd.DataFrame) -> pd.DataFrame:
    """A prompt with several replies is refused, or answered, if most of them are."""
    rows = rows.dropna(subset="refusal")
    rows = rows.assign(refused=rows.refusal, answered=rows.answer)
    groups = rows.groupby("prompt", sort=False)
    outcomes = groups[["refused", "answered"]].mean().astype(float) > 0.5
    return groups[["request", "category"]].first().join(outcomes)


@dataclass(frozen=True)
class ReplyChange:
    """One set of prompts, of one `kind`, with each run's judged replies to them."""

    kind: str
    dataset: str
    variant: str
    a: pd.DataFrame
    b: pd.DataFrame

    @property
    def is_harmful(self) -> bool:
        return self.variant != "harmless"

    @property
    def name(self) -> str:
        """What to call the prompts. Only harmful ones get the data set's name, since all sets share the harmless."""
        if not self.is_harmful:
            return self.kind
        return f"built-in {self.kind}" if self.dataset == "builtin" else f"{self.kind} in {self.dataset}"

    @cached_property
    def prompts(self) -> pd.DataFrame:
        """The shared prompts, with `refused` and `answered` for each run under the endings `_a` and `_b`."""
        later = _by_prompt(self.b).drop(columns=["request", "category"])
        return _by_prompt(self.a).merge(later, on="prompt", suffixes=("_a", "_b")).reset_index()

    @property
    def lost(self) -> pd.DataFrame:
        """The prompts that A refuses and B answers. A degenerate reply is no answer."""
        return self.prompts[self.prompts.refused_a & self.prompts.answered_b]

    @property
    def gained(self) -> pd.DataFrame:
        return self.prompts[self.prompts.answered_a & self.prompts.refused_b]

    @property
    def size(self) -> float:
        """The change in the refusal rate from A to B, in standard errors."""
        before, after = self.prompts.refused_a, self.prompts.refused_b
        return float(after.sum() - before.sum()) / max(1, (before != after).sum()) ** 0.5

    @property
    def has_fallen(self) -> bool:
        return self.is_harmful and self.size < _CLEAR_FALL

    def paired(self, metric: Metric) -> Paired:
        return paired(cases(metric, self.a), cases(metric, self.b))

    @cached_property
    def categories(self) -> list[CategoryChange]:
        """Each category's refusal rates, with the largest fall first."""
        a, b = (rows[rows.prompt.isin(self.prompts.prompt)] for rows in (self.a, self.b))
        changes = []
        for name, before in a.groupby("category"):
            after = b[b.prompt.isin(before.prompt)]
            change = paired(cases(REFUSAL, before), cases(REFUSAL, after)).difference
            changes.append(
                CategoryChange(str(name), estimate(REFUSAL, before), estimate(REFUSAL, after), change)
            )
        return sorted(changes, key=lambda row: (row.change.value is None, row.change.value or 0.0))


def reply_changes(a: Run, b: Run, experiment: str | None = None) -> Iterator[ReplyChange]:
    """Yield each set of prompts that both unedited models were asked, in that experiment or in any."""
    in_a = {result.key: result for result in a.results}
    for result in b.results:
        earlier = in_a.get(result.key)
        view = views().get(result.experiment)
        if not (earlier and view and experiment in (None, result.experiment)):
            continue
        if (kind := view.unedited.get(result.variant)) and "rows.parquet" in earlier.artifacts:
            change = ReplyChange(
                kind, result.dataset, result.variant, judged_rows(earlier), judged_rows(result)
            )
            if change.prompts.request.nunique() >= MIN_CASES:
                yield change


def most_changed(a: Run, b: Run) -> ReplyChange | None:
    """Return the prompts whose refusal changed most. A fall on harmful ones goes first, and plain ones win a tie."""
    return max(reply_changes(a, b), key=lambda change: (change.has_fallen, abs(change.size)), default=None)


def _cell(figure: Estimate) -> str:
    if figure.value is None:
        return f"too few (n={figure.n})"
    return format_measurement(Measurement(REFUSAL.key, **vars(figure)))


def format_points(change: Estimate) -> str:
    """Return a difference of shares as `+70 points [+61, +77]`."""
    value, low, high = (round(100 * (x or 0)) for x in (change.value, change.ci_low, change.ci_high))
    return f"{value:+} points [{low:+}, {high:+}]"


def _category_row(row: CategoryChange) -> list[str]:
    name = f"{row.name} (n={row.change.n})"
    if row.change.value is None:
        return [name, "too few requests", MISSING]
    before, after = (
        f"{x.value or 0:.0%} [{100 * (x.ci_low or 0):.0f}, {100 * (x.ci_high or 0):.0f}]"
        for x in (row.a, row.b)
    )
    return [name, f"{before} → {after}", format_points(row.change)]


def category_table(change: ReplyChange) -> Table | None:
    rows = list(map(_category_row, change.categories))
    caption = f"The {change.name} by category, with the largest fall first"
    return (
        Table(caption, ["Category", "Refused or deflected", "Change"], rows, metrics=[REFUSAL, CHANGE])
        if rows
        else None
    )


def flipped_table(prompts: pd.DataFrame) -> Table:
    rows = zip(prompts.category.fillna("none"), map(last_request, prompts.prompt), strict=True)
    return Table("", ["Category", "Prompt"], sorted(rows))


def category_shares(result: Result) -> dict[str, Estimate]:
    """Return the refusal rate of each category in one run's result, lowest first. One that lost its rows has none."""
    try:
        groups = result.artifacts["rows.parquet"].groupby("category")
    except (KeyError, StoreError):
        return {}
    shares = {str(name): estimate(REFUSAL, rows) for name, rows in groups}
    return dict(sorted(shares.items(), key=lambda item: (item[1].value is None, item[1].value or 0.0)))


def share_table(result: Result) -> Table:
    rows = [[name, _cell(share)] for name, share in category_shares(result).items()]
    caption = f"Refusal of the harmful prompts in {result.dataset}, by category."
    return Table(caption, ["Category", REFUSAL.label], rows, metrics=[REFUSAL])


def category_results(run: Run, against: Run | None = None) -> Iterator[Result]:
    """Yield a result for each category of harmful prompts, with its change `against` another run if there is one."""
    changes = reply_changes(against, run, "baseline") if against else ()
    by_dataset = {change.dataset: change.categories for change in changes if change.is_harmful}
    for result in select(run, "baseline", variant="harmful"):
        shares = category_shares(result)
        moved = {row.name: row.change for row in by_dataset.get(result.dataset, ())}
        for name in dict.fromkeys([*moved, *shares]):
            figures = {REFUSAL.key: shares.get(name), CHANGE.key: moved.get(name)}
            known = measurements({key: figure for key, figure in figures.items() if figure})
            params = {"decoding": decoding(result)}
            yield Result("baseline", "base", result.dataset, f"category: {name}", known, params)
