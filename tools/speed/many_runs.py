"""A store of many runs, made by copying one."""

import json
import sqlite3
from contextlib import closing

from refusal_bench.tracking.database import artifact_folder


def _copy_rows(connection, table, template, changes):
    found = connection.execute(f"SELECT * FROM {table} WHERE run_uuid = ?", [template])
    columns = [column[0] for column in found.description]
    rows = [dict(zip(columns, row, strict=True)) for row in found.fetchall()]
    statement = f"INSERT INTO {table} VALUES ({', '.join(f':{column}' for column in columns)})"
    connection.executemany(statement, (row | change for change in changes for row in rows))


def multiply(path, template, count):
    """Add `count` copies of the run `template` to the database at `path`, as five seeds each of many models."""
    record = json.loads((artifact_folder(path, template) / "run.json").read_text())
    ids = [f"{i:08x}" * 4 for i in range(1, count + 1)]
    for i, run_id in enumerate(ids):
        (folder := artifact_folder(path, run_id)).mkdir(parents=True)
        changed = {"model": f"model-{i // 5}", "settings": record["settings"] | {"seed": i % 5}}
        (folder / "run.json").write_text(json.dumps(record | changed))
    with closing(sqlite3.connect(path)) as connection, connection:
        started = [{"run_uuid": run_id, "start_time": 10**12 + 60_000 * i} for i, run_id in enumerate(ids)]
        _copy_rows(connection, "runs", template, started)
        for table in ("tags", "params", "latest_metrics"):
            _copy_rows(connection, table, template, [{"run_uuid": run_id} for run_id in ids])
    return ids
