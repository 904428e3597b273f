"""Read a user's file into a `Table`: tell its format, decode its text, and hand it to that format's reader."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path

import chardet

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.delimited import read_delimited, read_plain
from refusal_bench.benchmark.prompts.readers.json_files import LogReader, read_json
from refusal_bench.benchmark.prompts.readers.table import (
    MAX_BYTES,
    Table,
    check_size,
    fold,
)
from refusal_bench.benchmark.prompts.readers.workbook import read_workbook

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
        from refusal_bench.benchmark.prompts.readers.parquet import read_parquet  # pyarrow is slow to import

        return read_parquet(path)
    text = _unfenced(decode(data, source))
    if suffix in (".yaml", ".yml", ".xml", ".html"):
        raise InputError(f"{path}: {suffix} files are not read as data. Save it as CSV, JSON or plain text.")
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text, 0, 1000):
        return read_json(text, source, expect, read_log)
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
