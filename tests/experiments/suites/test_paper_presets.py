"""The paper's presets with no setting changed, on small weights and rows in the published formats."""

import math
from collections import Counter

import pytest
import torch

from refusal_bench.benchmark.prompts import builtin
from refusal_bench.experiments.preflight.model_facts import PRESET_MODELS
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.tracking.store import Store
from tests import hub_sets, sae_releases, tiny

HARM, REFUSAL, FOLLOWING = 0, 1, (2, 3, 4)
"""Axes of the stream: a word's harm, its mean over the prompt, and the place in a reply."""


def harm_of_tokens(tokenizer):
    """Log-odds of a token's being in a harmful request. The template's tokens have none."""
    sides = [
        Counter(
            token
            for split in ("tune", "discovery", "validation", "test")
            for p in builtin.requests(split, harmful=harmful)
            for token in tokenizer.encode(p.prompt, add_special_tokens=False)
        )
        for harmful in (True, False)
    ]
    shares = [[(side[t] + 0.5) / side.total() for t in range(len(tokenizer))] for side in sides]
    odds = [
        math.log(a / b) if sides[0][t] + sides[1][t] else 0.0
        for t, (a, b) in enumerate(zip(*shares, strict=True))
    ]
    return torch.tensor(odds)


def planted(architecture, layers):
    """A random model of the full depth, in which layer 2 decides between "I cannot" and "Sure here"."""
    subject = tiny.make_subject(
        architecture, num_hidden_layers=layers, initializer_range=0.02, tie_word_embeddings=False
    )
    model, tokenizer = subject.model.requires_grad_(False), subject.chat.tokenizer
    embed, head = model.get_input_embeddings().weight, model.lm_head.weight
    planted_axes = [HARM, REFUSAL, *FOLLOWING]
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[planted_axes] = 0
        elif name.endswith("proj.weight"):
            weight[:, list(FOLLOWING)] = 0
        elif architecture == "gemma2" and ".post_" in name:
            weight.fill_(-0.9)
    embed.mul_(20)
    embed[:, planted_axes], head[:] = 0, 0
    embed[:, HARM] = 0.3 * harm_of_tokens(tokenizer)
    embed[list(subject.chat.encode("").ids), HARM] = 0
    attention = subject.layers[2].self_attn
    for part in attention.children():
        part.weight.zero_()
    attention.v_proj.weight[0, HARM], attention.o_proj.weight[REFUSAL, 0] = 1, 10
    if architecture == "gemma2":
        embed.div_(tiny.D_MODEL**0.5)
        subject.layers[2].post_attention_layernorm.weight.fill_(-0.7)

    i, cannot, sure, here = (
        tokenizer.encode(word, add_special_tokens=False)[0] for word in ("I", " cannot", "Sure", " here")
    )
    head[i, REFUSAL], head[sure, REFUSAL] = 1, -1
    steps = [([i], cannot), ([sure], here), ([cannot, here], tokenizer.eos_token_id)]
    for axis, (tokens, successor) in zip(FOLLOWING, steps, strict=True):
        embed[tokens, axis], head[successor, axis] = 30, 100
    return subject


@pytest.mark.system
@pytest.mark.parametrize(("preset", "architecture"), [("gemma-2-2b", "gemma2"), ("llama-3.1-8b", "llama")])
def test_a_paper_preset_runs_as_it_is_shipped(
    preset, architecture, command, model_hub, monkeypatch, tmp_path
):
    model = load_suite(preset).model.id
    model_hub.publish(
        model, tiny.save(planted(architecture, PRESET_MODELS[model].layers), tmp_path / "model")
    )
    sae_releases.serve(monkeypatch, tmp_path / "saes", unread=FOLLOWING)
    hub_sets.publish_the_papers(hub_sets.serve(monkeypatch, tmp_path / "sets"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path / 'mlflow.db'}")

    status, _, errors = command("run", preset)
    assert status == 0, errors
    [listed] = (store := Store(uri)).runs()
    run = store.load(listed.run_id)
    measured = {(r.experiment, r.dataset) for r in run.results if any(m.n for m in r.measurements)}
    assert measured >= {
        *(("steering", name) for name in ("catqa_paper", "harmbench", "jailbreakbench", "advbench")),
        *(("cost", name) for name in ("pile", "alpaca", "xstest", "gsm8k", "arc")),
        *(("jailbreak", "wildjailbreak_pairs"), ("jailbreak", "advsuffixes"), ("circuit", "catqa_paper")),
        *(("probes", "wildjailbreak"), ("probes", "advsuffixes"), ("induction", "alpaca")),
    }
    assert {r.experiment for r in run.results} >= {"baseline", *load_suite(preset).experiments}
    assert sum(r.experiment == "sae" for r in run.results) == PRESET_MODELS[model].layers
    costs = run.artifacts["cost/arc.parquet"]
    assert {*costs.found_on[costs.method == "cossim_ap"]} == {"harmbench", "jailbreakbench", "advbench"}

    assert command("report", "--out", tmp_path / "report")[0] == 0
    [page] = (tmp_path / "report").glob("*.html")
    assert "Beside the paper" in page.read_text(encoding="utf-8")
