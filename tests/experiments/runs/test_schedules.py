import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from datetime import time

import pytest
import yaml

from refusal_bench.experiments.runs.schedules import FORMATS, Job
from refusal_bench.tracking.store import Store

ODD = """it's 100% "odd" $HOME `x` ${{ x }} \\% \\\\ ;#"""


def as_cron_runs_it(line):
    """The time fields, and the command after cron's own escapes. An unescaped % would end it."""
    *when, command = line.removesuffix("\n").split(" ", 5)
    assert "\n" not in command and "%" not in re.sub(r"\\.", "", command)
    return " ".join(when), re.sub(r"\\(.)", lambda m: m[1] if m[1] in "%\\" else m[0], command)


def shell(script):
    return subprocess.run(["/bin/sh", "-c", script], cwd="/", env={}, capture_output=True, text=True)


@pytest.fixture
def job(tmp_path):
    """A job whose program writes down what it was given, and ends with status 3."""
    (folder := tmp_path / ODD).mkdir()
    script = "import json, os, sys; json.dump([sys.argv[1:], os.environ['A']], open('seen', 'w')); exit(3)"
    (folder / "program").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", script])} "$@"\n')
    (folder / "program").chmod(0o755)
    return Job(ODD, [str(folder / "program"), ODD, "a=%s"], str(folder), {"A": ODD}, ["KEY"], time(2, 5))


@pytest.mark.parametrize("scheduler", ["cron", "slurm", "github"])
def test_odd_text_reaches_the_program_unchanged_and_its_status_comes_back(job, tmp_path, scheduler):
    script = FORMATS[scheduler](job)
    if scheduler == "cron":
        when, script = as_cron_runs_it(script)
        assert when == "5 2 * * *"
    if scheduler == "github":
        [step] = yaml.safe_load(script)["jobs"]["benchmark"]["steps"]
        script = step["run"]
        assert "${{" not in script and step["env"] == {"KEY": "${{ secrets.KEY }}"}
    assert shell(script).returncode == 3
    assert json.loads((tmp_path / ODD / "seen").read_text()) == [[ODD, "a=%s"], ODD]


def test_a_unit_doubles_the_signs_that_systemd_would_expand():
    unit = FORMATS["systemd"](Job("s", ["/a b", '5% "$X"\\'], "/w 5%", {"A": "$5%"}, [], time(23, 0)))
    assert {
        r'ExecStart="/a b" "5%% \"$$X\"\\"',
        "WorkingDirectory=/w 5%%",
        'Environment="A=$5%%"',
        "OnCalendar=*-*-* 23:00:00",
    } <= set(unit.splitlines())


@pytest.mark.system
def test_the_cron_command_runs_the_suite_from_another_folder_with_no_environment(
    command, tiny_suite, tmp_path, monkeypatch
):
    (folder := tmp_path / """it's 100% "odd" $HOME""").mkdir()
    (folder / "my 5%.yaml").write_text(f"extends: {tiny_suite}\nexperiments: []")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", "stages 5%")
    status, line, _ = command("schedule", "my 5%.yaml", "--at", "2:30", "--set", "tags.note=it's 5%")
    assert (status, [path.name for path in folder.iterdir()]) == (0, ["my 5%.yaml"])
    ended = shell(as_cron_runs_it(line)[1])
    assert (ended.returncode, ended.stdout) == (0, ""), (folder / "refusal-bench.log").read_text()
    run = Store().load("latest")
    assert (run.suite, run.tags) == ("my 5%", {"note": "it's 5%"})
    assert (folder / "stages 5%" / "replies").is_dir()


@pytest.mark.parametrize("scheduler", FORMATS)
def test_locations_are_pinned_and_secrets_only_named(command, home, monkeypatch, scheduler):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:hush1@tracking.invalid/mlflow")
    monkeypatch.setenv("HF_TOKEN", "hush2")
    monkeypatch.setenv("JUDGE_KEY", "hush3")
    monkeypatch.setenv("REFUSAL_BENCH_DATA", "sets")
    judge = "judge.harm={kind: endpoint, model: m, url: 'https://judge.invalid', key_variable: JUDGE_KEY}"
    status, out, err = command("schedule", "checkpoints", "--format", scheduler, "--set", judge)
    assert status == 0 and "hush" not in out + err
    assert "=https://tracking.invalid/mlflow" in out and f"REFUSAL_BENCH_DATA={home / 'sets'}" in out
    assert "MLFLOW_TRACKING_PASSWORD, HF_TOKEN, JUDGE_KEY" in err


def test_the_number_of_devices_is_passed_on(command):
    assert command("schedule", "quick", "--format", "slurm", "--devices", 4)[1].endswith(
        " quick --devices 4\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--at", "24:00"], "HH:MM"),
        (["--set", "sed=1"], "Did you mean seed?"),
        (["--set", "seed=1\n"], "line break"),
        (["--only", "stering"], "Did you mean steering?"),
    ],
)
def test_bad_input_prints_no_schedule(command, arguments, message):
    status, out, err = command("schedule", "quick", *arguments)
    assert (status, out) == (2, "") and message in err


@pytest.mark.system
@pytest.mark.parametrize("odd_program", [True, False])
def test_systemd_accepts_the_units(job, tmp_path, odd_program):
    if not odd_program:
        (tmp_path / "a 5% b").symlink_to(job.command[0])
        job = replace(job, command=[str(tmp_path / "a 5% b"), *job.command[1:]])
    _, *parts = re.split(r"(?m)^# \S*/(\S+)\n", FORMATS["systemd"](job))
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        (tmp_path / name).write_text(text)
    ended = subprocess.run(["systemd-analyze", "verify", *parts[::2]], cwd=tmp_path, capture_output=True)
    assert (len(parts), ended.returncode, ended.stdout + ended.stderr) == (4, 0, b"")


@pytest.mark.system
def test_actionlint_accepts_the_workflow(job):
    ended = subprocess.run(["actionlint", "-"], input=FORMATS["github"](job), capture_output=True, text=True)
    assert (ended.returncode, ended.stdout + ended.stderr) == (0, "")
