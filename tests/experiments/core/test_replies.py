from functools import partial

import numpy as np
import pytest

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.engine.edits import EVERYWHERE, Ablate, NormMatchedControl, Scale
from refusal_bench.benchmark.engine.generation import Generation
from refusal_bench.benchmark.engine.sampling import Sampling
from refusal_bench.benchmark.features import Feature
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.core.together import together
from refusal_bench.experiments.prepare.model import open_model
from refusal_bench.experiments.prepare.saes import given_saes
from refusal_bench.experiments.suites.settings import ModelSettings, SaeSettings
from tests.tiny import D_MODEL, PROMPTS, make_sae

ONE, OTHER = (Feature(1, 0),), (Feature(1, 1),)


@pytest.fixture
def written(monkeypatch):
    """The number of requests in each run of the engine."""
    counts, run = [], Generation.run
    monkeypatch.setattr(Generation, "run", lambda self, new: counts.append(len(new)) or run(self, new))
    return counts


@pytest.fixture
def reopen(refuser, tmp_path):
    """Opens the model as a new run would, with one cache."""
    for layer in (1, 2):
        make_sae(seed=layer).save_model(tmp_path / str(layer))

    def opened(**options):
        model = open_model(ModelSettings(id=str(refuser), device="cpu", dtype="float32", **options), Cache())
        saes = SaeSettings(layers=[1, 2], path=f"{tmp_path}/{{layer}}")
        return model.with_saes(given_saes(saes, model.cache, D_MODEL))

    return opened


def test_a_new_prompt_costs_one_reply(reopen, written):
    first = reopen().replies(PROMPTS[:4], [], 6)
    second = reopen().replies(PROMPTS[::-1], [], 6)
    assert written == [4, 1]
    assert list(second.reply)[:0:-1] == list(first.reply)


def test_a_request_is_known_by_its_own_part_of_an_edit(reopen, written):
    vectors, model = np.random.default_rng(0).normal(size=(2, D_MODEL)), reopen()
    control = NormMatchedControl(Scale([ONE, OTHER], -3), vectors, [{ONE[0]: 0}, {OTHER[0]: 1}])
    model.replies(PROMPTS[:2], [control], 2)
    model.replies(PROMPTS[1:2], [NormMatchedControl(Scale([OTHER], -3.0), vectors[1:], [{OTHER[0]: 0}])], 2)
    assert written == [2]
    model.replies(PROMPTS[1:2], [NormMatchedControl(Scale([OTHER], -3), vectors, [{OTHER[0]: 0}])], 2)
    assert written == [2, 1]


def test_replies_depend_on_every_part_of_a_request_and_on_its_sae_alone(reopen, written, tmp_path):
    edits = [Scale([ONE], 0), Scale([ONE], -1), Scale([OTHER], 0), Scale([ONE], 0, EVERYWHERE)]
    edits += [Ablate(np.ones(D_MODEL)), Ablate(np.arange(float(D_MODEL)))]
    manners = [{}, {"barred": [7]}, {"go_on": True}, {"again": True}]
    manners += [{"sampling": Sampling(heat, 1.0, [seed])} for heat, seed in [(1, 0), (1, 1), (2, 0)]]

    def ask_all():
        answer = partial(reopen().replies, PROMPTS[:1])
        together([*(partial(answer, [e], 2) for e in edits), *(partial(answer, [], 2, **m) for m in manners)])

    ask_all()
    make_sae(seed=8).save_model(tmp_path / "2")
    ask_all()
    make_sae(seed=9).save_model(tmp_path / "1")
    ask_all()
    assert written == [13, 4]


def test_calls_made_together_are_one_run_in_which_each_request_is_answered_once(reopen, written):
    answer = reopen().replies
    together(partial(answer, prompts, [], 4) for prompts in (PROMPTS[:3], PROMPTS[1:], PROMPTS[:1] * 2, []))
    assert written == [5]


def test_a_killed_run_keeps_the_replies_that_it_had_finished(reopen, written):
    model, checks = reopen(batch_size=1), [None] * 12
    assert model.subject.route == "fast"
    with pytest.raises(IndexError), progress.checking(checks.pop):
        model.replies(PROMPTS, [], 4)
    resumed = reopen().replies(PROMPTS, [], 4)
    assert 0 < written[1] < 5
    assert list(resumed.reply) == list(model.replies(PROMPTS, [], 4, again=True).reply)
