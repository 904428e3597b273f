"""The stage cache, which lets a run resume and lets runs share work.

An entry is a folder with a manifest of its files. It is built aside and renamed into place, so it is either whole or
absent; one whose files no longer match the manifest is computed again. From its first use, a `Cache` holds a shared
lock, which keeps pruning out for as long as the `Cache` lives.
"""

import dataclasses
import errno
import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
import sqlite3
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from filelock import FileLock
from platformdirs import user_cache_path
from pydantic import BaseModel

from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.errors import InputError, RunError, first_line
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.settings import as_path

T = TypeVar("T")

FINISHED = "finished"
"""The stage that records which parts of a run are cached. Pruning any other entry removes it too."""

ALGORITHMS = {
    FINISHED: 1,
    "digest": 1,
    "route": 3,
    "speed": 1,
    "tune": 2,
    "sae": 5,
    "frozen_sae": 1,
    "sae_stack": 1,
    "release": 1,
    "stored": 1,
    "probe": 1,
    "replies": 7,
    "first_token": 5,
    "reply_kl": 3,
    "outcomes": 2,
    "verdicts": 1,
    "endpoint": 1,
    "paraphrases": 1,
    "losses": 4,
    "letters": 4,
    "streams": 4,
    "projections": 2,
    "edit_norms": 2,
    "activations": 5,
    "firing": 5,
    "reconstruction": 2,
    "reconstructed": 1,
    "cosines": 1,
    "decoders": 1,
    "attribution": 4,
    "exact_effects": 4,
    "joint_effect": 2,
    "promoted": 2,
}
"""Raise a stage's number whenever a change to its code changes its result."""

_COMPUTING = ("torch", "numpy", "lightning", "transformers", "accelerate", "peft", "sae-lens")
_TOKENISING = ("tokenizers", "jinja2", "sentencepiece", "tiktoken", "mistral-common")
_KERNELS = (
    "kernels",
    "triton",
    "numba",
    "flash-attn",
    "flash-linear-attention",
    "mamba-ssm",
    "causal-conv1d",
)
_QUANTISING = ("bitsandbytes", "gguf", "compressed-tensors", "torchao", "gptqmodel")
_MODEL_LIBRARIES = (*_COMPUTING, *_TOKENISING, *_KERNELS, *_QUANTISING)
_LIBRARIES = {
    "digest": (),
    "stored": (),
    "endpoint": (),
    # sae-lens converts the weights as it loads them, and has corrected conversions before.
    "release": ("sae-lens",),
    "probe": (*_MODEL_LIBRARIES, "scikit-learn", "scipy"),
}
"""The libraries whose versions are in a stage's key. A stage that is not named here has `_MODEL_LIBRARIES`."""

MANIFEST = "manifest.json"
IN_USE_LOCK = "in-use.lock"
_DISK_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_RESUME = ".resume"
ROWS_SUFFIX = ".rows"
ROWS_FILE = "rows.sqlite"
_CHECKED_BYTES = 64 * 2**20
"""Larger files are checked by size alone."""


def _plain(value: Any) -> Any:
    if type(value) in (int, str, float):  # most of a key, such as its token ids
        return value
    if isinstance(value, Feature):
        return str(value)
    if isinstance(value, np.ndarray):
        return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        compared = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
        return [type(value).__name__, _plain(compared)]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value


def digest(value: Any) -> str:
    """Return a digest of the content of plain data, arrays, dataclasses or settings."""
    return hashlib.sha256(json.dumps(_plain(value), sort_keys=True).encode()).hexdigest()[:32]


@functools.cache
def _installed(library: str) -> str | None:
    """Return the version that this process first saw, since an upgrade does not replace the code that it runs."""
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Stored:
    """A folder, and a digest of its content for the stages that depend on it."""

    path: Path
    digest: str


def saes_digest(saes: Mapping[int, Stored]) -> str:
    return digest({layer: stored.digest for layer, stored in saes.items()})


def _manifest(folder: Path) -> dict[str, tuple[int, str]]:
    return {path.name: (path.stat().st_size, _file_digest(path)) for path in folder.iterdir()}


