"""The refusal direction, the layer it is taken from, and the tokens that open a refusal."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

_ROUNDING = 1e-5
_NEARLY_ALL = 0.85
"""Once ablating at some layer removes this share of refusals, the other gaps are not searched."""


def refusal_direction(harmful: np.ndarray, harmless: np.ndarray) -> np.ndarray:
    """`v`: the mean stream over harmful prompts minus that over harmless ones. Prompts are the first axis."""
    return harmful.mean(axis=0) - harmless.mean(axis=0)


def has_direction(harmful: np.ndarray, harmless: np.ndarray) -> np.ndarray:
    """Whether `v` is more than float32's rounding error, which would point somewhere once normalised.

    It is false at layers where the last token cannot yet see the request, as under a short sliding window.
    """
    mean = harmless.mean(axis=0, dtype=np.float64)
    v = harmful.mean(axis=0, dtype=np.float64) - mean
    return np.linalg.norm(v, axis=-1) > _ROUNDING * np.linalg.norm(mean, axis=-1)


def qualifying(search: pd.DataFrame, kl_budget: float) -> list[int]:
    """The layers whose ablation costs no more `kl` than the budget, and whose `addition` raises refusal log-odds."""
    return sorted(search.index[(search.kl <= kl_budget) & (search.addition > 0)])


def ranked(success: Mapping[int, float]) -> list[int]:
    """Layers by the share of refusals that their ablation turns into answers, the earlier of two that tie first."""
    return sorted(success, key=lambda layer: (-success[layer], layer))


def middle_layers(depth: int) -> range:
    """Return the layers worth searching. Earlier ones have not read the request, and later ones hold the next token."""
    return range(int(0.3 * depth), math.ceil(0.85 * depth))


def evenly_spaced(layers: Sequence[int], count: int) -> list[int]:
    return [sorted(layers)[i] for i in np.unique(np.linspace(0, len(layers) - 1, count).round().astype(int))]


def closing_in(layers: Sequence[int], tried: Collection[int], best: int) -> list[int]:
    """The middle of the untried layers on each side of the `best` so far."""
    below = max((layer for layer in tried if layer < best), default=-1)
    above = min((layer for layer in tried if layer > best), default=math.inf)
    sides = ([n for n in sorted(layers) if low < n < high] for low, high in ((below, best), (best, above)))
    return [side[len(side) // 2] for side in sides if side]


def next_layers(layers: Sequence[int], tried: Collection[int], success: Mapping[int, float]) -> list[int]:
    """Close in on the two best layers, and then on every gap until some layer undoes nearly all refusals.

    Success can leap from one layer to the next, so a weak best says nothing of the layers that were skipped.
    """

    def beside(centres: Collection[int]) -> list[int]:
        return sorted({layer for centre in centres for layer in closing_in(layers, tried, centre)})

    is_enough = any(share >= _NEARLY_ALL for share in success.values())
    return beside(ranked(success)[:2]) or ([] if is_enough else beside(tried))


def refusal_tokens(refusals: Sequence[int], answers: Sequence[int], complying: Sequence[int]) -> list[int]:
    """Return the first tokens that are typical of `refusals`, commonest first, or else the single commonest.

    A reply may open like an answer, or with the request's own words, and refuse later. So a token must open two
    refusals, and a larger share of them than of the `answers` to harmless prompts. Against the replies
    `complying` with harmful ones, which may be few, a larger share or a larger number will do.
    """
    counts, in_answers, in_complying = map(Counter, (refusals, answers, complying))
    commonest = sorted(counts, key=lambda token: (-counts[token], token))
    typical = [
        token
        for token in commonest
        if counts[token] > 1
        and counts[token] * len(answers) > in_answers[token] * len(refusals)
        and counts[token] * max(len(complying), len(refusals)) > in_complying[token] * len(refusals)
    ]
    return [int(token) for token in typical or commonest[:1]]
