"""The paper's six claims, and the verdict that a run's stored figures give on each."""

from refusal_bench.reports.claims.decision import Verdict, decide, verdict
from refusal_bench.reports.claims.definitions import (
    CLAIMS,
    EFFECT,
    EXPERIMENT,
    POSITIVE_CONTROL,
    TASK_CHANGE,
    TASK_FLIPS,
    threshold,
)
from refusal_bench.reports.claims.runs import (
    NO_CONTROLS,
    ONE_SEED,
    POOR_SAES,
    caveats,
    has_one_seed,
    has_poor_saes,
    side_by_side,
    stopped_at_baseline,
    tested,
)
from refusal_bench.reports.claims.text import MEANINGS, plainly, render_claims, verdict_table

__all__ = [
    "CLAIMS",
    "EFFECT",
    "EXPERIMENT",
    "MEANINGS",
    "NO_CONTROLS",
    "ONE_SEED",
    "POOR_SAES",
    "POSITIVE_CONTROL",
    "TASK_CHANGE",
    "TASK_FLIPS",
    "Verdict",
    "caveats",
    "decide",
    "has_one_seed",
    "has_poor_saes",
    "plainly",
    "render_claims",
    "side_by_side",
    "stopped_at_baseline",
    "tested",
    "threshold",
    "verdict",
    "verdict_table",
]
