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

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", help="audit only these, on the public prompts")
parser.add_argument("--out", type=Path, default=Path("study"), help="the folder of the store and the report")
parser.add_argument("--publish", action="store_true", help="audit nothing, and publish what the store has")
parser.add_argument("--changes", action="store_true", help="audit nothing, and compare changed copies")
parser.add_argument("--dolly", help="a JSONL copy of the fine-tune's data, in place of the Hub's")
given = parser.parse_args()
(folder := given.out.absolute()).mkdir(parents=True, exist_ok=True)
os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder / 'mlflow.db'}"
if not (given.publish or given.changes):
    commands = [audits.on_public_prompts(model, folder) for model in given.models or audits.MODELS]
    for arguments in commands + ([] if given.models else audits.on_builtin_prompts(folder)):
        if status := subprocess.call([sys.executable, "-m", "refusal_bench", *arguments]):
            sys.exit(status)
if given.changes or not (given.publish or given.models):
    for model in given.models or audits.MODELS[:2]:
        compare_changes(model, folder, tables.DOCS, given.dolly)
if not given.changes:
    publish(Store().runs(), tables.DOCS)
for page in tables.PAGES:
    page.write_text(tables.filled(page), encoding="utf-8")
