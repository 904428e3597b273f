"""A small multilingual sentence encoder, which runs on the CPU beside any subject model."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.checkpoint import ENCODER, ENCODER_COMMIT, FILES, fetch
from refusal_bench.benchmark.models.loading import loading

_TOKENS, _BATCH_TOKENS = 128, 1024


@cache
def _loaded() -> tuple[Any, Any]:
    try:
        with loading(folder := fetch(ENCODER, ENCODER_COMMIT, FILES)):
            model = AutoModel.from_pretrained(folder, dtype="float32").eval()
            return AutoTokenizer.from_pretrained(folder), model
    except InputError as error:
        raise InputError(
            f"The learned judge and the search for paraphrases need a sentence encoder. {error} To work offline, "
            "set judge.refusal.kind=rules and, for a new run, data.max_similarity=1. The judge command takes "
            "--judge rules."
        ) from error


def pieces(text: str) -> int:
    """How many tokens the encoder makes of it."""
    return len(_loaded()[0].tokenize(text.encode(errors="replace").decode()))


@torch.inference_mode()
def mean_states(texts: Sequence[str], layers: int | None = None, tokens: int = _TOKENS) -> np.ndarray:
    """`[texts, width]`: the mean over each text's first `tokens` of the states after `layers` layers, or all."""
    tokenizer, model = _loaded()
    states = np.zeros((len(texts), model.config.hidden_size), dtype=np.float32)
    if not texts:
        return states
    # A lone surrogate, which JSON can hold, would stop the tokenizer.
    valid = [text.encode(errors="replace").decode() for text in texts]
    ids = tokenizer(valid, truncation=True, max_length=tokens).input_ids
    for rows in _batches([len(row) for row in ids]):
        hidden = model.embeddings(input_ids=torch.tensor([ids[row] for row in rows]))
        for layer in model.encoder.layer[:layers]:
            hidden = layer(hidden)
        states[rows] = hidden.mean(dim=1).numpy()
    return states


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """Rows of one length, so that there is no padding to compute or to mask."""
    for length, group in groupby(sorted(range(len(lengths)), key=lengths.__getitem__), lengths.__getitem__):
        rows, size = list(group), max(1, _BATCH_TOKENS // length)
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


def embed(texts: Sequence[str]) -> np.ndarray:
    """Unit vectors, `[texts, width]`: the mean of each text's last hidden states."""
    states = mean_states(texts)
    return states / np.linalg.norm(states, axis=1, keepdims=True)
