"""Fitting one probe: a Lightning module fits a grid of inputs and L2 penalties at once, and validation picks the best.

A batch is the whole of a split: `x`, `[inputs, prompts, width]`, and its labels. The loss is the sum of the
probes' own losses, so no probe affects the optimum of another. The best has the
highest balanced accuracy on validation, with ties going to the lower log loss.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryRecall, BinarySpecificity

from refusal_bench.benchmark.devices.trainer import quiet_trainer
from refusal_bench.benchmark.probes.probe import Input, Probe, Readings
from refusal_bench.benchmark.stats.estimate import MIN_CASES

Batch = tuple[Tensor, Tensor]

_MOST_ITERATIONS = 2000
_TOLERANCE = 1e-5
_ACCURACY_DECIMALS = 6


def _log_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """`[inputs, penalties, prompts]`."""
    targets = labels.to(logits.dtype).expand_as(logits)
    return nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def _balanced_mean(losses: Tensor, labels: Tensor) -> Tensor:
    share = labels.to(losses.dtype).mean()
    return (losses * torch.where(labels, 0.5 / share, 0.5 / (1 - share))).mean(dim=-1)


class ProbeGrid(LightningModule):
    """Minimises the class-balanced log loss plus `l2 / 2 · |weight|²` by L-BFGS. The bias is not penalised.

    Each coefficient is optimised in units of its expected curvature. If the columns of `x` are uncorrelated, that
    makes all the probes about equally steep, and one line search serves the whole grid.

    After `fit` it has `best`, `[inputs, penalties, width + 1]` with the bias last, and its `accuracy` and `loss`.
    """

    def __init__(self, x: Tensor, l2: Sequence[float]) -> None:
        super().__init__()
        self.free = nn.Parameter(x.new_zeros(len(x), len(l2), x.shape[-1] + 1))
        self.best = self.free.detach().clone()
        self.accuracy = torch.full(self.free.shape[:2], -1.0)
        self.loss = x.new_full(self.free.shape[:2], torch.inf)
        per_probe: dict[str, Any] = {"multidim_average": "samplewise", "validate_args": False}
        self.recall, self.specificity = BinaryRecall(**per_probe), BinarySpecificity(**per_probe)
        self.l2 = x.new_tensor(l2)
        penalty = self.l2[:, None]
        # The mean of p(1 − p) at the optimum is at most 1/4, and falls with the penalty.
        softness = (penalty.sqrt() / 2).clamp(max=0.25)
        curvature = softness * x.square().mean(dim=1, keepdim=True) + penalty
        self.unit = torch.cat([curvature, softness.expand(len(x), -1, 1)], dim=-1).rsqrt()

    def forward(self, x: Tensor) -> Tensor:
        """Logits, `[inputs, penalties, prompts]`."""
        coefficients = self.coefficients
        return coefficients[..., :-1] @ x.mT + coefficients[..., -1:]

    def validation_step(self, batch: Batch, *_: Any) -> None:
        x, labels = batch
        logits = self(x)
        guesses = (logits > 0).flatten(end_dim=1).int()
        rates = []
        for metric in (self.recall, self.specificity):
            metric.update(guesses, labels.int().expand_as(guesses))
            rates.append(metric.compute().view_as(self.accuracy))
            metric.reset()
        accuracy = torch.stack(rates).mean(dim=0).round(decimals=_ACCURACY_DECIMALS)
        loss = _balanced_mean(_log_losses(logits, labels), labels)
        better = (accuracy > self.accuracy) | ((accuracy == self.accuracy) & (loss < self.loss))
        self.best[better] = self.coefficients.detach()[better]
        self.accuracy[better], self.loss[better] = accuracy[better], loss[better]

    def fit(self, training: Batch, validation: Batch) -> None:
        loaders: list[Any] = [DataLoader([batch], batch_size=None) for batch in (training, validation)]  # type: ignore[arg-type]
        with quiet_trainer(max_epochs=1, num_sanity_val_steps=0) as trainer:
            trainer.fit(self, *loaders)

    def winner(self) -> tuple[int, int]:
        """The input and the penalty that validate best."""
        losses = self.loss.where(self.accuracy == self.accuracy.max(), torch.inf)
        return divmod(int(losses.argmin()), losses.shape[1])

    @property
    def coefficients(self) -> Tensor:
        return self.free * self.unit

    @property
    def converged(self) -> bool:
        return self._steepness <= 10 * _TOLERANCE

    def training_step(self, batch: Batch, *_: Any) -> Tensor:
        x, labels = batch
        penalty = self.l2 / 2 * self.coefficients[..., :-1].square().sum(dim=-1)
        return (_balanced_mean(_log_losses(self(x), labels), labels) + penalty).sum()

    def on_after_backward(self) -> None:
        assert self.free.grad is not None
        self._steepness = float(self.free.grad.abs().max())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.LBFGS(
            [self.free],
            max_iter=_MOST_ITERATIONS,
            tolerance_grad=_TOLERANCE,
            tolerance_change=1e-14,
            history_size=10,
            line_search_fn="strong_wolfe",
        )


DENSE_L2 = (0.01, 0.1, 1.0)
_thread_pools = cache(ThreadpoolController)


@dataclass(frozen=True)
class Examples:
    """Rows of the readings, and their true-or-false labels. Both classes must be present."""

    rows: np.ndarray
    labels: np.ndarray

    @property
    def rarer_class(self) -> int:
        """The number of examples in the smaller class."""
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


@contextmanager
def _one_thread() -> Iterator[None]:
    """Use one thread: a fit is thousands of small steps, each of which would wait for the slowest thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def fit_probe(
    candidates: Sequence[Input],
    readings: Readings,
    train: Examples,
    validation: Examples,
    l2: Sequence[float],
) -> Fit:
    """Fit a probe on `train`, standardised. The input, the penalty and the threshold are chosen on `validation`."""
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
        chosen = fit_probe(candidates, readings, train, validation, DENSE_L2)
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
