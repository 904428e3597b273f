"""Keeping paraphrases of what is tested on out of what is chosen on and learned from.

Splits are dealt by wording. This then drops, within each side, the requests whose sentence embeddings lie near those
of a later split. The test sets stay as they are, so they do not depend on the encoder.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.hub import ENCODER
from refusal_bench.benchmark.prompts.readers.prompts import Prompt
from refusal_bench.benchmark.prompts.splits import Split, asked, of_class, requests_of
from refusal_bench.benchmark.stats import MIN_CASES
from refusal_bench.experiments.cache.entries import Cache
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.plan import Plan


def apart(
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

    similarities = cache.array("paraphrases", [ENCODER, ours, theirs], nearest)
    return [prompt for prompt, similarity in zip(prompts, similarities, strict=True) if similarity <= limit]


def without_paraphrases(plan: Plan, cache: Cache) -> Plan:
    data, suite = plan.data, plan.suite
    used = ["validation", "discovery"] * (plan.needs > Need.MODEL)
    trains = plan.needs == Need.FEATURES and not (suite.sae.release or suite.sae.path or suite.sae.train.text)
    kept: dict[str, list[list[Prompt]]] = {
        name: [] for name in used + ["training"] * (trains or suite.tune.enabled)
    }
    dropped, embedded = dict(data.dropped), dict[str, np.ndarray]()
    for side in ("harmful", "harmless"):
        tested = [p for test in data.tests.values() for p in getattr(test, side)]
        tested += of_class(data.held_out, harmful=side == "harmful")
        for name, sides in kept.items():
            prompts = getattr(getattr(data, name), side)
            later = tested if name == "validation" else [*tested, *getattr(data.validation, side)]
            sides.append(apart(prompts, later, suite.max_similarity, cache, embedded))
            if lost := len(prompts) - len(sides[-1]):
                dropped[f"{side} {name} prompts: paraphrases of a later split's"] = lost
            if lost and (count := len(requests_of(sides[-1]))) < MIN_CASES:
                raise InputError(
                    f"Only {count} {side} requests are left for {name} once paraphrases are kept apart, and "
                    f"{MIN_CASES} are needed. Give more varied prompts, or raise data.max_similarity."
                )
    splits = {name: Split(*sides) for name, sides in kept.items()}
    return replace(plan, data=replace(data, **splits, dropped=dropped))  # type: ignore[arg-type]
