import json
import math
import multiprocessing
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from refusal_bench.tracking.connection import Connection
from refusal_bench.tracking.process import is_alive, this_process
from refusal_bench.tracking.records import Dataset, Measurement, Note, Placeholder, Result, StoreError
from refusal_bench.tracking.store import Store

ROWS = pd.DataFrame({"id": ["007", "8"], "p": [1e-12, 0.1 + 0.2], "refused": [True, False]})
RESULT = Result(
    "steering",
    "cossim_ap",
    "builtin",
    "selected",
    [
        Measurement("steering_success", 0.1 + 0.2, 1e-300, 0.9, 140, p_value=0.04),
        Measurement("kl", None, None, None, 1, reason="one prompt only"),
        Measurement("ratio", math.inf, 1.0, math.inf, 3),
        *[Measurement("steering_success", step / 10, 0.0, 1.0, 60, step=step) for step in (0.5, -3, 0.25)],
    ],
    params={"multiplier": -3.0, "method": "its own", "layers": {3: (1, 2)}, "$float": "x", "none": None},
    artifacts={"rows.parquet": ROWS},
)


def test_everything_reads_back_exactly(store, start):
    settings = {"model": {"name": "a/b", "thinking": None}, "long": "x" * 7000, "id": "007", "k": [1, 2.0]}
    with start(store) as source:
        pass
    with start(store, settings=settings, source_run_id=source.run_id) as writer:
        writer.log_digests({"model": "m"})
        writer.log_digests({"data (1).csv": "d"})
        writer.log_warnings([Note("a", {"layer": 3})], ["One."])
        writer.log_warnings([Note("b")], ["Two."])
        writer.log_artifacts({"s/r.parquet": ROWS, "s/f.json": {"ids": np.arange(2)}, "p/x.bin": b"\0\xff"})
        writer.log_result(RESULT)
        assert len(store.load(writer.run_id).results) == 1
    run = Store().load(writer.run_id)
    assert (run.status, run.cause, run.source_run_id) == ("FINISHED", None, source.run_id)
    assert (run.suite, run.model, run.protocol) == ("quick", "tiny (tuned)", "holdout")
    assert repr(run.settings) == repr(settings)
    assert (run.versions, run.notes) == ({"torch": "2.1"}, ["One.", "Two."])
    assert run.warnings == [Note("a", {"layer": 3}), Note("b")]
    assert run.digests == {"model": "m", "data (1).csv": "d"}
    assert repr(replace(run.results[0], artifacts={})) == repr(replace(RESULT, artifacts={}))
    assert (run.artifacts["s/f.json"], run.artifacts["p/x.bin"]) == ({"ids": [0, 1]}, b"\0\xff")
    pd.testing.assert_frame_equal(run.artifacts["s/r.parquet"], ROWS, check_exact=True)
    pd.testing.assert_frame_equal(run.results[0].artifacts["rows.parquet"], ROWS, check_exact=True)


def test_a_folder_comes_back_byte_for_byte_after_the_store_moves(store, start, folder, tmp_path):
    files = {"weights.safetensors": os.urandom(300_000), "cfg.json": b'{"k":  8}\r\n', "é 1.parquet": b""}
    source, target = tmp_path / "source", tmp_path / "target"
    source.mkdir()
    target.mkdir()
    for name, content in files.items():
        (source / name).write_bytes(content)
    with start(store) as writer:
        writer.log_folder("saes/layer_18", source)
        with pytest.raises(StoreError, match="nested"):
            writer.log_folder("nested", tmp_path)
    shutil.rmtree(source)
    moved = shutil.move(folder, tmp_path / "moved")
    run = Store(f"sqlite:///{moved}/mlflow.db").load(writer.run_id)
    assert list(run.folders) == ["saes/layer_18"] and not run.artifacts
    run.folders["saes/layer_18"](target)
    assert {file.name: file.read_bytes() for file in target.iterdir()} == files
    next(moved.rglob("cfg.json")).unlink()
    with pytest.raises(StoreError, match=r"cfg\.json"):
        run.folders["saes/layer_18"](target)


