"""The part of an experiment that a suite can be checked against, before anything runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveInt, field_validator

from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.settings import OneOrMore, Section, one_of
from refusal_bench.reports.view import View, views


class Need(IntEnum):
    """How much must be found before an experiment can run. Each includes those before it."""

    MODEL = 0
    DIRECTION = 1
    FEATURES = 2


class Sizes(NamedTuple):
    """The counts from which an experiment estimates its work. A split's size is its number of harmful prompts.

    `choosing` counts the validation prompts that choices are made on. `test` is the size of the first test set, and
    `test_sets` is the size of all test sets as a multiple of that.
    """

    discovery: int
    validation: int
    choosing: int
    test: int
    test_sets: float
    multipliers: int
    saes: int
    by_test_set: Mapping[str, int]
    harmless_test: int
    draws: int = 1


class Work(NamedTuple):
    """A number of `calls` of the model, each on a number of `prompts`, which it either `answers` or only reads.

    `short` answers end at `max_new_tokens`, and others at the length of test replies.
    """

    calls: float
    prompts: float
    answers: bool = True
    short: bool = False


@dataclass(frozen=True)
class Names:
    """The methods and variants of an experiment's results, and those that a gate means by default.

    Where none is listed, a gate may name any, and by default means each.
    """

    methods: tuple[str, ...] = ()
    usual_methods: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()
    usual_variant: str | None = None
    selects: bool = False
    """Whether every installed selection method is one of its methods too."""


@dataclass(frozen=True, kw_only=True)
class Declaration(View):
    settings: type[Section] = Section
    """Its section of a suite. Each setting has a default."""
    held_out: Callable[[Any], Sequence[Prompt]] = lambda _: ()
    """Given its settings, any further prompts that it tests on. Those requests are kept out of tuning, SAE
    training, discovery and validation."""
    check: Callable[[Any, Any], None] = lambda *_: None
    """Given its settings and the suite's `data`, raises an `InputError` if they cannot work."""
    needs: Callable[[Any], Need] = lambda _: Need.FEATURES
    """Given its settings. A run that needs less trains no SAEs."""
    work: Callable[[Any, Sizes], Sequence[Work]] = lambda _, sizes: [Work(sizes.test_sets, sizes.test)]
    """Given its settings, roughly what it asks of the model, for the estimate of a run's time."""
    names: Names = field(default_factory=Names)


STUDY_OF_CLAIM = {
    "few_features": "steering",
    "selection": "steering",
    "low_cost": "cost",
    "harm_drives_refusal": "circuit",
    "jailbreak_suppression": "jailbreak",
    "sparse_probes": "probes",
}


class ClaimSettings(Section):
    """The `claims` section of a suite."""

    only: OneOrMore[Annotated[str, one_of(lambda: STUDY_OF_CLAIM)]] = Field(
        list(STUDY_OF_CLAIM), description="The claims to test, of those that the run's experiments state."
    )
    looks: OneOrMore[PositiveInt] = Field(
        [1],
        min_length=1,
        max_length=5,
        description="The sample size at each look, as a multiple of the first. A claim takes the next if it may help.",
    )
    further_controls: bool = Field(
        False,
        description="Also test few_features with a random dictionary, and harm_drives_refusal by the paper's design.",
    )

    @field_validator("looks")
    @classmethod
    def _rising(cls, looks: list[int]) -> list[int]:
        if looks[0] != 1 or looks != sorted(looks):
            raise ValueError("they must start at 1 and rise, as in [1, 2, 4]")
        return looks


def declared() -> dict[str, Declaration]:
    """Every installed experiment by name, in the order in which a run takes them."""
    return {view.name: view for view in views().values() if isinstance(view, Declaration)}
