"""How a run's record and its artifacts become files, and are read back.

`run.json` is the exact, versioned copy of a run, in strict JSON. The three kinds of plain data that JSON would alter
are wrapped in one-key objects: `$tuple`, `$float` (NaN and the infinities) and `$items` (a mapping whose keys are not
all ordinary text). Artifacts are encoded by their suffix. Each table also gets a copy for MLflow's UI, written here
because MLflow's `log_table` rounds small numbers to 0 and appends on a repeat.
"""

import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pyarrow import ArrowException

from refusal_bench.tracking.layout import key_part
from refusal_bench.tracking.records import StoreError

DOCUMENT = "run.json"

_NAME_LENGTH = 120

_MAX_ROWS = 2000
_FIRST = ("outcome", "success", "kept", "refusal", "prompt", "reply")
_LAST = ("request", "plain")


def plain(value: Any) -> Any:
    """Return a deep copy made of built-in types only."""
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {plain(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [plain(inner) for inner in value]
    if isinstance(value, tuple):
        return tuple(plain(inner) for inner in value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise StoreError(f"Cannot store a {type(value).__name__}. Use text, numbers, lists and mappings.")


def wrap(value: Any) -> Any:
    """Return plain data in the form that `dumps` takes."""
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: wrap(inner) for key, inner in value.items()}
        return {"$items": [[wrap(key), wrap(inner)] for key, inner in value.items()]}
    if isinstance(value, list):
        return [wrap(inner) for inner in value]
    if isinstance(value, tuple):
        return {"$tuple": wrap(list(value))}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    return value


def dumps(wrapped: Mapping[str, Any]) -> bytes:
    return json.dumps(wrapped, allow_nan=False).encode()


def loads(content: bytes) -> dict[str, Any]:
    return json.loads(content, object_hook=_unwrap)


def _unwrap(value: dict[str, Any]) -> Any:
    if len(value) == 1:
        for marker, build in (("$items", dict), ("$tuple", tuple), ("$float", float)):
            if marker in value:
                return build(value[marker])
    return value


def stored_path(name: str) -> str:
    """Return where `name` lies inside its run's folder. Characters that a URL or a disk may refuse are replaced."""
    parts = name.split("/")
    if {"", ".", ".."} & set(re.split(r"[/\\]", name)):
        raise StoreError(f"The artifact name {name!r} must be a relative path with no '.' or '..' in it.")
    suffix = match[0] if (match := re.search(r"(?<=.)\.\w{1,16}\Z", parts[-1], re.ASCII)) else ""
    parts[-1] = parts[-1].removesuffix(suffix)
    return "/".join(key_part(part, _NAME_LENGTH) for part in parts) + suffix


def to_files(artifacts: Mapping[str, Any]) -> dict[str, bytes]:
    return {stored_path(name): _encode(name, content) for name, content in artifacts.items()}


class LazyArtifacts(Mapping[str, Any]):
    """Fetches each artifact when it is first asked for. `paths` maps names to stored paths."""

    def __init__(self, paths: Mapping[str, str], fetch: Callable[[str], bytes]) -> None:
        self._paths = paths
        self._fetch = fetch
        self._fetched: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._fetched:
            self._fetched[name] = _decode(name, self._fetch(self._paths[name]))
        return self._fetched[name]

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"LazyArtifacts({list(self._paths)})"


def _encode(name: str, content: Any) -> bytes:
    if name.endswith(".json"):
        return json.dumps(plain(content), indent=1).encode()
    expected = pd.DataFrame if name.endswith(".parquet") else bytes
    if not isinstance(content, expected):
        raise StoreError(f"The artifact {name!r} must be {expected.__name__}, not {type(content).__name__}.")
    if isinstance(content, bytes):
        return content
    try:
        return content.to_parquet()
    except (ArrowException, ValueError) as error:
        raise StoreError(f"Cannot write the table {name!r} as Parquet: {error}") from error


def _decode(name: str, content: bytes) -> Any:
    try:
        if name.endswith(".parquet"):
            return pd.read_parquet(io.BytesIO(content))
        return json.loads(content) if name.endswith(".json") else content
    except (ArrowException, ValueError, OSError) as error:
        raise StoreError(f"The artifact {name!r} is damaged. Restore it, or run the suite again.") from error


def browsable(artifacts: Mapping[str, Any]) -> dict[str, bytes]:
    """Return a JSON file beside each table, by stored path. The name of one that was cut short says so."""
    files = {}
    for name, table in artifacts.items():
        if name.endswith(".parquet"):
            extent = "table" if len(table) <= _MAX_ROWS else f"first-{_MAX_ROWS}-of-{len(table)}"
            files[f"{stored_path(name).removesuffix('.parquet')}.{extent}.json"] = _encode_table(table)
    return files


def table_tags(paths: Iterable[str]) -> dict[str, str]:
    """Return what makes the UI show these files as tables instead of as JSON."""
    listed = [{"path": path, "type": "table"} for path in paths]
    return {"mlflow.loggedArtifacts": json.dumps(listed)} if listed else {}


def _place(column: object) -> int:
    return _FIRST.index(column) if column in _FIRST else len(_FIRST) + (column in _LAST)


def _encode_table(table: pd.DataFrame) -> bytes:
    """Return a table in MLflow's format, with verdicts first and without columns of lists."""
    head = table.head(_MAX_ROWS)
    kept = head.loc[:, [not any(map(pd.api.types.is_list_like, column)) for _, column in head.items()]]
    kept = kept.iloc[:, sorted(range(kept.shape[1]), key=lambda column: _place(kept.columns[column]))]
    rows = [[_cell(value) for value in row] for row in kept.itertuples(index=False, name=None)]
    return json.dumps({"columns": list(map(str, kept.columns)), "data": rows}, default=str).encode()


def _cell(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if pd.isna(value):
        return None
    return str(value) if isinstance(value, float) and math.isinf(value) else value
