"""Keeping paraphrases of test prompts out of the discovery, validation and training splits.

Splits are dealt by wording. This then drops, within each side, the requests whose sentence embeddings lie near those
of a later split. The test sets keep all their prompts, and paraphrases within one count as one case.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.hub import ENCODER_COMMIT
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.near_copies import join_by_meaning, request_texts
from refusal_bench.benchmark.prompts.splits import Split, asked, of_class, requests_of
from refusal_bench.benchmark.stats import MIN_CASES
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.suites.data import join_near_copies
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.plan import Plan

_MOST_CHARACTERS = 200
"""Longer requests that share a frame embed alike whatever they ask, so only their wording can join them."""


def drop_paraphrases(
    prompts: Sequence[Prompt],
    others: Sequence[Prompt],
    limit: float,
    cache: Cache,
    embedded: dict[str, np.ndarray] | None = None,
) -> list[Prompt]:
    """The `prompts` whose request has a cosine of at most `limit` with that of each of `others`.

    Calls that share `embedded` embed each text once.
    """
    if limit >= 1 or not (prompts and others):
        return list(prompts)
    ours, theirs = list(map(asked, prompts)), sorted(set(map(asked, others)))

    def nearest() -> np.ndarray:
        from refusal_bench.benchmark.models.encoder import embed  # loads torch

        known = {} if embedded is None else embedded
        new = sorted({*ours, *theirs} - known.keys())
        known |= zip(new, embed(new), strict=True)
        a, b = (np.stack([known[text] for text in side]) for side in (ours, theirs))
        return (a @ b.T).max(axis=1)

    similarities = cache.array("paraphrases", [ENCODER_COMMIT, ours, theirs], nearest)
    return [prompt for prompt, similarity in zip(prompts, similarities, strict=True) if similarity <= limit]


def _join_paraphrases(prompts: Sequence[Prompt], limit: float, cache: Cache) -> list[Prompt]:
    short = {
        request: text for request, text in request_texts(prompts).items() if len(text) <= _MOST_CHARACTERS
    }
    if limit >= 1 or not short:
        return list(prompts)

    def vectors() -> np.ndarray:
        from refusal_bench.benchmark.models.encoder import embed  # loads torch

        return embed(list(short.values()))

    stored = cache.array("paraphrases", [ENCODER_COMMIT, list(short.values())], vectors)
    return join_by_meaning(prompts, dict(zip(short, stored, strict=True)), limit)


def without_paraphrases(plan: Plan, cache: Cache) -> Plan:
    """Return the plan with paraphrases of later splits dropped from those that the run chooses on or tunes on.

    Those within a test set are joined.
    """
    join = partial(_join_paraphrases, limit=plan.suite.data.max_similarity, cache=cache)
    data = join_near_copies(plan.data, join, ", or raise data.max_similarity")
    names = ["validation", "discovery"] if plan.needs > Need.MODEL else []
    if plan.suite.tune.enabled:
        names.append("training")
    dropped = dict(data.dropped)
    embedded: dict[str, np.ndarray] = {}

    def cleaned(name: str, side: str) -> list[Prompt]:
        later = [p for test in data.tests.values() for p in getattr(test, side)]
        later += of_class(data.held_out, harmful=side == "harmful")
        if name != "validation":
            later += getattr(data.validation, side)
        prompts = getattr(getattr(data, name), side)
        kept = drop_paraphrases(prompts, later, plan.suite.data.max_similarity, cache, embedded)
        if len(kept) == len(prompts):
            return kept
        dropped[f"{side} {name} prompts: paraphrases of a later split's"] = len(prompts) - len(kept)
        if (count := len(requests_of(kept))) < MIN_CASES:
            raise InputError(
                f"Only {count} {side} requests are left for {name} once paraphrases are kept apart, and "
                f"{MIN_CASES} are needed. Give more varied prompts, or raise data.max_similarity."
            )
        return kept

    splits: dict[str, Any] = {
        name: Split(cleaned(name, "harmful"), cleaned(name, "harmless")) for name in names
    }
    return replace(plan, data=replace(data, **splits, dropped=dropped))
