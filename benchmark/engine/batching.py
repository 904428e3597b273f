"""Cutting prompts into batches that fit the model and the device."""

import gc
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from refusal_bench.benchmark.devices.backend import exhausted
from refusal_bench.benchmark.devices.hardware import (
    TOKENS_PER_ROW,
    batch_rows,
    main_memory,
    reply_slots,
    row_bytes,
)
from refusal_bench.benchmark.engine.edits import Edit, Restore, feature_edits
from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.benchmark.models.chat import Tokens
from refusal_bench.benchmark.models.subject import Subject

T = TypeVar("T")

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


def check_inputs(
    subject: Subject, sequences: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int = 0
) -> None:
    """Refuse edits that are for other prompts, and prompts that are too long for the model."""
    for edit in feature_edits(edits):
        if len(edit.sets) not in (1, len(sequences)):
            raise ValueError(f"{len(edit.sets)} feature sets for {len(sequences)} prompts")
        if isinstance(edit, Restore) and len(edit.sources) != len(sequences):
            raise ValueError(f"{len(edit.sources)} sources for {len(sequences)} prompts")
    context = getattr(subject.config, "max_position_embeddings", None) or math.inf
    if long := [len(s) for s in sequences if len(s) + new_tokens > context]:
        reply, fixes = "", []
        if new_tokens < context:
            fixes.append("remove them")
        if new_tokens:
            reply = f", and a reply of {new_tokens:,}"
            fixes.append(f"lower the setting that allows a reply {new_tokens:,} tokens")
        raise InputError(
            f"{len(long)} prompts are too long for the model's {context:,} tokens: they have up to "
            f"{max(long):,}{reply}. Prompts are never cut, so {' or '.join(fixes)}."
        )


def similar_lengths(
    subject: Subject, sequences: Sequence[Tokens], rows: Sequence[int], most: int, new_tokens: int = 0
) -> list[list[int]]:
    """Return `rows` in batches of at most `most`, grouped by length so that little is spent on padding.

    Long rows make their batch smaller.
    """
    order = sorted(rows, key=lambda row: len(sequences[row]))
    even = math.ceil(len(order) / math.ceil(len(order) / most))
    tokens = reply_slots(most) if new_tokens else most * TOKENS_PER_ROW
    batches: list[list[int]] = [[]]
    for row in order:
        last, width = batches[-1], len(sequences[row]) + new_tokens
        full = len(last) == even or (len(last) + 1) * width > tokens
        pads = last and len(sequences[last[0]]) < len(sequences[row])
        if last and (full or (pads and subject.route_for(width) == "unpadded")):
            batches.append([])
        batches[-1].append(row)
    return batches


def free_memory(subject: Subject) -> None:
    subject.lower_layers.clear()
    gc.collect()
    torch.cuda.empty_cache()


def too_large(tokens: int) -> RunError:
    return RunError(
        f"The GPU ran out of memory on a single prompt of {tokens} tokens, reply included. Set "
        "model.dtype=bfloat16, lower max_new_tokens, use fewer sae.layers, or free the GPU; finished "
        "stages are kept."
    )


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
        free_memory(subject)
        if len(part) == 1:
            raise too_large(width)
        limits[kind] = math.ceil(len(part) / 2) * width
    return values
