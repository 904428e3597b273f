"""The Lightning trainers of this project: a quiet one, and one that deals batches out to the ranks."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices import ranks


def _stop_at_sigterm(trainer: Trainer) -> None:
    """Exit if SIGTERM has arrived. Lightning ignores it in `predict`, and reports success in `fit`."""
    if trainer.received_sigterm:
        raise SystemExit(143)


class _Watch(Callback):
    """Reports progress, and stops at SIGTERM."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._advance(trainer, trainer.global_step, int(trainer.estimated_stepping_batches))

    def on_predict_epoch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._advance(trainer, 0, int(trainer.num_predict_batches[0]))  # a first batch can take minutes

    def on_predict_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        done = trainer.predict_loop.batch_progress.current
        self._advance(trainer, done.completed + 1, int(trainer.num_predict_batches[0]))

    @staticmethod
    def _advance(trainer: Trainer, done: int, total: int) -> None:
        _stop_at_sigterm(trainer)
        progress.report(done, total)


@contextmanager
def quiet_trainer(*callbacks: Callback, **options: Any) -> Iterator[Trainer]:
    """Yield a trainer that prints nothing, writes nothing unasked, and allows gradients in `predict`.

    It has one process unless `options` say otherwise, whatever launcher started the run.
    """
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning")
        trainer = Trainer(
            callbacks=[_Watch(), *callbacks],
            logger=False,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
            inference_mode=False,
            **{"accelerator": "cpu", "devices": 1, "plugins": [LightningEnvironment()], **options},
        )
        try:
            yield trainer
        except SystemExit as ending:
            # Lightning turns Ctrl-C into an exit with status 1, which would read as a failure.
            if isinstance(ending.__context__, KeyboardInterrupt):
                raise ending.__context__ from None
            raise


class _OneNode(LightningEnvironment):
    """Shows Lightning all ranks as one node. The model is no part of a module, so it assigns no devices."""

    def local_rank(self) -> int:
        return ranks.rank()

    def node_rank(self) -> int:
        return 0


class _Predicting(DDPStrategy):
    """DDP among processes that exist already. With no weights to synchronise, it needs no process group."""

    def _configure_launcher(self) -> None:
        pass

    def setup_distributed(self) -> None:
        self.set_world_ranks()

    def setup(self, trainer: Trainer) -> None:
        pass


def predict(module: LightningModule, batches: Sequence[Any]) -> None:
    """Call the module's `predict_step` on this rank's share of the batches, or on None if it has no share."""
    dealt = [*batches, *[None] * (ranks.size() - len(batches))]  # Lightning leaves no rank idle
    loader: DataLoader[Any] = DataLoader(dealt, batch_size=None)  # type: ignore[arg-type]
    options: dict[str, Any] = {}
    if ranks.size() > 1:
        options = {"strategy": _Predicting(), "devices": ranks.size(), "plugins": [_OneNode()]}
    with quiet_trainer(**options) as trainer, progress.checking(partial(_stop_at_sigterm, trainer)):
        trainer.predict(module, loader, return_predictions=False)
