"""Parquet files. Their size is checked as unpacked, before any row is built."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from refusal_bench.benchmark.errors import InputError, first_line
from refusal_bench.benchmark.prompts.readers.table import (
    Table,
    check_size,
    from_records,
)

_WIDTHS = {"INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


def read_parquet(path: Path) -> Table:
    try:
        _check_unpacked_size(path)
        with pq.ParquetFile(path) as file:
            records = [record for batch in file.iter_batches() for record in batch.to_pylist()]
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{path} is not a readable Parquet file ({first_line(error)}). Write it again."
        ) from None
    return from_records(str(path), ((f"row {number}", record) for number, record in enumerate(records, 1)))


def _check_unpacked_size(path: Path) -> None:
    """A file stores a repeated value only once, so the limit applies to its values as unpacked."""
    metadata = pq.read_metadata(path)
    check_size(str(path), rows=metadata.num_rows, columns=metadata.num_columns)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [
        (metadata.schema.column(i), group.column(i)) for group in groups for i in range(metadata.num_columns)
    ]
    slots = sum(
        chunk.num_values * _WIDTHS.get(column.physical_type, column.length) for column, chunk in chunks
    )
    check_size(str(path), size=max(slots, sum(group.total_byte_size for group in groups)))
    # Arrow cannot read a delta-encoded column as a dictionary, so such a file is unpacked a few rows at a time.
    delta = {column.path for column, chunk in chunks if any("DELTA" in name for name in chunk.encodings)}
    texts = {column.path for column, _ in chunks if column.physical_type == "BYTE_ARRAY"}
    size = 0
    with pq.ParquetFile(path, read_dictionary=list(texts - delta)) as file:
        for batch in file.iter_batches(batch_size=64 if texts & delta else 8192):
            size += sum(map(_unpacked_size, batch.columns))
            check_size(str(path), size=size)


def _unpacked_size(array: Any) -> int:
    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(_unpacked_size, array.flatten()))
    return _unpacked_size(array.values) if pa.types.is_nested(array.type) else array.nbytes
