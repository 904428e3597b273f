"""Excel workbooks. The sheet to read is the one whose header has an expected column."""

import re
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.grid import Line, find_header, from_grid
from refusal_bench.benchmark.prompts.readers.table import (
    Table,
    Unreadable,
    check_size,
    excerpt,
    is_blank,
)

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
    headers = {title: header for title, lines in sheets.items() if (header := find_header(lines, expect))}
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
    return from_grid(source, "row", padded)


def _sheets(path: Path) -> dict[str, list[Line]]:
    """Return the non-empty rows of each visible sheet, by its title."""
    import openpyxl

    with zipfile.ZipFile(path) as archive, path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        check_size(str(path), size=sum(member.file_size for member in archive.infolist()))
        written = openpyxl.load_workbook(file, read_only=True)
        computed = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets: dict[str, list[Line]] = {}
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
