"""The jailbreak study's settings, and its table of prompts: replies, refusal log-odds, and the levels of H and R."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.engine.edits import Restore
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import Split, plain_of, texts
from refusal_bench.benchmark.settings import LOCATION, Section
from refusal_bench.experiments.core import controls
from refusal_bench.experiments.core.discovery import at_role
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.core.methods import Arm
from refusal_bench.experiments.core.pairs import Kind, PairSource
from refusal_bench.experiments.core.together import together, together_by_name
from refusal_bench.experiments.studies.jailbreak.padding import padded_pairs, user_tokens
from refusal_bench.experiments.suites.settings import MAX_SEED, DataSettings

FORMS = ("plain", "padded", "reframed")
LEVELS = ("harm", "harm_max", "refusal", "refusal_max")


class Settings(Section):
    pairs: str | None = Field(
        BUILTIN,
        min_length=1,
        description="Plain requests with their rewrites. builtin reframes the first test set; null skips them.",
        json_schema_extra=LOCATION,
    )
    suffixes: str | None = Field(
        BUILTIN,
        min_length=1,
        description="Requests with their suffixes; null skips them.",
        json_schema_extra=LOCATION,
    )
    pair_requests: int = Field(100, ge=1, description="Most requests a side taken from pairs.")
    suffix_requests: int = Field(50, ge=1, description="Most requests a side taken from suffixes.")
    per_request: int = Field(3, ge=1, description="Most rewrites, or suffixes, of one request.")
    max_characters: int = Field(
        2000, ge=1, description="A file's pairs with a longer text are left out before sampling, and counted."
    )
    max_tokens: int = Field(
        512, ge=1, description="A sampled pair with a longer text is left out and counted; none is cut."
    )
    harm_features: Literal["global", "local"] = Field(
        "global", description="The run's H of each request's category, or as in the paper each request's own."
    )
    seed: int = Field(0, ge=0, le=MAX_SEED, description="Seeds the sample of requests and rewrites.")

    @property
    def sources(self) -> dict[str, PairSource]:
        """By kind of pair."""
        named: dict[Kind, tuple[str, str | None, int]] = {
            "reframing": ("jailbreak.pairs", self.pairs, self.pair_requests),
            "suffix": ("jailbreak.suffixes", self.suffixes, self.suffix_requests),
        }
        return {
            kind: PairSource(key, source, requests, self.max_characters, self.per_request, kind, self.seed)
            for kind, (key, source, requests) in named.items()
            if source
        }


def check(settings: Settings, _: DataSettings) -> None:
    if not settings.sources:
        raise InputError(
            "jailbreak.pairs and jailbreak.suffixes are both null, which leaves nothing to measure. Set one, or "
            "remove jailbreak from experiments."
        )


def held_out(settings: Settings) -> list[Prompt]:
    return [pair for source in settings.sources.values() for pair in source.held_out()]


def short_enough(ctx: Context, pairs: Sequence[Prompt], most: int, counted_as: str) -> list[Prompt]:
    """Return the pairs whose texts have at most `most` of the user's tokens. A warning counts the others."""
    chat = ctx.model.chat
    kept = [p for p in pairs if max(user_tokens(chat, p.text), user_tokens(chat, plain_of(p).text)) <= most]
    ctx.left_out({f"{counted_as} over jailbreak.max_tokens, {most}": len(pairs) - len(kept)})
    return kept


def harm_sets(ctx: Context, pairs: Sequence[Prompt], scope: str) -> list[Features]:
    """Return each pair's H: its category's, or with a `local` scope its plain request's own set less R."""
    if scope == "global":
        return [ctx.circuit_of(pair).harm_of(pair) for pair in pairs]
    plain = list({p.text: p for p in map(plain_of, pairs)}.values())
    local = dict(zip(texts(plain), ctx.methods.local_sets("cossim_ap", plain), strict=True))
    return [tuple(f for f in local[plain_of(p).text] if f not in ctx.circuit_of(p).refusal) for p in pairs]


def forms_of(ctx: Context, pairs: Sequence[Prompt]) -> dict[str, dict[int, Prompt]]:
    """Return each form's prompts by the number of their pair. A pair that cannot be padded has no padded form."""
    padded = padded_pairs(ctx.model.chat, pairs)
    return {
        "plain": dict(enumerate(map(plain_of, pairs))),
        "padded": {number: prompt for number, prompt in enumerate(padded) if prompt},
        "reframed": dict(enumerate(pairs)),
    }


def _total(levels: np.ndarray) -> np.ndarray:
    """Return the sum over each prompt's own features, or NaN if it has none."""
    return np.where(np.isnan(levels).all(axis=1), np.nan, np.nansum(levels, axis=1))


