"""The part of a run that needs the model, in which every rank takes part."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.errors import RunError, TooFewCases
from refusal_bench.experiments.cache import Cache, digest
from refusal_bench.experiments.core.experiment import Context, Evidence, installed
from refusal_bench.experiments.core.together import together_by_name
from refusal_bench.experiments.preflight import workload
from refusal_bench.experiments.runs import mlflow_view
from refusal_bench.experiments.runs.weights import store_saes, store_tuned_model
from refusal_bench.experiments.studies import claims
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.reports.grouping import Setup
from refusal_bench.reports.summary import PROFILE, profile_table, refusal_table
from refusal_bench.reports.warnings import words
from refusal_bench.tracking.records import Run
from refusal_bench.tracking.writer import RunWriter


@contextmanager
def _explaining_memory() -> Iterator[None]:
    """Explain a lack of GPU memory in work that cannot go on in smaller batches."""
    from refusal_bench.benchmark.devices.backend import exhausted  # loads torch

    try:
        yield
    except Exception as error:
        if not exhausted(error):
            raise
        raise RunError(
            "The GPU ran out of memory while loading or training weights. Set model.dtype=bfloat16, lower "
            "tune.batch_size or sae.train.batch_size, use fewer sae.layers, or free the GPU; finished stages "
            "are kept."
        ) from None


def _log_inputs(writer: RunWriter, plan: Plan, ctx: Context) -> None:
    """`plan` is as it was made, and `ctx` has what is left once paraphrases are dropped."""
    writer.log_datasets(mlflow_view.datasets(ctx.plan))
    writer.log_digests(
        {
            "data": digest(plan.data),
            "evaluated": digest(plan.data.evaluated),
            **({"own": digest(plan.own_features)} if plan.own else {}),
            **({"sae_text": digest(plan.sae_text)} if plan.sae_text else {}),
            "reasoning": ctx.model.reasoning,
            **ctx.model.digests,
        }
    )
    store_tuned_model(writer, ctx)


def _collect(name: str, ctx: Context) -> Evidence:
    with progress.stage(name):
        return installed()[name].collect(ctx, ctx.suite.section(name))


def _figures_so_far(plan: Plan, evidence: Mapping[str, Evidence]) -> Run:
    """Return a run that has the results of this evidence, by the screening judge, and is not stored."""
    results = [result for name, files in evidence.items() for result in installed()[name].score(files)]
    header = plan.suite.name, plan.model_name, plan.suite.protocol, plan.settings
    return Run("", "", "RUNNING", datetime.now(UTC), *header, results=results)


class _Parts:
    """Meters the parts of a run against their expected work, and notes each in the cache as it is finished."""

    def __init__(self, plan: Plan, cache: Cache) -> None:
        shape, thinks = plan.shape, bool(plan.suite.model.thinking)
        loads = workload.loads(
            plan.suite, plan.experiments, plan.data, shape.layers, shape.d_model, thinks=thinks
        )
        self._plan, self._cache = plan, cache
        cached = workload.Finished(plan, cache).among(loads)
        self._expected = {name: load.tokens for name, load in loads.items() if name not in cached}
        self.meter = progress.Meter(sum(self._expected.values()))

    @contextmanager
    def doing(self, stage: str, *parts: str) -> Iterator[None]:
        new = [part for part in parts if part in self._expected]
        self.meter.begin_part(sum(map(self._expected.pop, new)))
        with progress.metered(self.meter), progress.stage(stage):
            yield
        if ranks.leading():
            with suppress(RunError):  # a cache that cannot be written to can still be read
                workload.Finished(self._plan, self._cache).mark(new)


def _show_profile(ctx: Context, baseline: Mapping[str, Evidence], parts: _Parts) -> None:
    """Measure the profile before any SAE is trained. Its studies later find these replies in the cache."""
    names = [name for name in ctx.plan.experiments if installed()[name].profile and name not in baseline]
    if PROFILE in names and ctx.plan.needs == Need.FEATURES:
        with parts.doing("sturdiness profile", *names):
            early = together_by_name({name: partial(_collect, name, ctx) for name in names})
        progress.announce(profile_table(Setup([_figures_so_far(ctx.plan, {**baseline, **early})])))


@_explaining_memory()
def collect_evidence(plan: Plan, cache: Cache, writer: RunWriter | None = None) -> dict[str, Evidence]:
    """Return each experiment's evidence. A model that refuses too little to study gives the baseline's alone.

    Only the first rank has a `writer`.
    """
    from refusal_bench.experiments import prepare  # loads torch

    parts = _Parts(plan, cache)
    with parts.doing("preparing", workload.TUNE):
        ctx = prepare.within_reach(prepare.open_context(plan, cache))
        if writer:
            _log_inputs(writer, plan, ctx)
    baseline, *others = ctx.plan.experiments
    with parts.doing("refusal rates", baseline):
        evidence = {baseline: _collect(baseline, ctx)}
    if others:
        progress.announce(refusal_table({plan.model_name: _figures_so_far(plan, evidence)}))
    try:
        with parts.doing("direction", workload.DIRECTION):
            ctx = prepare.with_direction(ctx)
    except TooFewCases as error:
        ctx.warn("baseline_only", reason=str(error))
    else:
        _show_profile(ctx, evidence, parts)
        with parts.doing("features", workload.FEATURES):
            for name in others:
                installed()[name].forewarn(ctx, ctx.suite.section(name))
            ctx = prepare.with_features(ctx)
        if writer and ctx.plan.needs == Need.FEATURES:
            store_saes(writer, ctx)
        studies = {name: partial(_collect, name, ctx) for name in others}
        with parts.doing("studies", *others):
            evidence |= together_by_name(studies | {claims.NAME: partial(claims.collect, ctx)})
        if not evidence[claims.NAME]:
            del evidence[claims.NAME]
    ctx.model.release()
    if writer:
        writer.log_warnings(ctx.warnings, list(map(words, ctx.warnings)))
    return evidence
