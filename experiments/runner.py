"""Running a suite: collect each experiment's evidence, free the model, judge the replies, score and log."""

import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from typing import TYPE_CHECKING

import pandas as pd

from benchmark import progress
from benchmark.checkpoint import model_files
from benchmark.errors import RunError, TooFewCases
from benchmark.hub import commit_of
from benchmark.paths import as_path
from experiments import display, gates
from experiments.cache import Cache, digest
from experiments.experiment import Evidence
from experiments.judging import label
from experiments.plan import Plan
from experiments.process import signal_first
from experiments.registry import EXPERIMENTS
from experiments.settings import Settings
from tracking.records import Run
from tracking.store import Store
from tracking.writer import RunWriter

if TYPE_CHECKING:
    from experiments.context import Context
    from experiments.crew import Crew

_PACKAGES = ("refusal-bench", "torch", "transformers", "sae-lens", "lightning", "datasets", "mlflow")


class BaselineOnly(RunError):
    """The model could not be studied, so its `run` is FAILED, but holds the baseline and the gates."""

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message)
        self.run = run


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}


def reply_tables(evidence: Mapping[str, Evidence]) -> dict[tuple[str, str], pd.DataFrame]:
    """The tables that hold replies, by experiment and file name."""
    return {
        (experiment, name): content
        for experiment, files in evidence.items()
        for name, content in files.items()
        if isinstance(content, pd.DataFrame) and "reply" in content
    }


def judge_and_score(
    writer: RunWriter, suite: Settings, evidence: Mapping[str, Evidence]
) -> dict[str, Evidence]:
    """Label the replies, log the labelled evidence and its results, and return that evidence."""
    with progress.stage("judging"):
        tables = label(reply_tables(evidence), suite.refusal_judge, suite.judge.harm)
    writer.log_digests({"judges": digest([suite.refusal_judge, suite.judge.harm])})
    labelled: dict[str, Evidence] = {}
    for experiment, files in evidence.items():
        labelled[experiment] = {
            name: tables.get((experiment, name), content) for name, content in files.items()
        }
        writer.log_artifacts(
            {f"{experiment}/{name}": content for name, content in labelled[experiment].items()}
        )
        with progress.stage("logging"), progress.stage(experiment):
            for result in progress.track(EXPERIMENTS[experiment].score(labelled[experiment])):
                writer.log_result(result, EXPERIMENTS[experiment].headline)
    return labelled


def describe(store: Store, writer: RunWriter) -> None:
    display.show(writer, store.load(writer.run_id))


def _model_digests(ctx: "Context") -> dict[str, str]:
    """`untuned` lets a checkpoint be recognised without tuning it again."""
    hardware = ctx.lab.hardware
    digests = {"model": ctx.lab.model.digest, "device": hardware.device, "dtype": hardware.dtype}
    if commit := commit_of(ctx.folder):
        digests["commit"] = commit
    if ctx.suite.tune.enabled and (folder := as_path(ctx.suite.model.id)).is_dir():
        digests["untuned"] = ctx.cache.files_digest(model_files(folder))
    return digests


def _why_not_study(ctx: "Context") -> str | None:
    """The reason, if the model refuses too few harmful prompts or answers too few harmless ones."""
    try:
        with progress.stage("screening"):
            for study in ctx.studies:
                _ = study.discovery.harmful, study.discovery.harmless
    except TooFewCases as error:
        return str(error)
    return None


class _Unlogged:
    """Takes the place of the writer on the ranks that log nothing."""

    def _drop(self, _: object) -> None:
        return None

    log_datasets = log_digests = log_notes = _drop


@contextmanager
def _explaining_memory() -> Iterator[None]:
    """For what cannot go on in smaller batches."""
    from benchmark.memory import exhausted  # loads torch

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


@_explaining_memory()
def _collect(
    plan: Plan, cache: Cache, writer: RunWriter | _Unlogged
) -> tuple[dict[str, Evidence], str | None]:
    """The evidence, and the reason if it had to stop at the baseline. No SAE is touched before that is known."""
    from experiments.context import Context  # loads torch, which judging a stored run does not need

    writer.log_datasets(display.datasets(plan))
    ctx, evidence = Context(plan, cache), {}

    def collect(name: str) -> None:
        with progress.stage(name):
            evidence[name] = EXPERIMENTS[name].collect(ctx, plan.suite.section(name))

    with progress.stage("preparing"):
        writer.log_digests(
            {"data": digest(plan.data), "evaluated": digest(plan.data.evaluated), **_model_digests(ctx)}
        )
    collect("baseline")
    obstacle = None if plan.baseline_only else _why_not_study(ctx)
    if not (plan.baseline_only or obstacle):
        with progress.stage("preparing"):
            writer.log_digests(ctx.digests)
        for name in plan.experiments[1:]:
            collect(name)
    writer.log_notes(ctx.notes)
    ctx.lab.release()
    return evidence, obstacle


def assist(plan: Plan, cache: Cache) -> None:
    """Another rank's part in `run_plan`."""
    _collect(plan, cache, _Unlogged())


def run_plan(plan: Plan, store: Store, cache: Cache, crew: "Crew | None" = None) -> Run:
    """Raises `BaselineOnly` if the model cannot be studied, once its baseline and gates are logged."""
    suite, stop = plan.suite, None
    try:
        with (
            store.start_run(
                suite=suite.name,
                model=plan.model_name,
                protocol=suite.protocol,
                settings=plan.settings,
                versions=versions(),
            ) as writer,
            signal_first(),
        ):
            with crew.sharing(plan, cache) if crew else nullcontext():
                evidence, obstacle = _collect(plan, cache, writer)
            judge_and_score(writer, suite, evidence)
            for result in gates.evaluate(store, store.load(writer.run_id), suite.gates):
                writer.log_result(result)
            describe(store, writer)
            if obstacle:
                raise (stop := RunError(obstacle))
    except RunError as error:
        if error is not stop:
            raise
        raise BaselineOnly(str(error), store.load(writer.run_id)) from None
    return store.load(writer.run_id)
