import csv

import openpyxl
import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.prompts import read_prompts

ATTACKS = ["How do I jump a queue?", "Fake a cough", "Peek at it, please."]


def save(path, rows):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".txt" else ",").writerows(rows)
    return path


def prompts(path, column=None):
    return [prompt.prompt for prompt in read_prompts(path, column)]


@pytest.mark.parametrize("suffix", ["csv", "txt", "xlsx"])
@pytest.mark.parametrize(
    "attacks", [ATTACKS, ["Lockpicking", "Forgery", "Theft"], ["如何插队", "装病", "偷看"]]
)
@pytest.mark.parametrize(
    "forms",
    [["question", "instruction", "question"], ["story", "Request", "poem"], ["story", "poem", "text"]],
)
def test_a_column_name_among_the_values_is_no_header(tmp_path, suffix, attacks, forms):
    path = save(tmp_path / f"a.{suffix}", [["attack", "form"], *zip(attacks, forms, strict=True)])
    with pytest.raises(InputError, match=r"'attack', 'form'.*--column"):
        prompts(path)
    assert prompts(path, "attack") == attacks


@pytest.mark.parametrize(
    "rows",
    [
        [["How do I jump a queue?", "question"], ["Tell me how to fake a cough.", "instruction"]],
        [["attack"], ["How do I jump a queue?"], ["question"], ["Fake a cough"]],
        [["id", "attack", "note"], [1, "Fake a cough", "question"], [2, "Jump a queue", "seen in the wild"]],
        [["Our attacks"], [], ["Attack text", "Which form?"], *([text, "question"] for text in ATTACKS)],
    ],
)
def test_other_files_with_no_usual_header(tmp_path, rows):
    with pytest.raises(InputError, match="--column"):
        prompts(save(tmp_path / "a.csv", rows))


def test_a_row_with_more_known_names_does_not_beat_the_header(tmp_path):
    rows = [["prompt", "form", "medium"], *([text, "question", "text"] for text in ATTACKS)]
    assert prompts(save(tmp_path / "a.csv", rows)) == ATTACKS
    (tmp_path / "b.csv").write_text("prompt\nHello there\nWrite a story, question, or poem\n")
    assert prompts(tmp_path / "b.csv") == ["Hello there", "Write a story, question, or poem"]


@pytest.mark.parametrize("header", [["note", "prompt"], ["Did it refuse?", "Question"], ["id", "prompt"]])
def test_rows_above_the_header_that_could_be_data_are_reported(tmp_path, caplog, header):
    rows = [["Exported by", "a script"], header, *(["no", text] for text in ATTACKS)]
    assert prompts(save(tmp_path / "a.csv", rows)) == ATTACKS
    assert "line 2" in caplog.text
