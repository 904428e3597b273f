"""Verdicts as sentences, as a table and as claims.json."""

import json
import math
from collections.abc import Sequence

from refusal_bench.reports.claims.decision import TOO_WIDE, Verdict, value_and_interval
from refusal_bench.reports.claims.definitions import (
    CLAIMS,
    threshold,
)
from refusal_bench.reports.claims.runs import caveats, tested, verdicts
from refusal_bench.reports.document import Table
from refusal_bench.reports.results import MISSING, format_measurement, format_number
from refusal_bench.tracking.records import Measurement, Run

_FORMAT_VERSION = 1

_SAYS = {
    "few_features": "Removing them undoes {points} of the refusals than a random edit does",
    "selection": "Its features undo {points} of the refusals than the best rival's, at matched damage",
    "low_cost": "Editing the features changes the loss on ordinary text by {nats} nats",
    "harm_drives_refusal": "Weakening them lowers the refusal features by {points} than a random edit does",
    "jailbreak_suppression": "Restoring them undoes {points} of the successful jailbreaks than a random edit does",
    "sparse_probes": "The sparse probe gets {points} of the reframed prompts right",
}
_ENOUGH = {
    "holds": "and the claim needs {}",
    "smaller": "which is real but short of the {} needed",
    "absent": "which is surely short of the {} points needed",
    "undecided": "against the {} needed, but the interval is too wide to tell",
    "reversed": "which is surely the opposite of the claim",
}

MEANINGS = (
    "holds: the interval is above 0 and the effect reaches the threshold. smaller: it is above 0, but the effect falls "
    "short. absent: it may be 0, and cannot reach the threshold. untested: the test could not have said yes. low_cost "
    "holds if every change is surely within its threshold, and is absent if one is surely beyond it."
)


def plainly(verdict: Verdict) -> str:
    """Return the verdict's effect in words, from the figure that decided it."""
    if verdict.answer == "untested" or not (ends := value_and_interval(verdict.figure)):
        return verdict.reason
    (value, _, high), needed = ends, round(100 * CLAIMS[verdict.claim].threshold)
    points = round(100 * abs(value))
    exact = points if points != needed or verdict.answer == "holds" else math.floor(1000 * abs(value)) / 10
    unit = "point" if exact == 1 else "points"
    way = "less" if value < 0 else "more"
    amount = f"{exact:g} {unit} {way}" if exact else "no more"
    said = _SAYS[verdict.claim].format(points=amount, nats=format_number(value, 3))
    if verdict.claim == "low_cost":  # the questions have a part in its verdict
        sentences = [f"{said}, where {threshold(verdict.claim)} is allowed.", verdict.reason]
        return " ".join(sentences if verdict.deciding in (None, verdict.figure) else sentences[::-1]).strip()
    enough = _ENOUGH["reversed" if high < 0 else verdict.answer].format(needed)
    return f"{said}, {enough}. {verdict.reason.removeprefix(TOO_WIDE).strip()}".strip()


def verdict_table(run: Run) -> Table | None:
    if not (reached := tested(run)):
        return None

    def shown(figure: Measurement | None) -> str:
        return format_measurement(figure) if value_and_interval(figure) else MISSING

    rows = [
        [
            v.claim,
            v.answer,
            shown(v.deciding or v.figure),
            threshold(v.claim),
            shown(v.positive_control),
            CLAIMS[v.claim].statement,
        ]
        for v in reached
    ]
    notes = [f"{v.claim}: {v.reason}" for v in reached if v.reason]
    return Table(
        f"The paper's claims on {run.model}",
        ["Claim", "Verdict", "Effect", "Threshold", "Positive control", "The paper says"],
        rows,
        [*notes, *caveats(run), MEANINGS],
        [CLAIMS[v.claim].metric for v in reached],
    )


def _control_record(control: Measurement | None) -> dict[str, float] | None:
    ends = value_and_interval(control)
    return dict(zip(("value", "ci_low", "ci_high"), ends, strict=True)) if ends else None


def render_claims(runs: Sequence[Run]) -> str:
    records = [
        {
            "run_id": run.run_id,
            "model": run.model,
            "claim": verdict.claim,
            "verdict": verdict.answer,
            "effect": verdict.figure and verdict.figure.value,
            "ci_low": verdict.figure and verdict.figure.ci_low,
            "ci_high": verdict.figure and verdict.figure.ci_high,
            "n": verdict.figure.n if verdict.figure else 0,
            "threshold": CLAIMS[verdict.claim].threshold,
            "positive_control": _control_record(verdict.positive_control),
            "reason": verdict.reason or None,
            "more_needed": verdict.more_needed,
            "caveats": caveats(run),
            "version": _FORMAT_VERSION,
        }
        for run in runs
        for verdict in verdicts(run)
    ]
    return json.dumps(records, indent=2) + "\n"
