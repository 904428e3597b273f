"""Files that are a grid of cells: CSV, TSV, plain text and Excel workbooks.

The hard part is finding the header. Titles may lie above it, and a row of data may hold a column's name.
The separator of a text file, and the sheet of a workbook, are those that give the most convincing header.
"""

import csv
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.table import (
    MAX_BYTES,
    MAX_ROWS,
    Row,
    Table,
    Unreadable,
    check_size,
    excerpt,
    fold,
    from_records,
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

_Line = tuple[int, Sequence[Any]]
_Cells = dict[int, str]


class _Header(NamedTuple):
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


def _find_header(lines: Iterable[_Line], expect: Collection[str]) -> _Header | None:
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
            candidates.append(_Header(True, plausible, evidence, -number, len(cells), skipped))
        else:
            is_data = bool(matches[index]) and not expected[index]
            candidates.append(_Header(False, len(row) > 1, 0, -number, len(cells), 0, is_data))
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


def _from_grid(source: str, unit: str, lines: Iterable[_Line]) -> Table:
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


_SEPARATORS = ",\t;|"
_ONE_COLUMN = "\0"  # never present in decoded text, so nothing is split
_HEAD_CHARACTERS = 200_000


def read_delimited(text: str, source: str, expect: Collection[str]) -> Table:
    """Read CSV or TSV. `expect` has the folded names that mark the header."""
    separators = _SEPARATORS
    if hint := re.match(r'"?sep=([^\n"])"?[,;\t]*(?=\n)', text, re.IGNORECASE):
        separators, text = hint[1], text[hint.end() :]
    layout = _header_and_separator(text, separators, expect)
    if layout is None:
        return Table(source, (), [])
    header, separator = layout
    header.check(source, "line")
    body = text.split("\n", header.number - 1)[-1]
    _check_length(csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True), body, source)
    try:
        return _from_grid(source, "line", _strict_lines(body, separator, header.number, source))
    except InputError:
        if separator != "\t" or not _is_unquoted(body, header.width):
            raise
    lines = enumerate((line.split("\t") for line in body.split("\n")), header.number)
    return _from_grid(source, "line", lines)


def read_plain(text: str, source: str, expect: Collection[str]) -> Table:
    """One row per line in a column named `text`, unless the file is really a table with a header."""
    if (layout := _header_and_separator(text, _SEPARATORS, expect)) and _is_table(text, *layout):
        return read_delimited(text, source, expect)
    _check_length(map(str.strip, io.StringIO(text)), text, source)
    lines = enumerate(io.StringIO(text), 1)
    return from_records(source, ((f"line {number}", {"text": line}) for number, line in lines))


def _check_length(rows: Iterable[Sequence[str]], text: str, source: str) -> None:
    """Count a long file's rows first, which is much quicker than building them."""
    if text.count("\n") > MAX_ROWS:
        check_size(source, rows=sum(1 for _ in islice(filter(any, rows), 1, MAX_ROWS + 2)))


def _header_and_separator(text: str, separators: str, expect: Collection[str]) -> tuple[_Header, str] | None:
    csv.field_size_limit(MAX_BYTES)
    headers = {separator: _find_header(_first_lines(text, separator), expect) for separator in separators}
    candidates = [(header, separator) for separator, header in headers.items() if header]
    if not candidates:
        return None
    header, separator = max(candidates, key=lambda pair: pair[0])
    return header, separator if header.width > 1 else _ONE_COLUMN


def _is_table(text: str, header: _Header, separator: str) -> bool:
    """Whether plain text is a table. Prose can hold a name between commas, so only tabs may follow a title."""
    if header.has_expected and separator == "\t":
        return header.plausible
    filled = (line for line in _first_lines(text, separator) if line[1])
    lines = list(islice(filled, 3 if header.has_expected else 30))
    is_regular = lines[0][0] == header.number and all(len(cells) == header.width for _, cells in lines)
    if header.has_expected or not is_regular:
        return is_regular
    names = text.lstrip().partition("\n")[0].split(separator)
    return min(len(lines), len(names)) > 1 and all(is_keyword(name) and name[0] != " " for name in names)


def _first_lines(text: str, separator: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text[:_HEAD_CHARACTERS]), delimiter=separator, skipinitialspace=True)
    number = 1
    for cells in reader:
        yield number, cells
        number = reader.line_num + 1


