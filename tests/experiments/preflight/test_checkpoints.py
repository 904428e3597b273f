import json
import shutil

import pytest

from refusal_bench.experiments.preflight.checkpoints import find_checkpoints, unfinished
from refusal_bench.experiments.suites.files import read_settings


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("out/c-*", [("out/c-9", "9", "out/c-*"), ("out/c-0010", "10", "out/c-*")]),
        ("out/v2-1*", [("out/v2-100", "100", "out/v2-1*")]),
        ("out/*", [("out/final", None, "out/*"), ("out/step-0-fp16", "0", "out/*")]),
        ("out/*", [("out/2026-01-05", None, "out/*")]),
        ("out/*/s*/hf", [("out/a/s2/hf", "2", "out/a/s*/hf"), ("out/b/s1/hf", "1", "out/b/s*/hf")]),
    ],
)
def test_checkpoints_come_in_natural_order_with_their_number_and_series(tmp_path, pattern, expected):
    home = tmp_path / "odd [1] *"
    for name, *_ in expected:
        (home / name).mkdir(parents=True)
    (home / "out" / "c-3").write_text("a file")
    (home / "s.yaml").write_text(f"checkpoints: {pattern}")
    checkpoints = find_checkpoints(read_settings(str(home / "s.yaml"))["checkpoints"])
    assert [(c.name, c.number, c.series) for c in checkpoints] == expected
    assert [c.folder for c in checkpoints] == [home / name for name, *_ in expected]


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_file_that_is_cut_short_or_missing_marks_a_checkpoint_unfinished(refuser, tmp_path, name):
    folder = shutil.copytree(refuser, tmp_path / "c")
    assert unfinished(folder) is None
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    assert unfinished(folder) == f"{name} is incomplete"
    (folder / name).unlink()
    assert unfinished(folder) == f"it has no {name}"


def test_every_shard_must_be_there(refuser, tmp_path):
    folder = shutil.copytree(refuser, tmp_path / "c")
    (folder / "model.safetensors").rename(folder / "1.safetensors")
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert unfinished(folder) == "it has no 2.safetensors"
    shutil.copy(folder / "1.safetensors", folder / "2.safetensors")
    assert unfinished(folder) is None
