"""Runs that are killed, stopped or shared among processes give the figures of an unbroken run in one."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests import processes, tiny
from tests.processes import EVERYTHING, SMALL, TUNED, assert_same, runs

pytestmark = pytest.mark.system
COMMAND = str(Path(sys.executable).with_name("refusal-bench"))


@pytest.fixture(scope="module")
def arguments(tiny_suite):
    return ["run", tiny_suite, *TUNED]


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    home = tmp_path_factory.mktemp("unbroken")
    [ended] = processes.run(home, arguments)
    assert ended.status == 0, ended.err
    return runs(home)[0], ended.moments


def errors(ended):
    assert "Traceback" not in ended.err, ended.err
    return [line for line in ended.err.splitlines() if line.startswith("Error")]


def test_kills_at_ten_seeded_moments_resume_to_the_same_figures(arguments, unbroken, tmp_path):
    expected, moments = unbroken
    rng, chosen = random.Random(0), set()
    kinds = ["tune step", "tune written", "sae step", "sae written", "replies step", "attribution step"]
    for kind in [*kinds, "none logging"]:
        stage, what = kind.split()
        chosen.add(rng.choice([m for m in moments if m.startswith(stage) and what in m]))
    chosen.update(rng.sample([m for m in moments if "/" in m and "digest" not in m and m not in chosen], 3))

    for moment in sorted(chosen, key=moments.index):
        assert processes.run(tmp_path, arguments, moment=moment)[0].status == -signal.SIGKILL, moment
    assert processes.run(tmp_path, arguments)[0].status == 0
    last, *killed = runs(tmp_path)
    assert_same(last, expected)
    assert [run.status for run in killed] == ["KILLED"] * 10
    assert list(tmp_path.glob("cache/*/*.partial-*")) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_each_phase_at_once(arguments, tmp_path, number):
    for moment in ["tune step", "sae step", "attribution step", "none logging 9"]:
        [ended] = processes.run(tmp_path, arguments, moment=moment, fault=number)
        assert (ended.status, errors(ended), runs(tmp_path)[0].status) == (128 + number, [], "KILLED")
        *_, last, headline = ended.moments  # the headline of what finished is logged on the way out
        assert last.startswith(moment.split()[0]) and headline.startswith("none logging")


def test_a_run_survives_the_loss_of_any_rank_and_resumes_on_other_numbers(arguments, unbroken, tmp_path):
    def run(ranks, **fault):
        return processes.run(tmp_path, arguments, ranks=ranks, **fault), runs(tmp_path)[0]

    (first, second), stored = run(2, moment="replies step", fault=ValueError("odd"), victim=1)
    assert (first.status, second.err, stored.status) == (1, "", "FAILED")
    assert len(errors(first)) == 1 and "Rank 1 failed with ValueError: odd" in first.err

    (first, second), stored = run(2, moment="tune step")
    assert (first.status, second.status, stored.status) == (-signal.SIGKILL, 1, "RUNNING")
    assert len(errors(second)) == 1 and "Rank 0 ended unexpectedly" in second.err

    (first, second), stored = run(2, moment="sae step", fault=signal.SIGTERM)
    assert (first.status, second.err, stored.status) == (143, "", "KILLED")

    (first, second, third), stored = run(3, moment="attribution step", victim=2)
    assert (first.status, second.err, third.status, stored.status) == (1, "", -signal.SIGKILL, "FAILED")
    assert len(errors(first)) == 1 and "Rank 2 ended unexpectedly" in first.err

    ended, stored = run(3)
    assert [rank.status for rank in ended] == [0, 0, 0], ended[0].err
    assert [(rank.out, rank.err) for rank in ended[1:]] == [("", "")] * 2
    assert_same(stored, unbroken[0])
    assert [run.status for run in runs(tmp_path)] == ["FINISHED", "FAILED", "KILLED", "KILLED", "FAILED"]


def test_a_store_without_room_fails_with_one_message(tiny_suite, tmp_path):
    arguments = ["run", tiny_suite, *SMALL, "--set", "experiments=[]"]
    for _ in ("as it is created", "as it is written to"):
        [ended] = processes.run(tmp_path, arguments, room=100_000)
        assert (ended.status, len(errors(ended))) == (1, 1), ended.err
        assert "Free some space" in ended.err
        assert processes.run(tmp_path, arguments)[0].status == 0


def test_two_devices_finish_what_one_began(arguments, unbroken, tmp_path):
    assert processes.run(tmp_path, arguments, moment="sae step")[0].status == -signal.SIGKILL
    [ended] = processes.run(tmp_path, [*arguments, "--devices", "2"])
    assert (ended.status, ended.out.count("finished.")) == (0, 1), ended.err
    finished, killed = runs(tmp_path)
    assert killed.status == "KILLED"
    assert_same(finished, unbroken[0])


def test_two_devices_give_the_rows_of_one_in_all_five_studies(tiny_suite, tmp_path):
    """Only the first rank has a writer and fits probes, while both must meet at every stage of the cache."""
    settings = ["experiments=[claims]", "sae.train.seeds=2", "test_new_tokens=12", "claims.looks=[1, 2]"]
    arguments = ["run", tiny_suite, *(f"--set={setting}" for setting in settings)]
    for name, devices in (("one", "1"), ("two", "2")):
        [ended] = processes.run(tmp_path / name, [*arguments, "--devices", devices])
        assert ended.status == 0, ended.err
    [one], [two] = runs(tmp_path / "one"), runs(tmp_path / "two")
    assert {r.experiment for r in two.results} >= {
        "steering",
        "cost",
        "circuit",
        "jailbreak",
        "probes",
        "claims",
    }
    assert_same(two, one)
    assert (two.warnings, set(two.folders)) == (one.warnings, set(one.folders))


def test_a_failed_cell_leaves_the_ranks_ready_for_the_next(arguments, unbroken, tmp_path):
    cells, full = [*arguments, "--set", "matrix.seed=[1, 0]"], OSError(errno.ENOSPC, "")
    first, _ = processes.run(tmp_path, cells, ranks=2, moment="replies step", fault=full, victim=1)
    finished, failed = runs(tmp_path)
    assert (first.status, failed.status, len(errors(first))) == (1, "FAILED", 1), first.err
    assert "No space left on device" in failed.cause
    assert_same(finished, unbroken[0])


def test_a_model_that_cannot_be_studied_still_has_its_baseline_logged(tiny_suite, tmp_path):
    model = tiny.save(tiny.make_subject(), tmp_path / "model")
    first, second = processes.run(
        tmp_path, ["run", tiny_suite, *SMALL, "--set", f"model.id={model}"], ranks=2
    )
    [stored] = runs(tmp_path)
    assert (first.status, second.status, second.err, stored.status) == (0, 0, "", "FINISHED")
    assert "baseline_only" in [note.code for note in stored.warnings]
    assert {r.experiment for r in stored.results} == {"baseline"}


def test_bad_input_under_a_launcher_ends_every_rank_with_one_message(tiny_suite, tmp_path):
    first, second = processes.run(tmp_path, ["run", tiny_suite, "--devices", "5"], ranks=2)
    assert (first.status, second.status, second.err) == (2, 0, "")
    assert "the launcher started 2 processes" in first.err


def test_torchrun_logs_one_run_with_the_rows_of_one_process_in_every_experiment(
    tiny_suite, tmp_path, monkeypatch
):
    """Unlike forked processes, these differ in their hash seeds, and so in the order of their sets."""
    arguments = [
        "run",
        tiny_suite,
        *(f"--set={setting}" for setting in EVERYTHING),
        "--set=data.test_size=19",
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    out = subprocess.check_output(
        [*launcher, *meeting, "-m", "refusal_bench", *arguments], cwd=tmp_path, text=True
    )
    [stored] = runs(tmp_path)
    assert out.count("finished.") == 1
    processes.run(tmp_path / "one", arguments)
    assert_same(stored, runs(tmp_path / "one")[0])


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("parent", signal.SIGKILL, -signal.SIGKILL),
        ("parent", signal.SIGTERM, 143),
        ("child", signal.SIGKILL, 1),
        ("child", signal.SIGTERM, 1),
        ("terminal", signal.SIGINT, 130),
    ],
)
def test_the_installed_command_leaves_no_orphan_and_imports_nothing_from_the_working_folder(
    tiny_suite, tmp_path, victim, number, status
):
    (tmp_path / "experiments").mkdir()
    for name in ("experiments/__init__.py", "benchmark.py", "json.py"):
        (tmp_path / name).write_text("raise SystemExit('imported from the working folder')")
    endless = ["--set", "sae.train.steps=10000000", "--devices", "2"]
    with subprocess.Popen(
        [COMMAND, "run", tiny_suite, *SMALL, *endless],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        start_new_session=True,
    ) as parent:
        try:
            while not list(tmp_path.glob("cache/sae/*.partial-*")):
                assert parent.poll() is None, parent.stderr.read()
                time.sleep(0.1)
            [child] = psutil.Process(parent.pid).children()
            if victim == "terminal":
                os.killpg(parent.pid, number)
            else:
                (parent if victim == "parent" else child).send_signal(number)
            err = parent.communicate(timeout=300)[1]
        finally:
            parent.kill()
    for _ in range(3000):
        if not (alive := child.is_running() and child.status() != psutil.STATUS_ZOMBIE):
            break
        time.sleep(0.1)
    assert (parent.returncode, alive, "Traceback" in err) == (status, False, False)
    assert err.count(f"Error: Rank 1 was killed by {number.name}") == (victim == "child")
