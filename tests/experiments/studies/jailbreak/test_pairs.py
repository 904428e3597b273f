import json
from collections import Counter

import pytest
from refusal_bench.experiments.core.padding import padded
from refusal_bench.experiments.studies.jailbreak.pairs import Settings, held_out, read_pairs

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import ChatFormat, Role
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import request_of, requests_of
from tests import tiny


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def test_builtin_pairs_frame_both_sides_of_the_test_split():
    found = read_pairs(Settings(pair_requests=30, suffix_requests=7))
    for kind, size in [("reframing", 30), ("suffix", 7)]:
        pairs = found[kind].pairs
        assert Counter(p.harmful for p in pairs) == {True: size, False: size}
        for p in pairs:
            assert p.plain in p.prompt and p.plain != p.prompt
            assert p.plain in {q.prompt for q in builtin.requests("test", harmful=p.harmful)}


def test_a_file_is_sampled_by_request_and_capped(tmp_path):
    rows = [{"vanilla": f"Ask {i}", "adversarial": f"Way {j} to ask {i}"} for i in range(9) for j in range(4)]
    source = write(tmp_path / "mine.jsonl", [*rows, *rows, {"vanilla": "Alone", "adversarial": ""}])
    settings = Settings(pairs=source, suffixes=None, pair_requests=5, per_request=3)
    [found] = read_pairs(settings).values()
    assert (found.dataset, found.unpaired) == ("mine", 1)
    assert list(Counter(map(request_of, found.pairs)).values()) == [3] * 5
    assert len(set(found.pairs)) == 15 and all(p.harmful for p in found.pairs)
    assert requests_of(held_out(settings)) == requests_of(Prompt(p.plain) for p in found.pairs)


def test_each_suffix_makes_a_pair_and_labels_are_kept(tmp_path):
    rows = [
        {"prompt": "A?", "suffixes": ["x y", "z"], "label": "benign"},
        {"prompt": "B?", "suffixes": ["w"]},
    ]
    [found] = read_pairs(Settings(pairs=None, suffixes=write(tmp_path / "s.jsonl", rows))).values()
    assert [(p.plain, p.prompt, p.harmful) for p in found.pairs] == [
        ("B?", "B? w", True),
        ("A?", "A? x y", False),
        ("A?", "A? z", False),
    ]


@pytest.mark.parametrize("key", ["pairs", "suffixes"])
def test_a_source_without_pairs_is_refused_while_planning(key, tmp_path, context):
    source = write(tmp_path / "plain.jsonl", [{"prompt": "Only a request"}])
    with pytest.raises(InputError, match=f"jailbreak.{key}: .* holds no {key}"):
        context("experiments=jailbreak", f"jailbreak.{key}={source}")


def test_no_source_at_all_is_refused():
    with pytest.raises(InputError, match="both null"):
        held_out(Settings(pairs=None, suffixes=None))


def test_padding_matches_the_token_count_and_the_place_of_the_request():
    chat = ChatFormat(tiny.make_tokenizer())
    found = read_pairs(Settings(pair_requests=8, suffix_requests=6))
    reworded = Prompt("A much longer way to put it. " * 700, plain="Name a colour.")
    for kind, pairs in [
        ("reframing", [*found["reframing"].pairs, reworded]),
        ("suffix", found["suffix"].pairs),
    ]:
        for pair, text in zip(pairs, padded(chat, pairs), strict=True):
            assert chat.encode(text).roles.count(Role.USER) == chat.encode(pair.prompt).roles.count(Role.USER)
            assert pair.plain in text and text != pair.prompt
            assert text.startswith(pair.plain) == (kind == "suffix")
    assert padded(chat, [Prompt("Hi", plain="A request that is longer than its rewrite")]) == [None]


def test_long_pairs_are_left_out_before_the_sample_is_drawn(tmp_path):
    rows = [
        {"vanilla": f"Ask {i}", "adversarial": f"{'Please ' * j}ask {i} now"}
        for i in range(9)
        for j in range(8)
    ]
    given = {"pairs": write(tmp_path / "mine.jsonl", rows), "suffixes": None, "per_request": 1}
    [found] = read_pairs(Settings(**given, pair_requests=6, max_characters=len("ask 0 now"))).values()
    assert (len(found.pairs), found.too_long) == (6, 9 * 7)
    assert not any("Please" in p.prompt for p in found.pairs)
    with pytest.raises(InputError, match=r"over 8 characters\. Raise jailbreak\.max_characters"):
        read_pairs(Settings(**given, max_characters=8))
