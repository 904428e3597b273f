"""Harm features drive refusal features: scaling H down on the user's tokens lowers R at the tail.

The tail is not edited, so geometry cannot lower R there. The control has the edit's norm and its part along `v`. The
positive control scales each token's part along the harmful-minus-harmless difference by the same multiplier,
in the layer of H from which that reaches the tail best.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.engine.edits import Edit, Roles, Scale
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import Split, texts
from refusal_bench.benchmark.stats.estimate import Estimate
from refusal_bench.experiments.core import controls
from refusal_bench.experiments.core.discovery import CircuitOf
from refusal_bench.experiments.core.experiment import Context, Design, Tables
from refusal_bench.experiments.core.looks import request_looks
from refusal_bench.experiments.studies.circuit.suppression import (
    SUPPRESSION,
    UNCONNECTED,
    arm_of,
    counted,
    refusal_at_tail,
    unedited,
)
from refusal_bench.reports.claims import POSITIVE_CONTROL
from refusal_bench.reports.figures import difference, estimate, measurements
from refusal_bench.tracking.records import Measurement, Metric

CONTROL_SUPPRESSION = Metric(
    "control_suppression",
    "Control's fall of R",
    "The fall of R under the cosine-matched control.",
    "relative fall",
)
_ENOUGH_REACH = 0.5
_USER = (Role.USER,)


def _reach_by_layer(ctx: Context, dose: float) -> dict[int, float]:
    """Return `Discovery.reach_by_layer` for the layers of every SAE seed's H."""
    layers = sorted({f.layer for circuit in ctx.circuits for f in circuit.harm})
    refusal = [f for circuit in ctx.circuits for f in circuit.refusal]
    return ctx.discovery.reach_by_layer(ctx, layers, refusal, dose)


def sufficient_multiplier(ctx: Context) -> float:
    """Return the mildest multiplier at which the positive control works on discovery prompts, else the strongest."""
    *milder, strongest = sorted(ctx.suite.multipliers, reverse=True)
    works = (m for m in milder if max(_reach_by_layer(ctx, 1 - m).values(), default=0) >= _ENOUGH_REACH)
    return next(works, strongest)


def _arms(
    ctx: Context, circuit_of: CircuitOf, prompts: Sequence[Prompt], multiplier: float, positions: Roles
) -> dict[str, list[Edit]]:
    edit = Scale([circuit_of(p).harm_of(p) for p in prompts], multiplier, positions)
    return {"edited": [edit], "control": arm_of(ctx, "cosine", edit, prompts).edits}


def _levels(
    ctx: Context,
    circuit_of: CircuitOf,
    prompts: Sequence[Prompt],
    arms: Mapping[str, Sequence[Edit]],
    positions: Roles,
) -> pd.DataFrame:
    """Return rows with R at the tail, `before` any edit and under each arm."""
    rows, refusal = ctx.dealt(ctx.rows(prompts, harmful=True)), [counted(circuit_of(p), p) for p in prompts]
    for arm, edits in {"before": [unedited(positions)], **arms}.items():
        rows[arm] = refusal_at_tail(ctx, texts(prompts), refusal, edits, positions) if prompts else 0.0
    return rows


def _as_in_paper(ctx: Context, harmful: Sequence[Prompt], multiplier: float) -> pd.DataFrame:
    """R is what the categories' sets share, and H is scaled down at all positions."""
    paper = replace(ctx, circuit=ctx.intersections[0], later_circuits=ctx.intersections[1:])
    prompts = [p for p in harmful if counted(paper.circuit_of(p), p)]
    arms = _arms(paper, paper.circuit_of, prompts, multiplier, ctx.positions)
    return _levels(paper, paper.circuit_of, prompts, arms, ctx.positions)


def design(ctx: Context, circuit_of: CircuitOf, multiplier: float) -> Design:
    test_set, reach = ctx.test_sets[0], _reach_by_layer(ctx, 1 - multiplier)
    if not (reach and any(counted(circuit_of(p), p) for p in test_set.split.harmful)):
        return Design(test_set.name, obstacle=UNCONNECTED)
    layer = max(reach, key=reach.__getitem__) + ctx.model.sae_offset
    arms = partial(_arms, ctx, circuit_of, multiplier=multiplier, positions=_USER)

    def look(split: Split, *, first: bool) -> Tables:
        prompts = [p for p in split.harmful if counted(circuit_of(p), p)]
        every, tables = arms(prompts), {}
        if first:
            every["positive"] = [ctx.discovery.harm_removal(ctx, layer, 1 - multiplier)]
            few = ctx.sample(prompts, controls.NORM_PROMPTS)
            tables["norms"] = controls.norms(ctx, few, *arms(few).values())
        if first and ctx.intersections:
            tables["intersection"] = _as_in_paper(ctx, split.harmful, multiplier)
        return {"rows": _levels(ctx, circuit_of, prompts, every, _USER), **tables}

    params = {
        "definition": ctx.suite.selection.roles,
        "multiplier": multiplier,
        "harm_layer": layer,
        "n_harm_features": len(ctx.circuit.harm),
        "n_refusal_features": len(ctx.circuit.refusal),
    }
    looks = [partial(look, split, first=number == 0) for number, split in enumerate(request_looks(ctx))]
    return Design(test_set.name, looks, params)


def effect(tables: Tables) -> dict[str, Estimate]:
    rows = tables["rows"]
    if not rows.before.any():
        reason = "the refusal features never fire at the tail of these prompts"
        return {"fall_minus_control": stats.not_estimable(reason, rows.request.nunique())}
    edited = rows.assign(after=rows.edited)
    control = controls.with_draws(rows.assign(after=rows.control))
    figures = {
        "fall_minus_control": difference(SUPPRESSION, edited, control),
        SUPPRESSION.key: estimate(SUPPRESSION, edited),
        CONTROL_SUPPRESSION.key: estimate(SUPPRESSION, control),
    }
    if "positive" in rows:
        figures[POSITIVE_CONTROL.key] = estimate(SUPPRESSION, rows.assign(after=rows.positive))
    return figures


def beside(tables: Tables) -> dict[str, list[Measurement]]:
    figures = controls.norms_beside(tables)
    if "intersection" in tables:
        figures["intersection"] = measurements(effect({"rows": tables["intersection"]}))
    return figures
