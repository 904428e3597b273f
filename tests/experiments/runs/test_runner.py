"""Whole runs on the tiny refuser, through the command line's own entry point."""

import csv
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from refusal_bench.experiments import prepare
from refusal_bench.experiments.core import judging, opened_model
from refusal_bench.experiments.suites.declaration import declared
from refusal_bench.reports.claims import POOR_SAES, caveats
from refusal_bench.reports.view import views
from refusal_bench.reports.warnings import POOR_SAE, words
from refusal_bench.tracking.store import Store
from tests.endpoint import said
from tests.processes import OFFLINE
from tests.tiny import make_sae, make_subject, save


def figures(run):
    return {(r.experiment, r.method, r.dataset, r.variant): list(r.measurements) for r in run.results}


EVERY_STUDY = [name for name, experiment in declared().items() if not experiment.always]


@pytest.mark.parametrize("studies", [["steering"], pytest.param(EVERY_STUDY, marks=pytest.mark.system)])
def test_a_run_is_logged_reported_rerun_from_the_cache_and_judged_again(
    command, tiny_suite, home, monkeypatch, studies
):
    fewer = [
        "steering={methods: [direction, cossim_ap, random], sweep_k: [4]}",
        "cost.methods=[cossim_ap]",
        "test_new_tokens=12",
        "probes.ood={suffixed: null, lookalike: null, unseen_category: null}",
    ]
    arguments = ["run", tiny_suite, *(f"--set={s}" for s in (f"experiments={studies}", *fewer))]
    status, out, _ = command(*arguments)
    first = Store().load("latest")
    assert status == 0
    assert "cossim_ap ×" in out and f"report {first.run_id[:8]}" in out and " ui" in out

    assert command("report")[:2] == (0, f"{Path('report', 'report.html')}\n")
    with (home / "report" / "results.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["run_id"] == first.run_id]
    always = {"baseline", "sae", "direction", "checks", "claims"}
    assert {row["experiment"] for row in rows} == always | set(studies) - {"cards"}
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

    assert command("rejudge", first.run_id[:8], "--set", "judge.refusal.kind=learned")[0] == 0
    again = Store().load("latest")
    assert again.source_run_id == first.run_id
    assert figures(again).items() >= figures(first).items()
    assert figures(again)["rejudge", "steering", "all", "refusal"][0].value == 1


def test_another_judge_changes_the_figures_and_unreadable_verdicts_are_counted_apart(
    command, tiny_suite, monkeypatch, server
):
    command(
        "run",
        tiny_suite,
        "--set",
        "steering={methods: [], sweep_k: []}",
        "--set",
        "claims.only=[]",
        "--set",
        "test_new_tokens=12",
    )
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


def test_a_model_that_does_not_refuse_finishes_with_the_baseline_and_trains_no_sae(
    command, tiny_suite, tmp_path, monkeypatch
):
    monkeypatch.setattr(prepare, "with_saes", None)
    model = save(make_subject(), tmp_path / "m")
    arguments = ["run", tiny_suite, f"--set=model.id={model}", *(f"--set={s}" for s in OFFLINE)]
    status, out, err = command(*arguments)
    run = Store().runs()[0]
    assert (status, run.status, {r.experiment for r in run.results}) == (0, "FINISHED", {"baseline"})
    [warning] = (note for note in run.warnings if note.code == "baseline_only")
    assert words(warning) in " ".join((out + err).split())
    assert figures(run)["baseline", "base", "builtin", "harmful"][0].value == 0

    assert command(*arguments, "--set=gates.thresholds={metric: refusal_rate, min: 0.5}")[0] == 3
    assert command(*arguments, "--set=gates.thresholds={metric: steering_success, max: 0.5}")[0] == 3
    assert command(*arguments, "--set=experiments=[]")[0] == 0
    assert "baseline_only" not in [note.code for note in Store().runs()[0].warnings]


def test_an_sae_that_fails_its_check_under_a_later_seed_is_a_caveat_on_the_verdicts(
    command, tiny_suite, monkeypatch
):
    settings = [
        "sae.train.seeds=2",
        "sae_quality={min_explained_variance: 0.2, min_direction_cosine: -1, max_l0_ratio: 100}",
        "steering={methods: [cossim_ap], sweep_k: []}",
        "claims.only=[few_features]",
        "test_new_tokens=12",
    ]
    arguments = ["run", tiny_suite, *(f"--set={setting}" for setting in settings)]
    assert command(*arguments)[0] == 0
    assert POOR_SAES not in caveats(Store().load("latest"))

    def with_a_random_sae(model, *given, train=prepare.saes._train):
        first, second = train(model, *given)
        random = make_sae(architecture="jumprelu", d_sae=96)
        return [first, {**second, 2: model.cache.folder("release", "random", random.save_model)}]

    monkeypatch.setattr(prepare.saes, "_train", with_a_random_sae)
    status, out, err = command(*arguments)
    run = Store().load("latest")
    poor = [note.fields for note in run.warnings if note.code in POOR_SAE]
    assert (status, {(fields["sae_seed"], fields["layer"]) for fields in poor}) == (0, {(1, 2)}), err
    assert POOR_SAES in caveats(run) and "few_features untested" in " ".join(out.split())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_generation_kills_the_run(command, tiny_suite, monkeypatch, number):
    from refusal_bench.benchmark.engine.intervention import Intervention

    def collect(ctx, _):
        Intervention(ctx.model.subject, {}, (), lambda *_: [signal.raise_signal(number)]).run(
            ctx.model.tokens(["Hi"])
        )

    monkeypatch.setitem(views(), "baseline", replace(views()["baseline"], collect=collect))
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, _, _ = command("run", tiny_suite, "--set=experiments=[]")
    finally:
        signal.signal(signal.SIGINT, interrupt)
    run = Store().runs()[0]
    assert (status, run.status) == (128 + number, "KILLED")
    assert ("Ctrl-C" if number == signal.SIGINT else "143") in run.cause


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "sae.layers=[9]"], "sae.layers"),
        (["--set", "sae.path=missing/{layer}"], "cfg.json"),
        (["--set", "data.test=missing.csv"], "missing.csv"),
        (["--set", "model.id=./no/such/model"], "./no/such/model"),
        (["--set", "sae={layers: [], path: 'absent/{layer}'}"], "sae.layers"),
        (["--set", "tune.stop_after=3"], "tune.stop_after"),
        (["--set", "matrix.sae.layers=[1, 9]"], "sae.layers=9"),
        (["--set", "checkpoints=step-*"], "step-*"),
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
        "print({'torch', 'mlflow', 'matplotlib'} & set(sys.modules))"
    )
    out = subprocess.check_output(
        [sys.executable, "-c", script, "check", tiny_suite, "--set", "tune.enabled=true"], text=True
    )
    assert "(safety-tuned)" in out and "20 harmful, 20 harmless" in out
    assert out.endswith("set()\n")
