"""The Lightning module that reads prompts through the edited model, in one pass each. `generation` writes replies."""

import zlib
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Generic, TypeVar

from lightning.pytorch import LightningModule

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.devices.backend import give_back
from refusal_bench.benchmark.devices.trainer import predict
from refusal_bench.benchmark.engine.batching import check_inputs, in_fitting_parts, similar_lengths
from refusal_bench.benchmark.engine.edits import Edit
from refusal_bench.benchmark.engine.hooks import make_hooks
from refusal_bench.benchmark.models.chat import Role, Tokens
from refusal_bench.benchmark.models.passes import Batch, Hooks, collate
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.saes.dictionary import Sources

T = TypeVar("T")
Readout = Callable[[Subject, Batch, Hooks], Sequence[T]]


class Intervention(LightningModule, Generic[T]):
    """Applies `edits` (scale, clamp, hold, ablate, add) while `readout` gives one value for each prompt.

    `cost` is how many times more memory a row needs than in generation. The model is not a submodule, because a
    trainer would move it to the CPU after every call.
    """

    def __init__(
        self, subject: Subject, saes: Sources, edits: Sequence[Edit], readout: Readout[T], *, cost: int = 1
    ) -> None:
        super().__init__()
        self.subject, self.saes, self.edits, self.readout, self.cost = subject, saes, edits, readout, cost
        self.sequences: Sequence[Tokens] = ()
        self.values: dict[int, T] = {}

    def predict_step(self, rows: list[int] | None, *_: Any) -> None:
        if rows:
            width = max(len(self.sequences[row]) for row in rows)
            self.values.update(in_fitting_parts(self.subject, self.cost, rows, width, self._read))

    def _read(self, rows: Sequence[int]) -> list[tuple[int, T]]:
        share = not any(Role.PREFIX in edit.roles for edit in self.edits)
        batch = collate(self.subject, self.sequences, rows, share=share)
        values = self.readout(self.subject, batch, make_hooks(self.subject, self.saes, batch, self.edits))
        progress.worked(int(batch.content.sum()) * ranks.size())
        return list(zip(rows, values, strict=True))

    def run(self, sequences: Sequence[Tokens]) -> list[T]:
        """The readout's value for each sequence, in the order given. Ranks share the batches, and all get all.

        A batch's rows affect each other's rounding, so the batches are the same on any number of ranks.
        """
        if not sequences:
            return []
        check_inputs(self.subject, sequences, self.edits)
        most = max(1, self.subject.batch_size // self.cost)
        lent = copy(self)
        lent.sequences, lent.values = sequences, {}
        predict(lent, similar_lengths(self.subject, sequences, range(len(sequences)), most))
        content = zlib.crc32(repr([sequence.ids for sequence in sequences]).encode())
        shares = ranks.exchange(f"{len(sequences)} prompts ({content:08x})", lent.values)
        # A trainer refers to itself, so it would hold the values and this module's SAEs until a full collection.
        vars(lent).clear()
        give_back()
        values = {row: value for share in shares for row, value in share.items()}
        assert sum(map(len, shares)) == len(values) == len(sequences), "each prompt is read exactly once"
        return [values[row] for row in range(len(sequences))]
