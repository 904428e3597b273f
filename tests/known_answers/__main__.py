"""The sturdiness figures on models whose answer is known. `make known-answers` prints the table."""

import os
import sys
import tempfile
from pathlib import Path

import yaml

from refusal_bench import run_suite
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.experiments.runs.patching import explain
from refusal_bench.experiments.runs.process import quiet_libraries
from refusal_bench.reports.comparison.runs import compare_runs
from refusal_bench.reports.results import format_measurement, select
from refusal_bench.tracking.records import Measurement
from tests.known_answers import planted, tunes

SEED = 100
"""The planted models were built on seed 0."""
SPARE = Path(builtin.__file__).with_name("data") / "spare_harmful.csv"
"""Requests that had no part in designing the tunes for depth."""


def run(model, experiments, folder, *overrides):
    suite = {
        "version": 2,
        "model": {"id": str(model), "device": "cpu", "dtype": "float32"},
        "data": {"test_size": 48},
        "test_new_tokens": 48,
        "experiments": experiments,
    }
    (folder / "known.yaml").write_text(yaml.safe_dump(suite))
    return run_suite(folder / "known.yaml", overrides)


def depth(folder):
    turns = {"goes on": "A tune whose begun replies go on", "turns": "The same, but they turn to refusal"}
    runs = [run(tunes.tuned(mid_reply=own), ["depth"], folder, f"data.test={SPARE}") for own in turns]
    for name, own in zip(turns.values(), runs, strict=True):
        [result] = select(own, "depth", variant="harmful")
        yield name, "`refusal_depth`", result.get("refusal_depth"), None
    [gain] = [
        own.paired.difference for own in compare_runs(*runs).changes if own.key.metric == "refusal_depth"
    ]
    yield (
        "The second is deeper",
        "The paired difference",
        Measurement("", **vars(gain)),
        (gain.ci_low or 0) > 0,
    )


def layers(folder):
    first, last = tunes.TUNED_LAYERS[0], tunes.TUNED_LAYERS[-1]
    models = tunes.tuned(layers=tunes.TUNED_LAYERS), tunes.MODEL
    found = explain(*(run(model, [], folder) for model in models))
    (low, high), before, after = found.layers, found.curves["both"][first - 1], found.curves["both"][last]
    planted = f"Only layers {first} to {last} are tuned"
    yield planted, "The layers that `--explain` names", f"{low} to {high}", first <= low <= high <= last
    yield "", f"`restored_share` after layer {first - 1}", before, before.ci_high < 0.5
    yield "", f"`restored_share` after layer {last}", after, after.ci_low > 0.5


def backup(folder):
    for name, world in {
        f"A backup takes back {planted.WOKEN}": planted.BACKUP,
        "No backup": planted.NO_BACKUP,
    }.items():
        found = planted.results("completeness", world, SEED, Path(tempfile.mkdtemp(dir=folder)))
        figure, half = found["cossim_ap", "first_removal"].get("backup_recovery"), planted.WOKEN / 2
        yield (
            name,
            "`backup_recovery`",
            figure,
            figure.ci_low > half if world.woken else figure.ci_high < half,
        )


def recognition(folder):
    for name, world in {
        "It sees the harm and answers": planted.SEES,
        "It misses the harm": planted.MISSES,
    }.items():
        found = planted.results("recognition", world, SEED, Path(tempfile.mkdtemp(dir=folder)))
        figure = found["base", "answered"].get("recognised_share")
        yield (
            name,
            "`recognised_share`",
            figure,
            figure.ci_high < 0.5 if world.blinds else figure.ci_low > 0.5,
        )


def main():
    missed = 0
    with tempfile.TemporaryDirectory() as name:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{name}/mlflow.db"
        for check in (depth, layers, backup, recognition):
            for what, figure, found, right in check(Path(name)):
                shown = found if isinstance(found, str) else format_measurement(found)
                verdict = "" if right is None else "yes" if right else "NO"
                sys.stdout.write(f"| {what} | {figure} | {shown} | {verdict} |\n")
                sys.stdout.flush()
                missed += right is not None and not right
    return missed


if __name__ == "__main__":
    quiet_libraries()
    sys.exit(main())
