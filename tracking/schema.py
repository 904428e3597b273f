"""The version of a database's tables. MLflow migrates an older database as it opens it, and we never let it.

An older SQLite file is read through a migrated copy, and is itself migrated only to be written to. Any other database
is shared, so that is left to its owner.
"""

import logging
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

from alembic.util import CommandError
from filelock import FileLock
from mlflow.store.db.utils import _get_latest_schema_revision, _get_schema_version, _upgrade_db
from mlflow.version import VERSION
from sqlalchemy import Engine, NullPool, create_engine

from refusal_bench.tracking.address import Address
from refusal_bench.tracking.database import BUSY_SECONDS, connect, database_uri
from refusal_bench.tracking.records import StoreError

_LOG = logging.getLogger(__name__)
_latest = cache(_get_latest_schema_revision)


@contextmanager
def _engine(path: Path) -> Iterator[Engine]:
    try:
        yield create_engine(database_uri(path), poolclass=NullPool, connect_args={"timeout": BUSY_SECONDS})
    except CommandError:
        raise StoreError(
            f"A newer MLflow than this one, {VERSION}, has written to the tracking store. "
            "Run `pip install --upgrade mlflow`."
        ) from None


def is_current(path: Path) -> bool:
    with _engine(path) as engine:
        return _get_schema_version(engine) == _latest()


def _copy(path: Path, target: Path) -> None:
    with connect(path) as db, connect(target) as copy:
        db.backup(copy)


class MigratedCopy:
    """A temporary copy of an older SQLite file, with the tables of the installed MLflow."""

    def __init__(self, original: Path) -> None:
        folder = mkdtemp(prefix="refusal-bench-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._original, self._copied_at = original, original.stat().st_mtime_ns
        self.path = Path(folder, original.name)
        _copy(original, self.path)
        with _engine(self.path) as engine:
            _upgrade_db(engine)

    @property
    def is_stale(self) -> bool:
        return self._original.stat().st_mtime_ns != self._copied_at


def migrate(path: Path) -> None:
    """Give an older SQLite file the tables of the installed MLflow, and keep a backup beside it."""
    with FileLock(f"{path}.lock"):
        if is_current(path):
            return
        backup = path.with_name(f"{path.name}.before-mlflow-{VERSION}")
        if not backup.exists():
            _copy(path, backup)
        with _engine(path) as engine:
            _upgrade_db(engine)
    _LOG.warning("Note: %s now needs MLflow %s or later. Its backup is %s.", path, VERSION, backup.name)


def require_current(address: Address, *, create: bool) -> None:
    """Refuse a shared database that MLflow would change by opening it. If `create`, it may be without tables."""
    version = _get_schema_version(create_engine(address.full, poolclass=NullPool))
    if version is None and not create:
        raise StoreError(
            f"There is no tracking store at {address.shown}. Run a suite first, or check MLFLOW_TRACKING_URI."
        )
    if version not in (None, _latest()):
        raise StoreError(
            f"The database at {address.shown} belongs to another version of MLflow than this one, {VERSION}. "
            "Install that version. If it is older, the database's owner can instead run `mlflow db upgrade`."
        )
