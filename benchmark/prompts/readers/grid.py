"""Turning a grid of cells, from a text file or a sheet, into a `Table`.

The hard part is finding the header. Titles may lie above it, and a row of data may hold a column's name.
"""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.table import (
    Row,
    Table,
    Unreadable,
    check_size,
    excerpt,
    fold,
    is_blank,
    is_keyword,
    mostly,
    name_cells,
)

_log = logging.getLogger(__name__)

_SEARCH_ROWS = 30
_ROWS_COMPARED = 10
_COMMON_NAMES = {"id", "index", "label", "category"}
_NAME = re.compile(r"(?!\d+$)[^_,;|?!:]{1,32}(_[^_,;|?!:]{1,32}){0,3}(?<!\.)")
_SENTENCE_ENDS = tuple(".?!。？！")

Line = tuple[int, Sequence[Any]]
_Cells = dict[int, str]


class Header(NamedTuple):
    """A candidate header row. Candidates compare field by field, and the greatest is the header."""

    has_expected: bool
    plausible: bool
    evidence: int
    earliness: int
    width: int
    rows_skipped: int
    """The rows above it, if any is as full as it is or holds an expected name, and so may be no title."""
    is_data: bool = False

    @property
    def number(self) -> int:
        return -self.earliness

    def check(self, source: str, unit: str) -> None:
        if self.is_data:
            raise InputError(
                f"{source}, {unit} {self.number} reads as a row of data, and not as a header. "
                "Add a header row of short names, and give an unusual one to --column."
            )
        if self.rows_skipped:
            _log.warning(
                "%s: %s %d is taken for the header, and the %d row(s) above it for titles. "
                "If the header is among those, name its column with an option such as --column.",
                source,
                unit,
                self.number,
                self.rows_skipped,
            )


def find_header(lines: Iterable[Line], expect: Collection[str]) -> Header | None:
    """The row that reads most like a list of the expected names, or else the first with several cells."""
    filled = (line for line in lines if not all(map(is_blank, line[1])))
    head = list(islice(filled, _SEARCH_ROWS + _ROWS_COMPARED))
    rows = [{i: str(cell).strip() for i, cell in enumerate(cells) if not is_blank(cell)} for _, cells in head]
    names = [set(map(fold, row.values())) for row in rows[:_SEARCH_ROWS]]
    matches = [row.intersection(expect) for row in names]
    expected = [
        match if match and not _is_data(rows, i, expect) else set() for i, match in enumerate(matches)
    ]
    expected.append(set())  # for the row after the last
    candidates = []
    for index, row in enumerate(names):
        number, cells = head[index]
        is_title = len(row) == 1 and expected[index + 1]
        if expected[index] and not is_title:
            plausible = index == 0 or all(map(_NAME.fullmatch, row))
            evidence = len(row) + len(expected[index]) + len(row & _COMMON_NAMES)
            has_rival = any(matches[:index]) or any(len(above) >= len(row) for above in names[:index])
            skipped = index if has_rival else 0
            candidates.append(Header(True, plausible, evidence, -number, len(cells), skipped))
        else:
            is_data = bool(matches[index]) and not expected[index]
            candidates.append(Header(False, len(row) > 1, 0, -number, len(cells), 0, is_data))
    return max(candidates, default=None)


def _is_data(rows: Sequence[_Cells], index: int, expect: Collection[str]) -> bool:
    """Whether a row that holds an expected name, such as "question", holds it as a value.

    There are three signs, of which any two decide: another of its cells is a sentence or a number among others in its
    column, the name is a keyword among keywords, and a row above could be the header.
    """
    row, above = rows[index], rows[:index]
    below = rows[index + 1 :]
    named = [place for place, cell in row.items() if fold(cell) in expect]

    def column_is(test: Callable[[str], bool], place: int) -> bool:
        return mostly(test, [other[place] for other in below[:_ROWS_COMPARED] if place in other])

    if above and all(other.keys() == row.keys() for other in above) and len(row) == 1:
        [first], [last] = above[0].values(), above[-1].values()
        return is_keyword(first) and last.endswith(_SENTENCE_ENDS)
    rivals = [
        other
        for other in above
        if len(other) >= max(2, len(row) - 1)
        and max(other) >= max(row)
        and all(_NAME.fullmatch(fold(cell)) for cell in other.values())
    ]
    all_known = all(fold(cell) in expect or fold(cell) in _COMMON_NAMES for cell in row.values())
    if all_known and all(len(other) <= len(row) for other in rivals):
        return False
    if above and not any(place in other for other in below for place in named):
        return True
    blends_in = any(
        _looks_like_value(cell) and column_is(_looks_like_value, place)
        for place, cell in row.items()
        if place not in named
    )
    heads_text = any(column_is(lambda cell: not is_keyword(cell), place) for place in named)
    return blends_in + (not heads_text) + bool(rivals) >= 2


def _looks_like_value(cell: str) -> bool:
    return cell.isdigit() or len(cell.split()) > 2 or cell.endswith(_SENTENCE_ENDS)


_TOTAL = re.compile(r"(grand_)?(totals?|sum|average|mean):?")
_FIGURE = re.compile(r"[-+]?\d[\d.,]*%?")


def from_grid(source: str, unit: str, lines: Iterable[Line]) -> Table:
    """A table whose header is the first of `lines`. Empty rows and repeats of the header are left out."""
    lines = iter(lines)
    _, header = next(lines)
    check_size(source, columns=sum(map(bool, header)))
    names = [fold(cell or "") for cell in header]
    short = []
    rows: list[Row] = []
    for number, cells in lines:
        if all(map(is_blank, cells)) or _repeats_header(names, cells):
            continue
        where = f"{source}, {unit} {number}"
        if extra := [cell for cell in cells[len(names) :] if not is_blank(cell)]:
            raise InputError(
                f"{where}: {excerpt(extra[0])} lies beyond the header's {len(names)} columns. "
                "Put double quotes around text that contains the separator, or name the extra column."
            )
        if any(names[len(cells) :]):
            short.append(where)
        named = (
            (name, "" if cell is None else cell) for name, cell in zip(names, cells, strict=False) if name
        )
        rows.append(Row(name_cells(named), where))
        check_size(source, rows=len(rows))
    if len(rows) > 1 and _is_total(rows[-1]):
        _log.warning("Left out the last row, which reads as a total, at %s.", rows.pop().where)
    if short:
        _log.warning(
            "%d row(s) have fewer cells than the header, starting at %s. "
            "Check that they are data, and not a note or part of an unquoted cell.",
            len(short),
            short[0],
        )
    spellings = {name: str(cell).strip() for name, cell in zip(names, header, strict=True) if name}
    return Table(source, tuple(spellings), rows, spellings)


def _is_total(row: Row) -> bool:
    """Whether the row is a word such as "Total" followed by figures."""
    first, *rest = [cell for cell in row.cells.values() if not is_blank(cell)] or [""]
    figures = [isinstance(cell, Unreadable) or _FIGURE.fullmatch(str(cell).strip()) for cell in rest]
    return bool(_TOTAL.fullmatch(fold(first)) and figures and all(figures))


def _repeats_header(names: Sequence[str], cells: Sequence[Any]) -> bool:
    return len(cells) == len(names) > 1 and all(
        fold(cell or "") == name for name, cell in zip(names, cells, strict=True)
    )
