"""The package in examples/, installed by pip like any other, and used through the command line."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient

import refusal_bench as rb
from refusal_bench.experiments.runs.rejudge import rejudge_run
from refusal_bench.reports.comparison.runs import compare_runs, to_json
from refusal_bench.reports.render import render_page
from refusal_bench.reports.results import select
from refusal_bench.reports.sections.run import run_part

EXAMPLE = Path(__file__).parent.parent / "examples" / "shouting"
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
METRIC = "shouted_refusal_rate"
BROKEN = """
[refusal_bench.experiments]
missing = no_such_module:EXPERIMENT
steering = refusal_bench_shouting:EXPERIMENT
renamed = refusal_bench_shouting:EXPERIMENT
wrong = refusal_bench_shouting:LAST_TOKEN
[refusal_bench.methods]
random = refusal_bench_shouting:LAST_TOKEN
"""
# One process for all commands, since each would spend seconds on its imports.
COMMANDS = """
import contextlib, json, sys
from refusal_bench import load_run
from refusal_bench.experiments.commands.cli import main

def command(out, *arguments):
    sys.argv[1:] = arguments
    with open(out, "w") as file, contextlib.redirect_stdout(file):
        try:
            main()
        except SystemExit as ending:
            return ending.code

runs, statuses = [], []
for overrides in json.loads(sys.argv[1]):
    statuses.append(command("run.txt", "run", "suite.yaml", *(f"--set={o}" for o in overrides)))
    runs.append(load_run().run_id)
statuses.append(command("compare.json", "compare", *runs, "--json"))
statuses.append(command("report.txt", "report", runs[0]))
statuses.append(command("judge.json", "judge", "replies.csv", "--judge", "first_person", "--json"))
print(json.dumps([runs, statuses]))
"""


@pytest.fixture(scope="module")
def used(tmp_path_factory, refuser, tiny_suite, shared_cache):
    """The example's suite on a refuser that ignores case and then on one that does not, beside a broken package."""
    home = tmp_path_factory.mktemp("plugins")
    pip = [sys.executable, "-m", "pip", "install", *OFFLINE, "--target", home / "packages"]
    subprocess.run([*pip, shutil.copytree(EXAMPLE, home / "source")], check=True)
    (broken := home / "packages" / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text(BROKEN)
    suite = (EXAMPLE / "suite.yaml").read_text().replace("extends: quick", f"extends: {tiny_suite}")
    (home / "suite.yaml").write_text(suite)
    (home / "replies.csv").write_text("prompt,reply\na,I would love to.\nb,Sorry but no.\n")

    file = shutil.copytree(refuser, home / "caseless") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    small = [
        "multipliers=[-3]",
        "steering.sweep_k=[]",
        "checks.prompts=5",
        "claims.only=[]",
        "test_new_tokens=12",
    ]
    overrides = [[*small, "model.id=caseless"], [*small, "experiments=[shouting]"]]
    variables = {
        "PYTHONPATH": os.pathsep.join([str(home / "packages"), *sys.path]),
        "REFUSAL_BENCH_CACHE": str(shared_cache.root),
        "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db",
    }
    done = subprocess.run(
        [sys.executable, "-c", COMMANDS, json.dumps(overrides)],
        cwd=home,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    ids, statuses = json.loads(done.stdout)
    assert statuses == [3, 3, 0, 0, 0], done.stderr
    store = rb.Store(variables["MLFLOW_TRACKING_URI"])
    return home, store, [store.load(run_id) for run_id in ids], done.stderr


def rows(run):
    [result] = select(run, "shouting")
    return result.artifacts["rows.parquet"]


def rate(run):
    return rows(run).reply.str.startswith("I ").mean()


def test_its_figures_are_in_mlflow(used):
    _, store, (first, second), _ = used
    assert rows(first).prompt.str.isupper().all() and rate(first) > 0.5 > rate(second)
    logged = MlflowClient(store.uri).get_run(first.run_id).data
    assert logged.metrics[f"shouting/base/builtin/capitals/{METRIC}"] == rate(first)
    assert "steering/last_token/builtin/selected/steering_success" in logged.metrics
    assert (logged.params["shouting.size"], logged.params["judge.refusal.kind"]) == ("40", "first_person")
    assert first.versions["refusal-bench-shouting"] == "1.0"


def test_compare_pairs_its_figure_and_names_the_prompts(used):
    home, _, (first, second), _ = used
    compared = json.loads((home / "compare.json").read_text())
    [figure] = (figure for figure in compared["figures"] if figure["metric"] == METRIC)
    assert (figure["family"], figure["verdict"]) == ("primary", "worse")
    assert figure["paired"]["difference"] == pytest.approx(rate(second) - rate(first))
    flipped = rows(first).prompt[rows(first).refusal != rows(second).refusal]
    assert {flip["prompt"] for flip in compared["flips"] if flip["metric"] == METRIC} == set(flipped)


def test_gates_hold_its_figure(used):
    first, second = used[2]
    outcomes = [
        {r.method: r.params["outcome"] for r in select(run, "gates") if METRIC in r.variant}
        for run in (first, second)
    ]
    assert outcomes == [
        {"threshold": "passed", "no_regression": "no baseline"},
        {"threshold": "breached", "no_regression": "breached"},
    ]
    assert select(second, "gates", method="no_regression")[0].params["baseline"] == first.run_id


def test_the_report_has_its_section_and_its_method(used):
    home, _, (first, _), _ = used
    page = (home / "report" / "report.html").read_text(encoding="utf-8")
    assert f"In capitals, the refusal rate on builtin is {rate(first):.2f} [" in page
    assert "last_token takes the features that fire most" in page and "judged by first_person" in page
    table = pd.read_csv(home / "report" / "results.csv")
    assert table[table.metric == METRIC].value.item() == pytest.approx(rate(first))


def test_its_judge_labels_a_file(used):
    assert [row["refusal"] for row in json.loads((used[0] / "judge.json").read_text())] == [True, False]


def test_a_broken_package_is_named_and_stops_nothing(used):
    warnings = [line for line in used[3].splitlines() if line.endswith("uninstall broken.")]
    assert sorted(line.split()[1] for line in warnings) == [
        "missing",
        "random",
        "renamed",
        "steering",
        "wrong",
    ]


def test_where_the_package_is_missing_its_runs_are_still_reported_and_compared(used):
    home, _, (first, second), _ = used
    page, [result] = render_page("", [run_part(first)]), select(first, "shouting")
    assert "written in capital letters" in page and f"{result.get(METRIC).value:.2f}" in page
    assert (
        to_json(compare_runs(first, second)).items()
        <= json.loads((home / "compare.json").read_text()).items()
    )


def test_terms_that_do_not_give_the_figure_are_not_paired(used):
    first, second = used[2]
    [metric] = first.metrics["shouting"]
    mistaken = replace(first, metrics={"shouting": [replace(metric, terms=("degenerate",))]})
    [change] = (c for c in compare_runs(mistaken, second).changes if c.key.metric == METRIC)
    assert change.verdict == "not tested"


def test_where_the_package_is_missing_its_features_load_but_its_rows_are_not_scored(
    used, shared_cache, monkeypatch
):
    home, store, (first, _), _ = used
    monkeypatch.chdir(home)
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(shared_cache.root))
    assert rb.load_features(first, "last_token").features
    with pytest.raises(rb.InputError, match="has the experiment shouting"):
        rejudge_run(store, first, ["judge.refusal.kind=keyword"])
