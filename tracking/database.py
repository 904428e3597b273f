"""The embedded store: one SQLite file, with its artifacts in a folder beside it."""

import glob
import shutil
import sqlite3
from contextlib import closing
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from mlflow.entities import Run, RunData, RunInfo, RunTag
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import URL

from refusal_bench.tracking import layout
from refusal_bench.tracking.records import StoreError

BUSY_SECONDS = 20
_PARENT_TAGS = """
    SELECT runs.run_uuid, name, status, start_time, artifact_uri, tags.key, tags.value
    FROM tags AS kind
    CROSS JOIN runs ON runs.run_uuid = kind.run_uuid
    CROSS JOIN tags ON tags.run_uuid = kind.run_uuid
    WHERE kind.key = ? AND kind.value = 'suite' AND experiment_id = ? AND lifecycle_stage = 'active'
    ORDER BY start_time DESC, runs.run_uuid
"""


def database_uri(path: Path) -> str:
    return URL.create("sqlite", database=str(path)).render_as_string()


def connect(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(path, timeout=BUSY_SECONDS))


def artifact_root(path: Path) -> Path:
    return path.parent / "mlruns" / "refusal-bench"


def artifact_folder(path: Path, run_id: str) -> Path:
    return artifact_root(path) / run_id / "artifacts"


def is_artifact_root(location: str) -> bool:
    """Return whether that is an `artifact_root`, here or before a move. A user's own experiment has another."""
    return location.startswith("file:") and location.endswith("/mlruns/refusal-bench")


def prepare(path: Path, *, create: bool) -> None:
    """Make sure that `path` is an MLflow database, since MLflow would add its tables to any other file."""
    if create and _is_blank(path):
        _create(path)
    if _is_blank(path):
        raise StoreError(
            f"There is no tracking store at {path}. Run a suite first, change to the folder that holds "
            "mlflow.db, or set MLFLOW_TRACKING_URI."
        )
    if not {"experiments", "runs", "alembic_version"} <= _tables(path):
        raise StoreError(f"{path} is not an MLflow database. Set MLFLOW_TRACKING_URI to another file.")


def parents(path: Path, experiment_id: str) -> list[Run]:
    """Return every parent with its tags, newest first.

    MLflow's own search also loads every metric and param, which is hundreds of times slower.
    """
    with connect(path) as db:
        rows = db.execute(_PARENT_TAGS, (layout.KIND, experiment_id)).fetchall()
    return [
        Run(
            RunInfo(run_id, experiment_id, "", status, start, None, "active", location, name),
            RunData(tags=[RunTag(*row[5:]) for row in tags]),
        )
        for (run_id, name, status, start, location), tags in groupby(rows, key=lambda row: row[:5])
    ]


def follow_move(path: Path, experiment_id: str) -> None:
    """Point the stored artifact paths, which MLflow keeps absolute, at the folder beside the database.

    Its client cannot change them. A run whose files did not come along keeps its old path.
    """
    root = artifact_root(path).as_uri()
    with connect(path) as db, db:
        elsewhere = db.execute(
            "SELECT run_uuid FROM runs WHERE experiment_id = ? AND instr(artifact_uri, ?) != 1",
            (experiment_id, f"{root}/"),
        ).fetchall()
        folders = {run_id: artifact_folder(path, run_id) for (run_id,) in elsewhere}
        db.executemany(
            "UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?",
            [(folder.as_uri(), run_id) for run_id, folder in folders.items() if folder.is_dir()],
        )
        db.execute(
            "UPDATE experiments SET artifact_location = :root "
            "WHERE experiment_id = :id AND artifact_location != :root",
            {"root": root, "id": experiment_id},
        )


def _is_blank(path: Path) -> bool:
    return not path.exists() or path.stat().st_size == 0


def _create(path: Path) -> None:
    """Build the schema aside and rename it, so that no other process ever sees half a database."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not _is_blank(path):
            return
        prefix = f"{path.name}.partial-"
        for abandoned in path.parent.glob(f"{glob.escape(prefix)}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with TemporaryDirectory(dir=path.parent, prefix=prefix) as folder:
            draft = Path(folder) / path.name
            SqlAlchemyStore(database_uri(draft), artifact_root(path).parent.as_uri()).engine.dispose()
            draft.replace(path)


def _tables(path: Path) -> set[str]:
    with connect(path) as db:
        return {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
