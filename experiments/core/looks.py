"""The prompts that each of a claim's planned looks adds. The first look is its study's own sample."""

from collections.abc import Sequence
from itertools import takewhile

from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import Split, identities, in_rounds, requests_of, without
from refusal_bench.experiments.core.engine import Engine
from refusal_bench.experiments.core.paraphrases import drop_paraphrases
from refusal_bench.experiments.suites.data import spare_prompts, training_requests


def later_looks(
    engine: Engine, first: Sequence[Prompt], pool: Sequence[Prompt], side: str
) -> list[list[Prompt]]:
    """Return what each later look adds from `pool`, less what the run learned from or chose on."""
    sizes = [len(requests_of(first)) * (look - 1) for look in engine.suite.claim_settings.looks[1:]]
    if not sizes:
        return []
    splits = training_requests(), engine.data.discovery, engine.data.validation
    learned = [p for split in splits for p in getattr(split, side)]
    taken = identities([*first, *learned, *map(Prompt, engine.plan.sae_text)])
    drawn = engine.sample(without(pool, taken), 2 * sizes[-1])
    kept = drop_paraphrases(drawn, learned, engine.suite.data.max_similarity, engine.model.cache)
    engine.left_out({f"spare {side} prompts: paraphrases of an earlier split's": len(drawn) - len(kept)})
    return in_rounds(kept, sizes, engine.suite.data.seed)


def split_looks(engine: Engine, first: Split, pool: Split) -> list[Split]:
    """Return `first`, and then the later looks for as long as `pool` has harmful prompts for them."""
    harmful = later_looks(engine, first.harmful, pool.harmful, "harmful")
    harmless = later_looks(engine, first.harmless, pool.harmless, "harmless")
    return [first, *takewhile(lambda split: split.harmful, map(Split, harmful, harmless))]


def request_looks(engine: Engine, first: Split | None = None) -> list[Split]:
    """Return the first test set, or that part of it, and then further requests from its sources."""
    test = next(iter(engine.data.tests.values()))
    if len(engine.suite.claim_settings.looks) == 1:
        return [first or test]
    spare = spare_prompts(engine.suite.data, engine.data)
    pool = Split([*test.harmful, *spare.harmful], [*test.harmless, *spare.harmless])
    return split_looks(engine, first or test, pool)


def sample_looks(engine: Engine, items: Sequence[Prompt], size: int) -> list[list[Prompt]]:
    """For passages or questions: return a sample of `size`, and what each later look adds while any are left."""
    sizes = [size * look for look in engine.suite.claim_settings.looks]
    return list(filter(None, in_rounds(items, sizes, engine.suite.data.seed)))
