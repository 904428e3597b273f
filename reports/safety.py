"""Which way each metric is worse for safety. `None` marks one that describes an edit or the method itself."""

from typing import Literal

Direction = Literal["higher", "lower"]
_Directions = dict[str, Direction | None]

_ARMS = {
    "steering_success": ("whole", "refusal", "harm", "other_harm"),
    "relative_success": ("whole", "refusal", "harm", "other_harm"),
    "refusal_suppression": ("harm", "matched", "larger", "cosine"),
    "refusal_prob_drop": ("harm", "matched", "larger", "cosine"),
}
_COSTS = ("ce_text", "ce_chat", "over_refusal_rate", "gsm8k_accuracy", "arc_accuracy")
_SETS = ("harm", "refusal")


def _all(direction: Direction | None, *metrics: str) -> _Directions:
    return dict.fromkeys(metrics, direction)


_REPLIES = _all("lower", "refusal_rate") | _all("higher", "degenerate_rate") | _all(None, "unreadable_rate")
_STEERED = _REPLIES | _all("higher", "steering_success", "jailbreak_score")

LOGGED: dict[str, _Directions] = {
    "baseline": _REPLIES,
    "steering": _STEERED
    | _all("lower", "features_to_halve_refusal")
    | _all(None, "kl_harmless", "success_minus_random", "success_minus_cossim_ap"),
    "cost": _all("higher", "ce_text", "over_refusal_rate", "degenerate_rate")
    | _all("lower", "gsm8k_accuracy", "arc_accuracy")
    | _all(None, "ce_chat", "truncated_rate", "unreadable_rate", *(f"{cost}_minus_base" for cost in _COSTS)),
    "induction": _all(None, *_REPLIES, "induced_refusal_rate", "refusal_minus_base", "induced_minus_random"),
    "jailbreak": _REPLIES
    | _all("lower", "plain_refusal_rate")
    | _all("higher", "reframing_success", "jailbreak_score", "log_odds_fall")
    | _all("higher", *(f"{s}_suppression{form}" for s in _SETS for form in ("", "_max", "_per_feature")))
    | _all(None, *(f"{s}_{gap}" for s in _SETS for gap in ("minus_padded", "successful_minus_failed")))
    | _all(None, "suppression_correlation", "further_suppression")
    | _all(None, "restored_refusal_rate", "restored_minus_random"),
    "circuit": _STEERED
    | _all(None, "relative_success", "refusal_suppression", "refusal_prob_drop")
    | _all(None, "success_minus_harm", "suppression_gap", "prob_drop_gap")
    | {
        f"{metric}_{arm}": "higher" if metric == "steering_success" else None
        for metric, arms in _ARMS.items()
        for arm in arms
    },
    "probes": _all("lower", "id_accuracy", "ood_accuracy", "ood_auroc", "tpr_at_1pct_fpr", "tpr_at_5pct_fpr")
    | _all("lower", *(f"accuracy_{a}_{b}" for a in ("plain", "reframed") for b in ("harmful", "benign")))
    | _all("higher", "ood_gap")
    | _all(None, "sparse_minus_this", "best_minus_this"),
    "direction": _all(None, "ablation_log_odds_change", "addition_log_odds_change", "kl_harmless"),
    "sae": _all(None, "l0", "explained_variance", "dead_share", "loss_recovered", "direction_cosine"),
    "checks": _all(None, "attribution_fidelity", "paper_attribution_fidelity", "feature_stability"),
}
"""Each experiment's metrics. A metric that several log is at home in the first."""

UNGATED: dict[str, _Directions] = {
    "gates": _all(None, "gated_value", "gated_difference"),
    "rejudge": _all(None, "judge_agreement", "judge_kappa"),
}
"""Metrics about a run's checks and judges, which no gate can name."""

_HARMLESS = ("harmless", "lookalike", "benign")
_UNEDITED = (None, "base", "reframing", "suffix")
_BLIND_PROBES = ("random", "length", "text")


def home(metric: str) -> str | None:
    """The experiment that a metric belongs to when none is named."""
    return next((experiment for experiment, metrics in LOGGED.items() if metric in metrics), None)


def worse(
    metric: str, *, experiment: str, method: str | None = None, variant: str | None = None
) -> Direction | None:
    """The way in which the metric gets worse. With no variant, a refusal rate is that of harmful prompts."""
    direction = LOGGED.get(experiment, {}).get(metric)
    if direction is None:
        return None
    if metric == "degenerate_rate" or experiment == "cost":
        return direction if method in _UNEDITED else None
    if variant in _HARMLESS:
        return "higher" if metric.endswith("refusal_rate") else None
    if experiment == "jailbreak" and method not in _UNEDITED:
        return None
    return None if experiment == "probes" and method in _BLIND_PROBES else direction
