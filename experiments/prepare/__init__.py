"""The steps of preparing a run, in order. Each takes the last one's frozen result and returns another."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.errors import TooFewCases
from refusal_bench.benchmark.models import encoder
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.core.engine import Engine
from refusal_bench.experiments.core.experiment import Context, EvalSet
from refusal_bench.experiments.core.methods import Methods
from refusal_bench.experiments.core.paraphrases import without_paraphrases
from refusal_bench.experiments.core.together import together
from refusal_bench.experiments.prepare.direction import choosing_split, find_direction, screen
from refusal_bench.experiments.prepare.features import by_intersection, describe_features, find_circuits
from refusal_bench.experiments.prepare.model import open_model, tuned
from refusal_bench.experiments.prepare.saes import with_random_dictionary, with_saes
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.plan import Plan


def open_context(plan: Plan, cache: Cache, model: CachedModel | None = None) -> Context:
    """Return a context with the model alone. Unless `model` is given, it is fetched and given any safety tune."""
    with progress.stage("finding paraphrases"):
        plan = without_paraphrases(plan, cache)
        encoder.release()
    if model is None:
        model = open_model(plan.suite.model, cache)
        model = tuned(model, plan) if plan.suite.tune.enabled else model
    test_sets = [EvalSet(name, split) for name, split in plan.data.tests.items()]
    ctx = Context(plan, model, plan.warnings, test_sets)
    route, fault = model.route
    if fault:
        tried = "fast path" if plan.suite.model.fast else "padded batch"
        ctx.warn("slow_route", route=route, tried=tried, fault=fault)
    return ctx


def within_reach(ctx: Context) -> Context:
    """Leave out the studies that need attribution, if the model gives no true gradients."""
    if ctx.plan.needs < Need.FEATURES or ctx.model.chat.template.must_reason:
        return ctx
    if not (fault := ctx.model.gradient_fault):
        return ctx
    ctx.warn("no_gradients", fault=fault)
    possible = [name for name in ctx.plan.experiments if ctx.suite.needs([name]) < Need.FEATURES]
    return replace(ctx, plan=replace(ctx.plan, experiments=possible))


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


def with_features(ctx: Context) -> Context:
    """Given what `with_direction` returned, find any SAEs, and each SAE seed's features."""
    if ctx.plan.needs < Need.FEATURES:
        return ctx
    ctx.model.check_gradients()
    with progress.stage("SAEs"):
        engine = Engine(ctx.plan, with_saes(ctx, ctx.discovery), ctx.warnings)
    with progress.stage("attribution"):
        described: dict[Methods, Methods] = {}
        for methods in dict.fromkeys(test_set.methods for test_set in ctx.test_sets):
            first, *later = describe_features(engine, methods.discovery)
            described[methods] = Methods(engine, first, ctx.validation, later)
        test_sets = [EvalSet(s.name, s.split, described[s.methods]) for s in ctx.test_sets]
        circuit, *later_circuits = find_circuits(engine, test_sets[0].methods.discoveries)
    ctx = Context(engine.plan, engine.model, engine.warnings, test_sets, circuit, later_circuits)
    return _with_further_controls(ctx) if ctx.suite.claim_settings.further_controls else ctx


def _with_further_controls(ctx: Context) -> Context:
    """Add the random dictionary and the paper's R and H. They decide no verdict, so their warnings are dropped."""
    suite, studies, claims = ctx.suite, ctx.plan.experiments, ctx.suite.claim_settings.only
    steered = getattr(suite.section("steering"), "methods", ()) if "steering" in studies else ()
    if "few_features" in claims and "cossim_ap" in steered and suite.sae.is_trained:
        with progress.stage("a random dictionary"):
            engine = Engine(ctx.plan, with_random_dictionary(ctx), [])
            [discovery] = describe_features(engine, ctx.discovery)
        ctx = replace(ctx, random_dictionary=Methods(engine, discovery, ctx.validation))
    if "harm_drives_refusal" in claims and "circuit" in studies:
        circuits = by_intersection(Engine(ctx.plan, ctx.model, []), ctx.methods.discoveries)
        ctx = replace(ctx, intersections=circuits if any(circuit.harm for circuit in circuits) else ())
    return ctx


def prepare(ctx: Context) -> Context:
    """Given what `open_context` returned, find all else that the plan needs."""
    return with_features(with_direction(ctx))
