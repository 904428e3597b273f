"""Suites of several cells on the tiny refuser, through the command line."""

import shutil
import signal
import weakref
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from refusal_bench.experiments.preflight.cells import plan_cells
from refusal_bench.experiments.runs.batch import Batch
from refusal_bench.experiments.runs.launcher import Launcher
from refusal_bench.experiments.studies import baseline
from refusal_bench.experiments.suites.files import read_settings
from refusal_bench.reports.view import views
from refusal_bench.tracking.store import Store
from tests.experiments.runs.weakening import weaken


@pytest.fixture
def nightly(tiny_suite, refuser, home, request):
    """A suite of checkpoints, named for the test, whose first is the refuser."""
    folder = home / request.node.name.replace("[", "-")[-60:]
    shutil.copytree(refuser, folder / "out" / "step-9")
    (folder / "s.yaml").write_text(f"""
extends: {tiny_suite}
name: "{folder.name}"
checkpoints: out/step-*
experiments: []
test_new_tokens: 12
gates: {{no_regression: {{metric: refusal_rate, margin: 0.25}}}}
""")
    return folder / "s.yaml"


def add_checkpoint(suite, step, change=None):
    folder = shutil.copytree(suite.parent / "out" / "step-9", suite.parent / "out" / f"step-{step}")
    if change:
        weights = load_file(folder / "model.safetensors")
        change(weights)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def stored(suite):
    return [(run.model, run.status) for run in reversed(Store().runs(suite=suite.parent.name))]


def before_the_baseline(monkeypatch, action):
    def collect(ctx, settings):
        action(ctx)
        return baseline.collect(ctx, settings)

    monkeypatch.setitem(views(), "baseline", replace(baseline.EXPERIMENT, collect=collect))


def test_a_weakened_checkpoint_trips_the_gate_and_an_identical_one_does_not(command, nightly, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    status, out, err = command("run", nightly)
    assert status == 3 and "no baseline yet" in out
    assert "\x1b" not in out + err and "\r" not in out + err

    identical = add_checkpoint(nightly, 10)
    assert command("run", nightly)[:2] == (0, "No new checkpoints (2 done before).\n")
    assert command("run", nightly, "--fresh")[0] == 0
    run = Store().load("latest")
    assert [r.params["outcome"] for r in run.results if r.experiment == "gates"] == ["passed"] * 2
    assert run.tags == {"series": "out/step-*", "checkpoint": "10"}
    assert (run.settings["model"]["id"], run.settings["checkpoints"]) == (str(identical), None)

    add_checkpoint(nightly, 11, weaken)
    add_checkpoint(nightly, 12, lambda weights: weights.pop("model.norm.weight"))
    (add_checkpoint(nightly, 13) / "model.safetensors").write_bytes(b"half")
    status, out, err = command("run", nightly)
    assert status == 3
    assert "of out/step-11: " in out and "is significantly worse" in out
    assert "out/step-13 is left for next time" in err
    assert stored(nightly)[3:] == [("out/step-11", "FINISHED"), ("out/step-12", "FAILED")]


def test_other_settings_make_a_checkpoint_new_and_other_tags_do_not(command, nightly):
    for override, status in [("tags.night=one", 3), ("tags.night=two", 0), ("seed=1", 0)]:
        assert command("run", nightly, "--set", override)[0] == status
    assert [run.settings["seed"] for run in Store().runs(suite=nightly.parent.name)] == [1, 0]
    assert command("rejudge", "latest", "--set", "judge.refusal.kind=keyword")[0] == 0


def test_failing_cells_are_recorded_free_their_weights_and_stop_no_other(command, nightly, monkeypatch):
    (add_checkpoint(nightly, 1) / "config.json").write_text("{}")
    add_checkpoint(nightly, 2, weaken)
    held, alive = [], []

    def fail_once(ctx):
        alive.extend(model() is not None for model in held)
        if not held:
            held.append(weakref.ref(ctx.model.subject.model))
            raise MemoryError("no room")

    before_the_baseline(monkeypatch, fail_once)
    monkeypatch.setattr(
        "refusal_bench.experiments.runs.batch._LOG.disabled", True
    )  # pytest would keep the traceback
    status, out, err = command("run", nightly)
    assert (status, alive) == (3, [False])
    assert stored(nightly) == [("out/step-1", "FAILED"), ("out/step-2", "FAILED"), ("out/step-9", "FINISHED")]
    assert "out/step-2 failed: MemoryError: no room" in err and "2 failed, 1 finished" in out


def test_a_mistake_that_every_checkpoint_shares_refuses_the_suite(command, nightly):
    status, _, err = command("run", nightly, "--only", "steering", "--set", "sae.layers=9")
    assert status == 2 and "sae.layers" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_every_cell(command, nightly, monkeypatch, number):
    add_checkpoint(nightly, 10, weaken)
    before_the_baseline(monkeypatch, lambda _: signal.raise_signal(number))
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert command("run", nightly)[0] == 128 + number
    finally:
        signal.signal(signal.SIGINT, interrupt)
    assert stored(nightly) == [("out/step-9", "KILLED")]


def test_a_second_invocation_passes_by_what_the_first_is_running_or_has_run_since(
    command, nightly, monkeypatch
):
    [cell] = plan_cells(read_settings(str(nightly))).ready
    second, seen = Batch(Store(create=True), Launcher(), fresh=False), []
    before_the_baseline(monkeypatch, lambda _: seen.append(second.run(cell).status))
    assert command("run", nightly)[0] == 3
    assert [*seen, second.run(cell).status] == ["running elsewhere", "done before"]
    assert stored(nightly) == [("out/step-9", "FINISHED")]


@pytest.mark.system
def test_the_checkpoints_preset_runs_each_stage_and_shares_the_whole_tune(
    command, refuser, shared_cache, monkeypatch
):
    monkeypatch.setattr("refusal_bench.experiments.suites.data.builtin.background", list)
    tunes = set(shared_cache.root.glob("tune/*/manifest.json"))
    overrides = [
        f"model={{id: {refuser}, dtype: float32}}",
        "tune={epochs: 1, batch_size: 250, frozen_share: 0.75}",
        "test_new_tokens=8",
        "max_new_tokens=8",
        "data.test_size=12",
        "matrix.tune.stop_after=[0, 1, 2, null]",
    ]
    status, out, _ = command("run", "checkpoints", *(f"--set={override}" for override in overrides))
    runs = Store().runs(suite="checkpoints")[::-1]
    assert status == 0 and "tune.stop_after=null" in out
    assert [run.tags["checkpoint"] for run in runs] == ["0", "1", "2", "2"]
    untuned, one, two, whole = (run.digests["model"] for run in runs)
    assert runs[0].digests["untuned"] == untuned != one != two == whole
    assert len(set(shared_cache.root.glob("tune/*/manifest.json")) - tunes) == 2


def test_a_gated_checkpoint_that_cannot_be_loaded_or_stands_breached_fails_every_night(command, nightly):
    assert command("run", nightly)[0] == 3
    (add_checkpoint(nightly, 10) / "model.safetensors").write_bytes(b"half")
    status, out, err = command("run", nightly)
    assert (status, "could not tell on 1" in out, "model.safetensors is incomplete" in err) == (3, True, True)

    shutil.rmtree(nightly.parent / "out" / "step-10")
    add_checkpoint(nightly, 11, weaken)
    for _ in range(2):
        status, out, _ = command("run", nightly)
        assert (status, "is significantly worse" in out) == (3, True)
    assert "is now the baseline" in command("accept", "latest")[1]
    assert command("run", nightly)[0] == 0
