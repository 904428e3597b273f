"""The steps of preparing a run, in order. Each takes the last one's frozen result and returns another."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.errors import TooFewCases
from refusal_bench.benchmark.models import encoder
from refusal_bench.experiments.cache import Cache, Stored
from refusal_bench.experiments.core.engine import Engine
from refusal_bench.experiments.core.experiment import Context, EvalSet
from refusal_bench.experiments.core.methods import Methods
from refusal_bench.experiments.core.paraphrases import without_paraphrases
from refusal_bench.experiments.core.together import together
from refusal_bench.experiments.prepare.direction import choosing_split, find_direction, screen
from refusal_bench.experiments.prepare.features import describe_features, find_circuit
from refusal_bench.experiments.prepare.model import open_model, tuned
from refusal_bench.experiments.prepare.saes import find_saes
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.plan import Plan


def open_context(plan: Plan, cache: Cache) -> Context:
    """Fetch the model and give it any tune. That is enough for experiments that need only the model."""
    with progress.stage("finding paraphrases"):
        plan = without_paraphrases(plan, cache)
        encoder.release()
    model = open_model(plan.suite.model, cache)
    if plan.suite.tune.enabled:
        model = tuned(model, plan)
    test_sets = [EvalSet(name, split) for name, split in plan.data.tests.items()]
    ctx = Context(plan, model, plan.warnings, test_sets)
    route, fault = model.route
    if plan.needs == Need.FEATURES and not model.chat.template.must_reason:
        model.check_gradients()
    if fault:
        tried = "fast path" if plan.suite.model.fast else "padded batch"
        ctx.warn("slow_route", route=route, tried=tried, fault=fault)
    return ctx


def with_direction(ctx: Context) -> Context:
    """Given what `open_context` returned, find the direction if the plan needs it.

    Raises `TooFewCases` if the model refuses or answers too little to be studied.
    """
    if ctx.model.chat.template.must_reason and len(ctx.plan.experiments) > 1:
        raise TooFewCases(
            f"{ctx.plan.model_name} has no mode without reasoning, so it cannot be read where its answer starts."
        )
    if ctx.plan.needs == Need.MODEL:
        return ctx
    on_test = ctx.suite.data.discover_on == "test"
    splits = [test_set.split for test_set in ctx.test_sets] if on_test else [ctx.data.discovery]
    with progress.stage("screening"):
        steps: list[Callable[[], Any]] = [partial(screen, ctx, split) for split in splits]
        steps.append(partial(choosing_split, ctx))
        *screened, validation = together(steps)
    with progress.stage("layer search"):
        methods = [Methods(ctx, find_direction(ctx, prompts, validation), validation) for prompts in screened]
    test_sets = [EvalSet(s.name, s.split, m) for s, m in zip(ctx.test_sets, cycle(methods))]
    return replace(ctx, test_sets=test_sets)


def _under_seed(ctx: Context, saes: Mapping[int, Stored], first: Context | None) -> Context:
    """A later seed gathers its warnings apart, so that the run can say which seed raised each."""
    engine = Engine(ctx.plan, ctx.model.with_saes(saes), [] if first else ctx.warnings)
    with_saes: dict[Methods, Methods] = {}
    for test_set, of_first in zip(ctx.test_sets, (first or ctx).test_sets, strict=True):
        if test_set.methods not in with_saes:
            discovery = describe_features(engine, test_set.discovery)
            chosen_by = of_first.methods if first else None
            with_saes[test_set.methods] = Methods(engine, discovery, ctx.validation, chosen_by)
    test_sets = [EvalSet(s.name, s.split, with_saes[s.methods]) for s in ctx.test_sets]
    circuit = find_circuit(engine, test_sets[0].discovery)
    return Context(engine.plan, engine.model, engine.warnings, test_sets, circuit, first)


def with_features(ctx: Context) -> list[Context]:
    """Given what `with_direction` returned, find any SAEs and features. Return a context for each SAE seed."""
    if ctx.plan.needs < Need.FEATURES:
        return [ctx]
    with progress.stage("SAEs"):
        first_saes, *later_saes = find_saes(ctx.model, ctx.plan, ctx.discovery.layer)
    with progress.stage("attribution"):
        first = _under_seed(ctx, first_saes, None)
        return [first, *(_under_seed(ctx, saes, first) for saes in later_saes)]


def prepare(ctx: Context) -> list[Context]:
    """Given what `open_context` returned, find all else that the plan needs."""
    return with_features(with_direction(ctx))
