"""The whole comparison of two runs, and its JSON form: figures, flipped replies, features and settings."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from refusal_bench.benchmark.stats import Estimate
from refusal_bench.reports import claims
from refusal_bench.reports.answers import why_broken
from refusal_bench.reports.comparison.features import FeatureChange, feature_changes
from refusal_bench.reports.comparison.figures import Change, Figure, Key, compare_figures, figures_of
from refusal_bench.reports.comparison.replies import reply_changes
from refusal_bench.reports.comparison_key import DATA, differences
from refusal_bench.reports.grouping import repeated_settings
from refusal_bench.reports.metrics import CHANGED, UNSTEADY
from refusal_bench.reports.results import ALPHA
from refusal_bench.reports.view import first_seed
from refusal_bench.tracking.records import Measurement, Run

_CAUTIONS = {
    "protocol": "The runs follow different protocols, so their figures do not mean the same thing.",
    "judges": "The runs have different judges, so a difference may come from the judge and not the model. "
    "`refusal-bench rejudge` can give both the same one.",
    DATA: "The runs have different data. Tests use only the prompts that they share, and features and "
    "multipliers may have been chosen on different ones.",
}
_MOVE_ONLY_ROUNDING = {"name", "model.dtype"}
_OF_THE_MODEL = {"device": "device", "dtype": "dtype", "reasoning": "mode of reasoning"}
"""Digests that are not in the comparison key, but get a caution when they differ."""

_FORMAT_VERSION = 1
_VERDICTS = ("worse", "changed", "better", "not significant", "not tested")


@dataclass(frozen=True)
class Flip:
    """A prompt whose outcome differs. `outcome` is whether it counts toward the rate in B; `called` is that in words.

    One that `is_noise` may well come from rounding, and is neither worse nor better.
    """

    key: Key
    prompt: str
    outcome: bool
    reply_a: str
    reply_b: str
    called: str
    is_worse: bool
    is_noise: bool


def served_differently(a: Run, b: Run) -> list[str]:
    """Return a sentence for each way in which the two models were served that differs."""
    return [
        f"The {words} is {a.digests[name]} in run {a.run_id[:8]} and {b.digests[name]} in run {b.run_id[:8]}, "
        "which alone can change replies."
        for name, words in _OF_THE_MODEL.items()
        if name in a.digests and name in b.digests and a.digests[name] != b.digests[name]
    ]


def cautions(a: Run, b: Run) -> list[str]:
    """Return a sentence for each broken model, and for anything but the weights that may explain a difference."""
    runs = {"A": a, "B": b}
    sentences = [f"Run {name}: {why}" for name, run in runs.items() if (why := why_broken(run))]
    sentences += [
        f"Run {name} is {run.status}, so its results may be incomplete."
        for name, run in runs.items()
        if run.status != "FINISHED"
    ]
    in_b, settings = figures_of(b), []
    for name in differences(a, b, (key for key in figures_of(a) if key in in_b)):
        if name in (DATA, "judges") and not (name in a.digests and name in b.digests):
            sentences.append(f"One run did not record its {name}, which may differ.")
        elif name in _CAUTIONS:
            sentences.append(_CAUTIONS[name])
        else:
            settings.append(name)
    if settings:
        sentences.append(f"The runs differ in {', '.join(settings)}, which can move figures by itself.")
    return sentences + served_differently(a, b)


def _same_but_for_rounding(change: Change) -> bool:
    a, b = change.a.run, change.b.run
    settings = {key for key, _, _ in differing(repeated_settings(a), repeated_settings(b))}
    same_weights = a.digests.get("model", a.run_id) == b.digests.get("model")
    return same_weights and not differences(a, b, [change.key]) and settings <= _MOVE_ONLY_ROUNDING


def _unsteady(figure: Figure) -> float:
    """Return the largest share of verdicts that rounding may change, as measured in the figure's experiment."""
    siblings = [r for r in figure.run.results if r.experiment == figure.result.experiment]
    for result in (figure.result, *siblings):
        changed, unsteady = result.get(CHANGED.key), result.get(UNSTEADY.key)
        if changed and unsteady and unsteady.ci_high is not None:
            return unsteady.ci_high if changed.value else 0.0
    return 0.0


def _is_noise(change: Change, flipped: pd.Series) -> bool:
    if _same_but_for_rounding(change):
        return change.verdict in ("not significant", "not tested")
    return change.verdict == "not significant" and flipped.mean() <= max(map(_unsteady, (change.a, change.b)))


def _typical(rows: pd.DataFrame, term: str) -> pd.DataFrame:
    """Return the rows by request and prompt. Of a prompt's sampled replies, one with its commoner outcome is kept."""
    if "reply_number" in rows:
        outcome = rows[term].astype(bool)
        rows = rows[outcome == (outcome.groupby(rows.prompt).transform("mean") > 0.5)].drop_duplicates(
            "prompt"
        )
    return rows.set_index(["request", "prompt"])


def flips(change: Change) -> list[Flip]:
    """Return the prompts that count toward a rate in one run and not in the other, those that got worse first.

    Of several SAE seeds, the first is shown.
    """
    if change.a.metric.unit != "share" or not (change.a.cases() and change.b.cases()):
        return []
    a, b = change.a.rows(), change.b.rows()
    if a is None or b is None or "reply" not in a or "reply" not in b:
        return []
    [term] = change.b.metric.terms[:1]
    before, after = (_typical(first_seed(rows).dropna(subset=term), term) for rows in (a, b))
    before, after = before.align(after, join="inner", axis=0)
    flipped = before[term] != after[term]
    noise, called = bool(_is_noise(change, flipped)), change.b.metric.outcomes
    unsorted = [
        Flip(
            change.key,
            case[1],
            now,
            before.reply[case],
            after.reply[case],
            called[now],
            not noise and now == (change.worse == "higher"),
            noise,
        )
        for case, now in after[term][flipped].sort_index().astype(bool).items()
    ]
    return sorted(unsorted, key=lambda flip: not flip.is_worse)


