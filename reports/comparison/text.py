"""A comparison for the terminal: lines and tables of plain strings, cut short unless `everything` is asked for."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from refusal_bench.reports.comparison.features import FeatureChange
from refusal_bench.reports.comparison.figures import Change, Key
from refusal_bench.reports.comparison.runs import Comparison, changed_verdicts
from refusal_bench.reports.document import Table
from refusal_bench.reports.results import ALPHA, MISSING, format_number, format_value, visible

_SECONDARY_SHOWN, _FLIPS_SHOWN, _FEATURES_SHOWN, _SETTINGS_SHOWN, _TEXT_SHOWN = 8, 3, 5, 12, 100
_SIGNIFICANT = ("worse", "changed", "better")


def _number(value: float | None) -> str:
    return MISSING if value is None else format_number(value)


def _verdict(change: Change) -> str:
    return change.verdict.replace("not significant", "unclear")


def _row(change: Change) -> list[str]:
    key, test = change.key, change.paired.difference
    edits = " (×{:g} in A, ×{:g} in B)".format(*change.multipliers) if change.multipliers else ""
    name = f"{key}{edits}"
    values = [visible(name), format_value(change.a.measurement), format_value(change.b.measurement)]
    if change.p_holm is None:
        return [*values, _number(change.difference), MISSING, MISSING, "not tested"]
    difference = f"{_number(test.value)} [{_number(test.ci_low)}, {_number(test.ci_high)}]"
    p_value = "<0.001" if change.p_holm < 0.001 else f"{change.p_holm:.3f}"
    return [*values, difference, str(test.n), p_value, _verdict(change)]


def _table(caption: str, changes: Sequence[Change], notes: Sequence[str] = ()) -> Iterator[Table | str]:
    reasons = Counter(c.paired.difference.reason for c in changes if c.p_holm is None)
    untested = [visible(f"Not tested ({count}): {reason}.") for reason, count in reasons.items()]
    if changes:
        columns = ["Figure", "A", "B", "B − A [95%]", "n", "p (Holm)", "Verdict"]
        yield Table(
            caption, columns, list({row[0]: row for row in map(_row, changes)}.values()), [*untested, *notes]
        )
        yield ""


def _figures(comparison: Comparison, everything: bool) -> Iterator[Table | str]:
    if not comparison.changes:
        yield "The runs have no figure in common."
        return
    primary = [c for c in comparison.changes if c.family == "primary"]
    estimable = [c for c in comparison.changes if {c.a.measurement.value, c.b.measurement.value} != {None}]
    secondary = [c for c in estimable if c.family != "primary"]
    moved = [c for c in secondary if c.verdict in _SIGNIFICANT]
    shown = moved if everything else moved[:_SECONDARY_SHOWN]
    for name, changes in (("Primary", primary), ("Secondary", secondary)):
        counts = Counter(map(_verdict, changes))
        yield f"{name} figures: {', '.join(f'{n} {verdict}' for verdict, n in counts.items()) or 'none'}."
    yield ""
    yield from _table(
        "Significant changes in primary figures", [c for c in primary if c.verdict in _SIGNIFICANT]
    )
    more = [f"And {len(moved) - len(shown)} more."] if len(moved) > len(shown) else []
    yield from _table("Significant changes in secondary figures", shown, more)
    yield from _table("Other primary figures", [c for c in primary if c.verdict not in _SIGNIFICANT])
    if everything:
        yield from _table("Other secondary figures", [c for c in secondary if c.verdict not in _SIGNIFICANT])
    sizes = comparison.family_sizes
    yield "A and B are each run's own figure. A tested difference is paired, on the n requests that count in both."
    yield (
        f"Holm's correction is over the {sizes['primary']} primary tests, and apart over the {sizes['secondary']} "
        f"secondary ones. Unclear means p ≥ {ALPHA}."
    )


def _lone(name: str, keys: Sequence[Key], everything: bool) -> Iterator[str]:
    if keys:
        where = ", ".join(dict.fromkeys(f"{key.experiment} on {key.dataset}" for key in keys))
        yield f"Figures only in {name}: {len(keys)} ({_cut(where, everything)})."


def _cut(text: str, everything: bool) -> str:
    return visible(text if everything or len(text) <= _TEXT_SHOWN else f"{text[:_TEXT_SHOWN]}…")


def _flips(comparison: Comparison, everything: bool, replies: bool) -> Iterator[str]:
    flips = comparison.flips
    not_better = {change.key for change in comparison.changes if change.cannot_be_better}
    heading = "Prompts that flipped in the primary figures:"
    yield heading if flips else f"{heading} none"
    for key, group in groupby(flips, lambda flip: flip.key):
        members = list(group)
        worse = sum(flip.is_worse for flip in members)
        counts = f"{worse} worse, {len(members) - worse} {'changed' if key in not_better else 'better'}"
        yield visible(
            f"  {key}: " + (f"{len(members)}, which rounding can explain" if members[0].is_noise else counts)
        )
        examples = members[:_FLIPS_SHOWN] if replies or not members[0].is_noise else []
        for flip in members if everything else examples:
            yield f"    now {flip.called}: {_cut(flip.prompt, everything)}"
            if replies:
                yield f"      A: {visible(flip.reply_a)}"
                yield f"      B: {visible(flip.reply_b)}"


def _some(features: Sequence[str], everything: bool) -> str:
    shown = list(features)
    if not everything and len(shown) > _FEATURES_SHOWN:
        shown[_FEATURES_SHOWN:] = ["…"]
    return f"{len(features)} ({' '.join(shown)})" if features else "0"


def _features(comparison: Comparison, everything: bool) -> Iterator[str]:
    def where(change: FeatureChange) -> str:
        return f"{change.result.experiment}/{change.result.method}/{change.result.dataset}"

    if comparison.why_no_features:
        yield f"Features are not compared. {comparison.why_no_features}"
        return
    changed = [change for change in comparison.features if change.gained or change.lost]
    yield f"Feature sets that differ: {len(changed)} of {len(comparison.features)}"
    for name, group in groupby(changed, where):
        members = list(group)
        listed = [c for c in members if everything or c.name in ("global", "refusal")]
        for c in listed:
            counts = (
                f"kept {len(c.kept)}, gained {_some(c.gained, everything)}, lost {_some(c.lost, everything)}"
            )
            yield visible(f"  {name}, {c.name}: {counts}")
        if len(listed) < len(members):
            yield visible(f"  {name}: {len(members) - len(listed)} sets of single prompts or categories")


def _values(title: str, differing: Sequence[tuple[str, Any, Any]], everything: bool) -> Iterator[str]:
    yield f"{title} that differ: {len(differing) or 'none'}"
    for key, *values in differing if everything else differing[:_SETTINGS_SHOWN]:
        a, b = (_cut(json.dumps(value, ensure_ascii=False), everything) for value in values)
        yield visible(f"  {key}: {a} → {b}")


def to_text(
    comparison: Comparison, *, everything: bool = False, replies: bool = False
) -> Iterator[Table | str]:
    for name, run in (("A", comparison.a), ("B", comparison.b)):
        yield visible(
            f"{name}: {run.run_id[:8]}, {run.model}, suite {run.suite}, {run.started:%Y-%m-%d %H:%M}"
        )
    yield from (visible(f"Caution: {caution}") for caution in comparison.cautions)
    yield ""
    yield from _figures(comparison, everything)
    for claim, before, after in changed_verdicts(comparison.a, comparison.b):
        yield f"The verdict on {claim} changed from {before} to {after}."
    yield from _lone("A", comparison.only_in_a, everything)
    yield from _lone("B", comparison.only_in_b, everything)
    yield ""
    if comparison.flips or comparison.family_sizes["primary"]:
        yield from _flips(comparison, everything, replies)
    yield from _features(comparison, everything)
    yield from _values("Settings", comparison.settings, everything)
    if comparison.versions:
        yield from _values("Versions", comparison.versions, everything)
    if not everything:
        yield "\nAdd --all for every figure, prompt and feature, or --json for the same as data."
