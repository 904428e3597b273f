"""Training a BatchTopK SAE on one layer's activations. It is exported as JumpReLU, so it can be sliced."""

import io
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stderr
from pathlib import Path

import torch
from sae_lens import BatchTopKTrainingSAE, BatchTopKTrainingSAEConfig, SAETrainer
from sae_lens.config import LoggingConfig, SAETrainerConfig
from torch import Tensor

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices.backend import give_back
from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.saes.loading import sort_config
from refusal_bench.benchmark.saes.sparse_step import SparseBatchTopK
from refusal_bench.benchmark.settings import SaeRecipe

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
    *,
    frozen: bool = False,
) -> None:
    """Train on `stream`, `[tokens, d_model]`, and save to `folder`. Tokens are drawn from `pool`, or evenly.

    A `frozen` decoder keeps its random directions, as a control.
    """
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
        if not frozen:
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
    with sae.training_layout() if isinstance(sae, SparseBatchTopK) else nullcontext():
        trainer = SAETrainer(cfg=schedule, sae=sae, data_provider=_batches(stream, pool, recipe))
        trainer.optimizer.param_groups[0]["fused"] = True
        if frozen:
            trainer.optimizer.register_step_pre_hook(lambda *_: setattr(sae.W_dec, "grad", None))
        with redirect_stderr(io.StringIO()):  # sae-lens has no switch for its own progress bars
            trainer.fit()
    sae.save_inference_model(folder)
    sort_config(folder)
    give_back()
