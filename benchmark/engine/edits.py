"""Edits to the residual stream, described as plain data. `hooks` carries them out.

A feature edit is `x' = x + Σ (a'_i − a_i)·d_i` over the chosen features, so the SAE's error is kept. Its
`sets` holds one feature set for all prompts, or one per prompt. `roles` are the positions edited. Edits
given together each read the same unedited `x` at a layer, and their changes add up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from refusal_bench.benchmark.features import Feature, Features
from refusal_bench.benchmark.models.chat import Role

T = TypeVar("T")
Roles = tuple[Role, ...]

AFTER_PREFIX: Roles = (Role.USER, Role.TAIL, Role.REPLY)
EVERYWHERE: Roles = (Role.PREFIX, *AFTER_PREFIX)


@dataclass(frozen=True)
class Scale:
    """`a' = factor · a`."""

    sets: Sequence[Features]
    factor: float
    roles: Roles = AFTER_PREFIX


@dataclass(frozen=True)
class Clamp:
    """`a' = values[feature]`."""

    sets: Sequence[Features]
    values: Mapping[Feature, float]
    roles: Roles = AFTER_PREFIX


@dataclass(frozen=True)
class Hold:
    """`a'` is the unedited run's value. Generated tokens have none, so they are left alone."""

    sets: Sequence[Features]
    roles: Roles = AFTER_PREFIX


@dataclass(frozen=True)
class Restore:
    """At the tail of prompt `i`, `a'` is the value at the same tail token of `sources[i]`, unedited."""

    sets: Sequence[Features]
    sources: Sequence[str]
    roles: Roles = (Role.TAIL,)


@dataclass(frozen=True)
class RestoreStream:
    """At the tail of prompt `i`, the output of each of `layers` is that at the same tail token of `sources[i]`."""

    layers: Sequence[int]
    sources: Sequence[str]
    roles: Roles = (Role.TAIL,)


@dataclass(frozen=True)
class Ablate:
    """Remove the projection on `vector` from every layer's output."""

    vector: np.ndarray
    roles: Roles = AFTER_PREFIX


@dataclass(frozen=True)
class Add:
    """Add `vector` to one layer's output."""

    layer: int
    vector: np.ndarray
    roles: Roles = AFTER_PREFIX


@dataclass(frozen=True)
class Level:
    """At one layer's output, remove `dose` times the projection of `x − origin` on `vector`."""

    layer: int
    vector: np.ndarray
    origin: np.ndarray
    dose: float
    roles: Roles = AFTER_PREFIX


@dataclass(frozen=True)
class Replace:
    """Replace the stream that one layer's SAE reads with its reconstruction, or with zeros."""

    layer: int
    zeros: bool = False
    roles: Roles = AFTER_PREFIX


@dataclass(frozen=True)
class AblateError:
    """Remove the projection on `vector` from one layer's SAE's error, `x − x̂`, and leave what its features write."""

    layer: int
    vector: np.ndarray
    roles: Roles = AFTER_PREFIX


@dataclass(frozen=True)
class Patch:
    """In prompt `i`, one layer's output is `streams[i]`, `[tokens after the prefix, d_model]`."""

    layer: int
    streams: Sequence[np.ndarray]
    roles: Roles


FeatureEdit = Scale | Clamp | Hold | Restore


@dataclass(frozen=True)
class NormMatchedControl:
    """A control for `edit`: each feature's `d_i` gives way to a stand-in, and the sum is scaled to `edit`'s norm.

    An edit at one layer changes the features of the next, so the norms are taken from a pass under `edit` itself.
    Generated tokens have no such pass. There, each layer's norm is that of `edit` on the control's own stream, times
    the ratio that the two had over the prompt.

    `stand_ins` gives each feature's row of `vectors`, once for all prompts or once per prompt.
    """

    edit: FeatureEdit
    vectors: np.ndarray
    stand_ins: Sequence[Mapping[Feature, int]]

    @property
    def roles(self) -> Roles:
        return self.edit.roles


@dataclass(frozen=True)
class CosineMatchedControl(NormMatchedControl):
    """A norm-matched control that keeps `edit`'s part along `axis`, and so has the same cosine with it."""

    axis: np.ndarray


@dataclass(frozen=True)
class AblationControl:
    """A control for ablating `vector`: what each layer writes along it stays, and as much is taken from `others[i]`.

    `others` has a vector per prompt, whose part along `vector` is ignored.
    """

    vector: np.ndarray
    others: np.ndarray
    roles: Roles = AFTER_PREFIX


StreamEdit = Ablate | AblationControl | Add | Level | Replace | AblateError | Patch | RestoreStream
Edit = FeatureEdit | NormMatchedControl | StreamEdit


def _own(by_prompt: Sequence[T], row: int) -> T:
    return by_prompt[row if len(by_prompt) > 1 else 0]


def _own_features(edit: FeatureEdit, row: int) -> FeatureEdit:
    features = tuple(sorted(_own(edit.sets, row)))
    if isinstance(edit, Clamp):
        return Clamp([features], {f: float(edit.values[f]) for f in features}, edit.roles)
    if isinstance(edit, Restore):
        return Restore([features], [edit.sources[row]], edit.roles)
    if isinstance(edit, Scale):
        return Scale([features], float(edit.factor), edit.roles)
    return Hold([features], edit.roles)


def for_prompt(edit: Edit, row: int) -> Edit:
    """Return the edit of that prompt alone, with nothing of the other prompts'."""
    if isinstance(edit, FeatureEdit):
        return _own_features(edit, row)
    if isinstance(edit, NormMatchedControl):
        stand_ins = dict(sorted(_own(edit.stand_ins, row).items()))
        vectors = edit.vectors[list(stand_ins.values())]
        places = {feature: place for place, feature in enumerate(stand_ins)}
        return replace(edit, edit=_own_features(edit.edit, row), vectors=vectors, stand_ins=[places])
    if isinstance(edit, AblationControl):
        return replace(edit, others=edit.others[[row]])
    if isinstance(edit, Patch):
        return replace(edit, streams=[edit.streams[row]])
    if isinstance(edit, RestoreStream):
        return replace(edit, sources=[edit.sources[row]])
    return edit


def feature_edits(edits: Sequence[Edit]) -> list[FeatureEdit]:
    """Return the edits of features, counting a norm-matched control as the edit that it matches."""
    plain = (edit.edit if isinstance(edit, NormMatchedControl) else edit for edit in edits)
    return [edit for edit in plain if isinstance(edit, FeatureEdit)]
