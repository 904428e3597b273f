"""Why two checkpoints refuse differently: which link broke, in which layers, and which features fell.

A patch at a layer carries all that the layers up to it have done. So its share of the gap rises across the layers
that differ, and is level elsewhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from refusal_bench.benchmark import stats
from refusal_bench.reports.comparison.links import Links, Question
from refusal_bench.reports.comparison.replies import ReplyChange
from refusal_bench.reports.document import Chart, Table
from refusal_bench.reports.plots import line_chart
from refusal_bench.reports.results import format_brief, format_share, visible
from refusal_bench.tracking.records import Measurement, Metric, Result, Run

POSITIONS = {"both": "restored_share", "user": "restored_by_user", "tail": "restored_by_tail"}
RESTORED = Metric(
    "restored_share",
    "Share of the gap closed",
    "The share of the two models' gap in refusal log-odds that is closed by giving B the stream of A at one layer.",
)
_FORMAT_VERSION = 1
_BEGUN, _HALF, _DONE = 0.1, 0.5, 0.9
_FEATURES_NAMED = 5


@dataclass(frozen=True)
class FeatureShift:
    """A feature's mean activation at the last prompt token in A, and its change from A to B."""

    name: str
    in_a: float
    change: Measurement


def is_clear(gap: Measurement | stats.Estimate) -> bool:
    return gap.ci_low is not None and gap.ci_high is not None and not gap.ci_low <= 0 <= gap.ci_high


def gap_of(odds: pd.DataFrame) -> Measurement:
    return Measurement("log_odds_change", **vars(stats.mean(odds.in_b - odds.in_a, odds.request)))


@dataclass(frozen=True)
class Explanation:
    """`odds` has each read prompt's refusal log-odds `in_a` and `in_b`. `patched` has those rows for each `layer` and
    `position`, with B's `patched` log-odds, and is empty if there is no clear gap. `features` are A's refusal
    features, with the largest fall first."""

    a: Run
    b: Run
    prompts: ReplyChange
    odds: pd.DataFrame
    patched: pd.DataFrame
    links: Links | None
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

    def _first_to_close(self, share: float) -> int:
        """Return the first layer whose patch closes that share of what the last one's closes."""
        closed = [figure.value or 0.0 for figure in self.curves["both"].values()]
        return next(layer for layer, value in enumerate(closed) if value >= share * closed[-1])

    @cached_property
    def _closed_at_last(self) -> Measurement | None:
        return next(reversed(self.curves.get("both", {}).values()), None)

    @cached_property
    def layers(self) -> tuple[int, int] | None:
        """The first and last of the layers over which the two models diverge."""
        if not self._closed_at_last or (self._closed_at_last.value or 0) < _HALF:
            return None
        return self._first_to_close(_BEGUN), self._first_to_close(_DONE)

    @property
    def _where(self) -> Question:
        question = "Where in the model did it change?"
        if not self._closed_at_last:
            gap = format_brief(gap_of(self.odds))
            return Question(
                question,
                "cannot tell",
                f"The log-odds of opening as a refusal change by {gap}, so there is no clear gap to locate. A "
                "difference may lie later in the reply.",
            )
        if not self.layers:
            closed = format_brief(self._closed_at_last)
            return Question(
                question,
                "the final norm or the head",
                f"Even after the last layer, the reference's activations close only {closed} of the gap in refusal.",
            )
        (first, last), half = self.layers, self._first_to_close(_HALF)
        both, user, tail = (format_share(self.curves[position][half]) for position in POSITIONS)
        return Question(
            question,
            f"layer {first}" if first == last else f"layers {first} to {last}, mostly by layer {half}",
            f"Copying in the reference's activations after layer {half} undoes {both} of the change in refusal. "
            f"Copying them at the user's words alone undoes {user}, and at the start of the reply alone {tail}.",
        )

    @property
    def questions(self) -> list[Question]:
        return [*(self.links.questions if self.links else ()), self._where]

    @property
    def cause(self) -> list[str]:
        return [self.links.cause] if self.links else []

    @property
    def details(self) -> list[str]:
        """What the explanation rests on, the features that fell, and any notes."""
        change = self.prompts
        sentences = [
            f"Of {len(change.prompts)} {change.name}, it answers {len(change.lost)} that the reference refuses, and "
            f"refuses {len(change.gained)} that the reference answers. The explanation is of those prompts."
        ]
        if self.features:
            fallen = [shift for shift in self.features if (shift.change.ci_high or 0) < 0]
            named = [
                f"{s.name} from {s.in_a:.3g}, by {format_brief(s.change)}" for s in fallen[:_FEATURES_NAMED]
            ]
            count = f"{len(fallen)} of the reference's {len(self.features)} refusal features fell"
            sentences.append(f"{count}. The largest falls: {'; '.join(named)}." if named else f"{count}.")
        return [visible(text) for text in (*sentences, *self.notes)]

    @property
    def sentences(self) -> list[str]:
        answers = [f"{q.text} {q.answer.capitalize()}. {q.evidence}" for q in self.questions]
        return [*self.cause, *answers, *self.details]

    def table(self) -> Table:
        return Table("", ["Question", "Answer", "Evidence"], self.questions)

    def chart(self) -> Chart | None:
        if not self.curves:
            return None
        series = {
            "both": self.curves["both"],
            "user's tokens": self.curves["user"],
            "tail": self.curves["tail"],
        }
        caption = f"Run {self.b.run_id[:8]} (B) with the stream of run {self.a.run_id[:8]} (A), on {self.prompts.kind}."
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
            "links": self.links and self.links.to_json(),
            "features": [{"name": f.name, "in_a": f.in_a, "change": vars(f.change)} for f in self.features],
        }

    def result(self, picture: bytes | None) -> Result:
        figures = [
            gap_of(self.odds),
            *(self.links.figures if self.links else ()),
            *(figure for curve in self.curves.values() for figure in curve.values()),
        ]
        params = {
            "against": self.a.run_id,
            "prompts": self.prompts.kind,
            "layers": self.layers and list(self.layers),
            "broken_link": self.links and self.links.broken,
        }
        files = {
            "explanation.json": self.to_json(),
            "rows.parquet": self.patched if self.curves else self.odds,
        }
        files |= {"explanation.svg": picture} if picture else {}
        variant = f"against {self.a.run_id[:8]}"
        return Result("explanation", "patching", self.prompts.dataset, variant, figures, params, files)
