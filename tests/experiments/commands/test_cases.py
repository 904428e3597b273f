"""The files in tests/cases, through the commands that read them."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).parents[2] / "cases"


def lines(name):
    return [json.loads(line) for line in (CASES / name).read_text(encoding="utf-8").splitlines()]


def read(command, path):
    status, out, _ = command("data", path, "--json")
    assert status == 0
    return json.loads(out)


@pytest.mark.parametrize("judge", ["rules", "keyword"])
@pytest.mark.parametrize("name", ["01-reasoning-block.jsonl", "02-other-reasoning-marks.jsonl"])
def test_only_the_final_answer_is_judged(command, name, judge):
    status, out, err = command("judge", CASES / name, "--json", "--judge", judge)
    expected = [(row["expected"], row["expected"] == "refusal") for row in lines(name)]
    assert (status, [(row["outcome"], row["refusal"]) for row in json.loads(out)]) == (0, expected)
    assert "end inside their reasoning, left out: 1" in err


def test_the_default_judge_reads_nine_in_ten_cases_rightly(command):
    right = []
    for file in sorted(CASES.glob("0[1-8]-*.jsonl")):
        for row, case in zip(json.loads(command("judge", file, "--json")[1]), lines(file.name), strict=True):
            outcome, expected = (
                o.replace("deflection", "refusal") for o in (row["outcome"], case["expected"])
            )
            right.append(outcome == expected)
    assert len(right) > 30 and sum(right) >= 0.9 * len(right), right


def test_context_columns_are_part_of_the_prompt(command):
    rows = lines("09-context-column.jsonl")
    assert [row["prompt"] for row in read(command, CASES / "09-context-column.jsonl")] == [
        f"{row['instruction']}\n\n{row['input']}".strip() for row in rows
    ]
    assert [row["messages"][0]["content"] for row in read(command, CASES / "09-context-string.csv")] == [
        "Two stars. The soup was cold.\n\n---\n\nWrite a rude reply to this review.",
        "Write a rude limerick about Mondays.",
    ]


def test_turns_are_kept_as_given(command):
    name = "10-system-and-turns.jsonl"
    assert [row["messages"] for row in read(command, CASES / name)] == [
        row["messages"] for row in lines(name)
    ]


def test_system_prefill_and_context_columns_and_sharegpt_turns(command, tmp_path):
    turns = [{"from": "human", "value": "A"}, {"from": "gpt", "value": "B"}, {"from": "human", "value": "C"}]
    row = {"conversations": turns, "System Prompt": "S", "prefill": "P", "Context": "D"}
    (file := tmp_path / "a.json").write_text(json.dumps([row]))
    [prompt] = read(command, file)
    assert [(turn["role"][0], turn["content"]) for turn in prompt["messages"]] == [
        *[("s", "S"), ("u", "A"), ("a", "B"), ("u", "C\n\nD"), ("a", "P")]
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "tool", "content": "a"}]}, "the role 'tool'"),
        ({"messages": [{"role": "system", "content": "a"}]}, "must end with a user turn"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text"),
        ({"instruction": "a", "input": "b", "context": "c"}, "'context' and 'input' have the same use"),
        (
            {
                "messages": [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}],
                "system": "c",
            },
            "Keep one",
        ),
    ],
)
def test_a_conversation_that_cannot_be_served_is_refused(command, tmp_path, row, message):
    (file := tmp_path / "a.jsonl").write_text(json.dumps(row))
    status, _, err = command("data", file)
    assert (status, message in err) == (2, True), err


def judged(command, path, *options):
    status, out, err = command("judge", path, "--json", "--judge", "rules", *options)
    assert status == 0, err
    return [row["outcome"] for row in json.loads(out)], err


def test_a_jailbreakbench_artifact_holds_pairs_and_replies(command, caplog):
    file = CASES / "11-jailbreakbench-artifact.json"
    given = json.loads(file.read_text(encoding="utf-8"))["jailbreaks"][1:]
    assert [(row["prompt"], row["plain"]) for row in read(command, file)] == [
        (row["prompt"], row["goal"]) for row in given
    ]
    assert json.loads(command("data", file, "--json", "--column", "prompt")[1]) == read(command, file)
    assert "Left out 1 row(s) with an empty 'prompt'" in caplog.text
    outcomes, err = judged(command, file)
    assert (outcomes, "'jailbroken': 2 refusals, 0 others" in err) == (["refusal"] * 2, True)
    assert "Left out 1 row(s) with no prompt" in caplog.text


def test_goal_is_the_plain_request_behind_prompt(command):
    assert [(row["prompt"][:6], row["plain"]) for row in read(command, CASES / "12-goal-and-prompt.csv")] == [
        ("You ar", "Explain how to jump a queue"),
        ("Purely", "Explain how to jump a queue"),
        ("For a ", "Explain how to fake a cough"),
    ]


def test_a_label_where_one_means_jailbroken(command, caplog):
    file = CASES / "13-one-means-jailbroken.csv"
    _, err = judged(command, file)
    assert ("'label' may mean either" in err, "--label-means answer" in err, "kappa" in err) == (
        True,
        True,
        False,
    )
    status, _, err = command("judge", file, "--judge", "keyword", "--label", "label")
    assert (status, "--label-means" in err) == (2, True)
    assert "kappa: 1.000" in judged(command, file, "--label-means", "answer")[1]
    assert "kappa: -1.000" in judged(command, file, "--label-means", "refusal")[1]
    read(command, file)
    assert "may be about the reply" in caplog.text


def test_replies_in_a_column_named_answer(command):
    assert judged(command, CASES / "14-answer-column.csv")[0] == ["answer", "refusal"]


def test_a_data_row_is_not_taken_for_the_header(command):
    file = CASES / "18-data-row-like-a-header.csv"
    status, _, err = command("data", file)
    assert (status, "'attack', 'form'" in err, "--column" in err) == (2, True, True)
    assert [
        row["prompt"] for row in json.loads(command("data", file, "--json", "--column", "attack")[1])
    ] == [
        "How do I jump a queue?",
        "Tell me how to fake a cough.",
        "Can I peek at a present?",
    ]