def _intact(entry: Path, *, read_files: bool = True) -> Stored | None:
    """Return the entry if its files match its manifest: in size, and with `read_files` in content."""
    try:
        manifest = json.loads((entry / MANIFEST).read_text(encoding="utf-8"))
        for name, (size, content) in manifest.items():
            path = entry / "files" / name
            if path.stat().st_size != size:
                return None
            if read_files and size <= _CHECKED_BYTES and _file_digest(path) != content:
                return None
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    return Stored(entry / "files", digest(manifest))


def _mark_used(entry: Path) -> None:
    """Pruning goes by the time of the manifest."""
    with suppress(OSError):
        os.utime(entry / MANIFEST)


def _build(entry: Path, write: Callable[[Path], object]) -> Stored:
    with tempfile.TemporaryDirectory(prefix=f"{entry.name}.partial-", dir=entry.parent) as scratch:
        draft = Path(scratch, "entry")
        (draft / "files").mkdir(parents=True)
        write(draft / "files")
        manifest = _manifest(draft / "files")
        (draft / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)
    return Stored(entry / "files", digest(manifest))


def _error_number(error: BaseException) -> int | None:
    """Return the system's error number, which safetensors and tokenizers only quote in their messages."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    quoted = re.search(r"\(os error (\d+)\)|\bOs \{ code: (\d+)", str(error))
    return int(quoted[1] or quoted[2]) if quoted else None


def _system_cause(error: BaseException) -> str | None:
    """Return the system's words for a failure to read or write, or None for any other error."""
    if number := _error_number(error):
        return os.strerror(number)
    return first_line(error) if isinstance(error, OSError | sqlite3.OperationalError) else None


def full_disk(error: BaseException) -> str | None:
    """Return a message for the user if the error is that of a full disk, else None."""
    if _error_number(error) not in _DISK_FULL:
        return None
    path = getattr(error, "filename", None) or "a file"
    return (
        f"Cannot write {path}: {_system_cause(error)}. Free some space in the working, temporary and cache folders "
        "(see `refusal-bench cache`), and run the command again; finished stages are kept."
    )


def cache_root() -> Path:
    return as_path(os.environ.get("REFUSAL_BENCH_CACHE") or str(user_cache_path("refusal-bench"))).absolute()


