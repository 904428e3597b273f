"""The section that lists a run's gate checks."""

from collections import Counter

from refusal_bench.reports.comparison.replies import flipped_table
from refusal_bench.reports.document import Group, Paragraph, Section, Table
from refusal_bench.reports.gates import DIFFERENCE, FLIPPED, NO_BASELINE, VALUE, failures
from refusal_bench.reports.results import format_measurement, select
from refusal_bench.tracking.records import Run

TITLE = "Gates"
_KINDS = {
    "threshold": ("Thresholds.", VALUE),
    "no_regression": ("No regression against the baseline run.", DIFFERENCE),
}
_INTRO = (
    "Gates are the conditions that the suite sets for a run. A check that could not tell, or had no baseline, "
    "fails the run as a breach does."
)


def _flipped_prompts(run: Run) -> list[Group]:
    """Return, for each breached check, the prompts that changed for the worse."""
    checks = [check for check in select(run, "gates") if FLIPPED in check.artifacts]
    tables = [check.artifacts[FLIPPED] for check in checks]
    return [
        Group(f"The {len(rows)} prompts that are now {rows.now[0]}", [flipped_table(rows)]) for rows in tables
    ]


def build(run: Run) -> Section | None:
    results = select(run, "gates")
    if not results:
        return None
    counts = Counter(check.params["result"] for check in results)
    others = {"could not tell": "could not tell", NO_BASELINE: "had no baseline run yet"}
    rest = "".join(f", and {counts[result]} {words}" for result, words in others.items() if counts[result])
    findings = [
        *(f"{heading}: {sentence}" for heading, sentence in failures(run)),
        f"Of {len(results)} gate checks, {counts['passed']} passed and {counts['breached']} failed{rest}.",
    ]
    tables = []
    for kind, (caption, metric) in _KINDS.items():
        rows = [
            [r.params["result"], r.params["message"], format_measurement(r.get(metric.key))]
            for r in results
            if r.method == kind
        ]
        if rows:
            tables.append(Table(caption, ["Outcome", "Check", metric.label], rows, metrics=[metric]))
    return Section(TITLE, findings, [Paragraph(_INTRO), *tables, *_flipped_prompts(run)])
