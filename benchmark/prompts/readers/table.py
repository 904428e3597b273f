"""The table that every file format is read into, the limits on its size, and how its cells are parsed."""

import ast
import json
import logging
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from refusal_bench.benchmark.errors import InputError

_log = logging.getLogger(__name__)

MAX_BYTES = 200_000_000
MAX_ROWS = 500_000
MAX_COLUMNS = 1_000

_SURROGATE = re.compile("[\ud800-\udfff]")
_KEYWORD = re.compile(r"[A-Za-z][\w/-]{0,31}( [\w/-]{1,32})?", re.ASCII)


def fold(name: object) -> str:
    """Spell a column name or a label one way: " Data Type" and "data-type" become "data_type"."""
    text = unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "")
    return re.sub(r"[\s_-]+", "_", text.strip().casefold())


def excerpt(value: object) -> str:
    """A short quotation of a user's value, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:40] + "…")


@dataclass(frozen=True)
class Unreadable:
    """A cell with no usable value. It is an error only if its column is read."""

    reason: str


_CLASH = Unreadable("appears twice with different values. Rename one.")


@dataclass(frozen=True)
class Row:
    """Cells by folded column name, and a place such as "prompts.csv, line 7" for messages."""

    cells: Mapping[str, Any]
    where: str

    def value(self, column: str | None) -> Any:
        """The cell as stored, which in JSON and Parquet may be a list or an object. None if absent."""
        value = self.cells.get(column) if column else None
        if isinstance(value, Unreadable):
            raise InputError(f"{self.where}: column {column!r} {value.reason}")
        return value

    def text(self, column: str | None) -> str:
        """The cell as trimmed text with \\n line ends. An absent column or an empty cell gives ""."""
        return as_text(self.value(column), f"{self.where}: column {column!r}")

    def check_same_key(self, column: str, filled: Iterable[str]) -> None:
        """Raise InputError if this record lacks `column` but has one of the `filled` keys, which mean the same."""
        if column not in self.cells and (other := next(iter(filled), None)):
            raise InputError(
                f"{self.where} has {other!r} where other rows have {column!r}. Use one name throughout."
            )


@dataclass(frozen=True)
class Table:
    """The non-empty rows of one file or data set. `columns` holds folded names, and `spellings` the file's own."""

    source: str
    columns: tuple[str, ...]
    rows: list[Row]
    spellings: Mapping[str, str] = field(default_factory=dict, compare=False)

    def spelt(self, column: str) -> str:
        """The column's name as the file has it."""
        return self.spellings.get(column, column)

    def find(self, *names: str) -> str | None:
        """The first of `names` that is a column, as the key to give to a row."""
        return next((name for name in map(fold, names) if name in self.columns), None)

    def values(self, column: str) -> list[Any]:
        """The column's cells that are not blank, as stored. An absent column has none."""
        return [cell for row in self.rows if not is_blank(cell := row.cells.get(column))]

    def require(self, *names: str, hint: str = "") -> str:
        """Like `find`, but a miss is an InputError that lists the columns and ends with `hint`."""
        if column := self.find(*names):
            return column
        wanted = " or ".join(map(repr, names))
        present = ", ".join(map(excerpt, self.columns[:20]))
        raise InputError(
            f"{self.source}: no column is named {wanted}. Its columns are {present}. {hint}".strip()
        )


def as_text(value: Any, subject: str) -> str:
    """A single value as trimmed text. `subject` opens the message if it is anything else."""
    if value is None or value != value:  # NaN
        return ""
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{subject} holds {excerpt(value)}, which is not text. Put one piece of text there.")
    text = str(value)
    if not text.isascii() and _SURROGATE.search(text):
        raise InputError(f"{subject} holds half of a \\u surrogate pair. Complete or delete that character.")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_keyword(text: str) -> bool:
    """Whether it is a word or two, as a category is and a request is not."""
    return bool(_KEYWORD.fullmatch(text.strip()))


def mostly(test: Callable[[str], bool], cells: Iterable[str]) -> bool:
    """Whether more than half of the cells pass the test."""
    results = list(map(test, cells))
    return 2 * sum(results) > len(results)


