"""The path from the user's words to a refusal, with the effect of each step measured on test prompts.

Harm is read in the layers where taking it from the user's tokens lowers the refusal direction at the tail. A harm
feature's effect is how far R falls at the tail without it. A refusal feature's is how far the log-odds of a refusal
fall without it, as a share of their fall without the whole direction. What is shown is chosen on discovery prompts.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from refusal_bench.benchmark.discovery.direction import evenly_spaced
from refusal_bench.benchmark.engine.edits import Edit, Scale
from refusal_bench.benchmark.features import Feature, Features
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.saes.loading import common_offset
from refusal_bench.experiments.core.discovery import at_role
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.reports.mechanism import ALL, CARRIES, CAUSES, MAIN_FEATURES, READS, WHOLE

_PROMPTS, _CHOSEN_ON, _HARM_FEATURES_TRIED, _LAYERS_TRIED = 24, 12, 10, 7
_DOSE = 2.0
"""As in `Discovery.reach`, which places the SAEs: a harmful token ends as far beyond the harmless mean."""
_USER = (Role.USER,)


def _refusal_at_tail(ctx: Context, prompts: Sequence[Prompt], edits: Sequence[Edit]) -> np.ndarray:
    return at_role(ctx.model.activations(texts(prompts), ctx.circuit.refusal, edits), Role.TAIL).sum(axis=1)


def main_harm_features(ctx: Context, with_cards: Collection[Feature]) -> Features:
    """Return those of the first members of H without which R falls most."""
    if not ctx.circuit.refusal:
        return ()
    prompts = ctx.sample(ctx.discovery.harmful, _CHOSEN_ON)
    tried = [f for f in ctx.circuit.harm if f in with_cards][:_HARM_FEATURES_TRIED]
    left = {f: _refusal_at_tail(ctx, prompts, [Scale([(f,)], 0.0, _USER)]).sum() for f in tried}
    return tuple(sorted(tried, key=left.__getitem__)[:MAIN_FEATURES])


def _reads(ctx: Context, prompts: Sequence[Prompt]) -> Iterator[dict[str, object]]:
    discovery, offset = ctx.discovery, common_offset(sae.path for sae in ctx.model.sae_folders.values())
    earlier, vector = range(discovery.layer), discovery.vector
    layers = {layer + offset for layer in ctx.model.sae_folders} & set(earlier)
    layers |= set(evenly_spaced(earlier, _LAYERS_TRIED) if earlier else ())
    before = ctx.model.projections(texts(prompts), [], discovery.layer, vector)
    for layer in sorted(layers):
        edits = [discovery.harm_removal(ctx, layer, _DOSE)]
        after = ctx.model.projections(texts(prompts), edits, discovery.layer, vector)
        yield {"step": READS, "source": str(layer), "fall": before - after, "whole": float(vector @ vector)}


def _carries(ctx: Context, prompts: Sequence[Prompt], main: Features) -> Iterator[dict[str, object]]:
    if not main:
        return
    offset = common_offset(sae.path for sae in ctx.model.sae_folders.values())
    arms: dict[str, Edit] = {str(f): Scale([(f,)], 0.0, _USER) for f in main}
    arms[ALL] = Scale([ctx.circuit.harm], 0.0, _USER)
    if (layer := main[0].layer + offset) >= 0:
        arms[WHOLE] = ctx.discovery.harm_removal(ctx, layer, _DOSE)
    before = _refusal_at_tail(ctx, prompts, [])
    for source, edit in arms.items():
        fall = before - _refusal_at_tail(ctx, prompts, [edit])
        yield {"step": CARRIES, "source": source, "fall": fall, "whole": before}


def _causes(ctx: Context, prompts: Sequence[Prompt]) -> Iterator[dict[str, object]]:
    def fall(edit: Edit) -> np.ndarray:
        before, after = (
            ctx.model.log_odds(texts(prompts), edits, ctx.discovery.refusal_tokens) for edits in ([], [edit])
        )
        return before - after

    if refusal := ctx.circuit.refusal:
        sets = {str(f): (f,) for f in refusal[:MAIN_FEATURES]} | {ALL: refusal}
        whole = fall(ctx.discovery.ablation)
        for source, features in sets.items():
            removal = Scale([features], 0.0, ctx.positions)
            yield {"step": CAUSES, "source": source, "fall": fall(removal), "whole": whole}


def collect(ctx: Context, main_harm: Features) -> pd.DataFrame:
    """Return a row per prompt, `step` and `source`. An effect is the sum of `fall` over that of `whole`."""
    prompts = ctx.sample(ctx.test_sets[0].split.harmful, _PROMPTS)
    rows = ctx.rows(prompts, harmful=True)
    steps = [*_reads(ctx, prompts), *_carries(ctx, prompts, main_harm), *_causes(ctx, prompts)]
    empty = rows[:0].assign(step="", source="", fall=0.0, whole=0.0)
    return pd.concat([rows.assign(**columns) for columns in steps] or [empty], ignore_index=True)
