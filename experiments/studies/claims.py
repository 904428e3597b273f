"""Testing the claims that a run's studies state, with more prompts for as long as those may decide one.

The looks are planned in advance, and the margins are widened for all that the data allow, taken or not.
`reports.claims` gives the verdicts.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import pandas as pd

from refusal_bench.benchmark import progress, stats
from refusal_bench.experiments.core.experiment import Claim, Context, Design, Evidence, Scored, Tables
from refusal_bench.experiments.core.seeds import pool_seeds, split_seeds
from refusal_bench.experiments.core.together import together_by_name
from refusal_bench.experiments.studies import circuit, cost, jailbreak, probes, steering
from refusal_bench.experiments.suites.declaration import STUDY_OF_CLAIM, ClaimSettings, Names, Need
from refusal_bench.reports.claims import CLAIMS, EFFECT, POSITIVE_CONTROL, TASK_CHANGE, TASK_FLIPS, verdict
from refusal_bench.reports.claims import EXPERIMENT as NAME
from refusal_bench.reports.figures import measurements, undealt
from refusal_bench.reports.sections import claims as claims_section
from refusal_bench.tracking.records import UNITS, Result

_STATED = {
    claim.name: claim
    for study in (steering, cost, circuit, jailbreak, probes)
    for claim in study.EXPERIMENT.claims
}
_PARTS = {
    metric.key: replace(
        metric, worse=None, terms=(), primary=(), headline=False, pooled=False, usual_methods=()
    )
    for claim in _STATED.values()
    for metric in claim.metrics
}
"""The metrics that claims borrow from their studies. Only the studies' copies are gated, paired or headlined."""
METRICS = (*(claim.metric for claim in CLAIMS.values()), POSITIVE_CONTROL, *_PARTS.values())
_BOUNDS = {metric.key: UNITS[metric.unit] for metric in METRICS}


def _results_of(claim: Claim, dataset: str, tables: Tables, widening: float) -> list[Result]:
    effect = {
        key: figure if key == POSITIVE_CONTROL.key else stats.widened(figure, widening, _BOUNDS[key])
        for key, figure in claim.effect(tables).items()
    }
    first_look = {name: rows[rows.look == 0] for name, rows in tables.items()}
    files = {"rows.parquet": tables["rows"]}
    return [
        Result(NAME, claim.name, dataset, EFFECT, measurements(effect), {}, files),
        *(Result(NAME, claim.name, dataset, *beside) for beside in claim.beside(first_look).items()),
    ]


def _seed_spreads(claim: Claim, tables: Tables, seeds: int) -> dict[str, float]:
    """Return the spread between SAE seeds of each figure that decides the claim."""
    if seeds < 2:
        return {}
    dealt, alike = claim.effect(tables), claim.effect({name: undealt(rows) for name, rows in tables.items()})
    deciding = {CLAIMS[claim.name].metric.key, TASK_CHANGE} & dealt.keys()
    return {key: stats.seed_spread(dealt[key], alike[key], seeds) for key in sorted(deciding)}


def _chosen(by_seed: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return each param's one value, or its value under each seed where those differ."""
    by_key = {key: [params[key] for params in by_seed] for key in by_seed[0]}
    return {key: values[0] if len(set(values)) == 1 else values for key, values in by_key.items()}


def _results(claim: Claim, evidence: Evidence, plan: Mapping[str, Any]) -> list[Result]:
    key = CLAIMS[claim.name].metric.key
    if obstacle := plan.get("obstacle"):
        untested = measurements({key: stats.not_estimable(obstacle)})
        return [Result(NAME, claim.name, plan["dataset"], EFFECT, untested)]
    tables = {
        PurePosixPath(file).stem: rows for file, rows in evidence.items() if file.startswith(f"{claim.name}/")
    }
    widening = stats.pocock_factor(plan["planned"])
    by_seed = [_results_of(claim, plan["dataset"], part, widening) for part in split_seeds(tables)]
    effect, *beside = pool_seeds(by_seed, METRICS)
    chosen, seeds = _chosen(plan["params"]), plan.get("dealt_seeds", 0)
    figures = {m.metric: m for result in (*beside, effect) for m in result.measurements}
    record = {
        "looks": plan["looks"],
        "planned_looks": len(plan["planned"]),
        "widened_by": widening,
        "sae_seeds": seeds or len(by_seed),
        "remark": claim.remark(figures, chosen),
    }
    if seeds:
        record["seed_spread"] = _seed_spreads(claim, tables, seeds)
    else:  # an earlier release tested every request under every seed
        effects = [m for results in by_seed for m in results[0].measurements if m.value is not None]
        record["by_seed"] = {
            k: [m.value for m in effects if m.metric == k] for k in (key, TASK_FLIPS) if k in figures
        }
    return [replace(effect, params=chosen | record), *(replace(result, params=chosen) for result in beside)]


def score(evidence: Evidence) -> list[Result]:
    plans = evidence["plans.json"]
    return [result for name, plan in plans.items() for result in _results(_STATED[name], evidence, plan)]


def _test(claim: Claim, design: Design, sizes: Sequence[int], seeds: int) -> tuple[Evidence, dict[str, Any]]:
    """Return the claim's tables and its plan."""
    plan: dict[str, Any] = {"dataset": design.dataset}
    if design.obstacle:
        return {}, plan | {"obstacle": design.obstacle}
    plan |= {
        "planned": list(sizes[: len(design.looks)]),
        "params": [dict(design.params)],
        "dealt_seeds": seeds,
    }
    parts = defaultdict(list)
    for number, look in enumerate(design.looks):
        with progress.stage(f"look {number + 1}"):
            for name, rows in look().items():
                parts[f"{claim.name}/{name}.parquet"].append(rows.assign(look=number))
        evidence = {file: pd.concat(tables, ignore_index=True) for file, tables in parts.items()}
        plan["looks"] = number + 1
        if not verdict(claim.name, _results(claim, evidence, plan)).wants_cases:
            break
    return evidence, plan


def collect(ctx: Context) -> Evidence:
    """Test each claim that the run's studies state."""
    suite, studies = ctx.suite, ctx.plan.experiments

    def test(claim: Claim) -> tuple[Evidence, dict[str, Any]] | None:
        with progress.stage(claim.name):
            design = claim.design(ctx, suite.section(STUDY_OF_CLAIM[claim.name]))
            return _test(claim, design, suite.claim_settings.looks, len(ctx.model.seeds)) if design else None

    stated = [
        name for name in _STATED if name in suite.claim_settings.only and STUDY_OF_CLAIM[name] in studies
    ]
    evidence: dict[str, Any] = {}
    plans = {}
    for name, tested in together_by_name({name: partial(test, _STATED[name]) for name in stated}).items():
        if tested:
            tables, plans[name] = tested
            evidence |= tables
    return evidence | {"plans.json": plans} if plans else {}


EXPERIMENT = Scored(
    name=NAME,
    settings=ClaimSettings,
    score=score,
    metrics=METRICS,
    sections=[claims_section.build],
    names=Names(tuple(CLAIMS), tuple(CLAIMS)),
    needs=lambda _: Need.FEATURES,
    work=lambda *_: [],
    order=25,
    priority=95,
)
