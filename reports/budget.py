"""Marking the edits whose KL on harmless prompts is over the budget."""

from collections.abc import Sequence

from refusal_bench.reports.metrics import KL, KL_REPLY
from refusal_bench.tracking.records import Metric, Result


def damage_metric(results: Sequence[Result]) -> Metric:
    """Return the KL that the budget limited in these results."""
    return KL_REPLY if any(m.metric == KL_REPLY.key for r in results for m in r.measurements) else KL


def _exceeds_budget(result: Result) -> bool:
    """Return whether the KL on the evaluated prompts is over the budget. False when either is unknown."""
    kl, budget = result.get(damage_metric([result]).key), result.params.get("kl_budget")
    return kl is not None and kl.value is not None and budget is not None and kl.value > budget


def is_over_budget(result: Result) -> bool:
    """Return whether the edit is over the KL budget on the validation prompts or the evaluated ones."""
    return bool(result.params.get("over_budget")) or _exceeds_budget(result)


def marked(label: str, result: Result) -> str:
    marks = "†" if result.params.get("over_budget") else ""
    if _exceeds_budget(result):
        marks += "‡"
    return f"{label} {marks}".strip()


def mark_notes(results: Sequence[Result]) -> list[str]:
    """Return the footnotes for the marks that these results carry."""
    notes = []
    if any(result.params.get("over_budget") for result in results):
        notes.append("† Over budget: no setting fitted the KL budget on validation prompts.")
    if any(map(_exceeds_budget, results)):
        budget = next(r.params["kl_budget"] for r in results if r.params.get("kl_budget") is not None)
        notes.append(f"‡ KL on the evaluated prompts exceeds the budget of {budget:g} nats.")
    return notes
