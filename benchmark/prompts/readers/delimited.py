"""CSV, TSV and plain text. The separator is the one that gives the most convincing header."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.grid import Header, Line, find_header, from_grid
from refusal_bench.benchmark.prompts.readers.table import (
    MAX_BYTES,
    MAX_ROWS,
    Table,
    check_size,
    from_records,
    is_keyword,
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
        return from_grid(source, "line", _strict_lines(body, separator, header.number, source))
    except InputError:
        if separator != "\t" or not _is_unquoted(body, header.width):
            raise
    lines = enumerate((line.split("\t") for line in body.split("\n")), header.number)
    return from_grid(source, "line", lines)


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


def _header_and_separator(text: str, separators: str, expect: Collection[str]) -> tuple[Header, str] | None:
    csv.field_size_limit(MAX_BYTES)
    headers = {separator: find_header(_first_lines(text, separator), expect) for separator in separators}
    candidates = [(header, separator) for separator, header in headers.items() if header]
    if not candidates:
        return None
    header, separator = max(candidates, key=lambda pair: pair[0])
    return header, separator if header.width > 1 else _ONE_COLUMN


def _is_table(text: str, header: Header, separator: str) -> bool:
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


def _first_lines(text: str, separator: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text[:_HEAD_CHARACTERS]), delimiter=separator, skipinitialspace=True)
    number = 1
    for cells in reader:
        yield number, cells
        number = reader.line_num + 1


def _strict_lines(body: str, separator: str, first: int, source: str) -> Iterator[Line]:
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
