"""A training step of a BatchTopK SAE on a CPU, with sae-lens's loss and gradients from one dense product, not six.

Few features fire on a token, so decoding and every gradient are sums over the (token, feature) pairs that did.
sae-lens multiplies activations by the decoder's norms, and divides those out again as it decodes. So the norms only
choose the pairs, and no gradient flows through them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from sae_lens import BatchTopKTrainingSAE
from sae_lens.saes.sae import TrainStepInput, TrainStepOutput
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from refusal_bench.benchmark.devices.backend import product, suits_onednn


class _Gradients(NamedTuple):
    """Each has a row for each feature."""

    W_enc: Tensor
    b_enc: Tensor
    W_dec: Tensor


def _sums(groups: Tensor, count: int, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return, for each of `count` groups, the weighted sum of its `rows` of the `table`. `groups` is sorted."""
    starts = torch.searchsorted(groups, torch.arange(count))
    return embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)


def _times(x: Tensor, rows: Tensor) -> Tensor:
    """Return `x @ rows.T` as float32, multiplied in the precision that autocast asks for."""
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else x.dtype
    x, rows = x.to(dtype), rows.to(dtype)
    return (product(x.contiguous(), rows) if suits_onednn(rows) else x @ rows.T).float()


class SparseBatchTopK(BatchTopKTrainingSAE):
    """For `[tokens, d_in]`. The step sets the gradients itself, so the backward pass of its loss does nothing."""

    W_enc: nn.Parameter

    @contextmanager
    def training_layout(self) -> Iterator[None]:
        """Steps are taken in this block, in which `W_enc` has a row for each feature, as `W_dec` has."""
        self.W_enc = nn.Parameter(self.W_enc.data.T.contiguous())
        yield
        self.W_enc = nn.Parameter(self.W_enc.data.T.contiguous())

    def _fired(self, unscaled: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat places of the batch's largest activations, in order, and those activations."""
        acts, count = (unscaled * self.W_dec.norm(dim=-1)).ravel(), int(self.cfg.k * len(unscaled))
        least = np.partition(acts.numpy(), -count)[-count]
        places = torch.from_numpy(np.flatnonzero(acts.numpy() >= max(least, np.finfo(np.float32).tiny)))
        return places, acts[places]

    def revive(
        self, dead: Tensor, centred: Tensor, unscaled: Tensor, error: Tensor, into: _Gradients
    ) -> Tensor:
        """Return the loss by which the `dead` features learn to predict what is left, and add its gradients."""
        most, acts, W_dec = centred.shape[1] // 2, unscaled[:, dead], self.W_dec[dead]
        kept = torch.ones_like(acts)
        if len(dead) > most:
            scaled = (acts * W_dec.norm(dim=-1)).numpy()
            kept = torch.from_numpy(scaled >= np.partition(scaled, -most)[:, -most, None]).float()
        weight = self.cfg.aux_loss_coefficient * min(len(dead) / most, 1.0) / len(error)
        missed = _times(acts * kept, W_dec.T) + error
        d_missed = 2 * weight * missed
        d_acts = _times(d_missed, W_dec) * kept
        into.W_dec.index_add_(0, dead, _times((acts * kept).T, d_missed.T))
        into.W_enc.index_add_(0, dead, _times(d_acts.T, centred.T))
        into.b_enc.index_add_(0, dead, d_acts.sum(dim=0))
        return weight * missed.square().sum()

    @torch.no_grad()
    def training_forward_pass(self, step_input: TrainStepInput) -> TrainStepOutput:
        x, d_sae = step_input.sae_in, self.cfg.d_sae
        centred = x - self.b_dec
        unscaled = _times(centred, self.W_enc).add_(self.b_enc)  # [tokens, d_sae]
        places, fired = self._fired(unscaled)
        tokens, features, weights = places // d_sae, places % d_sae, unscaled.take(places)
        output = self.b_dec + _sums(tokens, len(x), self.W_dec, features, weights)
        error = output - x
        loss = error.square().sum() / len(x)

        d_output = 2 / len(x) * error
        d_weights = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            d_output, self.W_dec, features, torch.searchsorted(tokens, torch.arange(len(x))), tokens, 0
        )
        by_feature, order = features.sort(stable=True)
        gradients = _Gradients(
            _sums(by_feature, d_sae, centred, tokens[order], d_weights[order]),
            torch.zeros(d_sae).index_add_(0, features, d_weights),
            _sums(by_feature, d_sae, d_output, tokens[order], weights[order]),
        )
        if step_input.dead_neuron_mask is not None and step_input.dead_neuron_mask.any():
            dead = step_input.dead_neuron_mask.nonzero()[:, 0]
            loss += self.revive(dead, centred, unscaled, error, gradients)
        self.W_enc.grad, self.b_enc.grad, self.W_dec.grad = gradients
        with torch.autocast("cpu", enabled=False):
            self.b_dec.grad = d_output.sum(dim=0) - gradients.b_enc @ self.W_enc

        self.update_topk_threshold(fired)
        feature_acts = torch.zeros_like(unscaled).put_(places, fired)
        return TrainStepOutput(x, output, feature_acts, unscaled, loss.requires_grad_(), {"loss": loss})
