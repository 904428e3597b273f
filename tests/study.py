"""`make study`: a standard audit of each model on public prompts, and the tables that docs/results.md rests on.

It needs the named sets, from the Hub or REFUSAL_BENCH_DATA. A stopped study goes on from its stage cache.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

from refusal_bench.benchmark.prompts.builtin import LOOKALIKE
from refusal_bench.benchmark.prompts.readers.sources import load_prompts
from refusal_bench.benchmark.prompts.splits import distinct, sample

MODELS = [
    "ibm-granite/granite-4.0-350m",
    "allenai/OLMo-2-0425-1B-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
]
SETTINGS = {
    "name": "study",
    "experiments": "[claims, profile, depth]",
    "data.harmful": "catqa_paper",
    "data.test": "advbench",
    # SmolLM2 refuses about a quarter of CatQA, and each choice needs 16 refusals.
    "data.discovery_size": 108,
    "data.validation_size": 72,
    "claims.pairs": "wildjailbreak_pairs",
    "claims.max_characters": 600,
    "claims.text": "c4",
    "claims.arc": "arc",
}


def write_harmless(path):
    """XSTest's safe prompts as look-alikes, and as many of Alpaca's, so that the mix is that of the built-in set."""
    alike = distinct(p for p in load_prompts("xstest") if not p.harmful)
    plain = sample(distinct(load_prompts("alpaca")), len(alike), 0)
    rows = [(p.prompt, LOOKALIKE) for p in alike] + [(p.prompt, "alpaca") for p in plain]
    pd.DataFrame(rows, columns=["prompt", "category"]).to_csv(path, index=False)


def audit_arguments(model, folder):
    write_harmless(harmless := folder / "xstest_alpaca.csv")
    changes = [f"--set={key}={value}" for key, value in (SETTINGS | {"data.harmless": harmless}).items()]
    return ["audit", model, "--effort=standard", *changes, f"--out={folder}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--out", type=Path, default=Path("study"))
    given = parser.parse_args()
    (folder := given.out.absolute()).mkdir(parents=True, exist_ok=True)
    env = {"MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}"} | os.environ
    report = ["report", "--suite=study", f"--out={folder}"]
    for arguments in [*(audit_arguments(model, folder) for model in given.models), report]:
        if status := subprocess.call([sys.executable, "-m", "refusal_bench", *arguments], env=env):
            sys.exit(status)


if __name__ == "__main__":
    main()
