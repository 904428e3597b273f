"""Reading one parent run back from its `run.json`. Children are queried only for their artifacts."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from mlflow import entities

from refusal_bench.tracking import encoding, layout, upgrade
from refusal_bench.tracking.connection import Connection
from refusal_bench.tracking.encoding import LazyArtifacts
from refusal_bench.tracking.records import (
    SCHEMA_VERSION,
    Measurement,
    Metric,
    Note,
    Placeholder,
    Result,
    Run,
    StoreError,
)

_DOES_NOT_APPLY = re.compile("not compared with|not part of the comparison|no sweep over K|does not apply")
_RESTORE = (
    "If the store was moved, put its mlruns folder beside mlflow.db, or set MLFLOW_TRACKING_URI to "
    "sqlite:///PATH/mlflow.db where the two lie together. Otherwise restore the file, or delete the run in MLflow."
)


def read_run(connection: Connection, stored: entities.Run) -> Run:
    info, tags = stored.info, stored.data.tags
    try:
        _check_version(info.run_id, int(tags.get(layout.SCHEMA, SCHEMA_VERSION)))
        return _run(stored, _fields(connection, stored))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StoreError(f"The record of run {info.run_id} is damaged. {_RESTORE}") from error


def read_or_mark(connection: Connection, stored: entities.Run) -> Run:
    """Return the run, or if its record cannot be read, its labels with the status UNREADABLE and the cause."""
    try:
        return read_run(connection, stored)
    except StoreError as error:
        return replace(_run(stored, _labels(stored)), status="UNREADABLE", cause=str(error))


def _run(stored: entities.Run, fields: dict[str, Any]) -> Run:
    info, tags = stored.info, stored.data.tags
    return Run(
        run_id=info.run_id,
        name=info.run_name,
        status=info.status,
        started=datetime.fromtimestamp(info.start_time / 1000, UTC),
        cause=tags.get(layout.CAUSE),
        accepted=tags.get(layout.ACCEPTED),
        tags=layout.user_tags(tags, fields["settings"].get("tags") or {}),
        **fields,
    )


def _labels(stored: entities.Run) -> dict[str, Any]:
    return {name: stored.data.tags.get(name, "") for name in layout.LABELS} | {"settings": {}}


def _fields(connection: Connection, stored: entities.Run) -> dict[str, Any]:
    run_id = stored.info.run_id
    content = connection.download(stored.info, encoding.DOCUMENT)
    if content is None and stored.info.status == "FINISHED":
        raise StoreError(f"Run {run_id} has lost its {encoding.DOCUMENT}. {_RESTORE}")
    if content is None:
        return _labels(stored)
    record = encoding.loads(content)
    _check_version(run_id, record["schema_version"])
    copied = ("suite", "model", "protocol", "versions", "digests", "notes", "source_run_id")
    if "warnings" in record:
        warnings = [Note(**note) for note in record["warnings"]]
    else:
        warnings = list(upgrade.warnings_of(record["notes"]))
    folders = record.get("folders", {})
    return {name: record[name] for name in copied} | {
        "settings": upgrade.upgrade_stored(record["settings"]),
        "warnings": warnings,
        "replies_withheld": record.get("replies_withheld", False),
        "folders": {
            name: partial(_fetch_folder, connection, run_id, paths) for name, paths in folders.items()
        },
        "results": [_result(connection, entry) for entry in record["results"]],
        "metrics": {
            name: [Metric(**m) for m in records] for name, records in record.get("metrics", {}).items()
        },
        "artifacts": LazyArtifacts(record["artifacts"], partial(_fetch, connection, run_id)),
    }


@lru_cache(maxsize=4096)
def _shared(value: Any) -> Any:
    """Return one copy of the names and reasons that every run of a store repeats."""
    return value


def _measurement(figure: dict[str, Any]) -> Measurement:
    for key in ("metric", "reason", "covers"):
        if value := figure.get(key):
            figure[key] = _shared(value)
    if not figure["n"] and _DOES_NOT_APPLY.search(figure.get("reason") or ""):
        return Placeholder(**figure)
    return Measurement(**figure)


def _result(connection: Connection, entry: dict[str, Any]) -> Result:
    params = entry["params"]
    if entry["experiment"] == "gates" and "outcome" in params:
        params.setdefault("result", params["outcome"])  # the first release stored only the outcome
    return Result(
        experiment=entry["experiment"],
        method=entry["method"],
        dataset=entry["dataset"],
        variant=entry["variant"],
        measurements=list(map(_measurement, entry["measurements"])),
        params=params,
        artifacts=LazyArtifacts(entry["artifacts"], partial(_fetch, connection, entry["run_id"])),
    )


def _fetch(connection: Connection, run_id: str, path: str) -> bytes:
    with connection.errors("read"):
        content = connection.download(connection.client.get_run(run_id).info, path)
    if content is None:
        raise StoreError(f"Run {run_id} has lost its {path}. {_RESTORE}")
    return content


def _fetch_folder(connection: Connection, run_id: str, paths: list[str], folder: Path) -> None:
    for path in paths:
        with connection.errors(f"read {path} of run {run_id} from", _RESTORE):
            connection.download_file(connection.client.get_run(run_id).info, path, folder)


def _check_version(run_id: str, version: int) -> None:
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"Run {run_id} was stored by a newer refusal-bench (schema version {version}; this one reads up "
            f"to {SCHEMA_VERSION}). Upgrade refusal-bench to read it."
        )
