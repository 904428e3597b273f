"""The base of a suite's sections, and the settings of the safety tune and of SAE training. It imports no torch."""

import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError, PydanticKnownError

T = TypeVar("T")

OneOrMore = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
"""A list, for which a single value may stand."""

LOCATION: dict[str, Any] = {"location": True}
"""A field's `json_schema_extra` if it may name a file: in a suite file, such a name is relative to that file."""

PAST = "past"
"""The validation context of a stored run's settings, which may name plug-ins that are not installed here."""

TUNE_REPLY_TOKENS = 32
"""The length of the model's own harmless replies. The tune trains on the first `answer_tokens` of each."""


def one_of(names: Callable[[], Iterable[str]]) -> BeforeValidator:
    """Like a `Literal`, for names that are known only once the plug-ins have loaded."""

    def check(value: Any, info: ValidationInfo) -> Any:
        if info.context != PAST and value not in (valid := list(names())):
            raise PydanticKnownError("literal_error", {"expected": ", ".join(map(repr, valid))})
        return value

    return BeforeValidator(check)


def _sizes_by_device(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    for name, size in value.items():
        if not re.fullmatch(r"\d+|cpu|mps", str(name)):
            raise ValueError("each key must be a GPU's number, cpu or mps")
        if not re.fullmatch(r"\d+(\.\d+)?[KMG]i?B", str(size)):
            raise ValueError(f"the limit of {name} is not a size such as 20GiB or 500MB")
    return {str(name): size for name, size in value.items()}


MemoryLimits = Annotated[dict[str, str], BeforeValidator(_sizes_by_device)]


def _trainable(rate: float, info: ValidationInfo) -> float:
    if rate >= 1 and info.context != PAST:
        digits, _, power = f"{rate:.0e}".partition("e+")
        meant = f" Did you mean {digits}e-{int(power)}?" * (3 <= int(power) <= 8)
        raise ValueError(f"{rate:g} would wreck the weights at the first step.{meant} It must be under 1")
    return rate


LearningRate = Annotated[float, AfterValidator(_trainable)]


def _takes_text(annotation: Any) -> bool:
    return annotation is str or any(map(_takes_text, get_args(annotation)))


class Section(BaseModel):
    """A part of a suite: immutable, and strict about unknown keys."""

    # Input is hidden, since a key pasted into the wrong field must not come back in the error.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        wanted = cls.model_fields[str(info.field_name)].annotation
        if wanted not in (bool, bool | None) and any(
            isinstance(v, bool) for v in (value if isinstance(value, list) else [value])
        ):
            raise PydanticCustomError(
                "truth_for_text" if _takes_text(wanted) else "truth_for_other",
                "true and false are not values of this setting",
            )
        return value

    @field_validator("*")
    @classmethod
    def _no_repeats(cls, value: Any) -> Any:
        if isinstance(value, list) and (again := [v for i, v in enumerate(value) if v in value[:i]]):
            raise ValueError(f"{again[0]!r} is listed twice")
        return value


class TuneSettings(Section):
    enabled: bool = Field(False, description="Give the model a safety tune before studying it.")
    epochs: int = Field(2, ge=1, description="Passes over the tuning prompts.")
    learning_rate: LearningRate = Field(2e-4, gt=0, description="Peak learning rate.")
    batch_size: int = Field(16, ge=1, description="Examples per step.")
    frozen_share: float = Field(0.4, ge=0, lt=1, description="Share of the lowest layers left unchanged.")
    first_token_weight: float = Field(0.5, ge=0, description="Extra weight on the first reply token's loss.")
    answer_tokens: int = Field(
        12, ge=1, le=TUNE_REPLY_TOKENS, description="Tokens of each harmless reply that are trained on."
    )
    stop_after: int | None = Field(
        None, ge=0, description="Stop after this many steps of the same schedule; 0 leaves the model untuned."
    )

    def steps(self, examples: int) -> int:
        """The length of the whole schedule."""
        return self.epochs * math.ceil(examples / self.batch_size)

    def steps_taken(self, examples: int) -> int:
        whole = self.steps(examples)
        return whole if self.stop_after is None else min(self.stop_after, whole)


_SAE_TOKEN_COST = 0.8
"""Training on one token costs as much as reading this many with a model whose `layers · d_model` is `d_sae`."""

_USUAL_WIDTH = 1024


class SaeRecipe(NamedTuple):
    """`SaeTraining`, with its sizes settled for one model."""

    max_sequences: int
    reply_tokens: int
    d_sae: int
    k: int
    steps: int
    batch_size: int
    learning_rate: float

    def work(self, layers: int, d_model: int) -> float:
        """Return how many tokens through a model of that shape cost about as much as training one SAE."""
        return _SAE_TOKEN_COST * self.steps * self.batch_size * self.d_sae / (layers * d_model)


class SaeTraining(Section):
    text: str | None = Field(
        None,
        description="General text to train on, by name or file; unset means chat.",
        json_schema_extra=LOCATION,
    )
    max_sequences: int | None = Field(
        None,
        ge=1,
        description="Most conversations or passages to train on. Unset: it suits the model's width.",
    )
    reply_tokens: int | None = Field(
        None, ge=1, description="The longest reply in those. Unset: it suits the model's width."
    )
    d_sae: int | None = Field(
        None,
        ge=2,
        description="Features per SAE. Unset: it suits the model's width.",
    )
    k: int | None = Field(
        None, ge=1, description="Features active per token, on average. Unset: it suits the model's width."
    )
    steps: int | None = Field(
        None,
        ge=1,
        description="Optimiser steps per SAE. Unset: it suits the model's width.",
    )
    batch_size: int = Field(256, ge=1, description="Tokens per step.")
    learning_rate: LearningRate | None = Field(
        None, gt=0, description="Peak learning rate. Unset: it suits the model's width."
    )
    seeds: int = Field(
        4,
        ge=1,
        le=32,
        description="Train the SAEs this many times. Each request is tested under one of them.",
    )

    def recipe(self, d_model: int) -> SaeRecipe:
        """Fill in the unset sizes. A wider model gets more features, a higher k, more text and a lower rate."""
        scale = max(1.0, d_model / _USUAL_WIDTH)
        d_sae = self.d_sae or max(2 * d_model, 2 * (self.k or 0))
        return SaeRecipe(
            max_sequences=self.max_sequences or round(320 * scale),
            reply_tokens=self.reply_tokens or round(16 * scale),
            d_sae=d_sae,
            k=self.k or min(round(32 * min(scale, 2) ** 2), d_sae // 2),
            steps=self.steps or round(400 * scale),
            batch_size=self.batch_size,
            learning_rate=self.learning_rate or 0.003 / (2 * scale - 1),
        )

    @model_validator(mode="after")
    def _sparse(self) -> Self:
        if self.k and self.d_sae and self.k >= self.d_sae:
            raise ValueError(f"k ({self.k}) must be smaller than d_sae ({self.d_sae})")
        return self


def as_path(name: str) -> Path:
    """Return the path, with `~` or a leading `~/` expanded. A name such as `~draft.csv` is left as it is."""
    return Path(name).expanduser() if f"{name}/".startswith("~/") else Path(name)
