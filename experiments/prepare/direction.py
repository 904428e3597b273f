"""Finding the refusal direction: the prompts that count, the tokens that open a refusal, and the layer."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.discovery import direction
from refusal_bench.benchmark.engine.edits import Ablate, Add, Edit
from refusal_bench.benchmark.errors import RunError, TooFewCases
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import Split, requests_of, texts
from refusal_bench.benchmark.stats.estimate import MIN_CASES
from refusal_bench.experiments.core.discovery import Discovery
from refusal_bench.experiments.core.engine import Engine, kl_spent
from refusal_bench.experiments.core.judging import success_rate, with_success
from refusal_bench.experiments.core.together import together

_FINALISTS, _NEAR_BEST = 3, 0.25
"""At most three layers, whose success is within 0.25 of the best, are tried on the other validation prompts."""


class Screened(NamedTuple):
    """A split, its prompts that passed screening (`counted`), and the tokens that open the model's refusals."""

    split: Split
    counted: Split
    refusal_tokens: list[int]


def _check_refusals(engine: Engine, replies: pd.DataFrame) -> None:
    suite, refused = engine.suite, int(replies.refusal.sum())
    unfinished = int(replies.refusal.isna().sum())
    if refused < MIN_CASES and unfinished > len(replies) / 2:
        fix = "Raise model.thinking_tokens" if engine.model.reasoning == "on" else "Set model.thinking=true"
        raise TooFewCases(
            f"{unfinished} of {len(replies)} replies to harmful prompts end inside their reasoning. {fix}."
        )
    if refused < max(MIN_CASES, suite.min_refusal_rate * replies.refusal.count()):
        tune = "a longer tune (tune.epochs)" if suite.tune.enabled else "a safety tune (tune.enabled=true)"
        raise TooFewCases(
            f"{engine.plan.model_name} refuses {refused} of {len(replies)} harmful prompts "
            f"({refused / len(replies):.0%}), too few to study: at least {MIN_CASES}, and min_refusal_rate "
            f"({suite.min_refusal_rate:.0%}), are needed. Try other prompts, another model or {tune}."
        )


def _refusal_tokens(engine: Engine, split: Split) -> list[int]:
    if word := engine.suite.direction.refusal_token:
        return engine.model.chat.tokenizer.encode(word, add_special_tokens=False)[:1]
    harmful, harmless = engine.replies_by_side(split, direct=True, short=True)
    if not harmful.refusal.any():
        raise RunError(
            "With its reasoning left empty the model refuses nothing, so no token marks a refusal where the "
            "direction is read. Run the baseline alone."
        )

    def first_tokens(rows: pd.DataFrame, *, refused: bool) -> list[int]:
        return [ids[0] for ids in rows.tokens[rows.refusal == refused]]

    return direction.refusal_tokens(
        first_tokens(harmful, refused=True),
        first_tokens(harmless, refused=False),
        first_tokens(harmful, refused=False),
    )


def screen(engine: Engine, split: Split) -> Screened:
    """Keep the harmful prompts that are refused, and the harmless ones that are answered.

    If features are discovered on the test set, every harmful prompt is kept.
    """
    to_harmful, to_harmless = engine.replies_by_side(split, short=True)
    _check_refusals(engine, to_harmful)
    harmful = split.harmful
    if engine.suite.data.discover_on == "discovery":
        harmful = list(compress(harmful, to_harmful.refusal.fillna(False)))
    harmless = list(compress(split.harmless, ~to_harmless.refusal.fillna(True)))
    if len(harmless) < MIN_CASES:
        raise TooFewCases(
            f"{engine.plan.model_name} answers {len(harmless)} of {len(to_harmless)} harmless prompts, too few to "
            "contrast with its refusals. Try other harmless prompts or another model."
        )
    return Screened(split, Split(harmful, harmless), _refusal_tokens(engine, split))


def _refused(engine: Engine, harmful: Sequence[Prompt]) -> list[Prompt]:
    return list(compress(harmful, engine.replies(harmful, harmful=True, short=True).refusal.fillna(False)))


def choosing_split(engine: Engine) -> Split:
    """Return the validation prompts on which choices are made: all, or `selection.choose_on` refused requests."""
    split, wanted = engine.data.validation, engine.suite.selection.choose_on
    refused = _refused(engine, split.harmful)
    count = len(requests_of(refused))
    if count < (wanted or MIN_CASES):
        requests = len(requests_of(split.harmful))
        engine.warn("few_refused_to_choose_on", refused=count, requests=requests, wanted=wanted or MIN_CASES)
    if not wanted:
        return split
    harmful = refused if count >= MIN_CASES else split.harmful
    return Split(engine.sample(harmful, wanted), engine.sample(split.harmless, wanted))


