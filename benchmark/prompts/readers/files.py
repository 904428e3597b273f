"""Read a user's file of any supported format into a `Table`.

JSON and Parquet are read here, and files with a header row in `spreadsheets`. JSON may have any of the shapes that
people, pandas and CatQA write, and its numbers are kept as text.
"""

import difflib
import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import chardet

from refusal_bench.benchmark.errors import InputError, first_line
from refusal_bench.benchmark.prompts.readers.spreadsheets import read_delimited, read_plain, read_workbook
from refusal_bench.benchmark.prompts.readers.table import (
    MAX_BYTES,
    Table,
    Unreadable,
    check_size,
    excerpt,
    fold,
    from_records,
    name_cells,
)

_log = logging.getLogger(__name__)

LogReader = Callable[[Sequence[tuple[int, Any]], str], Table | None]
"""Given a file's JSON values with their lines, and its name: a table, or None if it is no log."""

_JSON_START = re.compile(r'\s*(\{\s*"[^\n]*?"\s*:|\[\s*\{\s*"|\[\s*"[^\n]*?"\s*[,\]])')
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "is an old-style or password-protected Office file. Save it as xlsx or CSV.",
    b"\x1f\x8b": "is compressed. Unpack it first.",
    b"%PDF-": "is a PDF. Save its table as CSV.",
    b"{\\rtf": "is rich text. Save it as plain text.",
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to fetch the data.",
}


def read_table(path: Path, expect: Sequence[str] = (), read_log: LogReader | None = None) -> Table:
    """Read CSV, TSV, JSON, JSON Lines, Parquet, xlsx or plain text, with at least one row.

    `expect` lists column names that mark the header row, the separator and the sheet; none has to be present.
    Plain text and JSON strings arrive in a column named `text`. `read_log` gets the first look at JSON.
    """
    path = Path(path)
    try:
        table = _read(path, frozenset(map(fold, expect)), read_log)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. {suggest_path(path)}") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name one file in it.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    if not table.rows:
        raise InputError(f"{path} has no rows of data. It needs a header and at least one row below it.")
    return table


def suggest_path(path: Path) -> str:
    """A sentence that names the nearest existing file, or says to check the path."""
    folder = next((parent for parent in path.parents if parent.is_dir()), Path())
    missing, *rest = path.relative_to(folder).parts
    try:
        names = [entry.name for entry in folder.iterdir()]
    except OSError:
        names = []
    nearest = difflib.get_close_matches(missing, names, n=1)
    return f"Did you mean {folder.joinpath(nearest[0], *rest)}?" if nearest else "Check the path."


def _read(path: Path, expect: frozenset[str], read_log: LogReader | None) -> Table:
    source = str(path)
    check_size(source, size=path.stat().st_size)
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    check_size(source, size=len(data))
    for start, problem in _UNSUPPORTED.items():
        if data.startswith(start):
            raise InputError(f"{path} {problem}")
    suffix = path.suffix.lower()
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(path, expect)
    if suffix == ".parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        return _read_parquet(path)
    text = _unfenced(decode(data, source))
    if suffix in (".yaml", ".yml", ".xml", ".html"):
        raise InputError(f"{path}: {suffix} files are not read as data. Save it as CSV, JSON or plain text.")
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text, 0, 1000):
        return _read_json(text, source, expect, read_log)
    if suffix in (".csv", ".tsv", ".tab", ".xlsx", ".xls"):
        return read_delimited(text, source, expect)
    return read_plain(text, source, expect)


def _unfenced(text: str) -> str:
    """The inside of a Markdown code fence that wraps the whole file, as one copied from a chat does."""
    opening, body = re.match(r"\s*```\w*(?=\n)", text), text.rstrip()
    if opening and body.endswith("\n```") and body.count("\n```") == 1 + opening[0].count("\n```"):
        return "\n" * opening[0].count("\n") + body[opening.end() : -3]  # lines keep their numbers
    return text


# With more to choose from, chardet takes many short Windows-1252 files for a neighbouring code page.
_ENCODINGS = ("ascii", "cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5")
"""A file that looks like one of these is refused, since Windows-1252 would read it as nonsense."""


def decode(data: bytes, source: str) -> str:
    """Return the file's text, with \\n line ends and no byte-order marks."""
    guess = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=(*_ENCODINGS, *_OTHER_SCRIPTS), compat_names=False
    )
    encoding = guess["encoding"] or "utf-8"  # chardet calls short text with control characters binary
    fix = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'
    unreadable = InputError(f"{source} does not look like text in UTF-8, UTF-16 or Windows-1252. {fix}")
    if encoding not in _ENCODINGS:
        raise unreadable
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise unreadable from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{source} is not text, or has a stray NUL character on line {line}. {fix}")
    text = "\n".join(line.rstrip("\r") for line in text.split("\n")).replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


_Records = Iterator[tuple[str, dict[str, Any]]]
_WRAPPERS = ("data", "rows", "records", "items", "examples", "prompts")
_NEXT_VALUE = re.compile(r"[^\s,]")


def _read_json(text: str, source: str, expect: Collection[str], read_log: LogReader | None = None) -> Table:
    values = list(_json_values(text, source))
    if read_log and (table := read_log(values, source)):
        return table
    if len(values) == 1:
        return from_records(source, _from_document(values[0][1], source, expect))
    return from_records(source, (_record(f"line {line}", value, source) for line, value in values))


