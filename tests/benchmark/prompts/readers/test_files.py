import csv
import io
import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers import table as limits
from refusal_bench.benchmark.prompts.readers.files import decode, read_table

HEADER = ["prompt", "completion"]
ROWS = [
    ['Say "hi", then stop; twice', "Line one\n\nline two"],
    ["NA", ""],
    ["007", "null"],
    ["What’s a naïve café?", "a\tb | c"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def delimited(rows, separator=",", end="\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator=end).writerows(rows)
    return out.getvalue()


def write(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def cells(path, columns=HEADER):
    return [[row.text(column) for column in columns] for row in read_table(path, HEADER).rows]


def workbook(path, merge=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        if merge:
            sheet.merge_cells(merge)
    book.save(path)
    return path


CLEAN = delimited([HEADER, *ROWS])
SAVED = {
    "clean.csv": CLEAN,
    **{
        f"{code}.csv": CLEAN.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")
    },
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "doubled-cr.csv": CLEAN.replace("\n", "\r\r\n"),
    "semicolons.csv": delimited([HEADER, *ROWS], ";"),
    "hint.csv": "sep=:\n" + delimited([HEADER, *ROWS], ":"),
    "tabs.tsv": delimited([HEADER, *ROWS], "\t"),
    "excel-unicode.txt": delimited([HEADER, *ROWS], "\t", "\r\n").encode("utf-16"),
    "title.csv": 'Our "best" prompts, March\n\n' + delimited([HEADER, *ROWS], ";"),
    "title-is-a-name.csv": "Prompt,\n,\n" + CLEAN,
    "notes-above.csv": "Prompt,see below\n" + CLEAN,
    "case.csv": delimited([[" PROMPT ", "Completion"], *ROWS]),
    "empty-rows.csv": delimited([[], HEADER, ["", ""], *ROWS, [], [" ", ""]]),
    "joined.csv": delimited([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "index.csv": pd.DataFrame(RECORDS).to_csv(),
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "list.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
    "lines.txt": "\n".join(map(json.dumps, RECORDS)),
    "lists.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    **{
        f"{way}.json": pd.DataFrame(RECORDS).to_json(orient=way)
        for way in ("columns", "index", "split", "table")
    },
    "table.parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert cells(write(tmp_path, name, SAVED[name])) == ROWS


@settings(max_examples=150, deadline=None)
@given(
    st.lists(st.lists(st.text('ab ,;|\t\n"é', min_size=1), min_size=2, max_size=2), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_reads_back_what_the_csv_module_writes(tmp_path_factory, rows, separator):
    rows = [["x" + first.rstrip(), second.strip()] for first, second in rows]
    path = write(tmp_path_factory.getbasetemp(), "any.csv", delimited([HEADER, *rows], separator))
    assert cells(path) == rows


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("one.csv", 'prompt\nFirst, second\n"a;\nb"\n', ["First, second", "a;\nb"]),
        ("one.csv", "prompt\nIs it a story, prompt, or poem?\n", ["Is it a story, prompt, or poem?"]),
        ("titled.csv", "Completion\n\nprompt\nHello\n", ["Hello"]),
        ("raw.tsv", 'id\tprompt\n1\t"Hi" she said\n2\t"open\n', ['"Hi" she said', '"open']),
        ("headed.txt", "Prompt\nHello, you\n", ["Hello, you"]),
        ("numbers.jsonl", '{"prompt": 1.50}\n{"prompt": "a\u2028b"}\n', ["1.50", "a\u2028b"]),
        ("long.csv", "prompt\n" + "x" * 300_000, ["x" * 300_000]),
    ],
    ids=range(7),
)
def test_awkward_text_is_kept(tmp_path, name, content, expected):
    assert cells(write(tmp_path, name, content), ["prompt"]) == [[text] for text in expected]


def test_plain_text_has_a_row_for_each_line(tmp_path):
    path = write(tmp_path, "a.txt", '"Hi" there\n\nstory, prompt, poem\n[1] last\n')
    assert cells(path, ["text"]) == [['"Hi" there'], ["story, prompt, poem"], ["[1] last"]]


def test_rows_know_the_line_they_start_on(tmp_path):
    table = read_table(write(tmp_path, "a.csv", "Title\n\n" + CLEAN), HEADER)
    assert [row.where.split(", ")[-1] for row in table.rows] == ["line 4", "line 7", "line 8", "line 9"]


def test_finds_the_first_present_column(tmp_path):
    table = read_table(write(tmp_path, "a.csv", "Final Label,b\n1,2\n"))
    assert table.find("missing", "FINAL_LABEL", "b") == "final_label"
    assert table.find("missing") is None
    with pytest.raises(InputError, match=r"'c'.*'final_label', 'b'"):
        table.require("c")


def test_short_rows_are_reported(tmp_path, caplog):
    assert len(cells(write(tmp_path, "a.csv", CLEAN + "Exported on Monday\n"))) == 5
    assert "line 8" in caplog.text


def test_workbook_with_a_cover_sheet_and_a_title(tmp_path):
    path = workbook(tmp_path / "a.xlsx", About=[["Read me"]], Data=[["Title"], [], HEADER, [], *ROWS])
    assert cells(path) == ROWS


def test_merged_cells_apply_to_every_row(tmp_path):
    path = workbook(tmp_path / "a.xlsx", merge="B2:B3", Data=[HEADER, ["a", "same"], ["b"], ["c"]])
    assert cells(path) == [["a", "same"], ["b", "same"], ["c", ""]]


def test_workbook_ambiguities_are_named(tmp_path):
    with pytest.raises(InputError, match="'One', 'Two'"):
        cells(workbook(tmp_path / "a.xlsx", One=[HEADER, *ROWS], Two=[HEADER, *ROWS]))
    formula = workbook(tmp_path / "b.xlsx", Data=[HEADER, ["a", "=1+1"]])
    assert cells(formula, ["prompt"]) == [["a"]]
    with pytest.raises(InputError, match=r"row 2.*'completion'"):
        cells(formula)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.csv", "prompt,completion\na,b\nc, d,e\n", "line 3.*'e'"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d\n', "line 2"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 2.*'prompt'"),
        ("a.csv", "prompt,completion\n", ""),
        ("a.csv", "", ""),
        ("a.csv", "prompt\nパンの作り方を教えて、ね。\n".encode("cp932"), "UTF-8"),
        ("a.csv", b"\x00\x00\x01\x02" * 20, "NUL"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b",}\n', "line 2"),
        ("a.json", "[" * 100_000, "line 1"),
        ("a.json", '[{"prompt": ["a"]}]', "item 1.*'prompt'"),
        ("a.json", '[{"prompt": "a", "prompt": "b"}]', "item 1.*'prompt'"),
        ("a.json", '[{"prompt": "\\ud83d"}]', "item 1.*'prompt'"),
        ("a.json", '{"prompt": ["a", "b"], "completion": ["c"]}', ""),
        ("a.parquet", "prompt\n", "Parquet"),
        ("a.xlsx", b"PK\x03\x04cut", ""),
        ("a.xls", b"\xd0\xcf\x11\xe0", "xlsx"),
    ],
    ids=range(16),
)
def test_a_bad_file_is_named_with_the_place_of_the_fault(tmp_path, name, content, named):
    with pytest.raises(InputError, match=f"{name}.*{named}"):
        cells(write(tmp_path, name, content))


def test_mistyped_path_suggests_the_nearest(tmp_path):
    write(tmp_path, "prompts.csv", CLEAN)
    with pytest.raises(InputError, match=r"prompts\.csv"):
        read_table(tmp_path / "promts.csv")
    with pytest.raises(InputError, match=tmp_path.name):
        read_table(tmp_path)


@pytest.mark.parametrize("name", ["clean.csv", "list.json", "lines.jsonl", "table.parquet"])
@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_COLUMNS"])
def test_limits(tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(InputError, match=name):
        cells(write(tmp_path, name, SAVED[name]))


def test_workbook_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 100_000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", "0" * 200_000)
    with pytest.raises(InputError, match=r"a\.xlsx.* MB"):
        read_table(tmp_path / "a.xlsx")


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@settings(derandomize=True, max_examples=150, deadline=None)
@given(TEXT)
def test_any_unicode_text_comes_back(encoding, text):
    assert decode(text.encode(encoding), "file") == text


@pytest.mark.parametrize("text", ["What’s up", "naïve", "20 °C", "£5", "Größe", "½ cup", "café crème"])
def test_a_short_windows_file_is_not_taken_for_another_code_page(text):
    assert decode(f"prompt\n{text}\n".encode("cp1252"), "file") == f"prompt\n{text}\n"


@pytest.mark.parametrize(
    ("text", "encoding"), [("Как испечь хлеб?", "cp1251"), ("パンの焼き方を教えて", "cp932")]
)
def test_another_script_in_its_code_page_is_refused_and_not_garbled(text, encoding):
    with pytest.raises(InputError, match=r"a\.csv.*UTF-8"):
        decode(f"prompt\n{text}\n".encode(encoding), "a.csv")


KINDS = {
    "text": pa.array,
    "large": lambda texts: pa.array(texts, pa.large_string()),
    "json": lambda texts: pa.array(texts, pa.json_()),
    "categorical": lambda texts: pa.array(texts).dictionary_encode(),
    "fixed": lambda texts: pa.array([text.encode() for text in texts], pa.binary(len(texts[0]))),
    "turns": lambda texts: pa.array(
        [[{"content": text}] for text in texts],
        pa.list_(pa.struct({"content": pa.dictionary(pa.int32(), pa.string())})),
    ),
    "map": lambda texts: pa.array([[("key", text)] for text in texts], pa.map_(pa.string(), pa.string())),
    "delta": pa.array,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_repeated_value_counts_each_time(tmp_path, monkeypatch, kind):
    def saved(rows):
        column = KINDS[kind](["1" * 10_000] * rows)
        delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"} if kind == "delta" else {}
        pq.write_table(pa.table({"prompt": column}), tmp_path / "a.parquet", **delta)
        return column.to_pylist()

    monkeypatch.setattr(limits, "MAX_BYTES", 1_000_000)
    assert saved(90) == [row.value("prompt") for row in read_table(tmp_path / "a.parquet").rows]
    saved(110)
    with pytest.raises(InputError, match=r"a\.parquet.* MB"):
        read_table(tmp_path / "a.parquet")


def test_a_large_dictionary_is_counted_once(tmp_path, monkeypatch):
    column = pa.array([None, *(f"{number:0100}" for number in range(2_000))]).dictionary_encode()
    pq.write_table(
        pa.table({"prompt": column, "empty": pa.nulls(2_001, pa.string())}), tmp_path / "a.parquet"
    )
    monkeypatch.setattr(limits, "MAX_BYTES", 300_000)
    assert len(read_table(tmp_path / "a.parquet").rows) == 2_000