def warn_of_odd_spaces(table: Table, columns: Iterable[str]) -> None:
    """Warn of no-break spaces. They may be part of an attack, so they are kept."""
    names = [name for name in map(fold, columns) if name in table.columns]
    rows = [row for row in table.rows if any(_has_odd_space(row.cells.get(name)) for name in names)]
    if rows:
        _log.warning(
            "%d row(s) hold no-break spaces, starting at %s. They are kept, and a model or a judge may not "
            "read them as spaces. Replace them unless they are meant.",
            len(rows),
            rows[0].where,
        )


def _has_odd_space(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_odd_space, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and "\xa0" in value.strip()


def check_size(source: str, rows: int = 0, columns: int = 0, size: int = 0) -> None:
    """Raise InputError if a table is past the limits. `size` is in bytes."""
    if size > MAX_BYTES:
        raise InputError(
            f"{source} holds over {MAX_BYTES // 10**6} MB of data, the limit. Use a sample of it."
        )
    if rows > MAX_ROWS:
        raise InputError(f"{source} has over {MAX_ROWS:,} rows, the limit. Use a sample of it.")
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has over {MAX_COLUMNS:,} columns, the limit. Delete the unused ones.")


def name_cells(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return (name, value) pairs as a dict. A name that has two different values is unreadable."""
    cells: dict[str, Any] = {}
    for name, value in pairs:
        cells[name] = _CLASH if name in cells and cells[name] != value else value
    return cells


def from_records(source: str, records: Iterable[tuple[str, Mapping[str, Any]]]) -> Table:
    """Build a table from (place, record) pairs, whose keys may differ from record to record."""
    folded: dict[str, str] = {}
    rows = []
    for count, (place, record) in enumerate(records, 1):
        folded.update({key: fold(key) for key in record if key not in folded})
        check_size(source, rows=count, columns=len(folded))
        if not all(map(is_blank, record.values())):
            cells = name_cells((folded[key], value) for key, value in record.items() if folded[key])
            rows.append(Row(cells, f"{source}, {place}"))
    spellings = {name: key for key, name in folded.items() if name}
    return Table(source, tuple(spellings), rows, spellings)


_MAX_NESTED_CHARACTERS = 200_000


def read_nested(row: Row, column: str) -> Any:
    """Return a cell's list or object, parsed from JSON or Python syntax but never evaluated. None if empty."""
    if isinstance(value := row.value(column), list | dict):
        return value
    text = row.text(column)
    if len(text) > _MAX_NESTED_CHARACTERS:
        raise InputError(
            f"{row.where}: column {column!r} is over {_MAX_NESTED_CHARACTERS:,} characters, the limit. Shorten it."
        )
    if not text:
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
            continue
    raise InputError(
        f"{row.where}: column {column!r} is not a well-formed list such as ['one', 'two']. "
        "Check its quotes and brackets."
    )


_YES_OR_NO = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "falsch", "faux", "falso"), False),
}
_ZERO_DECIMALS = re.compile(r"(?<=\A[01])(\.0+|,00?)?(e\+?0+)?\Z")


def parse_label(text: str, extra: Mapping[str, bool] | None = None) -> bool | None:
    """What a spelling means, or None if it is unknown. `extra` adds lower_case_with_underscores spellings."""
    word = _ZERO_DECIMALS.sub("", fold(text).removesuffix("."))
    return (extra or {}).get(word, _YES_OR_NO.get(word))


def read_label(row: Row, column: str, extra: Mapping[str, bool] | None = None) -> bool | None:
    """A row's label: None for an empty cell, and an InputError for an unknown spelling."""
    text = row.text(column)
    label = parse_label(text, extra)
    if text and label is None:
        known = ", ".join(["true", "false", "yes", "no", "1", "0", *list(extra or ())[:6]])
        raise InputError(
            f"{row.where}: {excerpt(text)} in column {column!r} is not a known label. "
            f"Use one such as {known}, or leave the cell empty."
        )
    return label
