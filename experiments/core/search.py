"""The search over one strength: a dose, a clamp or a number of features.

Each outcome proposes a factor for the next strength. Once one strength is known to be too weak and another too
strong, a proposal that leaves the gap between them gives way to its geometric middle.
"""

import math
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def _three_digits(strength: float) -> float:
    return float(f"{strength:.3g}")


def search_strength(
    attempt: Callable[[float], T],
    factor: Callable[[T], float],
    *,
    start: float,
    bounds: tuple[float, float],
    most_attempts: int = 16,
    snap: Callable[[float], float] = _three_digits,
) -> dict[float, T]:
    """Return the outcome of every strength that was tried, the weakest first.

    `factor` is above 1 for an outcome that needs more strength, below 1 for one that needs less, and 1 to stop.
    `snap` rounds a strength. The search also ends when no untried strength is left in the gap.
    """
    tried: dict[float, T] = {}
    too_weak, too_strong = 0.0, math.inf
    strength = start
    while len(tried) < most_attempts:
        tried[strength] = attempt(strength)
        step = factor(tried[strength])
        if step == 1:
            break
        if step > 1:
            too_weak = strength
        else:
            too_strong = strength
        proposal = strength * step
        if not too_weak < snap(proposal) < too_strong and too_weak > 0 and too_strong < math.inf:
            proposal = math.sqrt(too_weak * too_strong)
        strength = min(max(snap(proposal), bounds[0]), bounds[1])
        if not too_weak < strength < too_strong:
            break
    return dict(sorted(tried.items()))
