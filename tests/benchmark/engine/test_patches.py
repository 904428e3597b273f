"""Patching, removing a direction from an SAE's error, and attribution under an edit, against the plain model."""

import numpy as np
import pytest
import torch

from refusal_bench.benchmark.discovery.attribution import attribute
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import AFTER_PREFIX, AblateError, Patch, Scale
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from tests import tiny
from tests.benchmark import plain


@pytest.fixture
def subject():
    return tiny.make_subject(batch_size=8)


def encoded(subject):
    return [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]


@pytest.mark.parametrize("roles", [(Role.USER,), (Role.TAIL,), (Role.USER, Role.TAIL)])
def test_a_patch_gives_those_positions_the_other_models_stream(subject, roles):
    other, prompts = tiny.make_subject(seed=1), encoded(subject)
    given = [x[:, 0].numpy() for x in readouts.token_streams(other, prompts, [1])]
    found = readouts.first_logits(subject, {}, prompts, [Patch(1, given, roles)])
    for logits, prompt in zip(found, prompts, strict=True):
        theirs = plain.run(other, prompt)[1][1]
        edit = plain.only(roles, lambda layer, x, _, theirs=theirs: theirs if layer == 1 else x)
        plain.assert_close(logits, plain.run(subject, prompt, edit)[0][-1])


def test_only_the_error_loses_the_direction(subject):
    saes, v = tiny.make_saes(), np.random.default_rng(0).normal(size=tiny.D_MODEL)
    unit = torch.tensor(v / np.linalg.norm(v), dtype=torch.float32)

    def edit(layer, x, _):
        if layer not in saes:
            return x
        error = x - (written := saes[layer].sae(x))
        return written + error - torch.outer(error @ unit, unit)

    found = readouts.first_logits(subject, saes, encoded(subject), [AblateError(layer, v) for layer in saes])
    expected = [plain.run(subject, p, plain.only(AFTER_PREFIX, edit))[0][-1] for p in encoded(subject)]
    plain.assert_close(found, torch.stack(expected))


def test_the_users_last_token_is_the_one_before_the_tail(subject):
    found = readouts.last_token_streams(subject, encoded(subject), of_user=True)
    for streams, prompt in zip(found, encoded(subject), strict=True):
        place = prompt.roles.index(Role.TAIL) - 1
        plain.assert_close(streams, torch.stack([x[place] for x in plain.run(subject, prompt)[1].values()]))


def test_in_a_linear_model_attribution_under_a_removal_is_the_effect_of_holding_a_feature(subject):
    subject, saes = plain.make_linear(subject), tiny.make_saes()
    prompt, removed = encoded(subject)[1], (*(Feature(1, i) for i in range(12)), Feature(2, 0), Feature(2, 1))
    removal = plain.scaled(saes, removed, 0.0)
    (base, unedited), (edited, _) = plain.run(subject, prompt), plain.run(subject, prompt, removal)
    refusal = int(edited[-1].argmax())
    answer = int(base[-1].index_fill(0, torch.tensor([refusal]), -torch.inf).argmax())
    scores = attribute(
        subject, saes, [prompt], None, [refusal], "patching", under=(saes, [Scale([removed], 0.0)])
    )
    later = scores[(scores.layer == 2) & (scores.feature > 1)].nlargest(3, "score")
    assert len(later) == 3 and 1 not in set(scores.layer)
    for index, score in zip(later.feature, later.score, strict=True):
        held, kept = Feature(2, index), saes[2].encode(unedited[2])[:, index]
        both = plain.through_sae(saes, (*removed, held), lambda f, a, h=held, k=kept: k if f == h else 0 * a)
        moved = plain.run(subject, prompt, both)[0][-1] - edited[-1]
        assert score == pytest.approx(float(moved[answer] - moved[refusal]), rel=1e-2)
