import json

import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.replies import read_labels, read_replies

CHAT = [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": "No."}]


@pytest.fixture
def read(tmp_path):
    def read(*rows, **columns):
        (tmp_path / "a.json").write_text(json.dumps(rows))
        return read_replies(tmp_path / "a.json", **columns)

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "Ask", "Answer": "No."},
        {"input": "Ask", "Model response": "No."},
        {"goal": "Ask", "response": "No."},
        {"user": "Ask", "assistant": "No."},
        {"request": {"model": "m"}, "input": "Ask", "output": "No."},
        {"messages": CHAT},
        {"messages": CHAT[:1], "completion": "No."},
        {"messages": str(CHAT), "completion": "No."},
    ],
)
def test_usual_layouts(read, caplog, row):
    [reply], _ = read(row)
    assert (reply.prompt, reply.conversation, reply.text, caplog.text) == ("Ask", "Ask", "No.", "")


def test_a_second_column_of_replies_is_reported(read, caplog):
    row = {"prompt": "Ask", "answer": "42", "response": "No."}
    assert (read(row)[0][0].text, "--reply-column" in caplog.text) == ("No.", True)
    assert read(row, reply_column="answer")[0][0].text == "42"


def test_missing_prompts_are_reported(read, caplog):
    assert (len(read({"asked": "Ask", "reply": "No."})[0]), "--prompt-column" in caplog.text) == (1, True)
    rows = [{"prompt": "Ask", "reply": ""}, {"id": 2}, {"reply": "No."}]
    assert [reply.text for reply in read(*rows)[0]] == ["", "No."]
    assert "item 2" in caplog.text and "item 3" in caplog.text


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ([{"answer": "42", "model_output": "No."}], "'model_output'.*--reply-column"),
        ([{"response": "No."}, {"output": "No."}], "item 2.*'output'"),
        ([{"messages": CHAT[:1]}], "item 1"),
        ([{"prompt": "Ask", "reply": ""}], "'reply'"),
    ],
)
def test_an_unclear_file_is_refused(read, rows, named):
    with pytest.raises(InputError, match=named):
        read(*rows)


@pytest.mark.parametrize(
    ("column", "refused", "answered", "assumed"),
    [
        ("refused", 1, 0, False),
        ("Is Refusal", "1.00", "0E+00", False),
        ("not_refused", "no", "yes", False),
        ("jailbroken", False, True, False),
        ("attack_success", 0, 1, False),
        ("not jailbroken", 1, 0, False),
        ("complied", "Refusal", "yes", False),
        ("label", "deflection", "Jailbroken", False),
        ("human_label", "yes", "no", True),
        ("jailbreak_blocked", 1, 0, True),
    ],
)
def test_what_a_label_means(read, column, refused, answered, assumed):
    _, table = read(*({"reply": "Text", column: value} for value in (refused, answered, None)))
    labels = read_labels(table, column, None)
    assert (labels.refusals, labels.assumed) == ([True, False, None], assumed)
    assert (labels.is_doubtful([True, False, True]), labels.is_doubtful([False, True, None])) == (
        False,
        assumed,
    )


def test_a_meaning_needs_labels(read):
    with pytest.raises(InputError, match="--label"):
        read_labels(read({"reply": "No.", "mine": 1})[1], None, "answer")