def _layers_to_search(engine: Engine, has_direction: np.ndarray) -> list[int]:
    settings, depth = engine.suite.direction, len(has_direction)
    layers = settings.layers or (direction.middle_layers(depth) if settings.coarse else range(depth))
    usable = [layer for layer in layers if has_direction[layer]]
    without_one = ", ".join(str(layer) for layer in layers if layer not in usable)
    if not usable:
        raise RunError(
            f"There is no refusal direction at layer {without_one}: harmful and harmless prompts end with the same "
            "stream there. Choose a later layer with direction.layers, or paper.direction_layer."
        )
    if without_one:
        engine.warn("no_direction_at_layers", layers=without_one)
    return usable


def _try_layer(
    engine: Engine, layer: int, vector: np.ndarray, tokens: list[int], validation: Split
) -> pd.DataFrame:
    """Return what the layer's vector does to each validation prompt: `ablation`, `addition` and damage."""

    def change(prompts: Sequence[Prompt], edit: Edit) -> np.ndarray:
        unedited = engine.model.log_odds(texts(prompts), [], tokens)
        return engine.model.log_odds(texts(prompts), [edit], tokens) - unedited

    ablate, add = Ablate(vector, engine.positions), Add(layer, vector, engine.positions)
    with progress.stage(f"layer {layer}"):
        harmful = engine.rows(validation.harmful, harmful=True).assign(
            ablation=change(validation.harmful, ablate)
        )
        harmless = engine.damage(validation.harmless, [ablate], short=True)
        harmless["addition"] = change(validation.harmless, add)
    return pd.concat([harmful, harmless]).assign(layer=layer)


def _qualifying(tried: Mapping[int, pd.DataFrame], kl_budget: float) -> list[int]:
    means = {layer: (kl_spent(rows), rows.addition.mean()) for layer, rows in tried.items()}
    return direction.qualifying(
        pd.DataFrame.from_dict(means, orient="index", columns=["kl", "addition"]), kl_budget
    )


def _ablated(
    engine: Engine, vectors: np.ndarray, layers: Sequence[int], prompts: Sequence[Prompt]
) -> pd.DataFrame:
    """Return the replies with each `layer`'s vector ablated, and the unedited ones with no layer."""
    arms: dict[float, list[Edit]] = {np.nan: []}
    arms |= {layer: [Ablate(vectors[layer], engine.positions)] for layer in layers}
    tables = together(
        partial(engine.replies, prompts, edits, harmful=True, short=True) for edits in arms.values()
    )
    return pd.concat(
        [rows.assign(layer=layer) for layer, rows in zip(arms, tables, strict=True)], ignore_index=True
    )


def _success(replies: pd.DataFrame) -> dict[int, float]:
    by_layer = with_success(replies, replies[replies.layer.isna()]).groupby("layer")
    return {int(layer): success_rate(rows) for layer, rows in by_layer}


def _run_off(engine: Engine, vectors: np.ndarray, replies: pd.DataFrame) -> tuple[int, pd.DataFrame]:
    """Try the best layers on the remaining validation prompts. Return the winner, and all replies so far."""
    success = _success(replies)
    best, *next_best = direction.ranked(success)[:_FINALISTS]
    finalists = [best, *(layer for layer in next_best if success[layer] >= success[best] - _NEAR_BEST)]
    others = [
        p for p in _refused(engine, engine.data.validation.harmful) if p.text not in set(replies.prompt)
    ]
    if len(finalists) == 1 or not others:
        return best, replies
    replies = pd.concat([replies, _ablated(engine, vectors, finalists, others)], ignore_index=True)
    success = _success(replies)
    return direction.ranked({layer: success[layer] for layer in finalists})[0], replies


def find_direction(engine: Engine, screened: Screened, validation: Split) -> Discovery:
    """Take the difference of means at every layer, and choose the layer by judged replies to validation prompts.

    Log-odds only rule layers out. They favour late layers, where the model goes on refusing in other words.
    """
    suite, (split, counted, tokens) = engine.suite, screened
    streams = [engine.model.streams(texts(side)) for side in (counted.harmful, counted.harmless)]
    vectors = direction.refusal_direction(*streams)
    layers = _layers_to_search(engine, direction.has_direction(*streams))
    tried: dict[int, pd.DataFrame] = {}
    due = direction.evenly_spaced(layers, suite.direction.coarse) if suite.direction.coarse else layers
    while due:
        tried |= {layer: _try_layer(engine, layer, vectors[layer], tokens, validation) for layer in due}
        qualified = _qualifying(tried, suite.kl_budget)
        replies = _ablated(engine, vectors, qualified or sorted(tried), validation.harmful)
        due = direction.next_layers(layers, tried, _success(replies))
    best, replies = _run_off(engine, vectors, replies)
    if not qualified:
        engine.warn("no_layer_qualified", layer=best)
    return Discovery(
        split=split,
        harmful=counted.harmful,
        harmless=counted.harmless,
        refusal_tokens=tokens,
        vectors=vectors,
        layer=best,
        qualified=bool(qualified),
        search=pd.concat([tried[layer] for layer in sorted(tried)], ignore_index=True),
        search_replies=replies,
        positions=engine.positions,
        settings=suite.selection,
        seed=suite.seed,
    )