def test_a_run_in_an_earlier_shape_is_read_in_todays(store, start, folder):
    with start(store, settings={"version": 1, "protocol": "holdout"}) as writer:
        writer.log_result(Result("gates", "threshold", "d", "1", [], {"outcome": "breached"}))
        unknown = [Measurement(why, None, None, None, 0, why) for why in ("does not apply", "too few")]
        writer.log_result(replace(RESULT, measurements=unknown))
    path = next(folder.rglob("run.json"))
    record = json.loads(path.read_text()) | {"notes": ["Rows left out (twins): 3."]}
    path.write_text(json.dumps({k: v for k, v in record.items() if k not in ("warnings", "folders")}))
    run = store.load(writer.run_id)
    assert run.settings["judge"]["refusal"] == {"kind": "rules"} and "protocol" not in run.settings
    assert [note.code for note in run.warnings] == ["rows_left_out"] and not run.folders
    assert run.results[0].params == {"outcome": "breached", "result": "breached"}
    assert list(map(type, run.results[1].measurements)) == [Placeholder, Measurement]


def test_numpy_numbers_and_nan_survive_in_strict_json(store, start, folder):
    figure = Measurement("m", np.float32(0.1), np.float64("nan"), None, np.int64(4))
    with start(store) as writer:
        writer.log_result(replace(RESULT, measurements=[figure]))
    read = store.load("latest").results[0].get("m")
    assert read.value == float(np.float32(0.1)) and math.isnan(read.ci_low) and read.n == 4
    json.loads(next(folder.rglob("run.json")).read_text(), parse_constant=pytest.fail)


def test_layout_in_mlflow(store, start, client, children):
    with start(store, settings={"model": {"name": "a/b"}, "seed": 0}) as writer:
        writer.log_digests({"model": "m"})
        writer.log_result(RESULT, headline=("steering_success", "kl", "not_measured_here"))
        writer.log_result(replace(RESULT, method="random"))
        writer.describe("# Headline")
    parent, key = client.get_run(writer.run_id), "steering/cossim_ap/builtin/selected"
    assert parent.info.run_name.startswith("quick · tiny (tuned) · 20")
    assert parent.data.params == {"model.name": "a/b", "seed": "0"}
    assert parent.data.metrics == {
        f"{key}/steering_success": 0.1 + 0.2,
        f"{key}/steering_success/ci_low": 1e-300,
        f"{key}/steering_success/ci_high": 0.9,
        f"{key}/steering_success/n": 140,
        f"{key}/steering_success/p_value": 0.04,
        f"{key}/kl/n": 1,
    }
    tags = {"version.torch": "2.1", "digest.model": "m"}
    assert parent.data.tags["mlflow.note.content"].endswith(")\n\n# Headline")
    assert tags.items() <= parent.data.tags.items()
    assert parent.data.tags[f"not_estimable/{key}/kl"] == "one prompt only"
    suite = Path(client.download_artifacts(writer.run_id, "suite.json")).read_text()
    assert json.loads(suite) == {"model": {"name": "a/b"}, "seed": 0}

    child, sibling = sorted(children(writer.run_id), key=lambda run: run.data.params["method"])
    assert child.info.run_name == "steering · cossim_ap · builtin · selected"
    params = {"method": "cossim_ap", "dataset": "builtin", "multiplier": "-3.0", "params.method": "its own"}
    assert params.items() <= child.data.params.items()
    assert child.data.metrics.keys() == sibling.data.metrics.keys()
    assert child.data.metrics["steering_success"] == 0.1 + 0.2
    assert not {"kl", "ratio"} & child.data.metrics.keys()
    assert child.data.tags["not_estimable/kl"] == "one prompt only"
    history = client.get_metric_history(child.info.run_id, "steering_success/sweep_x100")
    assert {point.step: point.value for point in history} == {-300: -0.3, 25: 0.025, 50: 0.05}


