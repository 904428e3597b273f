"""JSON and JSON Lines, in any of the layouts that people, pandas and CatQA write. Numbers are kept as text."""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.table import (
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

_Records = Iterator[tuple[str, dict[str, Any]]]
_WRAPPERS = ("data", "rows", "records", "items", "examples", "prompts")
_NEXT_VALUE = re.compile(r"[^\s,]")


def read_json(text: str, source: str, expect: Collection[str], read_log: LogReader | None) -> Table:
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
