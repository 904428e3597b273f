"""The Lightning module that fits a grid of logistic probes at once: one per input and L2 penalty.

A batch is the whole of a split: `x`, `[inputs, prompts, width]`, and its labels. The loss is the sum of the
probes' own losses, so no probe affects the optimum of another. The best has the
highest balanced accuracy on validation, with ties going to the lower log loss.
"""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryRecall, BinarySpecificity

from refusal_bench.benchmark.devices.trainer import quiet_trainer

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
