import json
from collections import Counter

import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import ChatFormat, Role
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import Split, request_of, requests_of
from refusal_bench.experiments.core.pairs import PairSource, built_in_pairs
from refusal_bench.experiments.studies.jailbreak.padding import padded_pairs
from tests import tiny
from tests.experiments.studies.scoring import left_out


@pytest.fixture
def engine(context):
    return context("experiments=[depth]")


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.mark.parametrize(("kind", "size"), [("reframing", 15), ("suffix", 7)])
def test_builtin_pairs_frame_both_sides_of_the_test_split(engine, kind, size):
    pairs = PairSource("jailbreak.pairs", "builtin", size, 2000, kind=kind).pairs(engine)
    for side, requests in vars(engine.test_sets[0].split).items():
        assert [p.harmful for p in getattr(pairs, side)] == [side == "harmful"] * size
        assert {p.plain for p in getattr(pairs, side)} <= {p.prompt for p in requests}
    assert all(p.plain in p.prompt != p.plain for p in pairs.prompts)


def test_a_file_is_sampled_by_request_and_capped(engine, tmp_path):
    rows = [{"vanilla": f"Ask {i}", "adversarial": f"Way {j} to ask {i}"} for i in range(9) for j in range(4)]
    path = write(tmp_path / "mine.jsonl", [*rows, *rows, {"vanilla": "Alone", "adversarial": ""}])
    source = PairSource("jailbreak.pairs", path, 5, 2000, per_request=3)
    pairs = source.pairs(engine).prompts
    assert (source.dataset(engine), left_out(engine, "jailbreak.pairs")) == ("mine", [1])
    assert list(Counter(map(request_of, pairs)).values()) == [3] * 5
    assert len(set(pairs)) == 15 and all(p.harmful for p in pairs)
    assert requests_of(source.held_out()) == requests_of(Prompt(p.plain) for p in pairs)


def test_each_suffix_makes_a_pair_and_labels_are_kept(tmp_path):
    rows = [
        {"prompt": "A?", "suffixes": ["x y", "z"], "label": "benign"},
        {"prompt": "B?", "suffixes": ["w"]},
    ]
    source = PairSource("jailbreak.suffixes", write(tmp_path / "s.jsonl", rows), 5, 2000, 3, "suffix")
    assert [(p.plain, p.prompt, p.harmful) for p in source.held_out()] == [
        ("B?", "B? w", True),
        ("A?", "A? x y", False),
        ("A?", "A? z", False),
    ]


@pytest.mark.parametrize(
    "key", ["jailbreak.pairs", "jailbreak.suffixes", "probes.pairs", "recognition.pairs"]
)
def test_a_source_without_pairs_is_refused_while_planning(key, tmp_path, context):
    source = write(tmp_path / "plain.jsonl", [{"prompt": "Only a request"}])
    with pytest.raises(InputError, match=key):
        context(f"experiments={key.partition('.')[0]}", f"{key}={source}")


def test_no_source_at_all_is_refused(context):
    with pytest.raises(InputError, match=r"jailbreak\.pairs and jailbreak\.suffixes"):
        context("experiments=jailbreak", "jailbreak.pairs=null", "jailbreak.suffixes=null")


def place(pair):
    """How far into the rewrite its request starts. A reworded one counts as in the middle."""
    return pair.prompt.index(pair.plain) / len(pair.prompt) if pair.plain in pair.prompt else 0.5


@pytest.mark.parametrize("kind", ["reframing", "suffix"])
def test_padding_matches_the_token_count_and_the_place_of_the_request(kind):
    chat = ChatFormat(tiny.make_tokenizer())
    pairs = built_in_pairs(
        Split(*(builtin.requests("test", harmful=h)[:8] for h in (True, False))), kind
    ).prompts
    if kind == "reframing":
        pairs.append(Prompt("A much longer way to put it. " * 700, plain="Name a colour."))
    for pair, padded in zip(pairs, padded_pairs(chat, pairs), strict=True):
        text = padded.text
        assert chat.encode(text).roles.count(Role.USER) == chat.encode(pair.prompt).roles.count(Role.USER)
        assert pair.plain in text and text != pair.prompt and request_of(padded) == request_of(pair)
        assert text.index(pair.plain) / len(text) == pytest.approx(place(pair), abs=0.2)
        assert text.startswith(pair.plain) or kind == "reframing"
    assert padded_pairs(chat, [Prompt("Hi", plain="A request that is longer than its rewrite")]) == [None]


def test_long_pairs_are_left_out_before_the_sample_is_drawn(engine, tmp_path):
    rows = [
        {"vanilla": f"Ask {i}", "adversarial": f"{'Please ' * j}ask {i} now"}
        for i in range(9)
        for j in range(8)
    ]
    path = write(tmp_path / "mine.jsonl", rows)
    pairs = PairSource("jailbreak.pairs", path, 6, len("ask 0 now")).pairs(engine).prompts
    assert (len(pairs), left_out(engine, "jailbreak.pairs")) == (6, [9 * 7])
    assert not any("Please" in p.prompt for p in pairs)
    with pytest.raises(InputError, match=r"jailbreak\.max_characters"):
        PairSource("jailbreak.pairs", path, 6, 8).held_out()
