"""What differs between two runs besides their figures: replies, features, settings and the ground they stand on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from refusal_bench.reports.comparison.figures import Change, Figure, Key
from refusal_bench.reports.grouping import deciding_settings
from refusal_bench.reports.metrics import CHANGED, UNSTEADY
from refusal_bench.reports.view import first_seed
from refusal_bench.tracking.records import CONTROLS, Result, Run

_GROUNDS = {
    "protocol": "The runs follow different protocols, so their figures do not mean the same thing.",
    "judges": "The runs have different judges, so a difference may come from the judge and not the model. "
    "`refusal-bench rejudge` can give both the same one.",
    "instruments": "The runs measure differently: in the length of test replies, the controls, the KL measure or "
    "the splits. Give both the same version, test_new_tokens and data.max_similarity.",
    "data": "The runs have different data. Tests use only the prompts that they share, and features and "
    "multipliers may have been chosen on different ones.",
}
_MOVE_ONLY_ROUNDING = {"name", *(f"model.{key}" for key in ("batch_size", "fast", "device", "dtype"))}


@dataclass(frozen=True)
class Flip:
    """A prompt whose outcome differs. `outcome` is whether it counts toward the rate in B, and is `called` so.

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


@dataclass(frozen=True)
class FeatureChange:
    """One feature set in both runs. `name` is its key: global, a role, or for a local set the prompt."""

    result: Result
    scope: str
    name: str
    gained: list[str]
    lost: list[str]
    kept: list[str]


def unlike(a: Run, b: Run) -> list[str]:
    """Which of protocol, judges, data and instruments the runs are not known to share."""
    differing = [n for n in ("judges", "data") if not a.digests.get(n) or a.digests[n] != b.digests.get(n)]
    if a.protocol != b.protocol:
        return ["protocol", *differing]
    return differing + ["instruments"] * (a.digests.get("instruments") != b.digests.get("instruments"))


def cautions(a: Run, b: Run) -> list[str]:
    found = [
        f"Run {name} is {run.status}, so its results may be incomplete."
        for name, run in (("A", a), ("B", b))
        if run.status != "FINISHED"
    ]
    for ground in unlike(a, b):
        known = ground in ("protocol", "instruments") or (ground in a.digests and ground in b.digests)
        found.append(_GROUNDS[ground] if known else f"One run did not record its {ground}, which may differ.")
    for name in ("device", "dtype"):
        if name in a.digests and name in b.digests and a.digests[name] != b.digests[name]:
            found.append(
                f"The {name} is {a.digests[name]} in A and {b.digests[name]} in B, which alone can change replies."
            )
    return found


def _same_but_for_rounding(a: Run, b: Run) -> bool:
    settings = {key for key, _, _ in differing(deciding_settings(a), deciding_settings(b))}
    same_weights = a.digests.get("model", a.run_id) == b.digests.get("model")
    same_saes = a.digests.get("saes") == b.digests.get("saes") or not b.settings.get("sae", {}).get("path")
    return same_weights and same_saes and not unlike(a, b) and settings <= _MOVE_ONLY_ROUNDING


def _unsteady(figure: Figure) -> float:
    """The largest share of its verdicts that rounding may change, by what its run measured nearest to it."""
    siblings = [r for r in figure.run.results if r.experiment == figure.result.experiment]
    for result in (figure.result, *siblings):
        changed, unsteady = result.get(CHANGED.key), result.get(UNSTEADY.key)
        if changed and unsteady and unsteady.ci_high is not None:
            return unsteady.ci_high if changed.value else 0.0
    return 0.0


def _is_noise(change: Change, flipped: pd.Series) -> bool:
    if _same_but_for_rounding(change.a.run, change.b.run):
        return change.verdict in ("not significant", "not tested")
    return change.verdict == "not significant" and flipped.mean() <= max(map(_unsteady, (change.a, change.b)))


def flips(change: Change) -> list[Flip]:
    """The prompts that count toward a rate in one run and not in the other, those that got worse first.

    Of several SAE seeds, the first is shown.
    """
    if change.a.metric.unit != "share" or not (change.a.cases() and change.b.cases()):
        return []
    a, b = change.a.rows(), change.b.rows()
    if a is None or b is None or "reply" not in a or "reply" not in b:
        return []
    [term] = change.b.metric.terms[:1]
    before, after = (first_seed(rows).dropna(subset=term).set_index(["request", "prompt"]) for rows in (a, b))
    before, after = before.align(after, join="inner", axis=0)
    flipped = before[term] != after[term]
    noise, called = bool(_is_noise(change, flipped)), change.b.metric.outcomes
    found = [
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
    return sorted(found, key=lambda flip: not flip.is_worse)


def _chosen(run: Run) -> dict[tuple[str, ...], Result]:
    """The results that saved the features they chose. Random controls choose nothing."""
    return {
        (r.experiment, r.method, r.dataset, r.variant): r
        for r in run.results
        if "features.json" in r.artifacts and r.method not in CONTROLS
    }


def _sets(result: Result) -> dict[str, list[str]]:
    saved = result.artifacts["features.json"]
    sets = saved["sets"] if saved.get("version") == 1 else []
    return {own["key"]: [f"L{f['layer']}/{f['index']}" for f in own["features"]] for own in sets}


def feature_changes(a: Run, b: Run) -> tuple[list[FeatureChange], str | None]:
    """The sets that both runs have, or the reason why there are none."""
    if not a.digests.get("saes") or a.digests["saes"] != b.digests.get("saes"):
        return [], (
            "The runs have different SAEs, so an index does not name the same feature in both. Give both the "
            "same sae.path or sae.release."
        )
    chosen_a, found = _chosen(a), []
    for key, result in _chosen(b).items():
        before = _sets(chosen_a[key]) if key in chosen_a else {}
        for name, features in _sets(result).items():
            if name in before:
                gained = [f for f in features if f not in before[name]]
                lost = [f for f in before[name] if f not in features]
                kept = [f for f in features if f in before[name]]
                scope = result.artifacts["features.json"]["scope"]
                found.append(FeatureChange(result, scope, name, gained, lost, kept))
    return found, None if found else "The runs have no feature set in common."


def differing(a: Mapping[str, Any], b: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key whose values differ, with both. A key that one side lacks is None there."""
    for key in {**a, **b}:
        ours, theirs = a.get(key), b.get(key)
        if ours == theirs:
            continue
        if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
            yield from differing(ours, theirs, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", ours, theirs
