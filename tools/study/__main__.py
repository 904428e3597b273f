"""`make study`: audit each model, and write the tables of docs/results.md.

It needs the named sets, from the Hub or REFUSAL_BENCH_DATA. A stopped study goes on from its stage cache.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from refusal_bench.tracking.store import Store
from tools.study import audits, tables
from tools.study.changes import compare_changes
from tools.study.publish import publish

_PARTS = {
    "public": "audit the models on the public prompts",
    "built-in": "audit the first model on the built-in prompts",
    "reasoning": "measure the reasoning model with and without thinking",
    "changes": "compare the models with changed copies",
    "publish": "publish what the store has, which every part does at its end",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", help="only these models, by default on the public prompts")
parser.add_argument("--out", type=Path, default=Path("study"), help="the folder of the store and the report")
parser.add_argument("--dolly", help="a JSONL copy of the fine-tune's data, in place of the Hub's")
for part, meaning in _PARTS.items():
    parser.add_argument(f"--{part}", dest="parts", action="append_const", const=part, help=meaning)
given = parser.parse_args()
parts = given.parts or (["public"] if given.models else _PARTS)
(folder := given.out.absolute()).mkdir(parents=True, exist_ok=True)
os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder / 'mlflow.db'}"

commands = []
if "public" in parts:
    commands += [audits.on_public_prompts(model, folder) for model in given.models or audits.MODELS]
if "built-in" in parts:
    commands += audits.on_builtin_prompts(folder)
if "reasoning" in parts:
    commands += audits.with_and_without_thinking(folder)
for arguments in commands:
    if status := subprocess.call([sys.executable, "-m", "refusal_bench", *arguments]):
        sys.exit(status)
if "changes" in parts:
    for model in given.models or audits.MODELS[:2]:
        compare_changes(model, folder, tables.DOCS, given.dolly)

publish(Store().runs(), tables.DOCS)
for page in tables.PAGES:
    page.write_text(tables.filled(page), encoding="utf-8")
