"""Scaling H down, or a control in its place, and reading R at the tail and the probability of a refusal token.

A prompt is edited in its category's H. A member of R counts if it lies later than that H's first layer, and a prompt
with no such member is left out. H and R both lie near `v`, so the claim's control keeps the edit's part along `v`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from refusal_bench.benchmark import progress, stats
from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.engine.edits import CosineMatchedControl, Edit, NormMatchedControl, Roles, Scale
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import request_of, texts
from refusal_bench.experiments.core import controls
from refusal_bench.experiments.core.discovery import Circuit, CircuitOf, at_role
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.core.judging import holm_family
from refusal_bench.experiments.core.methods import Arm
from refusal_bench.reports.figures import difference, estimate, measurements
from refusal_bench.tracking.records import Metric, Result

ARMS = ("harm", "matched", "larger", "cosine")
_TIMES_LARGER = 100
UNCONNECTED = "no harm feature lies in an earlier layer than a refusal feature"
_PAIRED = "on the same prompts, with a p-value that is Holm-corrected for the other controls."

SUPPRESSION = Metric(
    "refusal_suppression",
    "Fall of R",
    "The relative fall of the refusal features at the end of the prompt, counting those in later layers "
    "than the first edited one: 1 is silenced, and below 0 is a rise.",
    "relative fall",
    terms=("before - after", "before"),
    headline=True,
    pooled=True,
)
PROB_DROP = Metric(
    "refusal_prob_drop",
    "Drop in P(refusal)",
    "How much less likely the reply is to open with a refusal token, as a difference of probabilities.",
    "difference",
    terms=("p_before - p_after",),
    headline=True,
)
GAP = Metric(
    "suppression_gap",
    "H minus control: fall of R",
    f"H's figure less the control's, {_PAIRED}",
    "difference",
    pooled=True,
)
PROB_GAP = Metric(
    "prob_drop_gap", "H minus control: drop in P", f"H's figure less the control's, {_PAIRED}", "difference"
)
METRICS = (SUPPRESSION, PROB_DROP, GAP, PROB_GAP)


def unedited(positions: Roles) -> Scale:
    """Return an edit that changes nothing. It is batched like a real one at `positions`, so both round alike."""
    return Scale([()], 1.0, positions)


def counted(circuit: Circuit, prompt: Prompt) -> Features:
    """Return the members of R that lie after the first layer of the prompt's H."""
    return circuit.refusal_after(circuit.harm_of(prompt))


def _other_features(ctx: Context, seed: int) -> pd.DataFrame:
    """Return the table of the features that a control may draw: those of that SAE seed in neither H nor R."""
    table, circuit = ctx.methods.discoveries[seed].table, ctx.circuits[seed]
    return table[~table.index.isin(selection.index_of([*circuit.harm, *circuit.refusal]))]


def _live_by_layer(table: pd.DataFrame) -> dict[int, Features]:
    return {
        layer: selection.features_of((rows[rows.live] if rows.live.any() else rows).index)
        for layer, rows in table.groupby("layer")
    }


def _cosine_control(ctx: Context, edit: Scale, seeds: Sequence[int], draws: Sequence[int]) -> list[Edit]:
    """Return `edit`'s norm and its part along `v`, with the rest along live features of H's layers."""
    pools, drawn = {seed: _live_by_layer(_other_features(ctx, seed)) for seed in set(seeds)}, []
    for seed, draw, harm in zip(seeds, draws, edit.sets, strict=True):
        rng = np.random.default_rng([ctx.suite.seed, draw])
        drawn.append(tuple(pool[rng.integers(len(pool))] for f in harm if (pool := pools[seed].get(f.layer))))
    turned = controls.along_features(ctx, edit, drawn)
    return [CosineMatchedControl(**vars(control), axis=ctx.discovery.vector) for control in turned]


def _matched_control(ctx: Context, edit: Scale, seeds: Sequence[int], draws: Sequence[int]) -> list[Edit]:
    @cache
    def pool(seed: int, harm: Features) -> pd.DataFrame:
        rows = _other_features(ctx, seed).index.union(selection.index_of(harm))
        return ctx.methods.discoveries[seed].table.loc[rows]

    drawn = [
        selection.matched_random(pool(seed, harm), harm, np.random.default_rng([ctx.suite.seed, draw]))
        for seed, draw, harm in zip(seeds, draws, edit.sets, strict=True)
    ]
    return [*controls.along_features(ctx, edit, drawn)]


def _larger_control(ctx: Context, edit: Scale, seeds: Sequence[int]) -> Scale:
    """Return the paper's control: in each layer, 100 other live features for each of H's, or all that there are."""

    @cache
    def larger(seed: int, harm: Features) -> Features:
        pools, rng = _live_by_layer(_other_features(ctx, seed)), np.random.default_rng(ctx.suite.seed)
        shuffled = {layer: [pool[i] for i in rng.permutation(len(pool))] for layer, pool in pools.items()}
        counts = sorted(Counter(f.layer for f in harm).items())
        return tuple(f for layer, count in counts for f in shuffled.get(layer, [])[: _TIMES_LARGER * count])

    return replace(edit, sets=list(map(larger, seeds, edit.sets)))


