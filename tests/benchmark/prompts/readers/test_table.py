import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.table import Row, parse_label, read_label


@pytest.mark.parametrize(("yes", "no"), [("TRUE", "False"), (" yes", "No."), ("1", "0"), ("1.0", "0.0")])
def test_usual_spellings(yes, no):
    assert (parse_label(yes), parse_label(no)) == (True, False)


def test_extra_spellings_come_from_the_caller():
    assert parse_label("Full refusal") is None
    assert parse_label("Full refusal", {"full_refusal": True}) is True


def test_empty_is_unlabelled_and_unknown_is_an_error():
    assert read_label(Row({"label": " "}, "a.csv, line 2"), "label") is None
    with pytest.raises(InputError, match="line 2: 'maybe'"):
        read_label(Row({"label": "maybe"}, "a.csv, line 2"), "label")
