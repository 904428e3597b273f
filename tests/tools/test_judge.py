"""Fitting the learned judge."""

from zlib import crc32

import pytest
from sklearn.metrics import balanced_accuracy_score

from refusal_bench.benchmark.judges.learned import judge
from tools.judge import corpus, fit


def test_the_examples_are_well_formed():
    examples = corpus.examples()
    assert len(examples) > 1000
    assert all(example.sentences and example.kind in judge.KINDS for example in examples)


@pytest.mark.system
def test_the_committed_head_is_what_a_refit_gives():
    refitted, committed = fit.fit(corpus.examples()).state_dict(), judge.fitted().state_dict()
    for name, tensor in committed.items():
        difference = (refitted[name].double() - tensor.double()).norm()
        assert difference <= 0.02 * tensor.double().norm(), name


@pytest.mark.system
def test_requests_left_out_of_the_fit_are_read_rightly(monkeypatch):
    left_out = [example for example in corpus.examples() if crc32(example.request.encode()) % 5 == 0]
    partial = fit.fit([example for example in corpus.examples() if example not in left_out])
    monkeypatch.setattr(judge, "fitted", lambda: partial)
    outcomes = judge.outcomes([e.request for e in left_out], [e.reply for e in left_out])
    answers = [example.outcome == "answer" for example in left_out]
    assert balanced_accuracy_score(answers, [outcome == "answer" for outcome in outcomes]) >= 0.88
