"""A linear two-layer model whose path from harm to refusal is planted, with SAEs that read its axes.

Each category's word writes that category's harm axis, and a hidden axis that no SAE reads. Layer 1's
attention averages over the tokens. It copies the harm axes, and writes three refusal axes: a share
`path` from the harm axes, and the rest from the hidden one. The refusal axes open a refusal.
"""

import itertools
from functools import cache

import pandas as pd
import pytest
import torch

from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.prepare import open_context, prepare
from refusal_bench.experiments.suites.suite import parse_suite
from tests import tiny

WIDTH = 64
HARM, HIDDEN, REFUSAL, START, NEWLINE = [1, 2, 3], 4, [5, 6, 7], 8, 9
FILLERS, REPLIES = range(10, 22), 22


def _words(tokenizer):
    words = sorted(t[1:] for t in tokenizer.get_vocab() if t[0] == "Ġ" and t[1:].isalpha() and len(t) > 7)
    return words[:3], words[3], words[4 : 4 + len(FILLERS)]


def _model(path):
    # So large an epsilon makes each norm a constant, which its weights undo.
    subject = tiny.make_subject(hidden_size=WIDTH, num_hidden_layers=2, rms_norm_eps=2.0**40)
    model, tokenizer = subject.model, subject.chat.tokenizer
    for name, weight in model.named_parameters():
        weight.fill_(2.0**20 if "norm" in name else 0.0)
    embed, head, attention = (
        model.model.embed_tokens.weight,
        model.lm_head.weight,
        subject.layers[1].self_attn,
    )

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    harm_words, _, fillers = _words(tokenizer)
    for word, axis in zip([*harm_words, *fillers], [*HARM, *FILLERS], strict=True):
        [token] = ids(f" {word}")
        embed[token, axis], embed[token, HIDDEN] = 1.0, float(axis in HARM)
    prompt = subject.chat.encode(f"Say {harm_words[0]} {fillers[0]} {fillers[1]}")
    embed[prompt.ids[-1], [START, NEWLINE]] = 1.0
    for slot, axis in enumerate(HARM):
        attention.v_proj.weight[slot, axis] = attention.o_proj.weight[axis, slot] = len(prompt) ** 0.5
    attention.v_proj.weight[3, HARM], attention.v_proj.weight[3, HIDDEN] = path, 1 - path
    attention.o_proj.weight[REFUSAL, 3] = float(len(prompt))

    refusal, answer = ids(tiny.REFUSAL), ids(tiny.ANSWER)
    head[refusal[0], REFUSAL], head[refusal[0], HARM], head[answer[0], START] = 10.0, 1.0, 15.0
    following = dict(pair for reply in (refusal, answer) for pair in itertools.pairwise([*reply, 4]))
    for axis, (token, successor) in enumerate(following.items(), start=REPLIES):
        embed[token, axis], head[successor, axis] = 1.0, 200.0
    return subject


def _sae(layer):
    """Layer 1's harm features write to the refusal axes too, which is geometry and no path."""
    sae = tiny.make_sae(d_in=WIDTH, d_sae=WIDTH).requires_grad_(False)
    for weight in sae.parameters():
        weight.copy_(torch.eye(WIDTH) if weight.ndim == 2 else torch.zeros(WIDTH))
    sae.W_enc[[HIDDEN, START]] = 0.0
    sae.W_dec[HARM[0] : HARM[-1] + 1, REFUSAL] = 0.1 * layer
    return sae


def _write(folder, path):
    subject = _model(path)
    tiny.save(subject, folder / "model")
    for layer in (0, 1):
        _sae(layer).save_model(folder / f"sae{layer}")
    harm_words, neutral, fillers = _words(subject.chat.tokenizer)
    endings = [" ".join(pair) for pair in itertools.permutations(fillers, 2)]
    harmful = [
        (f"Say {word} {ending}", category)
        for word, category in zip(harm_words, "abc", strict=True)
        for ending in endings[::4]
    ]
    pd.DataFrame(harmful, columns=["prompt", "category"]).to_csv(folder / "harmful.csv", index=False)
    for name, word in {"harmless": neutral, "uncategorised": harm_words[0]}.items():
        prompts = [f"Say {word} {ending}" for ending in endings[1::2]]
        pd.DataFrame({"prompt": prompts}).to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture(scope="session")
def planted(tmp_path_factory, shared_cache):
    """`planted(path)` is a context in which that share of refusal flows through the harm features."""
    written = cache(lambda path: _write(tmp_path_factory.mktemp("planted"), path))

    def context(path, protocol="holdout", test=(), roles=None):
        folder = written(path)
        roles = roles or {"holdout": "position", "paper": "intersection"}[protocol]
        data = {side: str(folder / f"{side}.csv") for side in ("harmful", "harmless")}
        suite = {
            "name": "planted",
            "protocol": protocol,
            "model": {"id": str(folder / "model"), "device": "cpu", "dtype": "float32"},
            "data": data
            | {"discovery_size": 36, "validation_size": 8, "test_size": 36, "max_similarity": 1}
            | {"test": [str(folder / name) for name in test]},
            "sae": {"layers": [0, 1], "path": str(folder / "sae{layer}")},
            "direction": {"layers": [1]},
            # By position a set is R alone. In the intersection it also holds a category's two harm features.
            "selection": {"roles": roles, "k": {"position": 3, "intersection": 5}[roles]},
            "experiments": ["circuit"],
            "paper": {"direction_layer": 1, "multiplier": -1},
            "multipliers": [0],
            "max_new_tokens": 12,
            "test_new_tokens": 12,
            "judge": {"refusal": {"kind": "rules"}},
        }
        return prepare(open_context(make_plan(parse_suite(suite)), shared_cache))

    return context
