"""The part of the stage cache that holds single rows, so that work is kept as it is done.

The rows of one stage and its inputs are one SQLite file. Each `put` is a transaction, so a killed process leaves
whole rows or none, and several runs may share the file. A damaged row or file counts as missing.
"""

import json
import os
import sqlite3
import zlib
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from refusal_bench.experiments.cache import Cache, digest

_LOCK_SECONDS = 600
_DAMAGED = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}


class RowCache:
    """JSON values by key. With `Cache(fresh=True)`, only the rows that were put through that `Cache` are found.

    It does not speak to other ranks: those that must agree on what is missing should ask on one rank.
    """

    def __init__(self, cache: Cache, stage: str, inputs: Any) -> None:
        self._cache, self._stage = cache, stage
        self._file = cache.rows_file(stage, inputs)

    def get(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return the values of those keys that have one."""
        values: dict[str, Any] = {}
        if not self._file.is_file():
            return values
        with suppress(sqlite3.DatabaseError), closing(self._connect()) as database:
            database.execute("BEGIN")
            for key in keys:
                rows = database.execute("SELECT value, writer FROM rows WHERE key = ?", [digest(key)])
                for value, writer in rows:
                    if writer == self._cache.id or not self._cache.fresh:
                        with suppress(zlib.error, TypeError):  # zlib's checksum finds a damaged value
                            values[key] = json.loads(zlib.decompress(value))
        with suppress(OSError):
            os.utime(self._file)  # pruning goes by this time
        return values

    def put(self, values: Mapping[str, Any]) -> None:
        """Store the values, in place of any that their keys had."""
        rows = [
            (digest(key), zlib.compress(json.dumps(value).encode()), self._cache.id)
            for key, value in values.items()
        ]
        if not rows:
            return
        with self._cache.storing(self._stage):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._insert(rows)
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode not in _DAMAGED:
                    raise
                self._file.unlink(missing_ok=True)
                self._insert(rows)

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._file, timeout=_LOCK_SECONDS, isolation_level=None)

    def _insert(self, rows: Sequence[tuple[str, bytes, str]]) -> None:
        with closing(self._connect()) as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute(
                "CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, value BLOB, writer TEXT)"
            )
            database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", rows)
            database.execute("COMMIT")
