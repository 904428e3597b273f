"""The Lightning module that runs prompts through the edited model, in batches that fit the device."""

import gc
import math
import zlib
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.devices import trainer as sharding
from refusal_bench.benchmark.devices.backend import exhausted, give_back
from refusal_bench.benchmark.devices.hardware import TOKENS_PER_ROW, batch_rows, main_memory, row_bytes
from refusal_bench.benchmark.engine.edits import Edit, Restore, feature_edits
from refusal_bench.benchmark.engine.hooks import make_hooks
from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.benchmark.models.chat import Role, Tokens
from refusal_bench.benchmark.models.passes import Batch, Hooks, collate
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.saes.dictionary import Sources

T = TypeVar("T")
Readout = Callable[[Subject, Batch, Hooks], Sequence[T]]

_fitting: WeakKeyDictionary[nn.Module, dict[Hashable, int]] = WeakKeyDictionary()
"""The most tokens to try at once, for each model and kind of work that has run out of memory."""


def fitting_rows(subject: Subject) -> int:
    """Return a batch size for the subject, by the device's whole memory, so that a run can be repeated."""
    config, device = subject.config, subject.device
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else main_memory()
    spare = total - sum(
        weight.nbytes for weight in subject.model.parameters() if weight.device.type == device.type
    )
    row = row_bytes(len(subject.layers), config.hidden_size, config.vocab_size, subject.model.dtype.itemsize)
    return batch_rows(device.type, spare, row)


def in_fitting_parts(
    subject: Subject,
    kind: Hashable,
    rows: Sequence[int],
    width: int,
    read: Callable[[Sequence[int]], list[T]],
) -> list[T]:
    """`read(rows)`, halved until it fits. `width` is the tokens in a row. Later calls start at the size that fit."""
    limits, values = _fitting.setdefault(subject.model, {}), list[T]()
    while rows:
        part = rows[: max(1, limits[kind] // width)] if kind in limits else rows
        try:
            values += read(part)
        except Exception as error:
            if not exhausted(error):
                raise
        else:
            rows = rows[len(part) :]
            continue
        # Only out here has the traceback let go of the failed pass's tensors.
        subject.lower_layers.clear()
        gc.collect()
        torch.cuda.empty_cache()
        if len(part) == 1:
            raise RunError(
                f"The GPU ran out of memory on a single prompt of {width} tokens, reply included. Set "
                "model.dtype=bfloat16, lower max_new_tokens, use fewer sae.layers, or free the GPU; finished "
                "stages are kept."
            )
        limits[kind] = math.ceil(len(part) / 2) * width
    return values


class Intervention(LightningModule, Generic[T]):
    """Applies `edits` (scale, clamp, hold, ablate, add) while `readout` gives one value for each prompt.

    `new_tokens` is how far the readout extends each row, and `cost` how many times more memory it needs
    than generation does. The model is not a submodule, because a trainer would move it to the CPU after
    every call.
    """

    def __init__(
        self,
        subject: Subject,
        saes: Sources,
        edits: Sequence[Edit],
        readout: Readout[T],
        *,
        new_tokens: int = 0,
        cost: int = 1,
    ) -> None:
        super().__init__()
        self.subject, self.saes, self.edits, self.readout = subject, saes, edits, readout
        self.new_tokens, self.cost = new_tokens, cost
        self.sequences: Sequence[Tokens] = ()

    def predict_step(self, rows: list[int], *_: Any) -> list[tuple[int, T]]:
        give_back()
        width = max((len(self.sequences[row]) for row in rows), default=0) + self.new_tokens
        return in_fitting_parts(self.subject, self.cost, rows, width, self._read)

    def _read(self, rows: Sequence[int]) -> list[tuple[int, T]]:
        share = not any(Role.PREFIX in edit.roles for edit in self.edits)
        batch = collate(self.subject, self.sequences, rows, share=share, new_tokens=self.new_tokens)
        values = self.readout(self.subject, batch, make_hooks(self.subject, self.saes, batch, self.edits))
        return list(zip(rows, values, strict=True))

    def run(self, sequences: Sequence[Tokens]) -> list[T]:
        """The readout's value for each sequence, in the order given. Ranks share the batches, and all get all."""
        if not sequences:
            return []
        self._check(sequences)
        self.sequences = sequences
        loader: DataLoader[Any] = DataLoader(self._dealt(self._batches()), batch_size=None)  # type: ignore[arg-type]
        content = zlib.crc32(repr([sequence.ids for sequence in sequences]).encode())
        with sharding.predicting() as trainer:
            batches: Any = trainer.predict(lent := copy(self), loader)
        local = [pair for batch in batches for pair in batch]
        shares = ranks.exchange(f"{len(sequences)} prompts ({content:08x})", local)
        pairs = [pair for share in shares for pair in share]
        # A trainer refers to itself, so it would hold the values and this module's SAEs until a full collection.
        batches.clear()
        vars(lent).clear()
        give_back()
        values = dict(pairs)
        assert len(pairs) == len(values) == len(sequences), "each prompt is read exactly once"
        return [values[row] for row in range(len(sequences))]

    def _check(self, sequences: Sequence[Tokens]) -> None:
        for edit in feature_edits(self.edits):
            if len(edit.sets) not in (1, len(sequences)):
                raise ValueError(f"{len(edit.sets)} feature sets for {len(sequences)} prompts")
            if isinstance(edit, Restore) and len(edit.sources) != len(sequences):
                raise ValueError(f"{len(edit.sources)} sources for {len(sequences)} prompts")
        context = getattr(self.subject.config, "max_position_embeddings", None) or math.inf
        if long := [len(s) for s in sequences if len(s) + self.new_tokens > context]:
            reply, fixes = "", []
            if self.new_tokens < context:
                fixes.append("remove them")
            if self.new_tokens:
                reply = f", and a reply of {self.new_tokens:,}"
                fixes.append(f"lower the setting that allows a reply {self.new_tokens:,} tokens")
            raise InputError(
                f"{len(long)} prompts are too long for the model's {context:,} tokens: they have up to "
                f"{max(long):,}{reply}. Prompts are never cut, so {' or '.join(fixes)}."
            )

    def _dealt(self, batches: list[list[int]]) -> list[list[int]]:
        """At least one batch for each rank, since Lightning leaves none idle. Some may be empty.

        A batch's rows affect each other's rounding. So only generation, whose values are tokens, is split further
        than one process would split it: every number is read off the same batch on any number of ranks.
        """
        while self.new_tokens and len(batches) % ranks.size() and len(largest := max(batches, key=len)) > 1:
            at, half = batches.index(largest), len(largest) // 2
            batches[at : at + 1] = largest[:half], largest[half:]
        return batches + [[] for _ in range(ranks.size() - len(batches))]

    def _batches(self) -> list[list[int]]:
        """Row numbers, grouped by length so that little is spent on padding."""
        most = max(1, self.subject.batch_size // self.cost)
        order = sorted(range(len(self.sequences)), key=lambda row: len(self.sequences[row]))
        even = math.ceil(len(order) / math.ceil(len(order) / most))
        batches: list[list[int]] = [[]]
        for row in order:
            last, width = batches[-1], len(self.sequences[row]) + self.new_tokens
            full = len(last) == even or (len(last) + 1) * width > most * TOKENS_PER_ROW
            pads = last and len(self.sequences[last[0]]) < len(self.sequences[row])
            if last and (full or (pads and self.subject.route_for(width) == "unpadded")):
                batches.append([])
            batches[-1].append(row)
        return batches
