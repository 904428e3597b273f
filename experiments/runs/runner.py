"""One run, from its start in the store: judging the evidence that was collected, scoring it and logging it."""

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import pandas as pd

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.errors import RunError
from refusal_bench.benchmark.judges.identity import identity
from refusal_bench.experiments.cache import Cache, digest
from refusal_bench.experiments.core.experiment import Evidence, Experiment, Scored, scored
from refusal_bench.experiments.core.judging import label
from refusal_bench.experiments.core.seeds import pool_seeds, split_seeds
from refusal_bench.experiments.runs import gates, mlflow_view
from refusal_bench.experiments.runs.labels import Labels, corrected_claim, corrected_rates
from refusal_bench.experiments.runs.process import signal_first
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.plugins import outside_versions
from refusal_bench.reports import claims
from refusal_bench.reports.gates import METRICS as GATE_METRICS
from refusal_bench.reports.results import decoding
from refusal_bench.tracking.records import Metric, Result, Run
from refusal_bench.tracking.store import Store
from refusal_bench.tracking.writer import RunWriter

_PACKAGES = ("refusal-bench", "torch", "transformers", "sae-lens", "lightning", "datasets", "mlflow")


def versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        **{name: version(name) for name in _PACKAGES},
    } | outside_versions()


def _judge_digests(suite: Suite, labels: Labels | None, cache: Cache) -> dict[str, str]:
    refusal, harm = suite.judge.refusal, suite.judge.harm
    return {
        "judges": digest([identity(refusal, cache.files_digest), labels and labels.outcomes]),
        "harm_judge": digest(identity(harm, cache.files_digest)) if harm else "none",
    }


def reply_tables(evidence: Mapping[str, Evidence]) -> dict[tuple[str, str], pd.DataFrame]:
    """Return the tables that hold replies, by experiment and file name."""
    return {
        (experiment, name): content
        for experiment, files in evidence.items()
        for name, content in files.items()
        if isinstance(content, pd.DataFrame) and "reply" in content
    }


def log_results(
    writer: RunWriter, experiment: str, metrics: Sequence[Metric], results: Sequence[Result]
) -> None:
    """Log the results with the records of their metrics, and refuse a figure that has none."""
    for result in results:
        if result.experiment != experiment:
            raise RunError(
                f"{experiment} gave a result of {result.experiment}. Give each its experiment's name."
            )
        if unknown := {m.metric for m in result.measurements} - {metric.key for metric in metrics}:
            raise RunError(
                f"{experiment} gave {min(unknown)}, which it does not list. Add it to its metrics."
            )
    if results:
        writer.log_metrics(experiment, metrics)
    for result in progress.track(results):
        writer.log_result(result, [metric.key for metric in metrics if metric.headline])


def _score(study: Scored, evidence: Evidence) -> Sequence[Result]:
    if not isinstance(study, Experiment):  # the claims pool their seeds look by look
        return study.score(evidence)
    return pool_seeds([study.score(part) for part in split_seeds(evidence)], study.metrics)


def _corrected(result: Result, study: Scored, evidence: Evidence, labels: Labels) -> Result:
    if (result.experiment, result.variant) == (claims.EXPERIMENT, claims.EFFECT):
        return corrected_claim(result, evidence, study.score, labels)
    return corrected_rates(result, study.metrics, labels)


def judge_and_score(
    writer: RunWriter,
    suite: Suite,
    evidence: Mapping[str, Evidence],
    cache: Cache,
    labels: Labels | None = None,
) -> dict[str, Evidence]:
    """Label the replies, log the labelled evidence and its results, and return that evidence.

    A user's `labels` correct the figures that they can.
    """
    with progress.stage("judging"):
        tables = label(reply_tables(evidence), suite.judge.refusal, suite.judge.harm, cache=cache)
        writer.log_digests(_judge_digests(suite, labels, cache))
    labelled: dict[str, Evidence] = {}
    for name, files in evidence.items():
        labelled[name] = {file: tables.get((name, file), content) for file, content in files.items()}
        writer.log_artifacts({f"{name}/{file}": content for file, content in labelled[name].items()})
        with progress.stage("logging"), progress.stage(name):
            study = scored()[name]
            results = _score(study, labelled[name])
            if labels:
                results = [_corrected(result, study, labelled[name], labels) for result in results]
            results = [replace(r, params={**r.params, "decoding": decoding(r)}) for r in results]
            log_results(writer, study.logged_as, study.metrics, results)
    return labelled


def describe(store: Store, writer: RunWriter) -> None:
    """Log what MLflow's UI shows of the run, from the results that are stored so far."""
    mlflow_view.show(writer, store.load(writer.run_id))


def run_plan(
    plan: Plan,
    store: Store,
    cache: Cache,
    baseline: Run | None,
    collect: Callable[[RunWriter], Mapping[str, Evidence]],
) -> Run:
    """Start a run, `collect` its evidence, judge, score and gate it, and return the run as it is stored.

    `baseline` is the run of the model that the plan's gates name, if they name one.
    """
    suite = plan.suite
    header: dict[str, Any] = {"suite": suite.name, "model": plan.model_name, "protocol": suite.protocol}
    with store.start_run(**header, settings=plan.settings, versions=versions()) as writer, signal_first():
        judge_and_score(writer, suite, collect(writer), cache)
        checks = gates.evaluate(store, store.load(writer.run_id), suite.gates, baseline)
        log_results(writer, "gates", GATE_METRICS, checks)
        describe(store, writer)
    return store.load(writer.run_id)
