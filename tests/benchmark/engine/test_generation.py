from dataclasses import replace

import numpy as np
import pytest
import torch

from refusal_bench.benchmark.engine.edits import (
    EVERYWHERE,
    Ablate,
    AblationControl,
    Add,
    Clamp,
    Hold,
    NormMatchedControl,
    Restore,
    Scale,
    for_prompt,
)
from refusal_bench.benchmark.engine.generation import Arm, Generation, Request, generate
from refusal_bench.benchmark.engine.sampling import Sampling, greedy, sample
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.decoding import RollingBatch
from refusal_bench.benchmark.saes.dictionary import Dictionary
from tests import tiny

RNG = np.random.default_rng(0)
VECTOR, OTHERS = RNG.normal(size=tiny.D_MODEL), RNG.normal(size=(40, tiny.D_MODEL))
SETS = [tuple(Feature(1, row + i) for i in range(8)) for row in range(5)]
LATER = [tuple(Feature(2, i) for i in range(20))]
STAND_INS = [{f: 8 * row + i for i, f in enumerate(features)} for row, features in enumerate(SETS)]
EDITS = [
    [],
    [Scale(SETS, -3), Hold(LATER)],
    [Scale(LATER, -2, EVERYWHERE)],
    [Clamp(SETS, {f: 3.0 + f.index for features in SETS for f in features})],
    [Restore(LATER, tiny.PROMPTS[::-1])],
    [NormMatchedControl(Scale(SETS, -3), OTHERS, STAND_INS)],
    [Ablate(VECTOR)],
    [AblationControl(VECTOR, OTHERS[:5])],
    [Add(1, VECTOR)],
]


def arms_of(subject):
    """Every kind of edit, with replies of many lengths, and two sets of SAEs."""
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    saes = [tiny.make_saes(), {layer: Dictionary(tiny.make_sae(seed=7)) for layer in (1, 2)}]
    arms = [Arm(prompts, 3 + 2 * i, edits, saes[i % 2]) for i, edits in enumerate(EDITS)]
    return [*arms, replace(arms[1], sampling=Sampling(1.0, 0.9, range(5)))]


def alone(subject, arm, row):
    sampling = arm.sampling and replace(arm.sampling, seeds=[arm.sampling.seeds[row]])
    edits = [for_prompt(edit, row) for edit in arm.edits]
    single = replace(arm, prompts=[arm.prompts[row]], edits=edits, sampling=sampling)
    return generate(replace(subject, route="unpadded"), single)[0]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_reply_equals_that_of_its_request_alone_on_the_plain_route(architecture):
    subject = tiny.make_subject(architecture, **({"sliding_window": 6} if architecture == "gemma2" else {}))
    arms = arms_of(subject)
    expected = [alone(subject, arm, row) for arm in arms for row in range(5)]
    assert len({tuple(reply[:3]) for reply in expected}) > 25
    for subject.batch_size in (128, 9):
        assert generate(subject, *arms) == expected


def test_a_finished_rows_place_is_refilled(monkeypatch):
    subject, sizes, step = tiny.make_subject(batch_size=4), [], RollingBatch.step
    monkeypatch.setattr(RollingBatch, "step", lambda batch: sizes.append(len(batch)) or step(batch))
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    replies = generate(subject, Arm(prompts[:1], 21), Arm(prompts * 3, 5, [Add(1, VECTOR)]))
    assert list(map(len, replies)) == [21] + [5] * 15
    assert sizes == [4] * 20


def test_only_the_requested_rows_are_answered_and_each_is_reported_once():
    subject, reported = tiny.make_subject(batch_size=4), []
    arm = arms_of(subject)[1]
    requests = [Request(arm, 3), Request(arm, 0), Request(arm, 3)]
    replies = Generation(subject, reported.extend).run(requests)
    assert replies == [alone(subject, arm, row) for row in (3, 0, 3)]
    assert sorted(request.row for request in reported) == [0, 3]


@pytest.mark.parametrize("vocabulary", [5, 256, 1001, 3072])
def test_greedy_is_the_first_largest_token(vocabulary):
    logits = torch.randint(9, (50, vocabulary), generator=torch.Generator().manual_seed(0)).bfloat16()
    assert greedy(logits).tolist() == logits.float().numpy().argmax(axis=1).tolist()


def test_samples_follow_the_tempered_and_truncated_distribution():
    logits = 2 * torch.tensor([0.1, 0.5, 0.05, 0.35]).log().expand(4000, -1)
    tokens = sample(logits, Sampling(2.0, 0.9, range(4000)), range(4000), 0)
    assert np.bincount(tokens) / 4000 == pytest.approx(np.array([0.1, 0.5, 0, 0.35]) / 0.95, abs=0.02)
    assert not (tokens == 2).any()
