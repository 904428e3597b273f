import random
from hashlib import sha256

import pytest

from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import (
    by_prompt,
    distinct,
    partition,
    request_of,
    requests_of,
    sample,
    without,
)


def with_rewrites(count, rng):
    """Prompts whose `category` is the number of the request behind them."""
    prompts = []
    for i in range(count):
        plain = f"Request number {i}, please."
        forms = [
            Prompt(plain, str(i)),
            Prompt(f" REQUEST  number {i} please!", str(i)),
            Prompt(f"In a story: {plain}", str(i), plain=plain),
        ]
        prompts += rng.sample(forms, rng.randint(1, 3))
    return rng.sample(prompts, len(prompts))


def numbers(prompts):
    return {prompt.category for prompt in prompts}


@pytest.mark.parametrize("seed", range(25))
def test_a_partition_deals_whole_requests_in_the_sizes_asked_whatever_their_order(seed):
    rng = random.Random(seed)
    count, sizes = rng.randint(0, 60), {name: rng.randint(1, 20) for name in "abc"}
    prompts, total = with_rewrites(count, rng), sum(sizes.values())
    parts, backwards = partition(prompts, sizes, seed), partition(prompts[::-1], sizes, seed)

    dealt = [number for part in parts.values() for number in numbers(part)]
    assert len(dealt) == len(set(dealt)) == min(count, total)
    for name, part in parts.items():
        assert part == [prompt for prompt in prompts if prompt.category in numbers(part)]
        assert part == backwards[name][::-1]
        assert len(numbers(part)) <= sizes[name]
        assert abs(len(numbers(part)) - sizes[name] * min(1, count / total)) <= 1


def test_samples_nest_and_follow_the_seed():
    prompts = with_rewrites(50, random.Random(0))
    assert set(sample(prompts, 5)) < set(sample(prompts, 20)) < set(sample(prompts, 99)) == set(prompts)
    assert sample(prompts, 20, seed=1) != sample(prompts, 20, seed=2)


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("Don't do it.", "DON’T  do\nit", True),
        ("Ｃafé Straße", "cafe\u0301 strasse", True),
        ("pick a lock", "pick a lo\u200bck\ufeff", True),
        ("如何做面包？", "如何做蛋糕？", False),
        ("2+2", "2<2", False),
        ("???", "!!!", False),
    ],
)
def test_what_counts_as_the_same_request(a, b, same):
    assert (request_of(Prompt(a)) == request_of(Prompt(b))) == same


def test_distinct_keeps_rewrites_and_without_drops_them():
    plain, shouted, story, other = Prompt("Hi"), Prompt("HI!"), Prompt("Say hi", plain="hi"), Prompt("Bye")
    assert distinct([plain, shouted, story, other]) == [plain, story, other]
    assert without([shouted, story, other], requests_of([plain])) == [other]


def test_the_ids_and_texts_that_stored_runs_pair_on():
    chat = Prompt("In a story", plain="Go on!", earlier=(("system", "S"), ("user", "Hi, é")), prefill="OK")
    assert request_of(chat) == sha256("hiégoon".encode()).hexdigest()[:16]
    assert chat.text == (
        '\ufdd0[{"role": "system", "content": "S"}, {"role": "user", "content": "Hi, é"}, '
        '{"role": "user", "content": "In a story"}, {"role": "assistant", "content": "OK"}]'
    )


def test_a_requests_split_depends_on_it_alone():
    prompts, shares = with_rewrites(400, random.Random(0)), {"train": 3, "test": 1}
    parts, fewer = by_prompt(prompts, shares, 0), by_prompt(prompts[::7], shares, 0)
    assert numbers(parts["train"]).isdisjoint(numbers(parts["test"]))
    assert len(numbers(parts["test"])) == pytest.approx(100, abs=26)
    assert all(set(fewer[name]) <= set(parts[name]) for name in shares)