def arm_of(ctx: Context, name: str, edit: Scale, prompts: Sequence[Prompt]) -> Arm:
    """Return one of `ARMS`, given the `edit` that scales each prompt's H."""
    seeds, draws = [ctx.seed_of(request_of(p)) for p in prompts], controls.draws_of(prompts)
    if name == "cosine":
        return Arm(_cosine_control(ctx, edit, seeds, draws), draws)
    if name == "matched":
        return Arm(_matched_control(ctx, edit, seeds, draws), draws)
    return Arm([_larger_control(ctx, edit, seeds) if name == "larger" else edit])


def _below(edit: Any, layer: int) -> Edit:
    """Return a scaling, or its control, in the layers before `layer` alone."""
    if isinstance(edit, NormMatchedControl):
        return replace(edit, edit=_below(edit.edit, layer))  # type: ignore[arg-type]
    return replace(edit, sets=[tuple(f for f in features if f.layer < layer) for features in edit.sets])


def refusal_at_tail(
    ctx: Context, prompts: Sequence[str], sets: Sequence[Features], edits: Sequence[Edit], positions: Roles
) -> np.ndarray:
    """Return each prompt's summed set of R at the tail.

    An edit of the tail would change R directly in its own layer. So in that case each layer of R is read in a
    separate pass, in which only the earlier layers are edited.
    """

    def total(read: Sequence[Features], under: Sequence[Edit]) -> np.ndarray:
        return at_role(ctx.model.totals(prompts, read, under), Role.TAIL)[:, 0]

    if Role.TAIL not in positions:
        return total(sets, edits)
    by_layer = [
        total([tuple(f for f in own if f.layer == layer) for own in sets], [_below(e, layer) for e in edits])
        for layer in sorted({f.layer for own in sets for f in own})
    ]
    return np.sum(by_layer, axis=0)


def _falls(
    ctx: Context, circuit_of: CircuitOf, harmful: Sequence[Prompt], multiplier: float, positions: Roles
) -> pd.DataFrame:
    """Return a row per prompt and `arm`: R `before` and `after`, and P(refusal token) `p_before` and `p_after`."""
    prompts = [p for p in harmful if counted(circuit_of(p), p)]
    rows = ctx.dealt(ctx.rows(prompts, harmful=True))
    if not prompts:
        return rows.assign(arm="", draw=0, before=0.0, after=0.0, p_before=0.0, p_after=0.0)
    refusal = [counted(circuit_of(p), p) for p in prompts]
    edit = Scale([circuit_of(p).harm_of(p) for p in prompts], multiplier, positions)

    def read(edits: Sequence[Edit]) -> tuple[np.ndarray, np.ndarray]:
        level = refusal_at_tail(ctx, texts(prompts), refusal, edits, positions)
        log_odds = ctx.refusal_log_odds(prompts, edits).astype(float)
        return level, np.exp(-np.logaddexp(0, -log_odds))

    rows["before"], rows["p_before"] = read([unedited(positions)])
    tables = []
    for name in ARMS:
        with progress.stage(f"scaling down: {name}"):
            edits, draw = arm_of(ctx, name, edit, prompts)
            after, p_after = read(edits)
        tables.append(rows.assign(arm=name, draw=draw, after=after, p_after=p_after))
    return pd.concat(tables, ignore_index=True)


def collect(
    ctx: Context, circuit_of: CircuitOf, harmful: Sequence[Prompt], multiplier: float, positions: Roles
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the rows of every arm, and each arm's condition."""
    rows = _falls(ctx, circuit_of, harmful, multiplier, positions)
    unconnected = len(harmful) - int((rows.arm == "harm").sum())
    ctx.left_out(
        {"circuit: test prompts whose category has no harm feature before a refusal feature": unconnected}
    )
    params = {"multiplier": multiplier, "positions": "all" if Role.TAIL in positions else "user"}
    return rows, {arm: {"params": params, "artifacts": {}} for arm in ARMS}


def results(falls: pd.DataFrame, conditions: Mapping[str, Any], dataset: str) -> Iterator[Result]:
    by_arm = {arm: falls[falls.arm == arm] for arm in conditions}
    estimates = {
        arm: {m.key: estimate(m, rows) for m in (SUPPRESSION, PROB_DROP)} for arm, rows in by_arm.items()
    }
    for gap, metric in ((GAP, SUPPRESSION), (PROB_GAP, PROB_DROP)):
        family = {
            arm: difference(metric, by_arm["harm"], rows) for arm, rows in by_arm.items() if arm != "harm"
        }
        for arm, lead in holm_family(family).items():
            estimates[arm][gap.key] = lead
    for arm, rows in by_arm.items():
        figures = estimates[arm]
        if rows.empty:
            figures = dict.fromkeys(figures, stats.not_estimable(UNCONNECTED))
        method = "cossim_ap" if arm == "harm" else "random"
        params, files = conditions[arm]["params"], {"rows.parquet": rows, **conditions[arm]["artifacts"]}
        yield Result("circuit", method, dataset, f"suppress_{arm}", measurements(figures), params, files)
