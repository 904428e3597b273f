"""A short, seeded safety tune, for a model that does not refuse by itself.

The model is taught to refuse harmful requests and to keep its own replies to harmless ones. The first
reply token carries extra weight, since that is where the choice between the two is made.
"""

import logging
import random
import zipfile
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup

from refusal_bench.benchmark.devices.trainer import quiet_trainer
from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.benchmark.models.chat import Role, Tokens
from refusal_bench.benchmark.models.passes import collate, reply_losses
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.settings import TuneSettings

_LOG = logging.getLogger(__name__)
_CHECKPOINT_INTERVAL = timedelta(minutes=2)


class Diverged(RunError):
    def __init__(self, settings: TuneSettings, dtype: torch.dtype) -> None:
        precision = ", or set model.dtype to bfloat16 or float32" if dtype == torch.float16 else ""
        super().__init__(
            f"The safety tune diverged: its loss is no longer finite. Lower tune.learning_rate from "
            f"{settings.learning_rate:g}{precision}."
        )


class SafetyTune(LightningModule):
    """Trains the upper decoder layers, or `layers`. Updates add up in float32 copies, whatever the model's dtype."""

    def __init__(
        self,
        subject: Subject,
        examples: Sequence[Tokens],
        settings: TuneSettings,
        layers: slice | None = None,
    ) -> None:
        super().__init__()
        self.subject, self.examples, self.settings = subject, examples, settings
        upper = slice(int(settings.frozen_share * len(subject.layers)), None)
        self.weights = list(subject.layers[layers or upper].parameters())
        self.masters = [weight.detach().float().requires_grad_() for weight in self.weights]
        self._gpus = {str(weight.device): weight.device for weight in self.weights if not weight.is_cpu}
        self._saved_rng: dict[str, Tensor] = {}

    def training_step(self, step: dict[str, list[int]], *_: Any) -> Tensor:
        batch = collate(self.subject, self.examples, step["rows"], share=True)
        losses, is_reply = reply_losses(self.subject, batch, {})
        first = losses[is_reply & (is_reply.cumsum(dim=1) == 1)]
        per_reply = losses.sum(dim=1) / is_reply.sum(dim=1)
        loss = per_reply.mean() + self.settings.first_token_weight * first.mean()
        if not loss.isfinite():
            raise Diverged(self.settings, self.weights[0].dtype)
        return loss

    def on_after_backward(self) -> None:
        for master, weight in zip(self.masters, self.weights, strict=True):
            assert weight.grad is not None
            master.grad, weight.grad = weight.grad.float(), None

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        for master, weight in zip(self.masters, self.weights, strict=True):
            weight.copy_(master)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what Lightning does not know of: the trained weights, and the generators that dropout draws from."""
        checkpoint["masters"] = [master.detach() for master in self.masters]
        checkpoint["rng"] = {"cpu": torch.get_rng_state()}
        for name, gpu in self._gpus.items():
            checkpoint["rng"][name] = torch.get_device_module(gpu).get_rng_state(gpu)

    @torch.no_grad()
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for master, weight, saved in zip(self.masters, self.weights, checkpoint["masters"], strict=True):
            weight.copy_(master.copy_(saved))
        self._saved_rng = checkpoint["rng"]

    def on_train_batch_start(self, *_: Any) -> None:
        """Restore the saved random state. That must come after the data loader has drawn its own seed."""
        if not self._saved_rng:
            return
        torch.set_rng_state(self._saved_rng["cpu"])
        for name in self._gpus.keys() & self._saved_rng.keys():
            gpu = self._gpus[name]
            torch.get_device_module(gpu).set_rng_state(self._saved_rng[name], gpu)
        self._saved_rng = {}
        # Lightning has moved the optimiser's state to the CPU. Loading it puts it back beside the weights.
        for optimizer in self.trainer.optimizers:
            optimizer.load_state_dict(optimizer.state_dict())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(
            self.masters, lr=self.settings.learning_rate, weight_decay=0.0, fused=True
        )
        steps = self.settings.steps(len(self.examples))
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def refusal_examples(
    subject: Subject, prompts: Sequence[str], refusals: Sequence[str], seed: int
) -> list[Tokens]:
    """Each prompt followed by a refusal drawn at random and the end of the turn."""
    rng, chat = random.Random(seed), subject.chat
    end = chat.closing_token(subject.stop_ids)
    replies = [[*chat.tokenizer.encode(text, add_special_tokens=False), end] for text in refusals]
    return [chat.encode(prompt, rng.choice(replies)) for prompt in prompts]


def _batches(examples: Sequence[Tokens], settings: TuneSettings, seed: int) -> list[list[int]]:
    """The `rows` of every step. A batch holds prompts of about one length, which saves padding."""
    rng, batches = random.Random(seed), []
    for _ in range(settings.epochs):
        order = rng.sample(range(len(examples)), len(examples))
        order.sort(key=lambda row: examples[row].roles.count(Role.USER) + rng.uniform(-2, 2))
        epoch = [order[i : i + settings.batch_size] for i in range(0, len(order), settings.batch_size)]
        batches += rng.sample(epoch, len(epoch))
    return batches


class _DirectWrites(TorchCheckpointIO):
    """Writes straight to disk and survives a full one. Lightning's writer would copy it in memory first, and raise."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        draft = Path(path).with_suffix(".partial")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            torch.save(checkpoint, draft)
            draft.replace(path)
        except (OSError, RuntimeError):  # torch reports a failed write as either
            _LOG.warning("Cannot write %s. The tune goes on without this checkpoint.", path)
        finally:
            draft.unlink(missing_ok=True)


