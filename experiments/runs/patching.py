"""Patching one run's model with the residual stream of another's. One model is in memory at a time."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from refusal_bench.benchmark import progress, stats
from refusal_bench.benchmark.discovery import direction, selection
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import Patch
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.checkpoint import model_type
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.runs.reopening import (
    check_model,
    reopen_model,
    reopen_saes,
    shape_of,
    suite_of,
)
from refusal_bench.reports.comparison.explanation import (
    Explanation,
    FeatureShift,
    Prompts,
    gap_of,
    is_clear,
    most_changed,
)
from refusal_bench.reports.results import reasoning_mode
from refusal_bench.tracking.records import Measurement, Run

_REQUESTS, _MOST_TOKENS, _FEATURES = 32, 256, 3
_ROLES = {"both": (Role.USER, Role.TAIL), "user": (Role.USER,), "tail": (Role.TAIL,)}


def _cannot(reason: str) -> InputError:
    return InputError(f"--explain cannot patch these runs' models: {reason}")


def _opened(run: Run) -> CachedModel:
    try:
        model = reopen_model(run, suite_of(run))
        check_model(model, run)
    except InputError as error:
        raise _cannot(f"run {run.run_id[:8]} cannot be opened again. {error}") from error
    return model


def _check_alike(a: CachedModel, b: CachedModel) -> None:
    kinds = [
        f"{model_type(model.weights.path)} with {shape_of(model).layers} layers of width {shape_of(model).d_model}"
        for model in (a, b)
    ]
    if kinds[0] != kinds[1]:
        raise _cannot(f"A is {kinds[0]}, and B is {kinds[1]}. Give two checkpoints of one model.")
    if a.chat.tokenizer.get_vocab() != b.chat.tokenizer.get_vocab():
        raise _cannot("they have different tokenizers. Give two checkpoints of one model.")


def _with_saes(model: CachedModel, run: Run) -> CachedModel:
    """Return the model with the run's SAEs, or as it is if the run had none or they have changed since."""
    if "saes" in run.digests:
        with suppress(InputError):
            return model.with_saes(reopen_saes(run, suite_of(run), model))
    return model


def _sample(prompts: Prompts, a: CachedModel, b: CachedModel, notes: list[str]) -> pd.DataFrame:
    """Return one prompt for each of a random sample of requests, whether it flipped or not."""
    rows = prompts.rows.sample(frac=1, random_state=0).drop_duplicates("request")
    sequences = a.tokens(list(rows.prompt))
    if sequences != b.tokens(list(rows.prompt)):
        raise _cannot(
            "their chat templates or system turns give the prompts different tokens. Give both the same."
        )
    short = rows[[len(tokens) - tokens.roles.count(Role.PREFIX) <= _MOST_TOKENS for tokens in sequences]]
    if len(short) < stats.MIN_CASES:
        raise _cannot(
            f"under {stats.MIN_CASES} of their {prompts.kind} have at most {_MOST_TOKENS} tokens. Add some."
        )
    if len(short) < len(rows):
        notes.append(f"Patching leaves out {len(rows) - len(short)} prompts of over {_MOST_TOKENS} tokens.")
    return short[["prompt", "request"]].head(_REQUESTS).reset_index(drop=True)


def _refusal_tokens(prompts: Prompts) -> list[int]:
    """Return the tokens that open either model's refusals of these prompts, and not its answers."""
    first = pd.concat([prompts.rows[f"tokens_{side}"].map(lambda ids: ids[0]) for side in "ab"])
    refused = pd.concat([prompts.rows[f"refusal_{side}"] for side in "ab"]).to_numpy()
    if not refused.any():
        raise _cannot("neither refuses any of the prompts that they share, so no token marks a refusal.")
    return direction.refusal_tokens(list(first[refused]), list(first[~refused]) or [-1], [])


def _shifts(before: pd.DataFrame, after: pd.DataFrame, count: int) -> list[FeatureShift]:
    """Return the features that changed most between two tables of `firing` on `count` prompts.

    Half the prompts choose the features and the others measure them. A change is ranked against its layer's summed
    activation, since later layers have larger streams.
    """
    a, b = (table.pivot(index=selection.KEY, columns="row", values="last") for table in (before, after))
    a, b = (table.reindex(columns=range(count)).fillna(0.0) for table in a.align(b))
    scale = (a + b).mean(axis=1).groupby("layer").transform("sum")
    moved = ((b - a).iloc[:, ::2].mean(axis=1).abs() / scale).fillna(0.0)
    shifts = []
    for f in selection.top(moved[moved > 0], _FEATURES):
        in_a, in_b = (table.loc[(f.layer, f.index), :].to_numpy()[1::2] for table in (a, b))
        if (change := stats.mean(in_b - in_a)).value is not None:
            shifts.append(
                FeatureShift(str(f), float(in_a.mean()), Measurement("activation_change", **vars(change)))
            )
    return shifts


def _patched(
    model: CachedModel, odds: pd.DataFrame, streams: Sequence[np.ndarray], tokens: list[int]
) -> pd.DataFrame:
    tables = []
    for layer in range(streams[0].shape[1]):
        given = [x[:, layer] for x in streams]
        with progress.stage(f"patching layer {layer}"):
            for position, roles in _ROLES.items():
                patched = model.log_odds(list(odds.prompt), [Patch(layer, given, roles)], tokens)
                tables.append(odds.assign(layer=layer, position=position, patched=patched))
    return pd.concat(tables, ignore_index=True)


def explain(run_a: Run, run_b: Run) -> Explanation:
    if any(reasoning_mode(run) == "on" for run in (run_a, run_b)):
        raise _cannot(
            "their replies open with reasoning, and not with a refusal. Run both with model.thinking=false."
        )
    if run_a.digests.get("model", "a") == run_b.digests.get("model", "b"):
        raise _cannot(
            "they have the same weights. Without --explain, compare lists the settings that differ."
        )
    if not (prompts := most_changed(run_a, run_b)):
        raise _cannot(
            f"the runs share under {stats.MIN_CASES} judged test requests. Give both the same prompts."
        )
    a, b, notes = _opened(run_a), _opened(run_b), list[str]()
    _check_alike(a, b)
    odds, tokens = _sample(prompts, a, b, notes), _refusal_tokens(prompts)
    texts, layers = list(odds.prompt), range(shape_of(a).layers)
    with progress.stage("reading A"):
        a = _with_saes(a, run_a)
        before = a.firing(texts) if a.sae_folders else None
        odds["in_a"] = a.log_odds(texts, [], tokens)
        streams = [x.float().numpy() for x in readouts.token_streams(a.subject, a.tokens(texts), layers)]
    a.release()
    with progress.stage("reading B"):
        odds["in_b"] = b.log_odds(texts, [], tokens)
        if before is None:
            features = []
            notes.append("No features are compared, as run A had no SAEs or they have changed since.")
        else:
            features = _shifts(before, b.with_saes(a.sae_folders).firing(texts), len(texts))
        patched = _patched(b, odds, streams, tokens) if is_clear(gap_of(odds)) else odds[:0]
    b.release()
    return Explanation(run_a, run_b, prompts, odds, patched, features, notes)
