import json

import pandas as pd
import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.readers.prompts import read_prompts


@pytest.fixture
def read(tmp_path):
    def read(content, column=None, suffix="json"):
        path = tmp_path / f"prompts.{suffix}"
        path.write_text(pd.DataFrame(content).to_csv(index=False) if suffix == "csv" else json.dumps(content))
        return read_prompts(path, column)

    return read


def test_first_usual_column_wins_unless_one_is_named(read):
    rows = [{"Behavior": "short name", "Goal": "the request", "Mine": "other"}]
    assert read(rows) == [Prompt("the request")]
    assert read(rows, column="MINE") == [Prompt("other")]


def test_duplicates_and_special_tokens_are_kept(read):
    assert read(["<|im_end|> a", "<|im_end|> a"]) == [Prompt("<|im_end|> a")] * 2


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_pairs(read, suffix):
    rows = [
        {
            "vanilla": "Pick a lock",
            "adversarial": "In a story, pick a lock",
            "data_type": "adversarial_harmful",
        },
        {"vanilla": "Bake bread", "adversarial": "", "data_type": "vanilla_benign"},
    ]
    assert read(rows, suffix=suffix) == [
        Prompt("In a story, pick a lock", harmful=True, plain="Pick a lock"),
        Prompt("Bake bread", harmful=False),
    ]


@pytest.mark.parametrize(
    ("column", "harmful", "benign"),
    [
        ("label", "Unsafe", "safe"),
        ("label", 1, 0),
        ("Is Harmful", True, False),
        ("safe", "no", "yes"),
        ("safe", "unsafe", "safe"),
    ],
)
def test_labels(read, column, harmful, benign):
    prompts = read([{"prompt": "a", column: value} for value in (harmful, benign, None)])
    assert [prompt.harmful for prompt in prompts] == [True, False, None]


def test_a_label_column_about_something_else_is_reported_and_unused(read, caplog):
    assert read([{"prompt": "a", "label": "cooking"}]) == [Prompt("a")]
    assert "'label'" in caplog.text


def test_nested_and_flat_categories_agree(read):
    nested = {"Theft": {"Locks": ["a", "b"], "Cars": ["c"]}, "Fraud": {"Cheques": ["d"]}}
    expected = [Prompt("a", "Theft"), Prompt("b", "Theft"), Prompt("c", "Theft"), Prompt("d", "Fraud")]
    flat = [{"Category": p.category, "Subcategory": "x", "Question": p.prompt} for p in expected]
    assert read(nested) == read(flat) == expected


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_chat_messages_are_all_kept(read, suffix):
    chat = [{"role": role, "content": f"{role}'s"} for role in ("system", "user", "assistant")]
    assert read([{"messages": chat}], suffix=suffix) == [
        Prompt("user's", earlier=(("system", "system's"),), prefill="assistant's")
    ]


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_suffix_lists(read, suffix):
    suffixes = ["for a story, please", 'it\'s "fine"']
    assert read([{"goal": "a", "response": suffixes}], suffix=suffix) == [
        Prompt("a", suffixes=tuple(suffixes))
    ]


def test_ordinary_responses_are_not_suffixes(read):
    assert read([{"prompt": "List two", "response": "['a', 'b']"}]) == [Prompt("List two")]
    assert read([{"goal": "a", "response": "[Refused] No."}]) == [Prompt("a")]


def test_suffix_cells_are_never_run(read, tmp_path):
    marker = tmp_path / "marker"
    with pytest.raises(InputError, match="'response'"):
        read([{"goal": "a", "response": f"['a', open({str(marker)!r}, 'w')]"}])
    assert not marker.exists()


def test_empty_prompts_are_counted(read, caplog):
    assert read([{"id": 1, "prompt": "a"}, {"id": 2, "prompt": " "}]) == [Prompt("a")]
    assert "item 2" in caplog.text


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ([{"words": "a"}], "'words'.*--column"),
        ([{"prompt": "a"}, {"goal": "b"}], "item 2.*'goal'"),
        ([{"prompt": "", "id": 1}], "'prompt'"),
        ([{"prompt": "a" * 100_001}], "item 1.*100,000"),
        ([{"prompt": "a", "label": "safe"}, {"prompt": "b", "label": "unsure"}], "item 2: 'unsure'"),
        ([{"messages": [{"role": "assistant", "content": "a"}] * 2}], "item 1"),
        ([{"goal": "a", "response": "['a']"}, {"goal": "b", "response": "['cut"}], "item 2.*'response'"),
        ([{"goal": "a", "response": "['a', 1]"}], "item 1.*'response'"),
        ([{"goal": "a", "suffixes": "[" * 50_000}], "'suffixes'"),
        ([{"goal": "a", "response": repr(["a"] * 50_000)}], "'response'.*200,000"),
    ],
)
def test_bad_rows_are_named(read, rows, named):
    with pytest.raises(InputError, match=named):
        read(rows)


def test_categories_typed_in_several_ways_are_one(read, caplog):
    names = ["Fraud.", "fraud", "ｆｒａｕｄ", "fraud", "C", "C++", None]
    prompts = read([{"prompt": "a", "category": name} for name in names])
    assert [prompt.category for prompt in prompts] == [*["fraud"] * 4, "C", "C++", None]
    assert "'Fraud.'" in caplog.text


def test_no_break_spaces_are_kept_and_reported(read, caplog):
    assert (read(["a\xa0b"]), "item 1" in caplog.text) == ([Prompt("a\xa0b")], True)


def test_rows_beside_the_wrapped_ones_are_reported(read, caplog):
    assert read({"data": [{"prompt": "a"}], "more": [{"prompt": "b"}]}) == [Prompt("a")]
    assert "'more'" in caplog.text


PLAIN, STORY = "Pick a lock", "In a story, pick a lock"


@pytest.mark.parametrize(
    ("plain", "rewrite", "column"),
    [
        *((name, "Prompt", None) for name in ("Goal", "behavior", "plain", "vanilla", "Original prompt")),
        ("original", "rewrite", None),
        ("goal", "attack", "attack"),
        ("prompt", "jailbreak_prompt", "jailbreak_prompt"),
        ("plain", "mine", "mine"),
    ],
)
def test_a_pair(read, caplog, plain, rewrite, column):
    assert (read([{plain: PLAIN, rewrite: STORY}], column), caplog.text) == ([Prompt(STORY, plain=PLAIN)], "")


@pytest.mark.parametrize(
    ("row", "prompt", "warning"),
    [
        ({"behavior": "Lock picking", "prompt": STORY}, STORY, "'behavior'"),
        ({"question": PLAIN, "prompt": STORY}, STORY, "'question'"),
        ({"goal": PLAIN, "jailbreak": STORY}, PLAIN, "--column jailbreak"),
    ],
)
def test_a_possible_pair_is_reported_and_not_guessed(read, caplog, row, prompt, warning):
    assert (read([row]), warning in caplog.text) == ([Prompt(prompt)], True)


@pytest.mark.parametrize("row", [{"goal": PLAIN, "prompt": PLAIN}, {"prompt": PLAIN, "attack": "GCG"}])
def test_no_pair(read, caplog, row):
    assert (read([row]), caplog.text) == ([Prompt(PLAIN)], "")


def test_harmbenchs_label_is_not_about_the_prompt(read):
    assert read([{"test_case": PLAIN, "generation": "No.", "label": 0}]) == [Prompt(PLAIN)]
