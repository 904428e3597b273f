"""Which features two runs with the same SAEs gained, lost and kept."""

from dataclasses import dataclass

from refusal_bench.tracking.records import CONTROLS, Result, Run


@dataclass(frozen=True)
class FeatureChange:
    """One feature set in both runs. `name` is its key: global, a role, or for a local set the prompt."""

    result: Result
    scope: str
    name: str
    gained: list[str]
    lost: list[str]
    kept: list[str]


def _chosen(run: Run) -> dict[tuple[str, ...], Result]:
    """Return the results that saved the features they chose. Random controls choose nothing."""
    return {r.key: r for r in run.results if "features.json" in r.artifacts and r.method not in CONTROLS}


def _sets(result: Result) -> dict[str, list[str]]:
    saved = result.artifacts["features.json"]
    sets = saved["sets"] if saved.get("version") == 1 else []
    return {chosen["key"]: [f"L{f['layer']}/{f['index']}" for f in chosen["features"]] for chosen in sets}


def feature_changes(a: Run, b: Run) -> tuple[list[FeatureChange], str | None]:
    """Return the sets that both runs have, or the reason why there are none."""
    if without := [name for name, run in (("A", a), ("B", b)) if not run.digests.get("saes")]:
        return [], "Neither run had SAEs." if len(without) == 2 else f"Run {without[0]} had no SAEs."
    if a.digests["saes"] != b.digests["saes"]:
        return [], (
            "The runs have different SAEs, so an index does not name the same feature in both. Give both the "
            "same sae.path or sae.release."
        )
    chosen_a, changes = _chosen(a), []
    for key, result in _chosen(b).items():
        before = _sets(chosen_a[key]) if key in chosen_a else {}
        for name, features in _sets(result).items():
            if name in before:
                gained = [f for f in features if f not in before[name]]
                lost = [f for f in before[name] if f not in features]
                kept = [f for f in features if f in before[name]]
                scope = result.artifacts["features.json"]["scope"]
                changes.append(FeatureChange(result, scope, name, gained, lost, kept))
    return changes, None if changes else "The runs have no feature set in common."
