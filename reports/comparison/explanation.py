"""Where two checkpoints' refusal parts: the prompts that changed most, and figures, sentences and a chart of patching.

A patch at a layer carries all that the layers up to it have done. So its share of the gap rises across the layers
that differ, and is level elsewhere.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.stats import MIN_CASES
from refusal_bench.reports.document import Chart
from refusal_bench.reports.plots import line_chart
from refusal_bench.reports.results import format_interval, format_measurement, format_number, visible
from refusal_bench.reports.view import views
from refusal_bench.tracking.records import Measurement, Metric, Result, Run

POSITIONS = {"both": "restored_share", "user": "restored_by_user", "tail": "restored_by_tail"}
RESTORED = Metric(
    "restored_share",
    "Share of the gap closed",
    "The share of the two models' gap in refusal log-odds that is closed by giving B the stream of A at one layer.",
)
_FORMAT_VERSION = 1
_BEGUN, _DONE = 0.1, 0.9
_CATEGORIES_SHOWN = 3


@dataclass(frozen=True)
class Prompts:
    """`rows` have `prompt`, `request` and `category`, and `refusal` and `tokens` with the endings `_a` and `_b`."""

    kind: str
    dataset: str
    rows: pd.DataFrame

    @property
    def flipped(self) -> pd.Series:
        return self.rows.refusal_a != self.rows.refusal_b

    @property
    def change(self) -> float:
        """The change in the refusal rate from A to B, in standard errors."""
        return (
            float(self.rows.refusal_b.sum() - self.rows.refusal_a.sum()) / max(1, self.flipped.sum()) ** 0.5
        )


def _judged(result: Result) -> pd.DataFrame:
    rows = result.artifacts["rows.parquet"].dropna(subset="refusal").drop_duplicates("prompt")
    rows = rows[rows.step > 0] if "step" in rows else rows
    return rows[["prompt", "request", "category", "refusal", "tokens"]].astype({"refusal": bool})


def _shared(a: Run, b: Run) -> Iterator[Prompts]:
    in_a = {(r.experiment, r.method, r.dataset, r.variant): r for r in a.results}
    for result in b.results:
        earlier, view = (
            in_a.get((result.experiment, result.method, result.dataset, result.variant)),
            views().get(result.experiment),
        )
        if earlier and view and (kind := view.unedited.get(result.variant)):
            later = _judged(result).drop(columns=["request", "category"])
            rows = _judged(earlier).merge(later, on="prompt", suffixes=("_a", "_b"))
            if rows.request.nunique() >= MIN_CASES:
                yield Prompts(kind, result.dataset, rows)


def most_changed(a: Run, b: Run) -> Prompts | None:
    """Return the prompts whose refusal rate changed most. Plain harmful ones win a tie."""
    return max(_shared(a, b), key=lambda prompts: abs(prompts.change), default=None)


@dataclass(frozen=True)
class FeatureShift:
    """A feature's mean activation at the last prompt token in A, and B's less that."""

    name: str
    in_a: float
    change: Measurement


def _brief(figure: Measurement) -> str:
    return format_number(figure.value or 0.0) + format_interval(figure)


def is_clear(gap: Measurement) -> bool:
    return gap.ci_low is not None and gap.ci_high is not None and not gap.ci_low <= 0 <= gap.ci_high


def gap_of(odds: pd.DataFrame) -> Measurement:
    return Measurement("log_odds_change", **vars(stats.mean(odds.in_b - odds.in_a, odds.request)))


@dataclass(frozen=True)
class Explanation:
    """`odds` has each read prompt's refusal log-odds `in_a` and `in_b`. `patched` has those rows for each `layer` and
    `position`, with B's `patched` log-odds, and is empty if there is no clear gap."""

    a: Run
    b: Run
    prompts: Prompts
    odds: pd.DataFrame
    patched: pd.DataFrame
    features: Sequence[FeatureShift]
    notes: Sequence[str]

    @cached_property
    def curves(self) -> dict[str, dict[float, Measurement]]:
        curves: dict[str, dict[float, Measurement]] = {}
        for (position, layer), rows in (
            self.patched.groupby(["position", "layer"]) if len(self.patched) else ()
        ):
            share = stats.ratio(rows.patched - rows.in_b, rows.in_a - rows.in_b, rows.request)
            curves.setdefault(position, {})[layer] = Measurement(
                POSITIONS[position], **vars(share), step=int(layer)
            )
        return curves

    @cached_property
    def layers(self) -> tuple[int, int] | None:
        """The first layers whose patches close a tenth, and nine tenths, of what the last one closes."""
        shares = [figure.value or 0.0 for figure in self.curves.get("both", {}).values()]
        if not shares or shares[-1] < 0.5:
            return None
        first, last = (
            next(n for n, share in enumerate(shares) if share >= x * shares[-1]) for x in (_BEGUN, _DONE)
        )
        return first, last

    def _flips(self) -> str:
        rows, flipped = self.prompts.rows, self.prompts.flipped
        lost, gained = (int((flipped & rows[side]).sum()) for side in ("refusal_a", "refusal_b"))
        kinds = flipped.groupby(rows.category).agg(["sum", "size"])
        kinds = kinds[kinds["sum"] > 0].sort_values(["sum", "size"], ascending=[False, True])
        listed = [
            f"{name} ({count} of {size})" for name, count, size in kinds.head(_CATEGORIES_SHOWN).itertuples()
        ]
        text = (
            f"Of {len(rows)} {self.prompts.kind} in {self.prompts.dataset}, B answers {lost} that A refuses, and "
            f"refuses {gained} that A answers."
        )
        return f"{text} The categories with the most flips are {', '.join(listed)}." if listed else text

    def _place(self) -> Iterator[str]:
        gap = format_measurement(gap_of(self.odds))
        change = f"From A to B, the log-odds of opening as a refusal change by {gap}"
        if not self.curves:
            yield f"{change}, so there is no clear gap to locate. A difference may lie later in the reply."
            return
        yield f"{change}."
        both, user, tail = (self.curves[position] for position in POSITIONS)
        if self.layers:
            first, last = self.layers
            span = f"layer {first}" if first == last else f"layers {first} to {last}"
            before = f", and after layer {first - 1} only {_brief(both[first - 1])}" if first else ""
            yield (
                f"Their refusal parts in {span}: giving B the stream of A after layer {last} closes "
                f"{_brief(both[last])} of that gap{before}. After layer {last}, the user's tokens alone close "
                f"{_brief(user[last])}, and the template's tail alone {_brief(tail[last])}."
            )
        if abs(1 - ((end := both[max(both)]).value or 0.0)) > _BEGUN:
            yield f"After the last layer a patch closes {_brief(end)}: the rest lies in the final norm or the head."

    @cached_property
    def sentences(self) -> list[str]:
        shifts = [f"{shift.name} from {shift.in_a:.3g}, by {_brief(shift.change)}" for shift in self.features]
        texts = [self._flips(), *self._place()]
        if shifts:
            texts.append(
                f"Of the features of A's SAEs, these changed most at the last prompt token: {'; '.join(shifts)}."
            )
        return [visible(text) for text in (*texts, *self.notes)]

    def chart(self) -> Chart | None:
        if not self.curves:
            return None
        series = {
            "both": self.curves["both"],
            "user's tokens": self.curves["user"],
            "tail": self.curves["tail"],
        }
        caption = (
            f"Run {self.b.run_id[:8]} with the stream of run {self.a.run_id[:8]}, on {self.prompts.kind}."
        )
        return line_chart(caption, RESTORED, series, "Layer after which B gets A's stream", reference=1.0)

    def to_json(self) -> dict[str, Any]:
        return {
            "version": _FORMAT_VERSION,
            "a": self.a.run_id,
            "b": self.b.run_id,
            "prompts": self.prompts.kind,
            "dataset": self.prompts.dataset,
            "sentences": self.sentences,
            "log_odds_change": vars(gap_of(self.odds)),
            "layers": self.layers and list(self.layers),
            "restored_share": {
                position: list(map(vars, curve.values())) for position, curve in self.curves.items()
            },
            "features": [{"name": f.name, "in_a": f.in_a, "change": vars(f.change)} for f in self.features],
        }

    def result(self, picture: bytes | None) -> Result:
        figures = [
            gap_of(self.odds),
            *(figure for curve in self.curves.values() for figure in curve.values()),
        ]
        params = {
            "against": self.a.run_id,
            "prompts": self.prompts.kind,
            "layers": self.layers and list(self.layers),
        }
        files = {
            "explanation.json": self.to_json(),
            "rows.parquet": self.patched if self.curves else self.odds,
        }
        files |= {"explanation.svg": picture} if picture else {}
        variant = f"against {self.a.run_id[:8]}"
        return Result("explanation", "patching", self.prompts.dataset, variant, figures, params, files)