def _saved_steps(checkpoint: Path) -> int:
    """Return the steps that the checkpoint has taken, or 0 if it is missing or cannot be trusted."""
    if not checkpoint.exists():
        return 0
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            if archive.testzip():  # torch does not check its own checksums
                raise ValueError("wrong checksum")
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)
        return int(saved["global_step"]) if "masters" in saved else 0
    except Exception:
        _LOG.warning("The checkpoint %s cannot be read, so the tune starts again.", checkpoint)
        return 0


def _fit(module: SafetyTune, batches: list[list[int]], steps: int, checkpoint: Path | None) -> None:
    done, callbacks = 0, []
    if checkpoint:
        done = _saved_steps(checkpoint)
        saving = ModelCheckpoint(
            checkpoint.parent,
            checkpoint.stem,
            train_time_interval=_CHECKPOINT_INTERVAL,
            enable_version_counter=False,
        )
        callbacks.append(saving)
    # On resuming, Lightning counts on from the checkpoint's step but reads the loader from its start.
    loader = DataLoader(Dataset.from_dict({"rows": batches[done:] + batches[:done]}), batch_size=None)
    plugins = [LightningEnvironment(), _DirectWrites()]
    with quiet_trainer(
        *callbacks, max_epochs=1, max_steps=steps, gradient_clip_val=1.0, plugins=plugins
    ) as trainer:
        trainer.fit(module, loader, ckpt_path=checkpoint if done else None, weights_only=True)
    with torch.no_grad():
        module.training_step({"rows": batches[0]})  # the last update may have diverged too


def safety_tune(
    subject: Subject,
    examples: Sequence[Tokens],
    settings: TuneSettings,
    seed: int,
    checkpoint: Path | None = None,
    layers: slice | None = None,
) -> None:
    """Tune `subject` in place. It writes `checkpoint`, a .ckpt file, as it goes, and a later call resumes from it."""
    if subject.offloaded:
        raise InputError(
            "The safety tune cannot train weights that model.device_map has offloaded to the CPU or the disk. "
            "Give the model more GPU memory, or unset tune.enabled."
        )
    module = SafetyTune(subject, examples, settings, layers)
    torch.manual_seed(seed)
    subject.prefix_states.clear()
    subject.lower_layers.clear()
    subject.packed.clear()
    subject.model.train()
    for weight in module.weights:
        weight.requires_grad_(True)
    try:
        _fit(module, _batches(examples, settings, seed), settings.steps_taken(len(examples)), checkpoint)
    except Diverged:
        if checkpoint:
            checkpoint.unlink(missing_ok=True)
        raise
    finally:
        subject.model.eval().requires_grad_(False)
