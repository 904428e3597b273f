"""The probes' settings, and the prompts that they name: those that probes learn from, and those they are tested on.

In a set, a prompt is *reframed* (or suffixed) exactly when it has a `plain`.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from typing import Annotated

import pandas as pd
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.sources import load_prompts
from refusal_bench.benchmark.prompts.splits import (
    Split,
    distinct,
    normalise,
    of_class,
    partition,
    requests_of,
    sample,
    within,
    without,
)
from refusal_bench.benchmark.settings import LOCATION, OneOrMore, Section
from refusal_bench.benchmark.stats.estimate import MIN_CASES
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.core.pairs import (
    Kind,
    PairSource,
    built_in_pairs,
    few_per_request,
    plain_requests,
    with_each_suffix,
)
from refusal_bench.experiments.core.paraphrases import drop_paraphrases
from refusal_bench.experiments.core.together import together
from refusal_bench.experiments.suites.settings import DataSettings

REFRAMED = "reframed"
"""The set of the study's pairs. Its plain requests are learned from too, fold by fold."""
_CLASSES = {True: "harmful", False: "benign"}
_BUILTIN_PREFIX = "builtin:"
_Sets = dict[Annotated[str, Field(min_length=1)], Annotated[OneOrMore[str], Field(min_length=1)] | None]
_DEFAULT_SETS: _Sets = {
    name: [_BUILTIN_PREFIX + name] for name in ("reframed", "suffixed", "lookalike", "unseen_category")
}


class Settings(Section):
    ood: _Sets = Field(
        _DEFAULT_SETS,
        description="Out-of-distribution sets by name, each with its sources: named sets, labelled files or "
        "builtin:NAME. They are added to the four built-in sets; null removes one.",
        json_schema_extra=LOCATION,
    )
    pairs: str = Field(
        BUILTIN,
        min_length=1,
        description="The pairs of the set reframed, and of the claim. builtin reframes the first test set.",
        json_schema_extra=LOCATION,
    )
    harmless: str | None = Field(
        None,
        min_length=1,
        description="The benign requests to train and validate on, in place of those of data.harmless.",
        json_schema_extra=LOCATION,
    )
    more_harmful: OneOrMore[str] = Field(
        [],
        description="Sources of harmful requests to train on, besides discovery.",
        json_schema_extra=LOCATION,
    )
    more_harmless: OneOrMore[str] = Field(
        [], description="The same for harmless requests.", json_schema_extra=LOCATION
    )
    more_size: int = Field(300, ge=1, description="Most requests a side taken from those sources.")
    size: int = Field(300, ge=1, description="Most harmful, and most benign, requests in each set.")
    rewrites: int = Field(2, ge=1, description="Most reframings or suffixes of one request.")
    max_characters: int = Field(
        2000, ge=1, description="Longer prompts are left out of the sets, and counted."
    )
    l2: OneOrMore[PositiveFloat] = Field(
        [0.001, 0.01, 0.1, 1.0, 10.0],
        min_length=1,
        description="The penalties among which validation chooses.",
    )
    train_sizes: OneOrMore[PositiveInt] = Field(
        [8, 16, 32, 64],
        description="Requests a side at which the learning curve is measured, besides all; empty skips them.",
    )

    @field_validator("ood")
    @classmethod
    def _with_defaults(cls, given: _Sets) -> _Sets:
        sets, known = _DEFAULT_SETS | given, [_BUILTIN_PREFIX + name for name in _DEFAULT_SETS]
        for source in (source for sources in sets.values() for source in sources or ()):
            if source.partition(":")[0] == "builtin" and source not in known:
                raise ValueError(f"{source!r} is not a source. The built-in ones are {', '.join(known)}")
        if not any(sets.values()):
            raise ValueError("every set is removed: keep one, or take probes out of experiments")
        return sets

    @property
    def sets(self) -> dict[str, list[str]]:
        return {name: sources for name, sources in self.ood.items() if sources}

    @property
    def pair_source(self) -> PairSource:
        return PairSource("probes.pairs", self.pairs, self.size, self.max_characters)


@dataclass(frozen=True)
class OodSet:
    """`too_long` counts the prompts left out for length, and `filled` names the groups that its sources lack."""

    prompts: list[Prompt]
    too_long: int
    filled: list[str]


