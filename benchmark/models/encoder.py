"""A small multilingual sentence encoder, which runs on the CPU beside any subject model."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from refusal_bench.benchmark.devices.backend import give_back
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.checkpoint import FILES
from refusal_bench.benchmark.models.hub import ENCODER, ENCODER_COMMIT, fetch
from refusal_bench.benchmark.models.loading import loading
from refusal_bench.benchmark.models.shortcuts import PackedWeights

_TOKENS, _PACK_TOKENS = 128, 192


@cache
def _loaded() -> tuple[Any, Any, PackedWeights]:
    try:
        with loading(folder := fetch(ENCODER, ENCODER_COMMIT, FILES)):
            model = AutoModel.from_pretrained(folder, dtype="float32", attn_implementation="sdpa").eval()
            return AutoTokenizer.from_pretrained(folder), model, PackedWeights()
    except InputError as error:
        raise InputError(
            f"The search for paraphrases needs a sentence encoder. {error} To work offline, set "
            "data.max_similarity=1 and judge.refusal.kind=rules."
        ) from error


def release() -> None:
    """Free the weights. They load again if they are needed."""
    _loaded.cache_clear()
    give_back()


@torch.inference_mode()
def embed(texts: Sequence[str]) -> np.ndarray:
    """Return unit vectors, `[texts, width]`: the mean of each text's last hidden states."""
    tokenizer, model, packed = _loaded()
    states = np.zeros((len(texts), model.config.hidden_size), dtype=np.float32)
    if not texts:
        return states
    # A lone surrogate, which JSON can hold, would stop the tokenizer.
    valid = [text.encode(errors="replace").decode() for text in texts]
    ids = tokenizer(valid, truncation=True, max_length=_TOKENS).input_ids
    with packed.used(model):
        for rows in _packs([len(row) for row in ids]):
            lengths = torch.tensor([len(ids[row]) for row in rows])
            text_of = torch.arange(len(rows)).repeat_interleave(lengths)
            hidden = model.embeddings(
                input_ids=torch.tensor([[token for row in rows for token in ids[row]]]),
                position_ids=torch.cat([torch.arange(length) for length in lengths.tolist()])[None],
                token_type_ids=torch.zeros_like(text_of)[None],
            )
            for layer in model.encoder.layer:
                hidden = layer(hidden, (text_of[:, None] == text_of)[None, None])
            states[rows] = [part.mean(dim=0).numpy() for part in hidden[0].split(lengths.tolist())]
    return states / np.linalg.norm(states, axis=1, keepdims=True)


def _packs(lengths: list[int]) -> Iterator[list[int]]:
    """Rows to be read end to end as one sequence, in which a mask keeps them apart. So there is no padding."""
    pack: list[int] = []
    room = _PACK_TOKENS
    for row, length in enumerate(lengths):
        if pack and length > room:
            yield pack
            pack, room = [], _PACK_TOKENS
        pack.append(row)
        room -= length
    yield pack
