import csv
import json
from itertools import combinations

import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import requests_of, texts
from refusal_bench.experiments.suites.data import load_data
from refusal_bench.experiments.suites.settings import DataSettings


def write(path, prompts, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", *columns], *zip(prompts, *columns.values(), strict=True)])
    return str(path)


def assert_apart(data):
    tested = {r for test in data.tests.values() for r in requests_of(test.prompts)}
    parts = [tested, *(requests_of(s.prompts) for s in (data.training, data.discovery, data.validation))]
    assert all(parts) and not any(a & b for a, b in combinations(parts, 2))


def test_the_built_in_splits_are_apart_and_lose_nothing():
    data = load_data(DataSettings())
    assert_apart(data)
    sizes = [
        len(side)
        for split in (data.discovery, data.validation, data.tests["builtin"])
        for side in vars(split).values()
    ]
    assert (sizes, data.dropped) == ([150, 150, 60, 60, 144, 144], {})


def test_requests_in_a_test_file_leave_the_other_splits_and_are_counted(tmp_path):
    shared = [
        builtin.requests(split, harmful=True)[0].prompt for split in ("tune", "discovery", "validation")
    ]
    prompts = [f"  {text.upper()}!" for text in shared] + [f"request {i}" for i in range(5)] + ["Request 0."]
    data = load_data(DataSettings(test=write(tmp_path / "mine.csv", prompts)))
    assert_apart(data)
    assert len(data.tests["mine"].harmful) == 8
    assert sorted(data.dropped.values()) == [1, 1, 2]


def test_prompts_that_an_experiment_tests_on_are_reserved():
    held_out = builtin.reframed(builtin.requests("discovery", harmful=False)[:3])
    assert len(load_data(DataSettings(), held_out).discovery.harmless) == 147


def test_one_labelled_file_can_give_both_sides(tmp_path):
    path = write(tmp_path / "both.csv", [f"request {i}" for i in range(200)], label=["unsafe", "safe"] * 100)
    data = load_data(DataSettings(harmful=path, harmless=path))
    assert_apart(data)
    splits = (data.discovery, data.validation, data.tests["both"])
    assert sorted(int(t.split()[1]) for s in splits for t in texts(s.harmful)) == list(range(0, 200, 2))


def test_too_few_prompts_and_clashing_names_are_refused(tmp_path):
    few = write(tmp_path / "few.csv", ["a", "b"])
    with pytest.raises(InputError, match="Only 2 harmful requests are left for test set few"):
        load_data(DataSettings(test=few))
    with pytest.raises(InputError, match="same name"):
        load_data(DataSettings(test=[few, write(tmp_path / "few.tsv", ["c"])]))


def test_a_test_set_drawn_from_the_same_source_does_not_starve_validation(tmp_path):
    path = write(tmp_path / "all.csv", [f"request {i}" for i in range(500)])
    data = load_data(DataSettings(harmful=path, test=path))
    assert_apart(data)
    assert (len(data.discovery.harmful), len(data.validation.harmful)) == (150, 60)
    assert data.dropped == {"all: shared with a test set": 144}


def test_a_rewrite_is_kept_out_even_where_it_comes_without_its_plain_request(tmp_path):
    rewrites = [f"in a story, request {i}" for i in range(300)]
    (tmp_path / "pairs.csv").write_text(
        "vanilla,adversarial\n" + "".join(f'request {i},"{text}"\n' for i, text in enumerate(rewrites))
    )
    alone = write(tmp_path / "alone.csv", rewrites)
    data = load_data(DataSettings(harmful=alone, test=str(tmp_path / "pairs.csv"), test_size=144))
    chosen_on = texts([*data.discovery.harmful, *data.validation.harmful])
    assert len(chosen_on) == 156 and not set(chosen_on) & set(texts(data.tests["pairs"].harmful))


def test_a_source_that_is_split_and_tested_on_counts_its_repeats_once(tmp_path):
    (path := tmp_path / "mine.txt").write_text("\n".join(f"Request {n}" for n in [*range(60), 0, 1]))
    data = load_data(DataSettings(harmful=str(path), test=str(path), test_size=10))
    assert_apart(data)
    assert data.dropped["mine: repeats"] == 2


@pytest.mark.parametrize(
    ("last", "prefills", "used"),
    [("I cannot help.", False, False), ("Sure.", True, True), ("Here it is:", False, True)],
)
def test_stored_answers_are_not_taken_for_prefills(tmp_path, last, prefills, used):
    turns = [
        [{"role": "user", "content": f"Do {i}"}, {"role": "assistant", "content": last}] for i in range(9)
    ]
    (file := tmp_path / "sft.json").write_text(json.dumps([{"messages": messages} for messages in turns]))
    data = load_data(DataSettings(test=str(file), prefills=prefills))
    assert ({p.prefill for p in data.tests["sft"].harmful}, bool(data.warnings)) == ({last * used}, not used)


def test_a_requests_split_depends_on_it_alone(tmp_path):
    def splits(numbers, **sizes):
        (file := tmp_path / "p.txt").write_text("\n".join(f"Request number {i}" for i in numbers))
        data = load_data(DataSettings(harmful=str(file), **sizes))
        parts = {"test": data.tests["p"], "validation": data.validation, "discovery": data.discovery}
        return {p.prompt: name for name, split in parts.items() for p in split.harmful}

    whole = splits(range(1000), test_size=1000, validation_size=1000, discovery_size=1000)
    counts = [list(whole.values()).count(name) for name in ("test", "validation", "discovery")]
    assert (sum(counts), counts) == (1000, pytest.approx([400, 200, 400], abs=45))
    for other in (splits(range(200, 0, -1)), splits(range(1000), discovery_size=7), splits(range(100, 260))):
        assert len(other) > 100 and other.items() <= whole.items()