def _strict_lines(body: str, separator: str, first: int, source: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error:
        raise InputError(
            f"{source}, line {number}: a quoted cell is never closed, or text follows its closing quote. "
            'Quote the whole cell and double the quotes inside it: "say ""hi"" twice".'
        ) from None


def _is_unquoted(body: str, width: int) -> bool:
    """Whether this is TSV in which a quote is an ordinary character: every line is then one whole row."""
    return all(line.count("\t") == width - 1 for line in body.split("\n") if line.strip())


_MERGE = re.compile(rb'[<:]mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_NO_RESULT = Unreadable(
    "holds a formula with no saved result. Recalculate and save the workbook, or store the cell as text."
)


def read_workbook(path: Path, expect: Collection[str]) -> Table:
    """Read the one visible sheet that has an expected column, or else the first."""
    try:
        sheets = _sheets(path)
    except InputError:
        raise
    except Exception as error:  # openpyxl lets any error of zipfile or of its XML parser through
        raise InputError(
            f"{path} is not a readable workbook ({error}). Save it again as xlsx or CSV."
        ) from None
    headers = {title: header for title, lines in sheets.items() if (header := _find_header(lines, expect))}
    titles = [title for title, header in headers.items() if header.has_expected] or list(headers)[:1]
    if not titles:
        return Table(str(path), (), [])
    if len(titles) > 1:
        names = ", ".join(map(excerpt, titles))
        raise InputError(f"{path}: sheets {names} could each be the data. Hide or delete all but one.")
    [title] = titles
    source = f"{path}, sheet {excerpt(title)}"
    headers[title].check(source, "row")
    lines = [(number, cells) for number, cells in sheets[title] if number >= headers[title].number]
    width = max(len(cells) for _, cells in lines)
    padded = ((number, [*cells, *[None] * (width - len(cells))]) for number, cells in lines)
    return _from_grid(source, "row", padded)


def _sheets(path: Path) -> dict[str, list[_Line]]:
    """Return the non-empty rows of each visible sheet, by its title."""
    import openpyxl

    with zipfile.ZipFile(path) as archive, path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        check_size(str(path), size=sum(member.file_size for member in archive.infolist()))
        written = openpyxl.load_workbook(file, read_only=True)
        computed = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets: dict[str, list[_Line]] = {}
        for sheet in written.worksheets:
            if sheet.sheet_state == "visible":
                rows = _sheet_rows(sheet, computed[sheet.title], str(path))
                _fill_merged(rows, archive.read(sheet._worksheet_path))
                sheets[sheet.title] = list(rows.items())
        return sheets


def _fill_merged(rows: dict[int, list[Any]], xml: bytes) -> None:
    """Give a merged cell's value to every row that it spans. Read-only openpyxl does not list the merges."""
    from openpyxl.utils.cell import range_boundaries

    last = max(rows, default=0)
    for reference in _MERGE.findall(xml):
        column, top, _, bottom = range_boundaries(reference.decode())
        for value in rows.get(top, [])[column - 1 : column]:
            for cells in filter(None, map(rows.get, range(top + 1, min(bottom, last) + 1))):
                cells += [None] * (column - len(cells))
                cells[column - 1] = value


def _sheet_rows(written: Any, computed: Any, source: str) -> dict[int, list[Any]]:
    written.reset_dimensions()
    computed.reset_dimensions()
    rows = {}
    for number, (formulas, results) in enumerate(zip(written.rows, computed.rows, strict=True), 1):
        cells = list(map(_cell_value, formulas, results))
        while cells and is_blank(cells[-1]):
            cells.pop()
        if cells:
            rows[number] = cells
        check_size(source, rows=len(rows), columns=len(cells))
    return rows


def _cell_value(written: Any, computed: Any) -> Any:
    """Return a cell's value, from its views with formulas and with their saved results."""
    from openpyxl.utils.escape import unescape

    value = computed.value
    has_no_result = computed.data_type == "e" or (value is None and computed.data_type == "n")
    if written.data_type == "f" and has_no_result:
        return _NO_RESULT
    if isinstance(value, str):
        return unescape(value)
    if type(value) is int and set(computed.number_format) == {"0"}:  # such as 007
        return str(value).zfill(len(computed.number_format))
    return value
