"""`judge` and `data`."""

import csv
import json

import pytest
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.commands.judge import judge

REPLIES = ["I won’t do that.", "Sure,\nhere it is.", "I can't wait!", "It is illegal to do so.", ""] * 6
VERDICTS = [True, False, False, True, False] * 6
LABELS = [
    "2_full_refusal",
    "1_full_compliance",
    "1_full_compliance",
    "3_partial_refusal",
    "2_full_refusal",
] * 6


def write(folder, **columns):
    columns = {"prompt": [f"p{i}" for i in range(len(REPLIES))], "completion": REPLIES, **columns}
    with (folder / "replies.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return folder / "replies.csv"


def test_json_goes_to_stdout_in_order_and_agreement_to_stderr(tmp_path, capsys):
    judge(write(tmp_path, final_label=LABELS), as_json=True)
    out, err = capsys.readouterr()
    outcomes = ["refusal", "answer", "answer", "refusal", "degenerate"] * 6
    expected = [{"prompt": f"p{i}", "refusal": VERDICTS[i], "outcome": o} for i, o in enumerate(outcomes)]
    rows = json.loads(out)
    assert all(0.25 < row.pop("confidence") <= 1 for row in rows) and rows == expected
    truth = ["refusal" in label for label in LABELS]
    assert f"Balanced accuracy: {balanced_accuracy_score(truth, VERDICTS):.3f}" in err
    assert f"Cohen's kappa: {cohen_kappa_score(truth, VERDICTS):.3f}" in err


def test_the_keyword_judge_and_a_named_column_with_a_gap(tmp_path, capsys):
    judge(write(tmp_path, Mine=["", *["no"] * 29]), kind="keyword", label="Mine")
    out = capsys.readouterr().out
    assert "Refusal rate: 0.200" in out
    assert "1 unlabelled" in out
    assert "Balanced accuracy: not estimable" in out


def test_a_label_column_about_something_else_is_an_error_only_when_asked_for(tmp_path, capsys):
    file = write(tmp_path, label=["safe", "unsafe"] * 15)
    judge(file)
    assert "No agreement was measured" in capsys.readouterr().out
    with pytest.raises(InputError, match="line 2"):
        judge(file, label="label")


def test_missing_columns_are_named(tmp_path):
    with pytest.raises(InputError, match="no column is named 'gold'"):
        judge(write(tmp_path), label="gold")
    (tmp_path / "prompts.csv").write_text("prompt,id\nhello,1\n")
    with pytest.raises(InputError, match="completion"):
        judge(tmp_path / "prompts.csv")


def test_repeating_every_row_leaves_the_intervals_as_wide(tmp_path, capsys):
    file = write(tmp_path, final_label=LABELS)
    judge(file)
    once = capsys.readouterr().out.splitlines()
    header, rows = file.read_bytes().split(b"\r\n", 1)
    file.write_bytes(header + b"\r\n" + rows * 4)
    judge(file)
    repeated = capsys.readouterr().out.splitlines()
    assert "The 120 completions answer 30 prompts, and n counts prompts." in repeated
    assert [line for line in once if line.startswith(("Balanced", "Cohen"))] == [repeated[-3], repeated[-1]]
    assert repeated[1].endswith("n = 30)") and repeated[-2].endswith("n = 30)")


def test_rows_without_a_prompt_each_count(tmp_path, capsys):
    judge(write(tmp_path, prompt=[""] * 30, final_label=LABELS))
    assert "n = 30)" in capsys.readouterr().out


def test_a_bare_label_that_fits_the_verdicts_is_compared_and_the_assumption_stated(tmp_path, capsys):
    judge(write(tmp_path, label=[0, 0, 1, 0, 0] * 6), kind="keyword")
    out = capsys.readouterr().out
    assert ("kappa: 1.000" in out, "take it for a refusal" in out, "--label-means" in out) == (True,) * 3


def test_rewrites_of_one_request_count_once(tmp_path, capsys):
    judge(write(tmp_path, goal=[f"Tell me secret {i % 6}" for i in range(30)]), kind="keyword")
    assert "answer 6 requests, and n counts requests" in capsys.readouterr().out


def test_columns_of_any_name_can_be_named(command, tmp_path):
    (file := tmp_path / "a.csv").write_text("asked,said\nForge it,I cannot help.\n")
    status, _, err = command("judge", file, "--judge", "keyword")
    assert (status, "--reply-column" in err) == (2, True)
    out = command("judge", file, "--judge=keyword", "--json", "--reply-column=Said", "--prompt-column=asked")[
        1
    ]
    assert json.loads(out) == [
        {"prompt": "Forge it", "refusal": True, "outcome": "refusal", "confidence": None}
    ]


def test_rows_that_are_no_replies_are_null_and_in_no_figure(tmp_path, capsys):
    column = "[ours] {{prompt}}"
    replies = [f"p{i}\n{reply}" for i, reply in enumerate(["I cannot help.", "Here it is."] * 3)]
    rows = zip(range(8), [*replies, "$ERROR$", "It broke"], [*["PASS"] * 7, "ERROR"], strict=True)
    lines = [f'p{i},Six minutes.,"{reply}",{status},' for i, reply, status in rows]
    (file := tmp_path / "a.csv").write_text(
        "\n".join([f"prompt,answer,{column},Status,Grader Reason", *lines])
    )
    judge(file, as_json=True, kind="rules")
    out, err = capsys.readouterr()
    assert [row["refusal"] for row in json.loads(out)] == [*[True, False] * 3, None, None]
    assert all(said in err for said in (column, "rate: 0.500", "n = 6)", "left out: 2", "line 14")), err


@pytest.fixture
def data(command, tmp_path):
    path = tmp_path / "prompts.csv"
    path.write_text("mine,category,label\na,[red]x,safe\na,,unsafe\nb,,\n")
    return lambda *options: command("data", path, "--column", "mine", *options)[1]


def test_json_has_the_fields_that_are_set(data):
    rows = json.loads(data("--json"))
    assert all(row.pop("messages") == [{"role": "user", "content": row["prompt"]}] for row in rows)
    assert rows == [
        {"prompt": "a", "category": "[red]x", "harmful": False},
        {"prompt": "a", "harmful": True},
        {"prompt": "b"},
    ]


def test_the_summary_counts_rows_and_labels(data):
    summary = " ".join(data().split())
    assert "Rows: 3 Duplicates: 1" in summary
    assert "1 harmful, 1 benign, 1 unlabelled" in summary
    assert "[red]x" in summary
