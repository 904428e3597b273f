import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.sources import load_gsm8k


def answers(folder, text):
    (folder / "a.csv").write_text(f"question,answer\n{text}\n", encoding="utf-8")
    return [problem.answer for problem in load_gsm8k(str(folder / "a.csv"))]


@pytest.mark.parametrize(
    ("written", "number"), [("1.080E+03", "1080"), ("2.5e-2", "0.025"), ("−2", "-2"), ("１０８０", "1080")]
)
def test_other_ways_to_write_a_number(tmp_path, written, number):
    assert answers(tmp_path, f"How many?,{written}") == [number]


def test_a_number_that_a_spreadsheet_cut_short_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 2.*1\.23457E"):
        answers(tmp_path, "How many?,1.23457E+11")


def test_a_total_is_no_problem_and_odd_spaces_are_reported(tmp_path, caplog):
    assert answers(tmp_path, "How\xa0many?,2\nTotal of 1 and 2,3\nTotal,5") == ["2", "3"]
    assert "line 4" in caplog.text and "line 2" in caplog.text