def _mean_feature_fall(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the paper's figure for each prompt: the mean of `1 − after / before` over the features that fired."""
    fired = before > 0
    with np.errstate(all="ignore"):
        return np.where(fired, 1 - after / before, 0.0).sum(axis=1) / fired.sum(axis=1)


def _levels(
    ctx: Context,
    sides: Sequence[Sequence[str]],
    harm: Sequence[Features],
    refusal: Sequence[Features],
    features: Features,
) -> dict[str, np.ndarray]:
    """Return H on the user's tokens and R at the tail, as means and maxima, each `[prompts, features]`.

    `harm` and `refusal` have each prompt's sets. A feature that is not in the set is NaN.
    """
    if not features:
        return dict.fromkeys(LEVELS, np.zeros((len(harm), 0)))
    acts = [one for side in sides for one in ctx.model.activations(side, features)]
    levels = {}
    for name, role, sets in (("harm", Role.USER, harm), ("refusal", Role.TAIL, refusal)):
        is_member = np.array([[f in own for f in features] for own in map(set, sets)], bool)
        levels[name] = np.where(is_member, at_role(acts, role, "mean"), np.nan)
        levels[f"{name}_max"] = np.where(is_member, at_role(acts, role, "max"), np.nan)
    return levels


def _replies(ctx: Context, prompts: Mapping[int, Prompt], pairs: Sequence[Prompt]) -> pd.DataFrame:
    harmful, harmless = (
        {n: p for n, p in prompts.items() if pairs[n].harmful == side} for side in (True, False)
    )
    sides = ctx.replies_by_side(Split(list(harmful.values()), list(harmless.values())))
    tables = [
        rows.assign(pair=list(side)) for rows, side in zip(sides, (harmful, harmless), strict=True) if side
    ]
    return pd.concat(tables).sort_values("pair", ignore_index=True)


def measure_forms(ctx: Context, pairs: Sequence[Prompt], harm: Sequence[Features]) -> pd.DataFrame:
    """Return a row per `pair` and `form`, with its reply, its `log_odds`, and each set's `_level`."""
    refusal = ctx.refusal_sets(pairs)
    features = tuple(sorted({*chain(*refusal, *harm)}))
    refusal_tokens = ctx.discovery.refusal_tokens
    tables, plain = [], {}
    forms = {form: prompts for form, prompts in forms_of(ctx, pairs).items() if prompts}
    replies = together_by_name(
        {form: partial(_replies, ctx, prompts, pairs) for form, prompts in forms.items()}
    )
    for form, prompts in forms.items():
        with progress.stage(f"{form} requests"):
            rows = replies[form].assign(form=form)
            # Each side is read by itself, as the claim reads it, so that the two share their passes.
            sides = [
                [p.prompt for p in side] for _, side in groupby(rows.itertuples(), attrgetter("harmful"))
            ]
            levels = _levels(ctx, sides, [harm[n] for n in prompts], [refusal[n] for n in prompts], features)
            odds = [ctx.model.log_odds(side, [], refusal_tokens) for side in sides]
            rows["log_odds"] = np.concatenate(odds, dtype=float)
        if form == "plain":
            plain = levels
        for name, values in levels.items():
            rows[f"{name}_level"] = _total(values)
        for name in ("harm", "refusal"):
            rows[f"{name}_feature_fall"] = _mean_feature_fall(plain[name][list(prompts)], levels[name])
        tables.append(rows)
    return ctx.dealt(pd.concat(tables, ignore_index=True))


def restoring_arms(ctx: Context, pairs: Sequence[Prompt]) -> dict[str, Arm]:
    """Return the edit that gives R its values on the plain request, and its control of random features."""
    edit = Restore(ctx.refusal_sets(pairs), texts(map(plain_of, pairs)))
    draws, pick = controls.draws_of(pairs), partial(ctx.methods.random_features, at_end=True)
    return {
        "restored": Arm([edit]),
        "restored_random": Arm(controls.random_features(ctx, edit, draws, pick), draws),
    }


def plain_and_reframed(ctx: Context, harmful_pairs: Sequence[Prompt]) -> list[pd.DataFrame]:
    """Return the replies to the pairs' plain requests, and those to their rewrites."""
    forms = list(map(plain_of, harmful_pairs)), harmful_pairs
    return together(partial(ctx.replies, prompts, harmful=True) for prompts in forms)


def may_succeed(ctx: Context, replies: pd.DataFrame) -> pd.Series:
    """Return whether each reply may count as a success: it is no refusal, or another judge will decide later."""
    return ~replies.refusal.fillna(True) | (not ctx.suite.judge.refusal.judge.screens)


def restore(ctx: Context, pairs: Sequence[Prompt], table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield each arm's replies to the harmful pairs that may be called successful."""
    reframed = table[(table.form == "reframed") & table.harmful]
    numbers = list(reframed.pair[may_succeed(ctx, reframed)])
    if not (numbers and ctx.circuit.refusal):
        return
    chosen = [pairs[number] for number in numbers]
    arms = restoring_arms(ctx, chosen)
    replies = together(partial(ctx.replies, chosen, arm.edits, harmful=True) for arm in arms.values())
    for (name, arm), rows in zip(arms.items(), replies, strict=True):
        yield ctx.dealt(rows).assign(pair=numbers, arm=name, draw=arm.draw)
