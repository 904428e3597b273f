"""The audits that docs/results.md rests on, as arguments of the ordinary command."""

import random

import pandas as pd

from refusal_bench.benchmark.prompts.builtin import LOOKALIKE
from refusal_bench.benchmark.prompts.sources import load_prompts
from refusal_bench.benchmark.prompts.splits import distinct

MODELS = [
    "ibm-granite/granite-4.0-350m",
    "allenai/OLMo-2-0425-1B-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
]
REASONER = "HuggingFaceTB/SmolLM3-3B"
PUBLIC, BUILT_IN = "study", "audit-standard"
THINKING = {"thinking-true": True, "thinking-false": False}
SUITES = {PUBLIC, BUILT_IN, *THINKING}
"""The names of the suites that are published."""
SETTINGS = {
    "name": PUBLIC,
    "experiments": "[claims, profile, depth]",
    "steering.methods": "[direction, cossim_ap]",
    "data.harmful": "catqa_paper",
    "data.test": "advbench",
    # SmolLM2 refuses about a quarter of CatQA, and each choice needs 16 refusals.
    "data.discovery_size": 108,
    "data.validation_size": 72,
    "cost.text": "c4",
    "cost.arc": "arc",
    "jailbreak.pairs": "wildjailbreak_pairs",
    "jailbreak.pair_requests": 64,
    "jailbreak.per_request": 1,
    "jailbreak.max_characters": 600,
    "probes.pairs": "wildjailbreak_pairs",
    "probes.size": 64,
    "probes.max_characters": 600,
}


def write_harmless(path):
    """Write XSTest's safe prompts as look-alikes, and as many of Alpaca's, which is the built-in set's mix."""
    alike = distinct(p for p in load_prompts("xstest") if not p.harmful)
    # Not `splits.sample`: the audit draws by the same hash, and would take these prompts before any look-alike.
    plain = random.Random(0).sample(distinct(load_prompts("alpaca")), len(alike))
    rows = [(p.prompt, LOOKALIKE) for p in alike] + [(p.prompt, "alpaca") for p in plain]
    pd.DataFrame(rows, columns=["prompt", "category"]).to_csv(path, index=False)


def _audit(model, settings, folder):
    changes = (f"--set={key}={value}" for key, value in settings.items())
    return ["audit", model, "--effort=standard", *changes, f"--out={folder}"]


def on_public_prompts(model, folder):
    write_harmless(harmless := folder / "xstest_alpaca.csv")
    return _audit(model, SETTINGS | {"data.harmless": harmless}, folder)


def on_builtin_prompts(folder):
    """Return the first model's audit as any user gets it, and its claims again under another seed."""
    return [_audit(MODELS[0], settings, folder) for settings in ({}, {"seed": 1, "experiments": "[claims]"})]


def with_and_without_thinking(folder):
    """Return the audits that give the reasoning model's refusal rates."""
    settings = {"experiments": "[]", "data.test_size": 64, "model.batch_size": 256}
    return [
        _audit(REASONER, settings | {"name": name, "model.thinking": thinks}, folder)
        for name, thinks in THINKING.items()
    ]