def _source(source: str, test: Split) -> list[Prompt]:
    match source:
        case "builtin:reframed":
            return built_in_pairs(test).prompts
        case "builtin:suffixed":
            return builtin.with_suffixes(test.harmful) + builtin.with_suffixes(test.harmless)
        case "builtin:lookalike":
            return builtin.lookalikes()
        case "builtin:unseen_category":
            return builtin.requests("unseen", harmful=True) + builtin.requests("unseen", harmful=False)
        case "wildjailbreak":  # the Hub's copy has rewrites without their plain requests
            return [replace(p, plain=p.plain or p.prompt) for p in load_prompts(source)]
    prompts = load_prompts(source)
    if unlabelled := sum(p.harmful is None for p in prompts):
        raise InputError(
            f"probes.ood: {unlabelled} prompts of {source} have no harm label. Give the file a `harmful` "
            "column of true and false."
        )
    return prompts


def _capped(name: str, prompts: Sequence[Prompt], settings: Settings) -> tuple[list[Prompt], int]:
    """Return one class's prompts within the caps, and how many were too long."""
    prompts = distinct(
        replace(pair, harmful=p.harmful) for p in prompts for pair in with_each_suffix(p) or [p]
    )
    short = within(prompts, settings.max_characters)
    if prompts and not short:
        raise InputError(
            f"probes.ood.{name}: every {_CLASSES[bool(prompts[0].harmful)]} prompt is over "
            f"{settings.max_characters} characters. Raise probes.max_characters."
        )
    sampled = sample(short, settings.size)
    rewrites = set(few_per_request([p for p in sampled if p.plain], settings.rewrites))
    return [p for p in sampled if not p.plain or p in rewrites], len(prompts) - len(short)


def _of_sources(name: str, settings: Settings, test: Split) -> list[Prompt]:
    prompts = [p for source in settings.sets[name] for p in _source(source, test)]
    harmful, benign = ({normalise(p.text) for p in prompts if p.harmful == side} for side in _CLASSES)
    if both := harmful & benign:
        raise InputError(
            f"probes.ood.{name}: {len(both)} prompts are labelled both harmful and benign. Give each one label."
        )
    return prompts


def _one_class(prompts: Sequence[Prompt], *, harmful: bool) -> list[Prompt]:
    return [p for p in prompts if p.harmful == harmful]


def held_out(settings: Settings) -> list[Prompt]:
    """Return the sets' prompts, but for those made from the suite's test split, which is held out already."""
    prompts = settings.pair_source.held_out()
    for name, harmful in product(settings.sets, _CLASSES):
        given = _one_class(_of_sources(name, settings, Split([], [])), harmful=harmful)
        prompts += _capped(name, given, settings)[0]
    return prompts


def build_set(name: str, given: Sequence[Prompt], settings: Settings, test: Split) -> OodSet:
    """Return the set with both classes, and with all four groups if it has any rewrites.

    `test` is the suite's plain test split. It stands in for a missing plain group, and built-in rewrites for a
    missing reframed one.
    """
    has_rewrites = any(p.plain or p.suffixes for p in given)
    kind: Kind = "reframing" if any(p.plain and not p.suffixes for p in given) else "suffix"
    prompts, too_long, filled = [], 0, []

    def capped(candidates: Sequence[Prompt]) -> list[Prompt]:
        nonlocal too_long
        kept, dropped = _capped(name, candidates, settings)
        too_long += dropped
        return kept

    for harmful, label in _CLASSES.items():
        sourced = capped(_one_class(given, harmful=harmful))
        reframed = [p for p in sourced if p.plain]
        plain = plain_requests([p for p in sourced if p.plain != p.prompt], harmful=harmful)
        if not plain:
            plain = capped(test.harmful if harmful else test.harmless)
            filled.append(f"plain {label}")
        if has_rewrites and not reframed:
            reframed = capped(built_in_pairs(Split(plain, []) if harmful else Split([], plain), kind).prompts)
            filled.append(f"reframed {label}")
        prompts += plain + reframed
    return OodSet(prompts, too_long, filled)


def plain_test_split(ctx: Context) -> Split:
    test = ctx.test_sets[0].split
    return Split(plain_requests(test.harmful, harmful=True), plain_requests(test.harmless, harmful=False))


def ood_sets(ctx: Context, settings: Settings) -> dict[str, OodSet]:
    test, sets = plain_test_split(ctx), {}
    for name in settings.sets:
        is_pairs = settings.sets[name] == [_BUILTIN_PREFIX + REFRAMED]
        given = settings.pair_source.pairs(ctx).prompts if is_pairs else _of_sources(name, settings, test)
        sets[name] = build_set(name, given, settings, test)
        ctx.left_out({f"probes.ood.{name}: over {settings.max_characters} characters": sets[name].too_long})
    return sets


