"""Whether the run passed its suite's gates."""

from collections import Counter

from refusal_bench.reports.document import Paragraph, Section, Table
from refusal_bench.reports.results import format_measurement, select
from refusal_bench.tracking.records import Metric, Result, Run

TITLE = "Gates"
_VALUE = Metric("gated_value", "Value", "The figure that a threshold bounds. Its interval plays no part.")
_DIFFERENCE = Metric(
    "gated_difference",
    "Difference from baseline",
    "This run's figure less the baseline run's, on the prompts that count in both, with a p-value that is "
    "Holm-corrected over the no-regression checks.",
    "difference",
)
METRICS = (_VALUE, _DIFFERENCE)
_KINDS = {
    "threshold": ("Thresholds.", _VALUE),
    "no_regression": ("No regression against the baseline run.", _DIFFERENCE),
}
_INTRO = (
    "Gates are the conditions that the suite sets for a run. A figure is named by its metric, then its "
    "experiment, method, data set and variant. A check that could not tell fails the run as a breach does. "
    "To pass one without a margin is not to show that nothing changed: the interval says what remains possible."
)
_FAILURES = {"breached": "Gate breached", "could not tell": "Gate could not tell"}


def _result(check: Result) -> str:
    return str(check.params["result"])


def failures(run: Run) -> list[tuple[str, str]]:
    """A heading and a sentence for each logged check that the run did not pass."""
    return [
        (_FAILURES[_result(r)], r.params["message"]) for r in select(run, "gates") if _result(r) in _FAILURES
    ]


def outcome(run: Run) -> str | None:
    """The worst result of its checks, if it has any."""
    results = {_result(check) for check in select(run, "gates")}
    return next((own for own in (*_FAILURES, "no baseline", "passed") if own in results), None)


def breach_against(run: Run) -> str | None:
    """If a gate was breached, the start of the baseline's id, or a stand-in for the user to replace."""
    checks = select(run, "gates")
    if not any(_result(check) == "breached" for check in checks):
        return None
    return next((r.params["baseline"][:8] for r in checks if r.params.get("baseline")), "EARLIER_RUN")


def notices(run: Run) -> list[str]:
    """What to know of the checks that the run did not fail."""
    return [r.params["advice"] for r in select(run, "gates") if "advice" in r.params]


def build(run: Run) -> Section | None:
    results = select(run, "gates")
    if not results:
        return None
    counts = Counter(map(_result, results))
    others = {"could not tell": "could not tell", "no baseline": "had no baseline run yet"}
    rest = "".join(f", and {counts[result]} {words}" for result, words in others.items() if counts[result])
    findings = [
        f"Of {len(results)} gate checks, {counts['passed']} passed and {counts['breached']} failed{rest}.",
        *(f"{heading}: {sentence}" for heading, sentence in failures(run)),
    ]
    tables = []
    for kind, (caption, metric) in _KINDS.items():
        rows = [
            [_result(r), r.params["message"], format_measurement(r.get(metric.key))]
            for r in results
            if r.method == kind
        ]
        if rows:
            tables.append(Table(caption, ["Outcome", "Check", metric.label], rows, metrics=[metric]))
    return Section(TITLE, findings, [Paragraph(_INTRO), *tables])
