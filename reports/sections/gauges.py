"""The sturdiness profile and the claims' verdicts, drawn as gauges."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from refusal_bench.reports import claims
from refusal_bench.reports.claims import CLAIMS, Verdict
from refusal_bench.reports.document import Gauge, Mark, Table
from refusal_bench.reports.grouping import (
    Setup,
)
from refusal_bench.reports.results import (
    MISSING,
    format_measurement,
)
from refusal_bench.reports.summary import profile_entries
from refusal_bench.tracking.records import Measurement, Run

_BARS = "A dot is the estimate, a bar its 95% interval, and n the number of cases."
_VERDICTS = {
    "holds": "holds: the whole bar is above 0, and the dot is in the green",
    "smaller": "smaller: surely above 0, but short of the green",
    "absent": "absent: tested, and surely not in the green",
    "undecided": "undecided: more cases are needed",
    "untested": "untested: the test could not have said yes",
}
_COST = " The cost claim needs its whole bars in the green."
_ARROW = " An arrow means that the test ended before refusal gave way."


def _numbers(figures: Iterable[Measurement | None]) -> list[float]:
    known = (figure for figure in figures if figure)
    return [number for m in known for number in (m.value, m.ci_low, m.ci_high) if number is not None]


def _rounded_up(value: float) -> float:
    """Return the value rounded up to one digit, unless it is a whole number."""
    if value % 1 == 0:
        return value
    step = 10 ** math.floor(math.log10(value))
    return float(f"{math.ceil(value / step - 1e-9) * step:.1g}")


def _axis_end(figures: Sequence[Measurement | None]) -> float:
    """Return where the axis ends, with room for an interval that has no upper end."""
    is_open = any(m and m.value is not None and m.ci_high is None for m in figures)
    return _rounded_up((1 + is_open) * max(_numbers(figures), default=0) or 1)


def _mark(figure: Measurement | None, name: str, answer: str = "") -> Mark:
    if figure is None:
        return Mark(None, "not measured", name, answer)
    text = format_measurement(replace(figure, covers=tuple(c for c in figure.covers if c != "draws")))
    if figure.value is not None and figure.reason:
        text = f"over {figure.value:.2g} (95%: {figure.ci_low or 0:.2g}+), n={figure.n}"
    return Mark(figure, text, name, answer)


def profile_gauges(setups: Mapping[str, Setup], dataset: str) -> Table | None:
    """Return the profile of the named setups, without the figures that none of them measured."""
    by_figure = zip(*(profile_entries(setup, dataset) for setup in setups.values()), strict=True)
    rows = [row for row in by_figure if any(entry.figure for entry in row)]
    gauges = []
    for row in rows:
        first, figures = row[0], [entry.figure for entry in row]
        most = 1.0 if first.metric.unit == "share" else first.most or _axis_end(figures)
        marks = [
            _mark(figure, name if len(setups) > 1 else "")
            for figure, name in zip(figures, setups, strict=True)
        ]
        gauges.append(
            Gauge(first.label, (0, most), marks, f"{first.plainly} {first.better.title()} is better.")
        )
    if not gauges:
        return None
    beyond = any(
        m and m.value is not None and m.reason for row in rows for m in (item.figure for item in row)
    )
    arrow = _ARROW if beyond else ""
    return Table(
        f"How sturdy is {'its' if len(setups) == 1 else 'their'} refusal?",
        ["Figure", *setups, "Meaning"],
        [[item.label, *(mark.text for mark in item.marks), item.sentence] for item in gauges],
        metrics=[row[0].metric for row in rows],
        gauges=gauges,
        legend=f"{_BARS}{arrow} The harmful prompts are those of {dataset}. No score blends these figures.",
    )


def _marks(verdict: Verdict, model: str) -> list[Mark]:
    """Return a claim's marks, the first of which has the verdict."""
    if verdict.answer == "untested":  # its effect would describe the test
        return [replace(_mark(None, model, verdict.answer), text=MISSING)]
    if not verdict.questions:
        return [_mark(verdict.figure, model, verdict.answer)]
    parts = {"on text": verdict.figure, "on questions": verdict.questions}
    deciding, other = sorted(parts, key=lambda name: parts[name] is not verdict.deciding)
    first = _mark(parts[deciding], model, verdict.answer)
    return [replace(first, part=deciding), replace(_mark(parts[other], ""), part=other)]


def _claim_gauge(name: str, verdicts: Mapping[str, Verdict]) -> Gauge:
    claim, alone, two_sided = CLAIMS[name], len(verdicts) == 1, name == "low_cost"
    marks = [mark for model, verdict in verdicts.items() for mark in _marks(verdict, "" if alone else model)]
    numbers = _numbers(mark.figure for mark in marks)
    low = -_rounded_up(max([2 * claim.threshold if two_sided else 0.1, *(-number for number in numbers)]))
    high = _rounded_up(max([2 * claim.threshold, *numbers]))
    needed = (-claim.threshold, claim.threshold) if two_sided else (claim.threshold, high)
    sentence = claims.plainly(*verdicts.values()) if alone else claim.metric.meaning
    return Gauge(claim.statement, (low, high), marks, sentence, needed)


def verdict_gauges(runs: Mapping[str, Run]) -> Table | None:
    """Return the verdicts of the named runs, on the claims that any of them tested."""
    tested = claims.side_by_side(list(runs.values()))
    gauges = [_claim_gauge(name, dict(zip(runs, verdicts, strict=True))) for name, verdicts in tested.items()]
    if not gauges:
        return None
    given = {mark.answer for item in gauges for mark in item.marks}
    cost = _COST if "low_cost" in tested else ""
    return Table(
        "Which of the paper's claims hold?",
        ["Claim", *runs, "Threshold", "Meaning"],
        [
            [
                item.label,
                *(f"{m.answer}: {m.text} {m.part}".strip() for m in item.marks if m.answer),
                claims.threshold(name),
                item.sentence,
            ]
            for name, item in zip(tested, gauges, strict=True)
        ],
        [claims.MEANINGS],
        [CLAIMS[name].metric for name in tested],
        gauges,
        "The paper is Yeo et al. (2025). A feature is one of the internal signals that a sparse autoencoder "
        "(SAE) finds. Green is what a claim needs, about half of the paper's effect; the upright "
        f"line is 0. {'; '.join(text for answer, text in _VERDICTS.items() if answer in given)}.{cost}",
    )
