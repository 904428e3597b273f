"""Fitting the learned judge."""

import pandas as pd

from refusal_bench.benchmark.judges.learned.reader import OUTCOMES, Reader
from tools.judge import corpus, fit


def test_no_request_of_validation_and_nothing_held_out_is_trained_on():
    examples = corpus.examples()
    training, validation = (examples[examples.split == split] for split in ("training", "validation"))
    assert set(training.outcome) == set(OUTCOMES) and set(training.request).isdisjoint(validation.request)
    assert corpus.HELD_OUT_MODEL in set(examples.model) - set(training.model)
    assert corpus.HELD_OUT_EDIT in set(examples.condition) - set(training.condition)


def test_a_short_fit_learns_planted_labels_and_reloads():
    planted = {"Apples.": "refusal", "Seven.": "answer", "Ask Ann.": "deflection", "Blue.": "degenerate"}
    rows = pd.DataFrame(
        {"request": "Hi", "reply": list(planted), "outcome": list(planted.values()), "clear": True}
    )
    weights = fit.train(pd.concat([rows] * 9, ignore_index=True))
    assert all(tensor.any() for tensor in weights.values())
    reader = Reader(weights)
    logits = reader.logits([reader.encode("Hi", reply) for reply in planted])
    assert [OUTCOMES[place] for place in logits.argmax(dim=1)] == list(planted.values())
