"""Training a BatchTopK SAE on one layer's activations. It is exported as JumpReLU, so it can be sliced."""

import io
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path

import torch
from sae_lens import BatchTopKTrainingSAE, BatchTopKTrainingSAEConfig, SAETrainer
from sae_lens.config import LoggingConfig, SAETrainerConfig
from torch import Tensor

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices.backend import give_back
from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.saes.loading import sort_config
from refusal_bench.benchmark.settings import SaeRecipe


class SparseBatchTopK(BatchTopKTrainingSAE):
    """For `[tokens, d_in]` on a CPU. It has the same gradients, from two dense products a step instead of six.

    Activations are in decoder norms, which decoding divides out again. So no gradient flows through those norms, and
    `hidden_pre` is left without them.
    """

    def encode_with_hidden_pre(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # `shift` is zero. It carries the gradient of b_dec, so that none is needed for each token's input.
        with torch.autocast("cpu", enabled=False):
            shift = (self.b_dec - self.b_dec.detach()) @ self.W_enc.detach()
        unscaled = ((x - self.b_dec.detach()) @ self.W_enc).float() + (self.b_enc - shift)
        pre, active = unscaled * self.W_dec.detach().norm(dim=-1), int(self.cfg.k * len(x))
        chosen = torch.from_numpy(pre.detach().numpy().ravel().argpartition(-active)[-active:])
        return torch.zeros_like(pre).put_(chosen, pre.take(chosen).relu()), unscaled

    def decode(self, feature_acts: Tensor) -> Tensor:
        tokens, features = feature_acts.nonzero(as_tuple=True)
        weights = feature_acts[tokens, features] / self.W_dec.detach().norm(dim=-1)[features]
        starts = torch.searchsorted(tokens.contiguous(), torch.arange(len(feature_acts)))
        return self.b_dec + torch.nn.functional.embedding_bag(
            features, self.W_dec, starts, mode="sum", per_sample_weights=weights
        )

    def calculate_topk_aux_loss(
        self, sae_in: Tensor, sae_out: Tensor, hidden_pre: Tensor, dead_neuron_mask: Tensor | None
    ) -> Tensor:
        """sae-lens's loss for dead features, from their rows of the weights alone."""
        if dead_neuron_mask is None or not dead_neuron_mask.any():
            return sae_out.new_tensor(0.0)
        dead, most = dead_neuron_mask.nonzero()[:, 0], sae_in.shape[-1] // 2
        acts, W_dec = hidden_pre[:, dead], self.W_dec[dead]
        if len(dead) > most:
            scaled = (acts * W_dec.norm(dim=-1)).detach()
            acts = acts * (scaled >= scaled.kthvalue(len(dead) - most + 1, keepdim=True).values)
        rebuilt = acts @ W_dec
        error = (rebuilt - (sae_in - sae_out).detach()).square().sum(dim=-1).mean()
        return self.cfg.aux_loss_coefficient * min(len(dead) / most, 1.0) * error


_NORM_BATCHES = 10


def favouring(favoured: Tensor, share: float) -> Tensor:
    """The numbers of all tokens, with the `favoured` ones repeated until they make up about that share."""
    count = int(favoured.sum())
    repeats = round(share / (1 - share) * (len(favoured) - count) / count) if count else 1
    return torch.arange(len(favoured)).repeat_interleave(torch.where(favoured, max(1, repeats), 1))


def _drawn(stream: Tensor, pool: Tensor, count: int) -> Tensor:
    return stream[pool[torch.randint(len(pool), (count,))]].float()


def _batches(stream: Tensor, pool: Tensor, recipe: SaeRecipe) -> Iterator[Tensor]:
    total = recipe.steps + _NORM_BATCHES
    for done in range(total):
        progress.report(done + 1, total)
        yield _drawn(stream, pool, recipe.batch_size)


def train_sae(
    stream: Tensor,
    layer: int,
    recipe: SaeRecipe,
    hardware: Hardware,
    seed: int,
    folder: Path,
    pool: Tensor | None = None,
) -> None:
    """Train on `stream`, `[tokens, d_model]`, and save to `folder`. Tokens are drawn from `pool`, or evenly."""
    torch.manual_seed(seed)
    d_in, pool = stream.shape[1], torch.arange(len(stream)) if pool is None else pool
    config = BatchTopKTrainingSAEConfig(
        d_in=d_in,
        d_sae=recipe.d_sae,
        k=recipe.k,
        device=hardware.device,
        normalize_activations="expected_average_only_in",
        # The exported threshold is a running mean, which must settle within a short training.
        topk_threshold_lr=min(1.0, 20 / recipe.steps),
    )
    config.metadata.hook_name = f"blocks.{layer}.hook_resid_post"
    sae = (SparseBatchTopK if hardware.device == "cpu" else BatchTopKTrainingSAE)(config)

    # Starting each feature at a real activation keeps most of them alive in a short training.
    sample = _drawn(stream, pool, recipe.d_sae).to(hardware.device)
    sample *= d_in**0.5 / sample.norm(dim=-1).mean()
    rows = torch.nn.functional.normalize(sample - sample.mean(dim=0), dim=-1)
    with torch.no_grad():
        sae.b_dec.copy_(sample.mean(dim=0))
        sae.W_dec.add_(0.2 * rows)
        sae.W_enc.copy_(sae.W_dec.T)

    schedule = SAETrainerConfig(
        total_training_samples=recipe.steps * recipe.batch_size,
        train_batch_size_samples=recipe.batch_size,
        lr=recipe.learning_rate,
        lr_end=recipe.learning_rate / 10,
        lr_warm_up_steps=recipe.steps // 20,
        lr_decay_steps=recipe.steps // 5,
        dead_feature_window=recipe.steps // 10,
        n_batches_for_norm_estimate=_NORM_BATCHES,
        device=hardware.device,
        autocast=hardware.dtype == "bfloat16",
        logger=LoggingConfig(log_to_wandb=False),
    )
    trainer = SAETrainer(cfg=schedule, sae=sae, data_provider=_batches(stream, pool, recipe))
    trainer.optimizer.param_groups[0]["fused"] = True
    with redirect_stderr(io.StringIO()):  # sae-lens has no switch for its own progress bars
        trainer.fit()
    sae.save_inference_model(folder)
    sort_config(folder)
    give_back()
