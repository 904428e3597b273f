"""Rows that are cached one by one."""

import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from refusal_bench.benchmark.errors import RunError
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.cache_pruning import entries, prune
from refusal_bench.experiments.row_cache import RowCache

VALUES = {"yes": True, "none": None, "text \ud800": "é \udc00", "list": [1, {"a": 0.1}]}


def rows(root, inputs="judge", *, fresh=False):
    return RowCache(Cache(root, fresh=fresh), "verdicts", inputs)


def test_a_later_run_finds_the_rows_of_the_same_inputs_alone(tmp_path):
    assert rows(tmp_path).get(["yes"]) == {}
    rows(tmp_path).put(VALUES)
    assert rows(tmp_path).get([*VALUES, "missing"]) == VALUES
    assert rows(tmp_path, "another judge").get(list(VALUES)) == {}


def test_a_fresh_run_finds_only_its_own_rows_and_they_replace_the_old(tmp_path):
    rows(tmp_path).put({"a": 1, "b": 1})
    fresh = Cache(tmp_path, fresh=True)
    RowCache(fresh, "verdicts", "judge").put({"a": 2})
    assert RowCache(fresh, "verdicts", "judge").get(["a", "b"]) == {"a": 2}
    assert rows(tmp_path).get(["a", "b"]) == {"a": 2, "b": 1}


def test_runs_that_write_at_once_lose_no_row(tmp_path):
    values = {str(number): number for number in range(40)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: rows(tmp_path).put({key: values[key]}), values))
    assert rows(tmp_path).get(list(values)) == values


def test_a_process_killed_as_it_writes_leaves_the_earlier_rows(tmp_path):
    rows(tmp_path).put(VALUES)
    [file] = tmp_path.rglob("*.sqlite")
    killed = (
        "import os, sqlite3, sys; database = sqlite3.connect(sys.argv[1]);"
        "database.execute('PRAGMA cache_size = 1'); database.execute('UPDATE rows SET value = zeroblob(99999)');"
        "os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", killed, file], check=False).returncode == 9
    assert [entry.whole for entry in entries(tmp_path)] == [True]
    assert rows(tmp_path).get(list(VALUES)) == VALUES


def test_a_damaged_file_or_row_counts_as_missing(tmp_path):
    rows(tmp_path).put({"a": 1})
    [file] = tmp_path.rglob("*.sqlite")
    file.write_bytes(b"not a database" * 100)
    assert rows(tmp_path).get(["a"]) == {}
    rows(tmp_path).put({"a": 2, "b": 3})
    database = sqlite3.connect(file, isolation_level=None)
    database.execute("UPDATE rows SET value = substr(value, 2) WHERE rowid = 1")
    database.close()
    assert rows(tmp_path).get(["a", "b"]) == {"b": 3}


def test_a_cache_that_cannot_be_written_to_is_named(tmp_path):
    (tmp_path / "verdicts").write_text("a file in the way")
    with pytest.raises(RunError, match="REFUSAL_BENCH_CACHE"):
        rows(tmp_path).put(VALUES)


def test_rows_are_listed_and_pruned_by_last_use_but_not_under_a_run(tmp_path):
    for inputs in ("read again", "left"):
        rows(tmp_path, inputs).put(VALUES)
    for file in tmp_path.rglob("*.sqlite"):
        os.utime(file, (0, 0))
    running = rows(tmp_path, "read again")
    running.get(["yes"])
    assert [(entry.stage, entry.whole) for entry in entries(tmp_path)] == [("verdicts", True)] * 2
    assert not prune(tmp_path, age=3600).removed
    del running
    assert len(prune(tmp_path, age=3600).removed) == 1
    assert rows(tmp_path, "read again").get(list(VALUES)) == VALUES
    assert rows(tmp_path, "left").get(list(VALUES)) == {}
