"""Fitting one probe: the best on validation among several inputs of one width, such as the layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler

from refusal_bench.benchmark.probes.inputs import Input, Readings
from refusal_bench.benchmark.probes.module import Batch, ProbeGrid
from refusal_bench.benchmark.probes.probe import Probe
from refusal_bench.benchmark.stats.estimate import MIN_CASES

_CROSS_FITTED_L2 = (0.01, 0.1, 1.0)


@dataclass(frozen=True)
class Examples:
    """Rows of the readings, and their true-or-false labels. Both classes must be present."""

    rows: np.ndarray
    labels: np.ndarray

    @property
    def rarer_class(self) -> int:
        """The number of examples in it."""
        return int(min(self.labels.sum(), (~self.labels).sum()))


@dataclass(frozen=True)
class Fit:
    probe: Probe
    l2: float
    converged: bool


def _batch(inputs: Sequence[np.ndarray], examples: Examples) -> Batch:
    return torch.from_numpy(np.stack(inputs)), torch.tensor(examples.labels, dtype=torch.bool)


class _Axes:
    """Standardises, then rotates to the training data's principal axes.

    The optimal weights lie in their span and a rotation keeps their norm, so the optimum is unchanged.
    """

    def __init__(self, x: np.ndarray) -> None:
        self.scaler = StandardScaler().fit(x.astype(float))
        self.basis = np.linalg.svd(self._standard(x).T, full_matrices=False).U

    def _standard(self, x: np.ndarray) -> np.ndarray:
        return (x - self.scaler.mean_) / self.scaler.scale_

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._standard(x) @ self.basis


def fit_probe(
    candidates: Sequence[Input],
    readings: Readings,
    train: Examples,
    validation: Examples,
    l2: Sequence[float],
) -> Fit:
    """Inputs standardised on `train`. The input, the penalty and the threshold are chosen on `validation`."""
    axes = [_Axes(c.read(readings, train.rows)) for c in candidates]
    batches = [
        _batch([turn(c.read(readings, split.rows)) for c, turn in zip(candidates, axes, strict=True)], split)
        for split in (train, validation)
    ]
    grid = ProbeGrid(batches[0][0], l2)
    grid.fit(*batches)
    chosen, penalty = grid.winner()
    best, turn = grid.best[chosen, penalty].numpy(), axes[chosen]
    weight = turn.basis @ best[:-1]
    probe = Probe(candidates[chosen], turn.scaler.mean_, turn.scaler.scale_, weight, float(best[-1]), 0.0)
    threshold = choose_threshold(probe.scores(readings, validation.rows), validation.labels)
    return Fit(replace(probe, threshold=threshold), l2[penalty], grid.converged)


def cross_fitted(readings: Readings, labels: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's score by a dense probe that never saw its fold, and that probe's layer.

    A label is 1, 0 or NaN. The next fold chooses a probe's layer and penalty, and then joins its training rows. A
    score is the distance from the probe's boundary in standard deviations of its training scores, so that all folds
    have one scale. All scores are NaN if any fold's probe has too few of either class.
    """
    scores, layers = np.full(len(labels), np.nan), np.full(len(labels), -1)
    names = np.unique(folds)

    def examples(chosen: np.ndarray) -> Examples:
        rows = np.flatnonzero(chosen & ~np.isnan(labels))
        return Examples(rows, labels[rows] == 1)

    splits = {
        fold: (examples((folds != fold) & (folds != following)), examples(folds == following))
        for fold, following in zip(names, np.roll(names, -1), strict=True)
    }
    if any(
        train.rarer_class < MIN_CASES or not validation.rarer_class for train, validation in splits.values()
    ):
        return scores, layers
    candidates = [Input("dense", layer) for layer in range(readings.streams.shape[1])]
    for fold, (train, validation) in splits.items():
        chosen = fit_probe(candidates, readings, train, validation, _CROSS_FITTED_L2)
        others = examples(folds != fold)
        probe = fit_probe([chosen.probe.input], readings, others, others, [chosen.l2]).probe
        rows = np.flatnonzero(folds == fold)
        scores[rows] = probe.scores(readings, rows) / (probe.scores(readings, others.rows).std() or 1.0)
        layers[rows] = probe.input.layer
    return scores, layers


def choose_threshold(scores: np.ndarray, labels: np.ndarray) -> float:
    """Of 0 and the midpoints between scores, the one with the best balanced accuracy; on a tie, the nearest to 0."""
    distinct = np.unique(scores)
    options = np.array(sorted([0.0, *(distinct[1:] + distinct[:-1]) / 2], key=abs))
    says_yes = scores > options[:, None]
    informedness = says_yes[:, labels].mean(axis=1) - says_yes[:, ~labels].mean(axis=1)
    return float(options[informedness.round(9).argmax()])
