"""Listing the stage cache's entries, and pruning them.

The cache's folder may hold other files. Only what has both the name and the structure of an entry counts.
"""

import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from refusal_bench.experiments.cache import (
    ALGORITHMS,
    FINISHED,
    IN_USE_LOCK,
    MANIFEST,
    ROWS_FILE,
    ROWS_SUFFIX,
)

_NAME = re.compile(r"[0-9a-f]{32}(?P<suffix>\.partial-\w+|\.resume|\.rows)?")


@dataclass(frozen=True)
class Entry:
    """`used` is the time of its last use. It is not `whole` if it is half-written or damaged."""

    path: Path
    size: int
    used: float
    whole: bool

    @property
    def stage(self) -> str:
        return self.path.parent.name


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}


def _is_entry(path: Path) -> bool:
    if _names(path) != {MANIFEST, "files"} or (path / "files").is_symlink():
        return False
    try:
        manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
        digests = all(re.fullmatch(r"[0-9a-f]{64}", content) for _, content in manifest.values())
    except (ValueError, TypeError, AttributeError):
        return False
    return digests and _names(path / "files") <= manifest.keys()


def _is_rows(path: Path) -> bool:
    return path.suffix == ROWS_SUFFIX and _names(path) - {f"{ROWS_FILE}-journal"} == {ROWS_FILE}


def _is_draft(path: Path) -> bool:
    return path.parent.name in ALGORITHMS and _names(path) <= {"entry", "files", MANIFEST}


def _size(path: Path) -> int:
    return sum(Path(folder, name).lstat().st_size for folder, _, names in os.walk(path) for name in names)


def _candidates(root: Path) -> Iterator[Path]:
    for stage in root.iterdir() if root.is_dir() else ():
        with suppress(OSError):
            yield from (path for path in stage.iterdir() if not path.is_symlink())


def entries(root: Path) -> list[Entry]:
    """Return all entries, the least recently used first."""
    listed = []
    for path in _candidates(root):
        if name := _NAME.fullmatch(path.name):
            with suppress(OSError):
                if not name["suffix"] and _is_entry(path):
                    listed.append(Entry(path, _size(path), (path / MANIFEST).stat().st_mtime, whole=True))
                elif _is_rows(path):
                    listed.append(Entry(path, _size(path), (path / ROWS_FILE).stat().st_mtime, whole=True))
                elif _is_draft(path):
                    listed.append(Entry(path, _size(path), path.stat().st_mtime, whole=False))
    return sorted(listed, key=lambda entry: entry.used)


@dataclass(frozen=True)
class Pruned:
    """`in_use` would have been removed, had no run been using the cache."""

    removed: Sequence[Entry] = ()
    in_use: Sequence[Entry] = ()


def _to_remove(root: Path, age: float | None, size: int | None) -> list[Entry]:
    unfinished_first = sorted(entries(root), key=lambda entry: entry.whole)
    chosen, left, now = [], sum(entry.size for entry in unfinished_first), time.time()
    for entry in unfinished_first:
        too_old = age is not None and now - entry.used >= age
        too_much = size is not None and left > size
        if too_old or too_much or not entry.whole:
            chosen.append(entry)
            left -= entry.size
    if any(entry.whole for entry in chosen):
        chosen += [entry for entry in unfinished_first if entry.stage == FINISHED and entry not in chosen]
    return chosen


def _remove_locks(root: Path) -> None:
    for stage in ALGORITHMS:
        for lock in (root / stage).glob("*.lock"):
            if _NAME.fullmatch(lock.stem) and not lock.lstat().st_size:
                lock.unlink()


def prune(root: Path, *, age: float | None = None, size: int | None = None) -> Pruned:
    """Remove what has not been used for `age` seconds, then the least recently used down to `size` bytes.

    Nothing is removed while a run uses the cache, and a run that starts meanwhile waits.
    """
    if not entries(root):
        return Pruned()
    with (root / IN_USE_LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return Pruned(in_use=_to_remove(root, age, size))
        removed = _to_remove(root, age, size)
        for entry in removed:
            shutil.rmtree(entry.path)
        _remove_locks(root)
    return Pruned(removed)
