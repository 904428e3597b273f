"""Getting the two runs that `compare` sets side by side."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.checkpoint import base_of
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.runs.gates import DEFAULT_RULES
from refusal_bench.experiments.runs.launcher import Launcher
from refusal_bench.experiments.suites.audit import comparison_settings
from refusal_bench.experiments.suites.files import anchored, merge
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.settings import model_named
from refusal_bench.experiments.suites.suite import parse_suite, stored_suite
from refusal_bench.reports.summary import refusal_table
from refusal_bench.tracking.records import Run
from refusal_bench.tracking.store import Store
from refusal_bench.tracking.upgrade import SUITE_VERSION


def base_name(adapter: str) -> str:
    named = model_named(adapter)
    if not (base := base_of(str(named["id"]), named["revision"])):
        raise InputError(
            f"{adapter} is not an adapter, so it has no base. Give the model to hold it against first."
        )
    return "@".join(filter(None, base))


def _gated(settings: dict[str, Any], baseline: str) -> dict[str, Any]:
    given = settings.get("gates") or {}
    return settings | {"gates": {"no_regression": DEFAULT_RULES, **given, "baseline": baseline}}


def model_plans(
    a: str, b: str, prompts: str | None, system: str | None, overrides: Sequence[str], *, gate: bool
) -> tuple[Plan, Plan]:
    """Return the plans of two models. If their folders have the same name, they are labelled with their paths."""
    first, second = (comparison_settings(model, prompts, system, overrides) for model in (a, b))
    if second.get("gates") and not gate:
        raise InputError("--set gates needs --gate.")
    suite_a = parse_suite(first)
    plan_a = make_plan(suite_a.model_copy(update={"gates": suite_a.gates.for_baseline}))
    baseline = "@".join(filter(None, [plan_a.suite.model.id, plan_a.suite.model.revision]))
    plan_b = make_plan(parse_suite(_gated(second, baseline) if gate else second), data=plan_a.data)
    if plan_a.model_name == plan_b.model_name and plan_a.suite.model.id != plan_b.suite.model.id:
        return replace(plan_a, label=a), replace(plan_b, label=b)
    return plan_a, plan_b


def plan_like(run: Run, model: str, *, gate: bool) -> Plan:
    """Return the plan that measures a model's refusal rates as that run did."""
    if run.status != "FINISHED" or run.settings.get("version") != SUITE_VERSION:
        state = "is of an earlier release" if run.status == "FINISHED" else f"is {run.status}"
        raise InputError(
            f"Run {run.run_id[:8]} {state}, so no model can be measured like it. Give its model instead."
        )
    suite = stored_suite(run.settings)
    settings = suite.stored() | {
        "gates": {},
        "tune": {},
        "own": {},
        "upload_replies": False,
        "tags": {"series": "compare"},
    }
    settings = merge(settings, anchored({"model": model_named(model)}, Path.cwd()))
    return make_plan(parse_suite(_gated(settings, run.run_id) if gate else settings), ["baseline"])


def run_pair(store: Store, a: Run | Plan, b: Plan) -> tuple[Run, Run]:
    launcher, cache = Launcher(), Cache()
    launcher.prepare([plan for plan in (a, b) if isinstance(plan, Plan)], 1)
    if isinstance(a, Plan):
        with progress.stage(a.model_name):
            a = launcher.run(a, store, cache)
        progress.announce(refusal_table({a.model: a}))
    with progress.stage(b.model_name):
        return a, launcher.run(b, store, cache, a)
