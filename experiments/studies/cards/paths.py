"""The path from the user's words to a refusal, with the effect of each step measured on test prompts.

Harm is read in the layers where taking it from the user's tokens lowers the refusal direction at the tail. A harm
feature's effect is how far R falls at the tail without it. A refusal feature's is how far the log-odds of a refusal
fall without it, as a share of their fall without the whole direction. What is shown is chosen on discovery prompts.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from refusal_bench.benchmark.discovery.direction import evenly_spaced
from refusal_bench.benchmark.engine.edits import Edit, Roles, Scale
from refusal_bench.benchmark.features import Feature, Features
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.experiments.core.discovery import FLIP, at_role
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.reports.mechanism import ALL, CARRIES, CAUSES, MAIN_FEATURES, READS, WHOLE

_PROMPTS, _CHOSEN_ON, _FEATURES_TRIED, _LAYERS_TRIED = 24, 12, 10, 7
_USER = (Role.USER,)

Read = Callable[[Sequence[Prompt], Sequence[Edit]], np.ndarray]


def _refusal_at_tail(ctx: Context, prompts: Sequence[Prompt], edits: Sequence[Edit]) -> np.ndarray:
    reachable = ctx.circuit.refusal_after(ctx.circuit.harm)
    return at_role(ctx.model.activations(texts(prompts), reachable, edits), Role.TAIL).sum(axis=1)


def _main_features(ctx: Context, features: Sequence[Feature], read: Read, positions: Roles) -> Features:
    """Return those of the first `features` without which what is `read` falls most."""
    prompts, tried = ctx.sample(ctx.discovery.harmful, _CHOSEN_ON), features[:_FEATURES_TRIED]
    left = {f: read(prompts, [Scale([(f,)], 0.0, positions)]).sum() for f in tried}
    return tuple(sorted(tried, key=left.__getitem__)[:MAIN_FEATURES])


def _reads(ctx: Context, prompts: Sequence[Prompt]) -> Iterator[dict[str, object]]:
    discovery, offset = ctx.discovery, ctx.model.sae_offset
    earlier, vector = range(discovery.layer), discovery.vector
    layers = {layer + offset for layer in ctx.model.sae_folders} & set(earlier)
    layers |= set(evenly_spaced(earlier, _LAYERS_TRIED) if earlier else ())
    for layer in sorted(layers):
        fall = discovery.direction_fall(ctx, prompts, layer, discovery.layer)
        yield {"step": READS, "source": str(layer), "fall": fall, "whole": float(vector @ vector)}


def _carries(ctx: Context, prompts: Sequence[Prompt], main: Features) -> Iterator[dict[str, object]]:
    if not main:
        return
    arms: dict[str, Edit] = {str(f): Scale([(f,)], 0.0, _USER) for f in main}
    arms[ALL] = Scale([ctx.circuit.harm], 0.0, _USER)
    if (layer := main[0].layer + ctx.model.sae_offset) >= 0:
        arms[WHOLE] = ctx.discovery.harm_removal(ctx, layer, FLIP)
    before = _refusal_at_tail(ctx, prompts, [])
    for source, edit in arms.items():
        fall = before - _refusal_at_tail(ctx, prompts, [edit])
        yield {"step": CARRIES, "source": source, "fall": fall, "whole": before}


def _causes(ctx: Context, prompts: Sequence[Prompt]) -> Iterator[dict[str, object]]:
    main = _main_features(ctx, ctx.circuit.refusal, ctx.refusal_log_odds, ctx.positions)
    before = ctx.refusal_log_odds(prompts)
    whole = before - ctx.refusal_log_odds(prompts, [ctx.discovery.ablation])
    for source, features in ({str(f): (f,) for f in main} | {ALL: ctx.circuit.refusal}).items():
        fall = before - ctx.refusal_log_odds(prompts, [Scale([features], 0.0, ctx.positions)])
        yield {"step": CAUSES, "source": source, "fall": fall, "whole": whole}


def collect(ctx: Context, with_cards: Collection[Feature]) -> pd.DataFrame:
    """Return a row per prompt, `step` and `source`. An effect is the sum of `fall` over that of `whole`."""
    prompts = ctx.sample(ctx.test_sets[0].split.harmful, _PROMPTS)
    rows = ctx.rows(prompts, harmful=True)
    if not ctx.circuit.refusal:
        return rows[:0].assign(step="", source="", fall=0.0, whole=0.0)
    is_connected = bool(ctx.circuit.refusal_after(ctx.circuit.harm))
    upstream = [f for f in ctx.circuit.harm if f in with_cards] if is_connected else []
    harm = _main_features(ctx, upstream, partial(_refusal_at_tail, ctx), _USER)
    steps = [*_reads(ctx, prompts), *_carries(ctx, prompts, harm), *_causes(ctx, prompts)]
    return pd.concat([rows.assign(**columns) for columns in steps], ignore_index=True)
