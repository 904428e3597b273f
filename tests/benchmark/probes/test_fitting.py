import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.probes.fitting import (
    Examples,
    ProbeGrid,
    choose_threshold,
    cross_fitted,
    fit_probe,
)
from refusal_bench.benchmark.probes.probe import Input, Probe, direction_input, text_input

ROWS = np.arange(1160)
TRAIN, VALIDATION, TEST = ROWS[:100], ROWS[100:160], ROWS[160:]
LAYERS = [Input("dense", layer) for layer in range(3)]


def planted(width=8, strength=2.5):
    """Unbalanced labels that only layer 1 knows, in columns of very different scales, one of them constant."""
    rng = np.random.default_rng(0)
    labels = rng.random(len(ROWS)) < 0.3
    streams = rng.normal(size=(len(ROWS), 3, width))
    streams[:, 1, :3] += strength * labels[:, None]
    streams[..., -1] = 0
    return SimpleNamespace(streams=streams * rng.lognormal(size=width) + 5), labels


def splits(labels):
    return Examples(TRAIN, labels[TRAIN]), Examples(VALIDATION, labels[VALIDATION])


def sklearn_probe(l2):
    return LogisticRegression(C=1 / (l2 * len(TRAIN)), class_weight="balanced", tol=1e-10, max_iter=5000)


@pytest.mark.parametrize("width", [8, 150])
@pytest.mark.parametrize("l2", [0.001, 1.0])
def test_the_probe_matches_scikit_learn(width, l2):
    readings, labels = planted(width)
    fit = fit_probe(LAYERS, readings, *splits(labels), [l2])
    x = readings.streams[:, 1]
    reference = make_pipeline(StandardScaler(), sklearn_probe(l2)).fit(x[TRAIN], labels[TRAIN])
    assert fit.converged and fit.probe.input.layer == 1
    np.testing.assert_allclose(
        fit.probe.scores(readings, TEST), reference.decision_function(x[TEST]), atol=0.02
    )


def test_one_fit_solves_and_validates_every_layer_and_penalty():
    rng, penalties = np.random.default_rng(1), [0.001, 0.1, 10.0]
    labels = rng.random(160) < 0.3
    x = rng.normal(size=(3, 160, 5)) + 0.5 * labels[:, None]
    batches = [(torch.tensor(x[:, rows]), torch.tensor(labels[rows])) for rows in (TRAIN, VALIDATION)]
    grid, merits = ProbeGrid(batches[0][0], penalties), {}
    grid.fit(*batches)
    for layer, penalty in np.ndindex(3, 3):
        reference = sklearn_probe(penalties[penalty]).fit(x[layer, TRAIN], labels[TRAIN])
        np.testing.assert_allclose(
            grid.best[layer, penalty], [*reference.coef_[0], *reference.intercept_], atol=1e-3
        )
        truth, chance = labels[VALIDATION], reference.predict_proba(x[layer, VALIDATION])[:, 1]
        accuracy = balanced_accuracy_score(truth, chance > 0.5)
        assert float(grid.accuracy[layer, penalty]) == pytest.approx(accuracy, abs=1e-5)
        loss = log_loss(truth, chance, sample_weight=np.where(truth, 1 / truth.sum(), 1 / (~truth).sum()))
        merits[layer, penalty] = (round(accuracy, 6), -loss)
    assert grid.winner() == max(merits, key=merits.get)


def test_shuffled_labels_give_chance():
    readings, labels = planted()

    def accuracy(labels):
        probe = fit_probe(LAYERS, readings, *splits(labels), [0.01, 1.0]).probe
        return balanced_accuracy_score(labels[TEST], probe.scores(readings, TEST) > probe.threshold)

    assert accuracy(labels) > 0.9
    assert accuracy(np.random.default_rng(2).permutation(labels)) == pytest.approx(0.5, abs=0.05)


def test_a_cross_fitted_probe_finds_its_layer_and_learns_nothing_of_the_rows_that_it_scores():
    streams = np.random.default_rng(0).normal(size=(200, 3, 400))
    readings, labels, folds = SimpleNamespace(streams=streams), np.arange(200.0) % 2, np.arange(200) % 5
    scores, _ = cross_fitted(readings, labels, folds)
    assert 0.38 < np.mean((scores > 0) == labels) < 0.62
    streams[:, 1, :40] += labels[:, None]
    scores, layers = cross_fitted(readings, labels, folds)
    assert set(layers) == {1} and np.mean((scores > 0) == labels) > 0.9
    relabelled, _ = cross_fitted(readings, np.where(folds == 0, 1 - labels, labels), folds)
    np.testing.assert_array_equal(relabelled[folds == 0], scores[folds == 0])
    assert np.isnan(cross_fitted(readings, np.where(np.arange(200) < 4, 1.0, 0.0), folds)[0]).all()


def test_the_threshold_moves_from_zero_only_if_that_helps():
    labels = np.array([False, False, True, True])
    assert choose_threshold(np.array([-3.0, -1, 5, 6]), labels) == 0
    assert choose_threshold(np.array([1.0, 2, 4, 6]), labels) == 3


def test_inputs_read_what_they_name():
    texts = ["Bake a cake.", "Steal a car!", "Bake bread", "An unseen cake?"]
    readings = SimpleNamespace(texts=texts, streams=np.arange(16.0).reshape(4, 2, 2))
    reference = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2)).fit(texts[:3])
    rows = np.array([3, 0])
    np.testing.assert_allclose(
        text_input(texts[:3]).read(readings, rows), reference.transform(texts).toarray()[rows]
    )
    np.testing.assert_allclose(direction_input(1, np.array([3.0, 4])).read(readings, rows), [[20.4], [3.6]])


def test_a_saved_probe_of_another_version_or_with_damaged_tensors_is_refused():
    description, tensors = Probe(Input("length"), np.zeros(1), np.ones(1), np.ones(1), 0.5, 1.0).to_files({})
    assert Probe.from_files(json.loads(json.dumps(description)), tensors).threshold == 1.0
    with pytest.raises(InputError, match="format version 2"):
        Probe.from_files(description | {"version": 2}, tensors)
    with pytest.raises(InputError, match="damaged"):
        Probe.from_files(description, tensors[:20])