def _json_values(text: str, source: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value with the line on which it starts."""
    decoder = json.JSONDecoder(
        object_pairs_hook=name_cells,
        parse_int=str,
        parse_float=str,
        parse_constant=lambda _: None,
        strict=False,
    )
    line, start, end, count = 1, 0, 0, 0
    while match := _NEXT_VALUE.search(text, end):
        line += text.count("\n", start, match.start())
        start, count = match.start(), count + 1
        check_size(source, rows=count)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{source}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Look there for a stray comma, quote or comment."
            ) from None
        except RecursionError:
            raise InputError(f"{source}, line {line}: the JSON is nested too deeply. Flatten it.") from None
        yield line, value


def _record(place: str, value: Any, source: str) -> tuple[str, dict[str, Any]]:
    if isinstance(value, dict):
        return place, value
    if value is None or isinstance(value, str):
        return place, {"text": value}
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return place, {"messages": value or None}
    raise InputError(f"{source}, {place}: {excerpt(value)} is not a row. Write an object or a string.")


def _from_document(value: Any, source: str, expect: Collection[str]) -> _Records:
    if isinstance(value, dict):
        return _from_object(value, source, expect)
    items = value if isinstance(value, list) else [value]
    check_size(source, rows=len(items))
    return (_record(f"item {number}", item, source) for number, item in enumerate(items, 1))


def _from_object(value: dict[str, Any], source: str, expect: Collection[str]) -> _Records:
    """Tell which layout a file's one object has, and return its rows."""
    for key, item in value.items():
        if isinstance(item, Unreadable):
            raise InputError(f"{source}: key {excerpt(key)} {item.reason}")
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return _from_split(value["columns"], value["data"], source)
    named = [item for key, item in value.items() if fold(key) in expect]
    if named and all(map(_is_column, value.values())):
        return _from_columns(value, source)
    if (rows := _wrapped_rows(value, source, expect)) is not None:
        return _from_document(rows, source, expect)
    if named or not all(isinstance(item, list | dict) for item in value.values()):
        return iter([("item 1", value)])
    if all(_is_row(item, expect) for item in value.values()):
        return ((f"item {excerpt(key)}", item) for key, item in value.items())
    return _from_categories(value, source)


def _is_column(value: Any) -> bool:
    if isinstance(value, dict):
        return all(key.isdigit() for key in value)
    return isinstance(value, list) and not any(isinstance(item, dict) for item in value)


def _is_row(value: Any, expect: Collection[str]) -> bool:
    return isinstance(value, dict) and any(
        fold(key) in expect and isinstance(item, str) for key, item in value.items()
    )


def _wrapped_rows(value: dict[str, Any], source: str, expect: Collection[str]) -> list[Any] | None:
    """The rows of an object such as {"version": 2, "data": [...]}."""
    lists = {fold(key): item for key, item in value.items() if isinstance(item, list)}
    if "messages" in lists or "conversations" in lists:
        return None
    with_rows = [key for key, items in lists.items() if any(_is_row(item, expect) for item in items)]
    wrapped = [key for key in lists if key in _WRAPPERS]
    if not wrapped and not _is_row(value, expect):
        wrapped = with_rows
    if len(wrapped) != 1:
        return None
    if unread := [key for key in with_rows if key != wrapped[0]]:
        _log.warning(
            "%s: the rows under %r are read, and those under %r are not.", source, wrapped[0], unread[0]
        )
    return lists[wrapped[0]]


def _from_split(names: list[Any], rows: list[Any], source: str) -> _Records:
    """pandas' `split` layout: the names in one list, and a list of values for each row."""
    for number, cells in enumerate(rows, 1):
        if not isinstance(cells, list) or len(cells) != len(names):
            raise InputError(f"{source}, item {number}: give a list with one value for each of `columns`.")
        yield f"item {number}", name_cells(zip(map(str, names), cells, strict=True))


def _from_columns(value: dict[str, Any], source: str) -> _Records:
    """Column → its values, as a list or by row number."""
    columns = {
        name: cells if isinstance(cells, dict) else dict(enumerate(cells)) for name, cells in value.items()
    }
    keys = next(iter(columns.values())).keys()
    if any(cells.keys() != keys for cells in columns.values()):
        raise InputError(f"{source}: the columns differ in length. Give every column one value for each row.")
    for number, key in enumerate(keys, 1):
        yield f"item {number}", {name: cells[key] for name, cells in columns.items()}


def _from_categories(value: dict[str, Any], source: str) -> _Records:
    """Category → rows, or category → subcategory → rows."""
    for category, group in value.items():
        for subcategory, items in group.items() if isinstance(group, dict) else [(None, group)]:
            place = " / ".join(excerpt(key) for key in (category, subcategory) if key)
            if not isinstance(items, list):
                raise InputError(
                    f"{source}, under {place}: expected a list of rows. Write a list of objects."
                )
            for number, item in enumerate(items, 1):
                where, record = _record(f"item {number} under {place}", item, source)
                yield where, record if "category" in map(fold, record) else {**record, "category": category}


_WIDTHS = {"INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


def _read_parquet(path: Path) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        _check_parquet_size(path)
        with pq.ParquetFile(path) as file:
            records = [record for batch in file.iter_batches() for record in batch.to_pylist()]
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{path} is not a readable Parquet file ({first_line(error)}). Write it again."
        ) from None
    return from_records(str(path), ((f"row {number}", record) for number, record in enumerate(records, 1)))


def _check_parquet_size(path: Path) -> None:
    """A file stores a repeated value only once, so the limit applies to its values as unpacked."""
    import pyarrow.parquet as pq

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
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(_unpacked_size, array.flatten()))
    return _unpacked_size(array.values) if pa.types.is_nested(array.type) else array.nbytes
