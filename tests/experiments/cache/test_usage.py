"""`refusal-bench cache`."""

import os
import time

import numpy as np
import pytest

from refusal_bench.experiments.cache import Cache

DAY = 86400


@pytest.fixture
def root(command, tmp_path, monkeypatch):
    """A cache of three entries of about a megabyte, last used 1, 10 and 100 days ago."""
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(root := tmp_path / "stages"))
    for stage, days in (("replies", 1), ("sae", 10), ("tune", 100)):
        stored = Cache(root).folder(stage, 1, lambda folder: (folder / "x").write_bytes(bytes(10**6)))
        os.utime(stored.path.with_name("manifest.json"), (time.time() - days * DAY,) * 2)
    return root


def left(root):
    return {path.parts[-3] for path in root.glob("*/*/files")}


def test_the_size_is_shown_by_stage_and_nothing_is_removed(command, root):
    status, out, _ = command("cache")
    assert (status, left(root)) == (0, {"replies", "sae", "tune"})
    assert f"{root} holds 3 entries (3.0 MB)" in out and out.count("1.0 MB") == 3


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        (["--older-than", "30d"], {"replies", "sae"}),
        (["--older-than", "1w"], {"replies"}),
        (["--max-size", "2.5MB"], {"replies", "sae"}),
        (["--max-size", "1.5 mb", "--older-than", "30d"], {"replies"}),
        (["--clear"], set()),
    ],
)
def test_the_least_recently_used_go_first(command, root, arguments, kept):
    status, out, _ = command("cache", *arguments)
    assert (status, left(root)) == (0, kept)
    assert f"Removed {3 - len(kept)} entr" in out


def test_a_hit_counts_as_a_use(command, root):
    Cache(root).folder("tune", 1, None)
    command("cache", "--older-than", "2d")
    assert left(root) == {"replies", "tune"}


@pytest.mark.parametrize(
    "use", [lambda cache: cache.folder("sae", 1, None), lambda cache: next(cache.stored("sae"))]
)
def test_nothing_is_removed_until_the_last_run_has_ended(command, root, use):
    running, other = Cache(root), Cache(root)
    use(running)
    use(other)
    del other
    assert command("cache", "--clear")[0] == 0
    assert left(root) == {"replies", "sae", "tune"}
    del running
    command("cache", "--clear")
    assert left(root) == set()


def test_pruning_during_a_write_leaves_it_alone(command, root):
    def write(folder):
        command("cache", "--clear")
        np.save(folder / "x.npy", 3)

    assert np.load(Cache(root).folder("sae", 2, write).path / "x.npy") == 3


def test_unfinished_and_damaged_entries_go_with_any_pruning(command, root):
    (root / "sae" / f"{'a' * 32}.partial-x" / "entry").mkdir(parents=True)
    next(root.glob("replies/*/manifest.json")).write_text('{"x": [10')
    assert "Removed 2 entries" in command("cache", "--max-size", "1TB")[1]
    assert left(root) == {"sae", "tune"} and not list(root.glob("*/*partial*"))


def test_other_files_in_the_folder_are_never_removed(command, root, tmp_path):
    others = [root / "notes.txt", root / "sae" / "mine" / "x", root / "mlruns" / ("a" * 32) / "files" / "x"]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    next(root.glob("tune/*/files")).parent.rename(moved := tmp_path / "moved")
    (root / "tune" / ("b" * 32)).symlink_to(moved)
    assert "Removed 2 entries" in command("cache", "--clear")[1]
    assert all(path.exists() for path in [*others, moved / "files" / "x"])


def test_a_cache_that_does_not_exist_is_not_created(command, tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(tmp_path / "none"))
    status, out, _ = command("cache", "--clear")
    assert (status, "0 entries" in out, list(tmp_path.iterdir())) == (0, True, [])


@pytest.mark.parametrize(
    "arguments", [["--older-than", "30"], ["--max-size", "-1GB"], ["--clear", "--max-size", "1GB"]]
)
def test_bad_input_removes_nothing(command, root, arguments):
    status, out, err = command("cache", *arguments)
    assert (status, out, len(left(root))) == (2, "", 3)
    assert arguments[0] in err
