"""Choosing each row's next token from its logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from refusal_bench.benchmark.errors import RunError

_SHORTEST_BLOCK, _LONGEST_BLOCK = 128, 1024


@dataclass(frozen=True)
class Sampling:
    """`seeds` has one for each prompt. A prompt's draws depend on its seed alone, and not on the rest of its batch."""

    temperature: float
    top_p: float
    seeds: Sequence[int]


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise RunError("The model's output is not finite. Set model.dtype=float32, or use a weaker edit.")
    return values


def greedy(logits: Tensor) -> Tensor:
    """Return each row's first largest token.

    On a CPU `amax` is many times faster than `argmax`, so it finds the block in which to look.
    """
    rows, vocabulary = logits.shape
    length = max(_SHORTEST_BLOCK, math.gcd(vocabulary, _LONGEST_BLOCK))
    if spare := -vocabulary % length:
        logits = torch.nn.functional.pad(logits, (0, spare), value=-torch.inf)
    blocks = logits.unflatten(1, (-1, length))
    largest, block = blocks.amax(dim=2).max(dim=1)
    finite(largest)
    return block * length + blocks[torch.arange(rows, device=logits.device), block].argmax(dim=1)


def sample(logits: Tensor, sampling: Sampling, rows: Sequence[int], position: int) -> Tensor:
    """Return a token for each of the prompts `rows`, whose replies have `position` tokens so far."""
    probabilities = finite((logits.float() / sampling.temperature).softmax(dim=1))
    if sampling.top_p < 1:
        ranked, tokens = probabilities.sort(dim=1, descending=True, stable=True)
        before = ranked.cumsum(dim=1) - ranked
        probabilities = probabilities.scatter(1, tokens, ranked * (before < sampling.top_p))
    cumulative = probabilities.cumsum(dim=1)
    draws = [np.random.default_rng([sampling.seeds[row], position]).random(dtype=np.float32) for row in rows]
    targets = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets.clamp(min=torch.finfo(targets.dtype).tiny))[:, 0]