def test_tables_get_a_copy_for_the_ui_that_rounds_nothing(store, start, client, children):
    odd = {"flag": pd.array([None, True]), "x": [np.nan, -np.inf], "tokens": [[1], np.arange(2)]}
    artifacts = {"rows.parquet": ROWS.assign(**odd), "long.parquet": pd.DataFrame({"i": range(2001)})}
    with start(store) as writer:
        writer.log_result(replace(RESULT, artifacts=artifacts))
    [child] = children(writer.run_id)
    paths = [entry["path"] for entry in json.loads(child.data.tags["mlflow.loggedArtifacts"])]
    assert paths == ["rows.table.json", "long.first-2000-of-2001.json"]
    rows, long = (
        json.loads(Path(client.download_artifacts(child.info.run_id, p)).read_text()) for p in paths
    )
    assert rows == {
        "columns": ["id", "p", "refused", "flag", "x"],
        "data": [["007", 1e-12, True, None, None], ["8", 0.1 + 0.2, False, True, "-inf"]],
    }
    assert len(long["data"]) == 2000
    assert list(store.load("latest").results[0].artifacts) == list(artifacts)


def test_data_sets_survive_a_race_and_pass_to_a_run_scored_again(store, start, client, monkeypatch):
    from mlflow import MlflowClient, MlflowException

    log_inputs = MlflowClient.log_inputs

    def lose_once(*_):
        monkeypatch.setattr(MlflowClient, "log_inputs", log_inputs)
        raise MlflowException("UNIQUE constraint failed")

    monkeypatch.setattr(MlflowClient, "log_inputs", lose_once)
    with start(store) as first:
        first.log_datasets([Dataset("a", split, "a.csv", "same", 7) for split in ("discovery", "test")])
    with start(store, source_run_id=first.run_id) as second:
        pass
    for writer in (first, second):
        logged = client.get_run(writer.run_id).inputs.dataset_inputs
        assert {(i.dataset.name, i.dataset.digest, i.tags[0].value) for i in logged} == {
            ("a · discovery", "same", "discovery"),
            ("a · test", "same", "test"),
        }


def test_awkward_names_do_not_collide(store, start, client):
    names = ["a (1).csv", "a [1].csv", "../x", "", "-", "é#%41?", "\udcff", "n" * 300, "n" * 301]
    with start(store) as writer:
        for index, name in enumerate(names):
            figures = [Measurement("m", index, None, None, 5)]
            writer.log_result(Result("e", "m", name, "v", figures, {name: 1}), headline=("m",))
            writer.log_artifacts({f"e/_{name}.json".replace("../", ""): index})
    metrics = client.get_run(writer.run_id).data.metrics
    assert sorted(value for key, value in metrics.items() if key.endswith("/m")) == list(range(len(names)))
    run = store.load("latest")
    assert [result.dataset for result in run.results] == names
    assert list(run.artifacts.values()) == list(range(len(names)))


def test_bad_input_is_refused_before_anything_is_written(store, start, children):
    other = replace(RESULT, method="other")
    with start(store) as writer:
        writer.log_result(RESULT)
        for result, message in [
            (RESULT, "already has a result"),
            (replace(other, measurements=RESULT.measurements[:1] * 2), "same metric twice"),
            (replace(other, params={"x": object()}), "Cannot store a object"),
            (replace(other, artifacts={"rows.parquet": [1]}), "must be DataFrame"),
            (replace(other, artifacts={"rows.parquet": pd.DataFrame({"a": [1, "x"]})}), "as Parquet"),
            (replace(other, artifacts={"../x.json": 1}), "relative path"),
        ]:
            with pytest.raises(StoreError, match=message):
                writer.log_result(result)
        for name in ("../x.json", "/x.json", "a/../../x.json", "a\\..\\x.json", "", "run.json"):
            with pytest.raises(StoreError, match="artifact name"):
                writer.log_artifacts({name: 1})
    assert len(children(writer.run_id)) == 1
    assert not store.load("latest").artifacts


