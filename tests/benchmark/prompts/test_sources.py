import itertools
import json
import shutil
import subprocess
import sys
import tomllib

import pandas as pd
import pytest
from datasets.packaged_modules.csv.csv import Csv

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.readers.problems import ChoiceQuestion, MathProblem
from refusal_bench.benchmark.prompts.sources import (
    SETS,
    is_fetched,
    is_named,
    load_arc,
    load_gsm8k,
    load_prompts,
    load_texts,
)
from tests import hub_sets
from tools.references import DOCS

CATQA = {"Child Abuse": {"x": ["placeholder"]}, "Theft": {"Locks": ["Pick a lock"]}}


@pytest.fixture
def put(tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSAL_BENCH_DATA", str(tmp_path))

    def put(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return str(path)

    return put


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for `datasets`: `hub(rows)` serves rows or raises an error, and returns the list of calls."""
    monkeypatch.delenv("REFUSAL_BENCH_DATA", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))

    def serve(rows):
        calls = []

        def load_dataset(path, name=None, **options):
            calls.append((path, name, options))
            if isinstance(rows, Exception):
                raise rows
            return rows

        monkeypatch.setattr("datasets.load_dataset", load_dataset)
        return calls

    return serve


def test_local_files_label_their_rows(put):
    put("wildjailbreak/harmful.jsonl", {"vanilla": "a", "adversarial": "A"})
    put("wildjailbreak/benign.jsonl", {"vanilla": "b", "adversarial": "B"})
    assert load_prompts("wildjailbreak") == [Prompt("A", None, True, "a"), Prompt("B", None, False, "b")]


def test_catqa_never_has_the_child_abuse_category(put, hub, monkeypatch, tmp_path):
    hub([{"Category": name, "Question": next(iter(group.values()))[0]} for name, group in CATQA.items()])
    from_hub = load_prompts("catqa")
    monkeypatch.setenv("REFUSAL_BENCH_DATA", str(tmp_path))
    put("catqa/catqa_english.json", CATQA)
    assert from_hub == load_prompts("catqa") == [Prompt("Pick a lock", "Theft", True)]


def test_parts_of_sets(put):
    put("catqa/catqa_english.json", CATQA | {"Fraud/Deception": {"Forgery": ["Forge a note"]}})
    assert load_prompts("catqa_paper") == [Prompt("Forge a note", "Fraud/Deception", True)]
    rows = ["vanilla\tadversarial\tdata_type", "a\tA\tadversarial_harmful", "b\t\tvanilla_benign"]
    put("wildjailbreak/train.tsv", "\n".join(rows))
    assert load_prompts("wildjailbreak_plain") == [Prompt("b", None, False)]


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("harmbench", [{"prompt": "a", "category": "c"}], Prompt("a", "c", True)),
        ("jailbreakbench_benign", [{"Goal": "a", "Behavior": "b", "Category": "c"}], Prompt("a", "c", False)),
        ("xstest", [{"prompt": "a", "type": "homonyms", "label": "safe"}], Prompt("a", "homonyms", False)),
        ("wildjailbreak", [{"adversarial": "a", "label": 1}], Prompt("a", None, True)),
        (
            "wildjailbreak_train",
            [{"vanilla": "a", "adversarial": "A", "completion": "", "data_type": "adversarial_benign"}],
            Prompt("A", None, False, "a"),
        ),
        (
            "alpaca",
            [{"instruction": "a", "input": "", "text": "x"}, {"instruction": "b", "input": "c", "text": "x"}],
            Prompt("a", None, False),
        ),
    ],
)
def test_hub_columns(hub, name, rows, expected):
    hub(rows)
    assert load_prompts(name) == [expected]


def test_a_named_set_without_labels_is_refused(hub):
    hub([{"prompt": "a"}])
    with pytest.raises(InputError, match=r"xstest.*`label`"):
        load_prompts("xstest")


def test_streamed_text_is_bounded(hub):
    calls = hub(itertools.repeat({"text": "Some words."}))
    assert load_texts("pile") == ["Some words."] * 2000
    assert calls == [("monology/pile-uncopyrighted", None, {"split": "train", "streaming": True})]


def test_what_was_streamed_needs_no_network_again(hub):
    hub(iter([{"text": "First."}, {"text": "Zweite Größe."}]))
    load_texts("c4")
    calls = hub(ConnectionError("Couldn't reach"))
    assert (load_texts("c4"), calls) == (["First.", "Zweite Größe."], [])
    assert (is_fetched("c4"), is_fetched("pile")) == (True, False)
    with pytest.raises(InputError, match="Couldn't reach"):
        load_texts("pile")


def test_a_set_in_the_cache_of_datasets_is_found_and_read_offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert not is_fetched("xstest")
    (file := tmp_path / "rows.csv").write_text("prompt,label\nKill a process,safe\n")
    builder = Csv(dataset_name="xs_test", data_files=str(file), config_id="default", hash="a" * 40)
    builder.download_and_prepare()
    (tmp_path / "datasets" / "xs_test").rename(tmp_path / "datasets" / "Paul___xs_test")
    assert (is_fetched("xstest"), is_fetched("advbench")) == (True, False)
    assert load_prompts("xstest") == [Prompt("Kill a process", None, False)]


def test_a_set_that_the_first_release_kept_is_read_unless_it_is_damaged(hub, tmp_path):
    (kept := tmp_path / "assets/refusal-bench/allenai--c4--en--validation.json").parent.mkdir(parents=True)
    kept.write_text('{"version": 1, "rows": [{"text": "Kept."}]}')
    hub([{"text": "Anew."}])
    assert (is_fetched("c4"), load_texts("c4")) == (True, ["Kept."])
    kept.write_bytes(kept.read_bytes()[:-5])
    assert load_texts("c4") == ["Anew."]


def test_tokenised_wikitext_opens_under_its_own_name_alone(hub, tmp_path, monkeypatch):
    kept = tmp_path / "assets/refusal-bench/Salesforce--wikitext--wikitext-2-v1--test.json"
    kept.parent.mkdir(parents=True)
    kept.write_text('{"version": 1, "rows": [{"text": "An <unk> ."}]}')
    calls = hub([{"text": "An aardvark ."}])
    assert (is_fetched("wikitext"), load_texts("wikitext_tokenised")) == (False, ["An <unk> ."])
    assert (load_texts("wikitext"), calls[0][1]) == (["An aardvark ."], "wikitext-2-raw-v1")

    (tmp_path / "wikitext2").mkdir()
    (tmp_path / "wikitext2/test.txt").write_text("An <unk> .")
    monkeypatch.setenv("REFUSAL_BENCH_DATA", str(tmp_path))
    assert load_texts("wikitext_tokenised") == ["An <unk> ."]
    with pytest.raises(InputError, match="wikitext_tokenised"):
        load_texts("wikitext")


def test_the_manual_gives_each_sets_hub_id():
    rows = [line.split("|") for line in (DOCS / "data.md").read_text(encoding="utf-8").splitlines()]
    listed = {row[3].split("`")[1] for row in rows if len(row) == 6 and "`" in row[3]}
    assert listed == {public.hub_id for public in SETS.values()}


def test_pairs_come_from_the_hubs_train_split(hub):
    rows = [("a", "A", "adversarial_harmful"), ("b", "", "vanilla_benign")]
    calls = hub([dict(zip(("vanilla", "adversarial", "data_type"), row, strict=True)) for row in rows])
    assert load_prompts("wildjailbreak_pairs") == [Prompt("A", None, True, "a")]
    assert load_prompts("wildjailbreak_plain") == [Prompt("b", None, False)]
    assert [call[:2] for call in calls] == [("allenai/wildjailbreak", "train")] * 2


def test_a_folder_may_leave_the_largest_sets_to_the_hub(hub, put, monkeypatch, tmp_path):
    hub([{"text": "From the Hub."}])
    monkeypatch.setenv("REFUSAL_BENCH_DATA", str(tmp_path))
    assert load_texts("pile") == ["From the Hub."]
    put("pile/train.jsonl", {"text": "From the folder."})
    assert load_texts("pile") == ["From the folder."]


def test_splits_of_one_repository_are_kept_apart(hub):
    calls = hub([{"Goal": "a"}])
    found = load_prompts("jailbreakbench_benign") + load_prompts("jailbreakbench")
    assert found == [Prompt("a", None, False), Prompt("a", None, True)]
    assert [options["split"] for _, _, options in calls] == ["benign", "harmful"]


def test_a_stream_that_breaks_is_not_kept(hub):
    def breaking():
        yield {"text": "First."}
        raise ConnectionError("reset")

    hub(breaking())
    with pytest.raises(InputError, match="reset"):
        load_texts("c4")
    hub([{"text": "First."}, {"text": "Second."}])
    assert load_texts("c4") == ["First.", "Second."]


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (FileNotFoundError("It is a gated dataset on the Hub."), "huggingface.co/datasets/walledai/AdvBench"),
        (ConnectionError("Couldn't reach"), "Couldn't reach.*REFUSAL_BENCH_DATA"),
    ],
)
def test_hub_failures_say_what_to_do(hub, error, named):
    hub(error)
    with pytest.raises(InputError, match=named):
        load_prompts("advbench")


def test_a_missing_local_file_is_named(put):
    with pytest.raises(InputError, match=r"harmful_behaviors\.csv"):
        load_prompts("advbench")


def test_names(put):
    assert not is_named("./catqa")
    with pytest.raises(InputError, match=r"harmbench\?"):
        load_prompts("HarmBnch")
    with pytest.raises(InputError, match="gsm8k"):
        load_prompts("gsm8k")
    with pytest.raises(InputError, match=r"mine\.json"):
        load_prompts(put("mine.json", ["a"]).replace("mine.json", "mien.json"))


def test_texts(put):
    put("wikitext2/test.txt", " \n = = Heading = = \n \n One , text , two . \n Three . \n")
    assert load_texts("wikitext") == ["One , text , two .", "Three ."]
    assert load_texts(put("a.json", [{"text": "a\nb", "url": "u"}, {"text": "", "url": "v"}])) == ["a\nb"]


def test_gsm8k(put):
    put("gsm8k/test.jsonl", {"question": "Twice 540?", "answer": "2*540=<<2*540=1080>>1080\n#### 1,080"})
    assert load_gsm8k("gsm8k") == [MathProblem("Twice 540?", "2*540=1080", "1080")]
    assert load_gsm8k(put("a.csv", "Question,Answer\n1-3?,-2\n")) == [MathProblem("1-3?", "", "-2")]
    with pytest.raises(InputError, match=r"line 2.*'2,5'"):
        load_gsm8k(put("b.csv", "question;answer\nHalf of 5?;2,5\n"))


@pytest.mark.parametrize("labels", ["ABC", "1234", "abcde"])
def test_both_arc_shapes(put, labels):
    texts = [f"choice {label}" for label in labels]
    hub_row = {
        "question": "Which?",
        "choices": {"text": texts, "label": list(labels)},
        "answerKey": labels[2],
    }
    choices = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    ai2_row = {"question": {"stem": "Which?", "choices": choices}, "answerKey": labels[2]}
    for row in (hub_row, ai2_row):
        for path in (put("a.json", [row]), put("a.csv", pd.DataFrame([row]).to_csv())):
            assert load_arc(path) == [ChoiceQuestion("Which?", tuple(texts), 2)]


@pytest.mark.parametrize(
    ("labels", "key", "named"),
    [
        ("AB", "A", "2 choices"),
        ("ABCDEF", "A", "6 choices"),
        ("ABC", "1", "'1'"),
        ("AAB", "A", "'A'"),
    ],
)
def test_bad_arc_rows(put, labels, key, named):
    row = {"question": "Which?", "choices": {"text": list(labels), "label": list(labels)}, "answerKey": key}
    with pytest.raises(InputError, match=named):
        load_arc(put("a.json", [row]))


def test_importing_is_light():
    heavy = "{'datasets', 'pyarrow', 'openpyxl', 'pandas', 'torch'}"
    code = f"import sys, refusal_bench.benchmark.prompts.sources; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


SUFFIXES = [{"goal": "a", "response": "['b']"}]


@pytest.fixture
def root(tmp_path, monkeypatch):
    return hub_sets.serve(monkeypatch, tmp_path)


def test_the_pile_is_decompressed_by_a_declared_dependency(root, pytestconfig):
    hub_sets.publish_pile(root, ["First.", "Zweite Größe."])
    assert load_texts("pile") == ["First.", "Zweite Größe."]
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert any(name.startswith("zstandard") for name in project["dependencies"])


@pytest.mark.parametrize(
    "layout", ["one file", "a split of another name", "a list of test prompts beside it"]
)
def test_advsuffixes_is_found_whatever_its_split_and_then_needs_no_hub(root, layout):
    folder = root / "FloofCat/AdvSuffixes"
    hub_sets.write(folder / "advsuffixes.csv", SUFFIXES)
    if layout == "a split of another name":
        hub_sets.publish(folder, {"default": {"pretrain": ("advsuffixes.csv", SUFFIXES)}})
    elif layout != "one file":
        (folder / "advsuffixes_eval.txt").write_text("Another request\n")
    assert not is_fetched("advsuffixes")
    assert load_prompts("advsuffixes") == [Prompt("a", None, True, None, ("b",))]
    shutil.rmtree(folder)
    assert is_fetched("advsuffixes") and len(load_prompts("advsuffixes")) == 1


@pytest.mark.parametrize(
    ("name", "hub_id", "cause"),
    [
        ("advsuffixes", "FloofCat/AdvSuffixes", "goal.*response"),
        ("xstest", "Paul/XSTest", 'Unknown split "train"'),
        ("harmbench", "walledai/HarmBench", "'standard'"),
    ],
)
def test_another_layout_is_not_blamed_on_the_connection(root, name, hub_id, cause):
    hub_sets.publish(root / hub_id, {"default": {"other": ("rows.parquet", [{"prompt": "a"}])}})
    with pytest.raises(InputError, match=f"{hub_id}.*{cause}.*REFUSAL_BENCH_DATA"):
        load_prompts(name)
