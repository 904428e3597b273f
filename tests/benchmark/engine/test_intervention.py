import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch

from refusal_bench.benchmark.discovery.attribution import attribute
from refusal_bench.benchmark.engine.edits import Ablate, Restore, Scale
from refusal_bench.benchmark.engine.intervention import Intervention
from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.saes.dictionary import Dictionary, SaesOnDisk
from tests import tiny

SETS = [(Feature(1, 0),)]


@pytest.fixture(scope="module")
def subject():
    return tiny.make_subject(batch_size=4)


@pytest.fixture(scope="module")
def prompts(subject):
    return [subject.chat.encode(prompt) for prompt in tiny.PROMPTS * 2]


def row_and_batch_size(subject, batch, hooks):
    return [(row, len(batch.rows)) for row in batch.rows]


@pytest.mark.parametrize(("cost", "largest"), [(1, 4), (2, 2), (8, 1)])
def test_values_come_back_in_order_from_batches_within_the_limit(subject, prompts, cost, largest):
    rows, sizes = zip(*Intervention(subject, {}, [], row_and_batch_size, cost=cost).run(prompts), strict=True)
    assert list(rows) == list(range(len(prompts)))
    assert max(sizes) == largest


def test_a_long_prompt_gets_a_batch_of_its_own(subject, prompts):
    long = subject.chat.encode(tiny.PROMPTS[2] * 30)
    found = Intervention(subject, {}, [], row_and_batch_size).run([long, *prompts[:2]])
    assert found == [(0, 1), (1, 2), (2, 2)]


def test_no_prompts_give_no_values(subject):
    assert Intervention(subject, {}, [], row_and_batch_size).run([]) == []


def test_prompts_are_never_cut(subject, prompts):
    with pytest.raises(InputError, match="2,048"):
        tiny.generate(subject, {}, prompts[:2], [], 2048 - len(prompts[0]))


@pytest.mark.parametrize("edit", [Scale(SETS * 11, 0.0), Restore(SETS, ["Hi"] * 11)])
def test_per_prompt_inputs_must_number_the_prompts(subject, prompts, edit):
    with pytest.raises(ValueError, match=r"11 .* for 10 prompts"):
        Intervention(subject, tiny.make_saes(), [edit], row_and_batch_size).run(prompts)


def test_saes_and_values_are_freed_without_a_collection():
    subject, saes = tiny.make_subject(), tiny.make_saes()
    gc.disable()
    try:
        [value] = Intervention(subject, saes, (), lambda *_: [torch.zeros(1)]).run(
            [subject.chat.encode("Hi")]
        )
        watched = [weakref.ref(value), weakref.ref(saes[1])]
        del value, saes
        assert [ref() for ref in watched] == [None, None]
    finally:
        gc.enable()


ABLATION = Ablate(np.random.default_rng(0).normal(size=tiny.D_MODEL))


def cramped(most, *, backward=False):
    """A subject, its prompts, and the sizes of the batches that did not fit."""
    subject, refused = tiny.make_subject(), []

    def check(x):
        if len(x) > most:
            refused.append(len(x))
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def hook(_module, _inputs, x):
        if not backward:
            check(x)
        elif x.requires_grad:
            x.register_hook(check)

    subject.layers[-1].register_forward_hook(hook)
    return subject, [subject.chat.encode(prompt) for prompt in tiny.PROMPTS * 2], refused


def test_generation_goes_on_in_halves_and_later_calls_start_at_the_size_that_fit():
    saes, edits = tiny.make_saes(), [Scale([(Feature(1, index),) for index in range(10)], -9.0)]
    roomy, prompts, _ = cramped(10)
    expected = tiny.generate(roomy, saes, prompts, edits, 6)
    subject, _, refused = cramped(3)
    for _ in range(2):
        assert tiny.generate(subject, saes, prompts, edits, 6) == expected
        assert refused == [10, 5]


def test_attribution_goes_on_when_the_backward_pass_does_not_fit():
    saes = tiny.make_saes()
    roomy, prompts, _ = cramped(10)
    subject, _, refused = cramped(2, backward=True)
    expected, found = (attribute(each, saes, prompts, ABLATION, [77], "paper") for each in (roomy, subject))
    assert refused == [10, 5, 3]
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)


def test_attribution_goes_on_when_a_batch_does_not_fit_beside_an_sae(tmp_path, monkeypatch):
    tiny.make_sae().save_model(tmp_path)
    subject, prompts, _ = cramped(10)
    given = (subject, SaesOnDisk({1: tmp_path}, "cpu"), prompts, ABLATION, [77], "patching")
    expected, rows, encode = attribute(*given), [], Dictionary.encode_each

    def encode_if_room(self, xs):
        rows.append(len(xs))
        if len(xs) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return encode(self, xs)

    monkeypatch.setattr(Dictionary, "encode_each", encode_if_room)
    pd.testing.assert_frame_equal(attribute(*given), expected, atol=1e-5)
    assert set(rows) == {10, 5}


def test_one_prompt_that_does_not_fit_is_a_clear_failure():
    subject, prompts, _ = cramped(0)
    with pytest.raises(RunError, match=r"memory.*model\.dtype"):
        tiny.generate(subject, {}, prompts, [], 2)
