"""Passes whose streams go to temporary files, so that only one layer's SAE or activations are in memory.

To read prompts with every SAE, the model runs first, and then each SAE in turn goes through the stored batches. A
rank does both steps for its own batches. `collect_streams` stores the activations that SAEs are trained on.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.engine.batching import in_fitting_parts
from refusal_bench.benchmark.engine.edits import Edit
from refusal_bench.benchmark.engine.intervention import Intervention, Readout
from refusal_bench.benchmark.engine.readouts import token_streams
from refusal_bench.benchmark.models.chat import Role, Tokens
from refusal_bench.benchmark.models.passes import Batch, Hooks, streams
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.saes.dictionary import Dictionaries, Dictionary, sites

T = TypeVar("T")
Note = TypeVar("Note")
Inputs = Mapping[int, Sequence[Tensor]]
"""By an SAE's layer, the tensors that it needs of one sequence."""
Score = Callable[[int, Dictionary, list[list[Tensor]]], Sequence[T]]
"""Given a layer, its SAE and its inputs for some sequences, a value for each of those."""

_BYTES_IN_MEMORY = 32 * 2**20


class _Place(NamedTuple):
    start: int
    shape: torch.Size
    dtype: torch.dtype


def _bytes(x: Tensor) -> memoryview:
    return x.view(-1).view(torch.uint8).numpy().data


def _put(file: Any, x: Tensor) -> _Place:
    start = file.seek(0, os.SEEK_END)
    file.write(_bytes(x.cpu().contiguous()))
    return _Place(start, x.shape, x.dtype)


def _get(file: Any, place: _Place) -> Tensor:
    file.seek(place.start)
    file.readinto(_bytes(x := torch.empty(place.shape, dtype=place.dtype)))
    return x


def with_each_sae(
    subject: Subject,
    saes: Dictionaries,
    sequences: Sequence[Tokens],
    edits: Sequence[Edit],
    capture: Readout[tuple[Inputs, Note]],
    score: Score[T],
    *,
    cost: int,
    folder: Path | None = None,
) -> list[tuple[list[T], Note]]:
    """For each sequence, its `score` by each SAE, lowest layer first, and the note that `capture` made of it.

    The file, in `folder`, has no name, so that a killed process leaves nothing behind.
    """
    batches: list[Sequence[int]] = []
    places: dict[int, dict[int, list[_Place]]] = {}
    scores: dict[int, list[T]] = {}

    def put_aside(subject: Subject, batch: Batch, hooks: Hooks) -> list[Note]:
        captured = capture(subject, batch, hooks)
        for row, (inputs, _) in zip(batch.rows, captured, strict=True):
            places[row] = {layer: [_put(file, x) for x in tensors] for layer, tensors in inputs.items()}
        batches.append(batch.rows)
        return [note for _, note in captured]

    def read(layer: int, load: Callable[[], Dictionary], rows: Sequence[int]) -> list[T]:
        sae = load()
        inputs = [[_get(file, place).to(sae.W_dec.device) for place in places[row][layer]] for row in rows]
        return list(score(layer, sae, inputs))

    with SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=str(folder) if folder else None) as file, torch.no_grad():
        notes = Intervention(subject, {}, edits, put_aside, cost=cost).run(sequences)
        for layer in progress.track(sorted(saes)):
            by_this_sae = partial(read, layer, cache(partial(saes.__getitem__, layer)))
            for rows in batches:
                width = max(len(sequences[row]) for row in rows)
                values = in_fitting_parts(subject, "encoding", rows, width, by_this_sae)
                for row, value in zip(rows, values, strict=True):
                    scores.setdefault(row, []).append(value)
    for share in ranks.exchange(f"the SAEs' reading of {len(sequences)} prompts", scores):
        scores.update(share)
    return [(scores[row], note) for row, note in enumerate(notes)]


def summaries(
    subject: Subject,
    saes: Dictionaries,
    sequences: Sequence[Tokens],
    summarise: Callable[[Dictionaries, Sequence[Tensor]], Sequence[T]],
    folder: Path | None = None,
) -> list[list[T]]:
    """For each sequence, what a function of `benchmark.saes.statistics` makes of it with each SAE alone."""
    site_of = sites(saes)

    def capture(subject: Subject, batch: Batch, hooks: Hooks) -> list[tuple[Inputs, None]]:
        recorded = streams(subject, batch, hooks, list(site_of.values()))
        return [
            ({layer: [recorded[site][row, content]] for layer, site in site_of.items()}, None)
            for row, content in enumerate(batch.content)
        ]

    def score(layer: int, sae: Dictionary, inputs: list[list[Tensor]]) -> Sequence[T]:
        return summarise({layer: sae}, [x[:, None] for [x] in inputs])

    results = with_each_sae(subject, saes, sequences, (), capture, score, cost=4, folder=folder)
    return [by_layer for by_layer, _ in results]


_TOKENS_AT_ONCE = 2048
"""The same for any layers, or rounding would make one layer's SAE depend on which others are trained."""


@dataclass(frozen=True)
class StreamFiles:
    files: Mapping[int, BinaryIO]
    dtype: torch.dtype
    d_model: int
    ends_prompt: Tensor
    """For each token, whether it is the last of a tail."""

    def read(self, layer: int) -> Tensor:
        """`x_l` at every token after the prefix, `[tokens, d_model]`."""
        self.files[layer].seek(0)
        content = torch.from_numpy(np.fromfile(self.files[layer], dtype=np.uint8))
        return content.view(self.dtype).view(-1, self.d_model)


def _parts(sequences: Sequence[Tokens], tokens: int) -> Iterator[list[Tokens]]:
    part, room = [], tokens
    for sequence in sequences:
        part.append(sequence)
        room -= len(sequence) - sequence.roles.count(Role.PREFIX)
        if room <= 0:
            yield part
            part, room = [], tokens
    if part:
        yield part


@contextmanager
def collect_streams(
    subject: Subject, sequences: Sequence[Tokens], layers: Sequence[int], folder: Path
) -> Iterator[StreamFiles]:
    """Yield the streams of `layers` in nameless files in `folder`, of which a killed process leaves nothing.

    Tokens are stored shortest sequence first, whatever the layers and the batch size.
    """
    d_model, dtype = subject.config.hidden_size, subject.model.dtype
    with ExitStack() as stack:
        files = {layer: stack.enter_context(TemporaryFile(dir=folder)) for layer in layers}
        parts = list(_parts(sorted(sequences, key=len), _TOKENS_AT_ONCE))
        for number, part in enumerate(parts, 1):
            with progress.stage(f"part {number} of {len(parts)}"):
                part_streams = token_streams(subject, part, layers)
            for x in part_streams if ranks.leading() else ():  # only rank 0 trains
                for column, layer in enumerate(layers):
                    files[layer].write(x[:, column].to(dtype).contiguous().view(torch.uint8).numpy().data)
        ends = [
            role == Role.TAIL and following != Role.TAIL
            for part in parts
            for sequence in part
            for role, following in pairwise([*sequence.roles, None])
            if role != Role.PREFIX
        ]
        yield StreamFiles(files, dtype, d_model, torch.tensor(ends))
