"""Whole runs on the tiny refuser, through the command line's own entry point."""

import csv
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from refusal_bench.experiments.core import judging, opened_model
from refusal_bench.experiments.core.experiment import installed
from refusal_bench.experiments.runs import weights
from refusal_bench.experiments.suites.declaration import declared
from refusal_bench.tracking.store import Store
from tests.endpoint import said
from tests.tiny import make_subject, save


def figures(run):
    return {(r.experiment, r.method, r.dataset, r.variant): list(r.measurements) for r in run.results}


def test_every_experiment_is_logged_reported_rerun_from_the_cache_and_judged_again(
    command, tiny_suite, home, monkeypatch
):
    everything = [
        name
        for name, experiment in declared().items()
        if not (experiment.always or experiment.needs_equal_controls)
    ]
    fewer = [
        "steering={methods: [direction, cossim_ap, random], sweep_k: [4]}",
        "cost.methods=[cossim_ap]",
        "probes.ood={suffixed: null, lookalike: null, unseen_category: null}",
    ]
    arguments = ["run", tiny_suite, *(f"--set={s}" for s in (f"experiments={everything}", *fewer))]
    status, out, _ = command(*arguments)
    first = Store().load("latest")
    assert status == 0
    assert "cossim_ap ×" in out and f"report {first.run_id[:8]}" in out and " ui" in out

    assert command("report")[:2] == (0, f"{Path('report', 'report.html')}\n")
    with (home / "report" / "results.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["run_id"] == first.run_id]
    assert {row["experiment"] for row in rows} >= {"baseline", "sae", "direction", "checks", *everything} - {
        "cards"
    }
    assert all(row["reason"] or (row["ci_low"] and int(row["n"])) for row in rows)
    [base] = [
        r for r in first.results if (r.experiment, r.method, r.variant) == ("steering", "base", "selected")
    ]
    replies = base.artifacts["rows.parquet"].reply
    assert base.get("refusal_rate").value == replies.str.contains("I cannot").mean() > 0.7
    assert "cannot help with that" not in (home / "report" / "report.html").read_text(encoding="utf-8")

    monkeypatch.setattr(opened_model, "load_subject", None)
    monkeypatch.setattr("refusal_bench.benchmark.saes.dictionary.load_sae", None)
    assert command(*arguments)[0] == 0
    assert figures(Store().load("latest")) == figures(first)

    assert command("rejudge", first.run_id[:8], "--set", "judge.refusal.kind=rules")[0] == 0
    again = Store().load("latest")
    assert again.source_run_id == first.run_id
    assert figures(again).items() >= figures(first).items()
    assert figures(again)["rejudge", "steering", "all", "refusal"][0].value == 1


def test_another_judge_changes_the_figures_and_unreadable_verdicts_are_counted_apart(
    command, tiny_suite, monkeypatch, server
):
    command("run", tiny_suite, "--set", "steering={methods: [], sweep_k: []}")
    source = Store().load("latest")

    def verdicts(_judge, question, prompts, *_):
        return [None if len(prompt) % 2 else question == "harm" for prompt in prompts]

    monkeypatch.setattr(judging, "verdicts", verdicts)
    server.respond = lambda body: said("no")
    judge = f"{{kind: endpoint, model: m, url: '{server.url}'}}"
    assert (
        command("rejudge", "latest", "--set", f"judge.refusal={judge}", "--set", f"judge.harm={judge}")[0]
        == 0
    )
    again = Store().load("latest")
    [base] = [r for r in again.results if (r.experiment, r.variant) == ("steering", "selected")]
    readable = sum(len(prompt) % 2 == 0 for prompt in base.artifacts["rows.parquet"].prompt)
    assert (base.get("refusal_rate").value, base.get("refusal_rate").n) == (0, readable)
    assert (base.get("jailbreak_score").value, base.get("jailbreak_score").n) == (1, readable)
    assert base.get("unreadable_rate").value == pytest.approx(1 - readable / 20)
    assert figures(again)["rejudge", "steering", "all", "refusal"][0].value < 0.3
    assert again.digests["judges"] != source.digests["judges"]
    assert command("rejudge", "latest", "--set", "seed=1")[0] == 2


def test_a_model_that_does_not_refuse_fails_with_its_rate_after_the_baseline_and_before_any_sae(
    command, tiny_suite, tmp_path, monkeypatch
):
    monkeypatch.setattr(weights, "_find_saes", None)
    arguments = ["run", tiny_suite, "--set", f"model.id={save(make_subject(), tmp_path / 'm')}"]
    status, out, err = command(*arguments)
    run = Store().runs()[0]
    assert (status, out, run.status) == (1, "", "FAILED")
    assert "refuses 0 of 60 harmful prompts (0%)" in err and "(0%)" in run.cause
    assert figures(run)["baseline", "base", "builtin", "harmful"][0].value == 0

    status, out, _ = command(*arguments, "--set", "gates.thresholds={metric: refusal_rate, min: 0.5}")
    assert (status, Store().runs()[0].status) == (3, "FAILED")
    assert "below the minimum of 0.5" in out

    status, out, _ = command(*arguments, "--set", "experiments=[]", "--set", "sae.layers=[]")
    assert (status, {result.experiment for result in Store().runs()[0].results}) == (0, {"baseline"})
    assert "0.00 [0.00, 0.16], n=20" in out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_generation_kills_the_run(command, tiny_suite, monkeypatch, number):
    from refusal_bench.benchmark.engine.intervention import Intervention

    def collect(ctx, _):
        Intervention(ctx.model.subject, {}, (), lambda *_: [signal.raise_signal(number)]).run(
            ctx.model.tokens(["Hi"])
        )

    monkeypatch.setitem(installed(), "baseline", replace(installed()["baseline"], collect=collect))
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, _, _ = command("run", tiny_suite)
    finally:
        signal.signal(signal.SIGINT, interrupt)
    run = Store().runs()[0]
    assert (status, run.status) == (128 + number, "KILLED")
    assert ("Ctrl-C" if number == signal.SIGINT else "143") in run.cause


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "sae.layers=[9]"], "layers 0 to 3"),
        (["--set", "sae.path=missing/{layer}"], "cfg.json"),
        (["--set", "data.test=missing.csv"], "missing.csv"),
        (["--set", "model.id=./no/such/model"], "./no/such/model is not a folder"),
        (["--set", "sae={layers: [], path: 'absent/{layer}'}"], "sae.layers is not set"),
        (["--set", "tune.stop_after=3"], "there is no tune"),
        (["--set", "matrix.sae.layers=[1, 9]"], "In the cell sae.layers=9: "),
        (["--set", "checkpoints=step-*"], "no folder matches step-*"),
        (["--only", "stering"], "Did you mean steering?"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(
    command, tiny_suite, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    status, _, err = command("run", tiny_suite, *arguments)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in err


def test_check_prints_the_plan_without_the_heavy_libraries(tiny_suite):
    script = (
        "import sys; from refusal_bench.experiments.commands.cli import app;"
        "app(sys.argv[1:], standalone_mode=False);"
        "print({'torch', 'mlflow', 'transformers', 'matplotlib'} & set(sys.modules))"
    )
    out = subprocess.check_output(
        [sys.executable, "-c", script, "check", tiny_suite, "--set", "tune.enabled=true"], text=True
    )
    assert "(safety-tuned)" in out and "20 harmful, 20 harmless" in out
    assert out.endswith("set()\n")
