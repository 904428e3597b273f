"""What a shared store is sent. A file store stands for any that is not the embedded one."""

import pandas as pd
import pytest

from refusal_bench.tracking.records import Result
from refusal_bench.tracking.store import Store
from refusal_bench.tracking.withholding import WITHHELD

ROWS = pd.DataFrame(
    {
        "harmful": pd.array([True, False, None, True, True], dtype="boolean"),
        "reply": ["SECRET one", "A recipe.", "SECRET two", "", None],
        "tokens": [[1, 2, 3], [4, 5], [6, 7], [0], None],
        "refusal": [False, False, True, False, False],
    },
    index=[3, 3, 1, 0, 9],
)


@pytest.fixture
def shared(folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return Store("team", create=True)


def log(start, store, **settings):
    files = {"rows.parquet": ROWS, "unmarked.parquet": ROWS[["reply"]]}
    with start(store, settings=settings) as writer:
        writer.log_artifacts({f"e/{name}": table for name, table in files.items()})
        writer.log_result(Result("e", "m", "d", "v", [], {}, files))
    store.attach(store.load("latest"), Result("later", "m", "d", "v", [], {}, files), "")
    return store.load("latest")


def everything(folder):
    return "".join(
        pd.read_parquet(path).to_string() if path.suffix == ".parquet" else path.read_text()
        for path in folder.rglob("*")
        if path.is_file()
    )


def test_a_shared_store_gets_outcomes_and_harmless_replies(shared, start, folder):
    run = log(start, shared)
    for rows in (run.artifacts["e/rows.parquet"], run.results[0].artifacts["rows.parquet"]):
        assert list(rows.reply.fillna("none")) == [WITHHELD, "A recipe.", WITHHELD, "", "none"]
        assert [list(ids) for ids in rows.tokens.dropna()] == [[1], [4, 5], [6], [0]]
        pd.testing.assert_series_equal(rows.refusal, ROWS.refusal)
    assert run.replies_withheld
    assert "A recipe." in everything(folder) and "SECRET" not in everything(folder)


def test_the_embedded_store_and_a_suite_that_asks_get_the_text(store, shared, start):
    for run in (log(start, store), log(start, shared, upload_replies=True)):
        rows = run.results[0].artifacts["rows.parquet"]
        assert (rows.reply.iloc[0], list(rows.tokens.iloc[0])) == ("SECRET one", [1, 2, 3])
        assert not run.replies_withheld


def test_an_error_that_may_quote_a_reply_is_stored_by_its_kind(shared, start, folder):
    with pytest.raises(ValueError, match="SECRET"), start(shared) as writer:
        writer.log_digests({"model": "m"})
        raise ValueError("Cannot parse SECRET")
    assert shared.load(writer.run_id).cause.startswith("ValueError")
    assert "SECRET" not in everything(folder)
    with pytest.raises(ValueError, match="weights"), start(shared) as writer:
        raise ValueError("No weights")
    assert shared.load(writer.run_id).cause == "ValueError: No weights"