def changed_verdicts(a: Run, b: Run) -> list[tuple[str, str, str]]:
    """Return each claim that both runs tested and that has another verdict in B, with both."""
    before, after = ({verdict.claim: verdict.answer for verdict in claims.tested(run)} for run in (a, b))
    return [
        (name, before[name], answer) for name, answer in after.items() if before.get(name, answer) != answer
    ]


def differing(a: Mapping[str, Any], b: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield each dotted key whose values differ, with both. A key that one side lacks is None there."""
    for key in {**a, **b}:
        ours, theirs = a.get(key), b.get(key)
        if ours == theirs:
            continue
        if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
            yield from differing(ours, theirs, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", ours, theirs


@dataclass(frozen=True)
class Comparison:
    """`changes` has the significant ones first. `flips` are those of the primary figures."""

    a: Run
    b: Run
    cautions: list[str]
    changes: list[Change]
    only_in_a: list[Key]
    only_in_b: list[Key]
    flips: list[Flip]
    features: list[FeatureChange]
    why_no_features: str | None
    settings: list[tuple[str, Any, Any]]
    versions: list[tuple[str, Any, Any]]

    @property
    def family_sizes(self) -> dict[str, int]:
        """How many tests each family's correction counts."""
        sizes = Counter(change.family for change in self.changes if change.p_holm is not None)
        return {"primary": sizes["primary"], "secondary": sizes["secondary"]}


def compare_runs(a: Run, b: Run) -> Comparison:
    figures_a, figures_b = figures_of(a), figures_of(b)
    changes = compare_figures(figures_a, figures_b)
    features, why_no_features = feature_changes(a, b)
    return Comparison(
        a,
        b,
        cautions(a, b),
        sorted(changes, key=lambda change: _VERDICTS.index(change.verdict)),
        [key for key in figures_a if key not in figures_b],
        [key for key in figures_b if key not in figures_a],
        [flip for change in changes if change.family == "primary" for flip in flips(change)],
        features,
        why_no_features,
        list(differing(a.settings, b.settings)),
        list(differing(a.versions, b.versions)),
    )


def _run(run: Run) -> dict[str, Any]:
    named = {name: getattr(run, name) for name in ("run_id", "name", "status", "suite", "model", "protocol")}
    return named | {"started": run.started.isoformat(), "digests": dict(run.digests)}


def _measurement(figure: Measurement | Estimate) -> dict[str, Any]:
    return {name: getattr(figure, name) for name in ("value", "ci_low", "ci_high", "n", "reason")}


def _change(change: Change) -> dict[str, Any]:
    test = change.paired.difference
    paired = {
        "a": change.paired.a,
        "b": change.paired.b,
        "difference": test.value,
        **{name: getattr(test, name) for name in ("ci_low", "ci_high", "n", "p_value")},
        "p_holm": change.p_holm,
    }
    return change.key._asdict() | {
        "a": _measurement(change.a.measurement),
        "b": _measurement(change.b.measurement),
        "difference": change.difference,
        "paired": None if test.value is None else paired,
        "why_not_tested": test.reason,
        "family": change.family,
        "worse": change.worse,
        "verdict": change.verdict,
        "multipliers": change.multipliers,
    }


def _flip(flip: Flip, *, replies: bool) -> dict[str, Any]:
    entry = {
        "prompt": flip.prompt,
        "a": not flip.outcome,
        "b": flip.outcome,
        "is_worse": flip.is_worse,
        "is_noise": flip.is_noise,
    }
    return (
        flip.key._asdict() | entry | ({"reply_a": flip.reply_a, "reply_b": flip.reply_b} if replies else {})
    )


def _feature_set(change: FeatureChange) -> dict[str, Any]:
    where = {name: getattr(change.result, name) for name in ("experiment", "method", "dataset", "variant")}
    return where | {name: getattr(change, name) for name in ("scope", "name", "gained", "lost", "kept")}


def to_json(comparison: Comparison, *, replies: bool = False) -> dict[str, Any]:
    return {
        "version": _FORMAT_VERSION,
        "a": _run(comparison.a),
        "b": _run(comparison.b),
        "cautions": comparison.cautions,
        "correction": {"method": "holm", "alpha": ALPHA, "family_sizes": comparison.family_sizes},
        "figures": [_change(change) for change in comparison.changes],
        "only_in_a": [key._asdict() for key in comparison.only_in_a],
        "only_in_b": [key._asdict() for key in comparison.only_in_b],
        "verdicts": [
            {"claim": n, "a": a, "b": b} for n, a, b in changed_verdicts(comparison.a, comparison.b)
        ],
        "categories": [
            {
                "dataset": change.dataset,
                "category": row.name,
                "a": _measurement(row.a),
                "b": _measurement(row.b),
                "change": _measurement(row.change),
            }
            for change in reply_changes(comparison.a, comparison.b, "baseline")
            if change.is_harmful
            for row in change.categories
        ],
        "flips": [_flip(flip, replies=replies) for flip in comparison.flips],
        "features": [_feature_set(change) for change in comparison.features],
        "why_no_features": comparison.why_no_features,
        "settings": [{"key": key, "a": a, "b": b} for key, a, b in comparison.settings],
        "versions": [{"key": key, "a": a, "b": b} for key, a, b in comparison.versions],
    }