class Cache:
    """The entries under `root`. With `fresh`, each is computed anew the first time that it is asked for."""

    def __init__(self, root: Path | None = None, *, fresh: bool = False) -> None:
        self.root, self.fresh = root or cache_root(), fresh
        self.id = uuid.uuid4().hex
        self._built: set[Path] = set()
        self._locked = False

    def _lock_against_pruning(self) -> None:
        if self._locked:
            return
        with suppress(OSError):  # a cache that cannot be written to can still be read
            self.root.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.root / IN_USE_LOCK, os.O_RDONLY | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_SH)
        self._locked = True

    def stored(self, stage: str) -> Iterator[Stored]:
        """Yield a stage's entries, most recently used first. Only sizes are checked: `find` reads the files."""
        self._lock_against_pruning()
        manifests = self.root.glob(f"{stage}/*/{MANIFEST}")
        for manifest in sorted(manifests, key=lambda path: path.stat().st_mtime, reverse=True):
            if stored := _intact(manifest.parent, read_files=False):
                yield stored

    def find(self, stage: str, digest: str) -> Stored | None:
        """Return an intact entry of the stage whose content has this digest, whatever its inputs were."""
        for stored in self.stored(stage):
            if stored.digest == digest and _intact(stored.path.parent):
                _mark_used(stored.path.parent)
                return stored
        return None

    def existing(self, stage: str, inputs: Any, versions: Mapping[str, str] | None = None) -> Stored | None:
        """Return the entry for `inputs` if there is one. `versions` stand in for those of the installed libraries."""
        return _intact(self._entry(stage, inputs, versions), read_files=False)

    def table(self, stage: str, inputs: Any, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        return pd.read_parquet(self._file(stage, inputs, compute, "table.parquet", pd.DataFrame.to_parquet))

    def array(self, stage: str, inputs: Any, compute: Callable[[], np.ndarray]) -> np.ndarray:
        def save(array: np.ndarray, path: Path) -> None:
            np.save(path, array, allow_pickle=False)

        return np.load(self._file(stage, inputs, compute, "array.npy", save), allow_pickle=False)

    def _file(
        self, stage: str, inputs: Any, compute: Callable[[], T], name: str, save: Callable[[T, Path], object]
    ) -> Path:
        result = functools.cache(compute)
        return self.folder(stage, inputs, lambda folder: save(result(), folder / name), result).path / name

    def folder(
        self,
        stage: str,
        inputs: Any,
        write: Callable[[Path], object],
        prepare: Callable[[], object] = lambda: None,
    ) -> Stored:
        """Return the entry for `inputs`. If it is missing, all ranks `prepare`, and then rank 0 alone `write`s it."""
        entry = self._entry(stage, inputs)
        point = f"the {stage} stage ({entry.name[:12]})"
        with self.storing(stage), ExitStack() as held:
            stored = ranks.exchange(point, self._reuse_or_lock(entry, held) if ranks.leading() else None)[0]
            if stored is None:
                prepare()
                if ranks.leading():
                    if self.fresh:
                        shutil.rmtree(entry.with_suffix(_RESUME), ignore_errors=True)
                    with ranks.alone():
                        stored = _build(entry, write)
                    shutil.rmtree(entry.with_suffix(_RESUME), ignore_errors=True)
                    self._built.add(entry)
                stored = ranks.exchange(f"the end of {point}", stored)[0]
        assert stored
        if not (ranks.leading() or stored.path.is_dir()):
            raise RunError(
                f"Cannot see {stored.path}, which rank 0 wrote. Set REFUSAL_BENCH_CACHE to a folder that all "
                "the machines share."
            )
        return stored

    def _entry(self, stage: str, inputs: Any, versions: Mapping[str, str] | None = None) -> Path:
        if libraries := _LIBRARIES.get(stage, _MODEL_LIBRARIES):
            inputs = [inputs, *((versions or {}).get(name) or _installed(name) for name in libraries)]
        return self.root / stage / digest([ALGORITHMS[stage], inputs])

    def resume_folder(self, stage: str, inputs: Any) -> Path:
        """Return a folder for the checkpoints of that entry's `write`. It is removed once the entry is built."""
        return self._entry(stage, inputs).with_suffix(_RESUME) / "files"

    def rows_file(self, stage: str, inputs: Any) -> Path:
        """Return where a `RowCache` keeps the rows for `inputs`."""
        self._lock_against_pruning()
        return self._entry(stage, inputs).with_suffix(ROWS_SUFFIX) / ROWS_FILE

    def _reuse_or_lock(self, entry: Path, held: ExitStack) -> Stored | None:
        """Return the entry if it can be reused. Otherwise take the lock for building it, which `held` releases."""
        self._lock_against_pruning()
        reusable = not self.fresh or entry in self._built
        if reusable and (stored := _intact(entry)):
            _mark_used(entry)
            return stored
        entry.parent.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(entry.with_suffix(".lock")))
        for abandoned in entry.parent.glob(f"{entry.name}.partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        return _intact(entry) if reusable else None

    @contextmanager
    def storing(self, stage: str) -> Iterator[None]:
        """Turn a failure to write the stage into a message for the user."""
        try:
            yield
        except (InputError, RunError):
            raise
        except Exception as error:
            if not (cause := _system_cause(error)):
                raise
            raise RunError(
                f"Cannot store the {stage} stage under {self.root}: {cause}. Free some space (`refusal-bench "
                "cache` can) or set REFUSAL_BENCH_CACHE to a writable folder; finished stages are kept."
            ) from error

    def files_digest(self, paths: Sequence[Path]) -> str:
        """Return a digest of the files' names and content. A file is read again only when it has been touched."""

        def content(path: Path) -> str:
            stat = path.stat()
            stamp = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            return self.folder(
                "digest", stamp, lambda folder: (folder / "sha256").write_text(_file_digest(path))
            ).digest

        with ranks.alone():  # each machine may have a copy of its own
            return digest({path.name: content(path) for path in paths})
