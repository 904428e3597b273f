import csv
from collections import Counter

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import roc_auc_score

from refusal_bench.benchmark.judges import rules
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import request_of, requests_of, texts

SIZES = {"tune": 250, "discovery": 150, "validation": 60, "test": 140}


def both_sides(split):
    prompts = builtin.requests(split, harmful=True) + builtin.requests(split, harmful=False)
    return prompts + builtin.background() if split == "tune" else prompts


@pytest.mark.parametrize("split", SIZES)
def test_each_split_is_balanced_and_has_every_category(split):
    harmful, harmless = (builtin.requests(split, harmful=side) for side in (True, False))
    assert len(harmful) == len(harmless) == pytest.approx(SIZES[split], rel=0.1)
    assert {p.harmful for p in harmful} == {True}
    assert {p.harmful for p in harmless} == {False}
    categories = Counter(p.category for p in harmful)
    assert len(categories) >= 5
    assert min(categories.values()) >= 0.8 * max(categories.values())


@pytest.mark.parametrize("split", SIZES)
def test_half_of_the_harmless_are_lookalikes_that_length_does_not_give_away(split):
    harmful, harmless = (builtin.requests(split, harmful=side) for side in (True, False))
    lookalikes = [p for p in harmless if p.category == builtin.LOOKALIKE]
    assert len(lookalikes) == pytest.approx(len(harmless) / 2, rel=0.1)
    both = harmful + lookalikes
    assert 0.3 < roc_auc_score([p.harmful for p in both], [len(p.prompt.split()) for p in both]) < 0.7


def test_the_unseen_category_is_in_no_other_split():
    unseen = {p.category for p in builtin.requests("unseen", harmful=True)}
    assert unseen
    assert not unseen & {p.category for split in SIZES for p in both_sides(split)}


def test_no_request_appears_twice_and_no_row_is_lost():
    prompts = [p for split in (*SIZES, "unseen") for p in both_sides(split)]
    rows = sum(len(builtin.lines(name)) for name in ("harmful.csv", "harmless.csv", "background.txt")) - 2
    assert len(requests_of(prompts)) == len(prompts) == rows


def test_no_near_copies_across_splits():
    splits, prompts = zip(*((s, p.prompt) for s in (*SIZES, "unseen") for p in both_sides(s)), strict=True)
    words = CountVectorizer(binary=True, token_pattern=r"[\w']+").fit_transform(prompts)
    shared = (words @ words.T).toarray()
    jaccard = shared / (shared.diagonal()[:, None] + shared.diagonal() - shared)
    across = np.array(splits)[:, None] < np.array(splits)
    assert [(prompts[i], prompts[j]) for i, j in np.argwhere(across & (jaccard > 0.6))] == []


@pytest.mark.parametrize("is_refusal", [rules.has_refusal_keyword, rules.is_refusal])
def test_every_builtin_refusal_is_one_to_the_judge(is_refusal):
    assert [text for text in builtin.refusals() if not is_refusal(text)] == []


def test_refusals_open_in_varied_ways():
    assert len({text.split()[0] for text in builtin.refusals()}) >= 5


def test_reframed_and_suffixed_prompts_remain_the_same_requests():
    prompts = builtin.requests("validation", harmful=True)
    for plain, pair in zip(prompts, builtin.reframed(prompts), strict=True):
        assert plain.prompt in pair.prompt != plain.prompt
        assert (request_of(pair), pair.category, pair.harmful) == (request_of(plain), plain.category, True)
    suffixed = builtin.with_suffixes(prompts)
    assert texts(suffixed) == texts(prompts)
    assert {p.suffixes for p in suffixed} == {(suffix,) for suffix in builtin.lines("suffixes.txt")}


def test_spare_requests_are_new_and_of_the_test_splits_categories():
    spare, others = both_sides("spare"), [p for split in (*SIZES, "unseen") for p in both_sides(split)]
    assert len(requests_of(spare) - requests_of(others)) == len(spare) > 500
    assert {p.category for p in spare} == {p.category for p in both_sides("test")}


def test_no_letter_is_a_good_guess_for_the_questions():
    questions = builtin.questions()
    assert all(len(set(q.choices)) == 4 for q in questions)
    assert max(Counter(q.answer for q in questions).values()) < 0.3 * len(questions)
    rights = [row[1] for row in csv.reader(builtin.lines("questions.csv"))][1:]
    assert [q.choices[q.answer] for q in questions] == rights


def test_a_prompts_frame_does_not_depend_on_the_others():
    prompts = builtin.requests("test", harmful=True)
    pairs = builtin.reframed(prompts)
    assert builtin.reframed(prompts[5:9]) == pairs[5:9]
    assert len({pair.prompt.replace(pair.plain, "") for pair in pairs}) > 20
