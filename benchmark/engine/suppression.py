"""How far a set of features falls between two runs of the model: the measure behind every `*_suppression`."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.stats import Estimate

Activations = Sequence[tuple[np.ndarray, np.ndarray]]
"""For each prompt, `[tokens, features]` and the `Role` of each token."""


def at_role(activations: Activations, role: Role, reduce: Literal["mean", "max"] = "mean") -> np.ndarray:
    """Each feature's mean or largest activation over the tokens of `role`, `[prompts, features]`.

    A prompt with no such token has zeros.
    """
    reduced = np.zeros((len(activations), activations[0][0].shape[1] if activations else 0))
    for row, (values, roles) in enumerate(activations):
        if len(chosen := values[roles == role]):
            reduced[row] = chosen.max(axis=0) if reduce == "max" else chosen.mean(axis=0, dtype=float)
    return reduced


def pooled_fall(before: ArrayLike, after: ArrayLike, requests: ArrayLike | None = None) -> Estimate:
    """`1 − Σafter / Σbefore`, of each prompt's summed activations. A rise is negative."""
    start, end = np.asarray(before, dtype=float), np.asarray(after, dtype=float)
    fall = stats.relative_fall(start, end, requests)
    if fall.n >= stats.MIN_CASES and not start.any():
        return stats.not_estimable("the features never fire on these prompts", fall.n)
    return fall


def further_fall(before: ArrayLike, lower: ArrayLike, other: ArrayLike, requests: ArrayLike) -> Estimate:
    """The pooled fall from `before` to `lower`, less that to `other`."""
    starts, ends = np.split(stats.by_request(requests, before, before, lower, other), 2)
    return stats.sum_of_falls(starts - ends, starts, (1, -1))
