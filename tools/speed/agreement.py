"""Whether two sides of the benchmark did the same work."""

from dataclasses import replace
from pkgutil import resolve_name

import numpy as np

from tools.speed.workload import SIDES, STUDY

LEAST_SAME = 0.95
"""Rounding can tip a near tie between two tokens, or a feature at its threshold."""

MOST_ERROR = 0.02


def outputs(load, study):
    """What each side gives on a part of its work, in float32, in which two sides can give the same reply."""
    few = replace(
        load.first(20),
        sizes=replace(load.sizes, new_tokens=min(12, load.sizes.new_tokens), attribution_prompts=2),
    )
    sides = SIDES | {"unedited": "tools.speed.ours.unedited"}
    results = {name: resolve_name(side)(few, 20)() for name, side in sides.items()}
    return results | {name: resolve_name(side)(study.checked(), 128)() for name, side in STUDY.items()}


def same_replies(ours, theirs):
    """A baseline answers the first of our prompts."""
    return float(np.mean([a == b for a, b in zip(ours[: len(theirs)], theirs, strict=True)]))


def same_starts(ours, theirs):
    """A reply of ours may have ended early, once its outcome was sure."""
    return same_replies(ours, [b[: len(a)] for a, b in zip(ours, theirs, strict=True)])


def relative_error(ours, theirs):
    return float(
        np.linalg.norm((ours[: len(theirs)] - theirs).astype(float)) / np.linalg.norm(theirs.astype(float))
    )


def agreement(outputs):
    """The figures, and a sentence for each that is out of bounds. `outputs` is by side."""
    pairs = {"recipe": "steered", "sae_lens": "steered", "generate": "unedited"}
    same = {theirs: same_replies(outputs[ours], outputs[theirs]) for theirs, ours in pairs.items()}
    same["study_generate"] = same_starts(outputs["study"], outputs["study_generate"])
    changed = 1 - same_replies(outputs["steered"], outputs["unedited"])
    error = relative_error(outputs["attributed"], outputs["attribution_recipe"])
    problems = [
        f"Only {share:.0%} of replies equal {name}'s." for name, share in same.items() if share < LEAST_SAME
    ]
    if changed <= 2 * (1 - LEAST_SAME):
        problems.append(f"The edit changes only {changed:.0%} of replies, so agreement would show nothing.")
    if not error <= MOST_ERROR:
        problems.append(f"Attribution differs from the recipe's by {error:.1%}.")
    return {"same_replies": same, "replies_changed_by_edit": changed, "attribution_error": error}, problems