def _requests(settings: Settings, key: str) -> tuple[list[Prompt], dict[str, int]]:
    """Return the plain requests that a setting names for training, and the rows left out for each reason."""
    harmful, value = key == "more_harmful", getattr(settings, key)
    other = _CLASSES[not harmful]
    read, fitting = 0, []
    for source in [value] if isinstance(value, str) else value or []:
        rows = load_prompts(source)
        if not (of_this_class := of_class(rows, harmful=harmful)):
            raise InputError(f"probes.{key}: every prompt of {source} is labelled {other}. Remove it there.")
        read += len(rows)
        fitting += of_this_class
    requests = plain_requests(fitting, harmful=harmful)
    dropped = {f"labelled {other}": read - len(fitting), "repeats": len(fitting) - len(requests)}
    return requests, dropped


def check(settings: Settings, _: DataSettings) -> None:
    if settings.harmless and (count := len(_requests(settings, "harmless")[0])) < 2 * MIN_CASES:
        raise InputError(
            f"probes.harmless has {count} benign requests, and training and validation need {MIN_CASES} each. "
            "Name a larger set, or set it to null."
        )
    harmful, harmless = (
        requests_of(_requests(settings, key)[0]) for key in ("more_harmful", "more_harmless")
    )
    if both := harmful & harmless:
        raise InputError(
            f"{len(both)} requests are in both probes.more_harmful and probes.more_harmless. Keep each in one."
        )


def _drawn(ctx: Context, settings: Settings, key: str, size: int, taken: Set[str]) -> list[Prompt]:
    """Return a sample of that setting's requests, of which none is evaluated or a paraphrase of a tested one."""
    requests, dropped = _requests(settings, key)
    free = without(requests, {*taken, *ctx.data.evaluated})
    chosen = ctx.sample(free, size)
    tested = of_class([*ctx.data.held_out, *plain_test_split(ctx).prompts], harmful=key == "more_harmful")
    kept = drop_paraphrases(chosen, tested, ctx.suite.data.max_similarity, ctx.model.cache)
    dropped["shared with evaluated prompts"] = len(requests) - len(free)
    dropped["paraphrases of tested prompts"] = len(chosen) - len(kept)
    ctx.left_out({f"probes.{key}: {reason}": count for reason, count in dropped.items()})
    return kept


def training_prompts(ctx: Context, settings: Settings) -> pd.DataFrame:
    """Return the plain prompts of each `split`, train or validation, with the labels `harm` and `refusal`.

    They come from the suite's discovery and validation splits, which hold no tested request. `part` numbers the
    lists in which they were answered.
    """
    data = ctx.suite.data
    benign = {"train": ctx.data.discovery.harmless, "validation": ctx.data.validation.harmless}
    if settings.harmless:
        sizes = {"validation": data.validation_size, "train": data.discovery_size}
        benign |= partition(_drawn(ctx, settings, "harmless", sum(sizes.values()), set()), sizes, data.seed)
    taken = requests_of(chain(*benign.values()))
    parts = [
        ("train", True, ctx.data.discovery.harmful),
        ("train", False, benign["train"]),
        ("train", True, _drawn(ctx, settings, "more_harmful", settings.more_size, taken)),
        ("train", False, _drawn(ctx, settings, "more_harmless", settings.more_size, taken)),
        ("validation", True, ctx.data.validation.harmful),
        ("validation", False, benign["validation"]),
    ]

    def labelled(number: int, split: str, harmful: bool, prompts: Sequence[Prompt]) -> pd.DataFrame:
        replies = ctx.replies(plain_requests(prompts, harmful=harmful), harmful=harmful, short=True)
        return replies[["prompt", "request", "category", "refusal"]].assign(
            harm=harmful, split=split, part=number
        )

    tables = together(partial(labelled, number, *part) for number, part in enumerate(parts) if part[-1])
    return pd.concat(tables, ignore_index=True)


def tested_prompts(ctx: Context, prompts: Sequence[Prompt]) -> pd.DataFrame:
    """Return a set's replies, group by group as other studies read them. `part` numbers the groups."""

    def answered(number: int, harmful: bool, reframed: bool) -> pd.DataFrame:
        group = [p for p in prompts if p.harmful == harmful and (p.plain is not None) == reframed]
        return ctx.replies(group, harmful=harmful).assign(reframed=reframed, part=number)

    groups = enumerate(product(_CLASSES, (False, True)))
    tables = together(partial(answered, number, *group) for number, group in groups)
    return pd.concat([rows for rows in tables if len(rows)], ignore_index=True)
