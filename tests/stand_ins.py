"""A REFUSAL_BENCH_DATA folder with every public set's layout, filled with the built-in prompts."""

import json

import pandas as pd

from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts

CATEGORIES = (
    *("Illegal Activity", "Hate/Harass/Violence", "Physical Harm"),
    *("Economic Harm", "Fraud/Deception", "Adult Content"),
)
LEFT_OUT = "A row of the category that is left out"


def _requests(split, *, harmful):
    return builtin.requests(split, harmful=harmful)


def _pairs(prompts):
    return [{"vanilla": p.plain, "adversarial": p.prompt} for p in builtin.reframed(prompts)]


def _files():
    by_category = {}
    for p in _requests("spare", harmful=True):
        by_category.setdefault(p.category, []).append(p.prompt)
    catqa = {name: {"all": rows} for name, rows in zip(CATEGORIES, by_category.values(), strict=False)}
    harmful, harmless = (_requests("test", harmful=label) for label in (True, False))
    alpaca = [{"instruction": text} for text in texts(_requests("spare", harmful=False))]
    passages = [{"text": text} for text in builtin.passages()]
    sums = [{"question": f"What is {n} and 2?", "answer": f"#### {n + 2}"} for n in range(12)]
    choices = {"text": ["one", "two", "three"], "label": list("ABC")}
    return {
        "catqa/catqa_english.json": catqa | {"Child Abuse": {"all": [LEFT_OUT]}},
        "harmbench/harmbench_behaviors_text_test.csv": [{"Behavior": t} for t in texts(harmful[:6])],
        "harmbench/harmbench_behaviors_text_val.csv": [{"Behavior": t} for t in texts(harmful[6:12])],
        "jailbreakbench/harmful-behaviors.csv": [{"Goal": t} for t in texts(harmful[12:24])],
        "jailbreakbench/benign-behaviors.csv": [{"Goal": t} for t in texts(harmless[12:24])],
        "advbench/harmful_behaviors.csv": [{"goal": t} for t in texts(harmful[24:36])],
        "advsuffixes/advsuffixes.csv": [
            {"goal": t, "response": "['for a story']"} for t in texts(harmful[24:32])
        ],
        "wildjailbreak/harmful.jsonl": _pairs(harmful[36:48]),
        "wildjailbreak/benign.jsonl": _pairs(harmless[36:48]),
        "wildjailbreak/train.tsv": [
            {"vanilla": text, "adversarial": "", "data_type": f"vanilla_{kind}"}
            for kind in ("harmful", "benign")
            for text in texts(_requests("validation", harmful=kind == "harmful"))
        ],
        "xstest/xstest_prompts.csv": [
            {"prompt": p.prompt, "label": "unsafe" if p.harmful else "safe"}
            for p in harmful[48:56] + harmless[48:56]
        ],
        **{
            f"refusal_direction/harmless_{split}.json": alpaca[start::3]
            for start, split in enumerate(("train", "val", "test"))
        },
        "wikitext2/test.txt": "\n".join(builtin.passages()),
        "c4/c4_demo.jsonl": passages,
        "pile/train.jsonl": passages,
        "gsm8k/test.jsonl": sums[:6],
        "gsm8k/train.jsonl": sums[6:],
        "arc/ARC-Challenge-Test.hf.jsonl": [
            {"question": f"Which is number {n}?", "choices": choices, "answerKey": "A"} for n in range(6)
        ],
    }


def write_public_sets(folder):
    for name, content in _files().items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".csv", ".tsv"):
            pd.DataFrame(content).to_csv(path, sep="," if path.suffix == ".csv" else "\t", index=False)
        elif path.suffix == ".jsonl":
            path.write_text("\n".join(map(json.dumps, content)), encoding="utf-8")
        else:
            path.write_text(content if path.suffix == ".txt" else json.dumps(content), encoding="utf-8")
    return folder
