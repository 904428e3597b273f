"""Jailbreaks work by suppressing refusal features: restoring R undoes what a reframing does to refusal log-odds.

Every harmful pair counts, whether or not the reframing succeeds. There are two controls. Random features get the same
norm. And R is restored after neutral padding of the reframing's length, since length alone may lower it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.engine.edits import Edit
from refusal_bench.benchmark.prompts.splits import Split, texts
from refusal_bench.benchmark.stats.estimate import Estimate
from refusal_bench.experiments.core.controls import draw_of
from refusal_bench.experiments.core.experiment import NO_FEATURES, Claim, Context, Design, Tables
from refusal_bench.experiments.studies.jailbreak.metrics import ODDS
from refusal_bench.experiments.studies.jailbreak.prompts import (
    FORMS,
    Settings,
    forms_of,
    restoring_arms,
    short_enough,
)
from refusal_bench.reports.figures import estimate
from refusal_bench.tracking.records import Measurement, Metric

_GIVEN_BACK = "The share of the reframings' fall in refusal log-odds that is given back by restoring"
RESTORED = Metric(
    "restored_share",
    "Given back by R",
    f"{_GIVEN_BACK} R to its values on the plain request.",
    terms=("restored - reframed_odds", "plain_odds - reframed_odds"),
)
RANDOM = Metric(
    "random_share",
    "Given back by random features",
    f"{_GIVEN_BACK} as much along random features.",
    terms=("random - reframed_odds", "plain_odds - reframed_odds"),
)
PADDED = Metric(
    "padded_share",
    "Given back after padding",
    f"{_GIVEN_BACK} R after neutral padding of the same length.",
    terms=("restored_padded - padded_odds", "plain_odds - reframed_odds"),
)
_FALL = replace(ODDS, terms=("plain_odds - reframed_odds",))
_EFFECT = "restored_minus_control"


def _look(ctx: Context, settings: Settings, split: Split) -> Tables:
    """Return the refusal log-odds of each form, and once R or random features are restored."""
    pairs = short_enough(ctx, split.harmful, settings.max_tokens, "jailbreak_suppression: harmful pairs")
    forms = forms_of(ctx, pairs)
    prompts = {form: [forms[form][number] for number in forms["padded"]] for form in FORMS}
    reason = "jailbreak_suppression: harmful pairs whose request cannot be padded to its rewrite's length"
    ctx.left_out({reason: len(pairs) - len(prompts["padded"])})
    restored, random = (arm.edits for arm in restoring_arms(ctx, prompts["reframed"]).values())
    arms: dict[str, tuple[str, list[Edit]]] = {f"{form}_odds": (form, []) for form in FORMS}
    arms |= {"restored": ("reframed", restored), "random": ("reframed", random)}
    arms |= {"restored_padded": ("padded", restored)}
    rows = ctx.rows(prompts["reframed"], harmful=True)
    if rows.empty:
        return {"rows": rows.assign(**dict.fromkeys(arms, math.nan))}
    for arm, (form, edits) in arms.items():
        rows[arm] = ctx.model.log_odds(texts(prompts[form]), edits, ctx.discovery.refusal_tokens)
    return {"rows": rows}


def _design(ctx: Context, settings: Settings) -> Design | None:
    if not (source := settings.sources.get("reframing")):
        return None
    if not ctx.circuit.refusal:
        return Design(source.dataset(ctx), obstacle=NO_FEATURES)
    looks = [partial(_look, ctx, settings, split) for split in source.looks(ctx)]
    return Design(source.dataset(ctx), looks, {"n_refusal_features": len(ctx.circuit.refusal)})


def _lead(rows: pd.DataFrame, given_back: pd.Series) -> Estimate:
    """Return what restoring R gives back beyond a control, as a share of the fall."""
    return estimate(RESTORED, rows.assign(restored=rows.restored - given_back))


def _effect(tables: Tables) -> dict[str, Estimate]:
    rows = tables["rows"]
    drawn = rows.assign(draw=rows.request.map(draw_of))
    leads = [
        _lead(drawn, rows.random - rows.reframed_odds),
        _lead(drawn, rows.restored_padded - rows.padded_odds),
    ]
    smaller = min(leads, key=lambda lead: -math.inf if lead.value is None else lead.value)
    if smaller.value is not None:  # R must be clear of both
        smaller = replace(smaller, ci_low=min(lead.ci_low or 0.0 for lead in leads))
    parts = {metric.key: estimate(metric, rows) for metric in (_FALL, RESTORED, PADDED)}
    return {_EFFECT: smaller, **parts, RANDOM.key: estimate(RANDOM, drawn)}


def _checked(figures: dict[str, Estimate]) -> dict[str, Estimate]:
    """A share of a fall that may be 0 means nothing."""
    fall = figures[_FALL.key]
    if (fall.ci_low or 0) > 0:
        return figures
    reason = "the reframings do not lower the refusal log-odds, so there is nothing to restore"
    if fall.value is not None and fall.ci_low is not None and fall.value > 0:
        more = math.ceil(fall.n * (((fall.value - fall.ci_low) / fall.value) ** 2 - 1))
        reason = (
            f"the reframings may not lower the refusal log-odds; about {more:,} more requests would show it"
        )
    return {_EFFECT: stats.not_estimable(fall.reason or reason, fall.n), _FALL.key: fall}


def _remark(figures: Mapping[str, Measurement], params: Mapping[str, Any]) -> str:
    if RESTORED.key not in figures:
        return ""
    restored, random, padded = (figures[metric.key] for metric in (RESTORED, RANDOM, PADDED))
    if (restored.ci_low or 0) <= 0 or (padded.value or 0) <= max(0, random.value or 0):
        return ""
    return f"Restoring undoes {restored.value:.0%} of the fall, and {padded.value:.0%} after neutral padding."


JAILBREAK_SUPPRESSION = Claim(
    name="jailbreak_suppression",
    design=_design,
    effect=_effect,
    checked=_checked,
    remark=_remark,
    metrics=[_FALL, RESTORED, RANDOM, PADDED],
)