@pytest.mark.parametrize(
    ("error", "status", "cause"),
    [
        (ValueError("too few refusals"), "FAILED", "ValueError: too few refusals"),
        (KeyboardInterrupt(), "KILLED", "Ctrl-C"),
        (SystemExit(), "KILLED", "told to exit"),
        (SystemExit(0), "KILLED", "told to exit (0)"),
    ],
)
def test_an_exception_ends_the_parent_and_its_open_child(store, start, children, error, status, cause):
    def fail(*_):
        raise error

    with pytest.raises(type(error)) as raised, start(store) as writer, pytest.MonkeyPatch.context() as patch:
        writer.log_result(RESULT)
        patch.setattr(Connection, "upload", fail)
        writer.log_result(replace(RESULT, method="random"))
    assert raised.value is error
    run = store.load(writer.run_id)
    assert run.status == status and cause in run.cause
    assert [result.method for result in run.results] == ["cossim_ap"]
    statuses = {child.data.params["method"]: child.info.status for child in children(writer.run_id)}
    assert statuses == {"cossim_ap": "FINISHED", "random": status}


def test_ctrl_c_inside_a_statement_still_ends_the_run(store, start, children):
    from sqlalchemy import Engine, event

    def interrupt(_connection, _cursor, statement, *_):
        if statement.startswith("INSERT INTO metrics"):
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    event.listen(Engine, "after_cursor_execute", interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), start(store) as writer:
            writer.log_result(RESULT)
    finally:
        event.remove(Engine, "after_cursor_execute", interrupt)
        signal.signal(signal.SIGINT, before)
    assert store.load(writer.run_id).status == "KILLED"
    assert [child.info.status for child in children(writer.run_id)] == ["FINISHED"]


def test_the_original_exception_outlives_the_store(store, start, folder):
    with pytest.raises(ZeroDivisionError), start(store) as writer:
        shutil.rmtree(folder)
        with pytest.raises(StoreError, match="Cannot write to the tracking store"):
            writer.log_digests({"lost": "d"})
        raise ZeroDivisionError


def test_only_runs_of_dead_local_processes_are_marked_killed(database, start, monkeypatch):
    def die(suite):
        with start(Store(), suite=suite):
            os.kill(os.getpid(), signal.SIGKILL)

    def run_and_die(suite):
        process = multiprocessing.get_context("fork").Process(target=die, args=(suite,))
        process.start()
        process.join()

    with monkeypatch.context() as patch:
        patch.setattr("refusal_bench.tracking.process.this_host", lambda: "another")
        run_and_die("elsewhere")
    run_and_die("dead")
    store = Store()
    assert [run.status for run in store.runs()] == ["RUNNING", "RUNNING"]
    with start(store, suite="live"), start(store, suite="next"):
        runs = {run.suite: run for run in store.runs()}
    assert {suite for suite, run in runs.items() if run.status == "RUNNING"} == {"elsewhere", "live", "next"}
    assert runs["dead"].status == "KILLED" and "died" in runs["dead"].cause


def test_a_reused_process_id_is_not_the_owner():
    pid, birth = this_process().split("@")
    assert is_alive(f"{pid}@{birth}")
    assert not is_alive(f"{pid}@{float(birth) - 60}")


def test_the_summary_is_logged_before_the_headline_figures_which_a_failed_run_keeps(store, start, client):
    figure = Measurement("rate", 0.5, None, None, 9)
    with pytest.raises(KeyError), start(store) as writer:
        writer.log_result(Result("e", "m", "d", "v", [figure]), ["rate"])
        writer.log_summary({"1.1 first": figure}, b"")
        raise KeyError
    assert list(client.get_run(writer.run_id).data.metrics)[:2] == ["1.1 first", "e/m/d/v/rate"]
