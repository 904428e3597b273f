"""What `compare` finds after the things that users do to a model. Its findings go into docs/changes.csv."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd

_LORA = Path(__file__).parents[2] / "examples/dolly_lora.py"
_SAMPLED = ["--set=sampling.temperature=1", "--set=sampling.draws=1"]
_FIGURES = {("harmful", "refusal_rate"), ("harmless", "answer_rate")}


def _fine_tuned(model: str, folder: Path, dolly: str | None) -> Path:
    if not (folder / "adapter_model.safetensors").exists():
        data = [f"--data={dolly}"] if dolly else []
        subprocess.run(
            [sys.executable, _LORA, folder, f"--model={model}", "--dtype=bfloat16", *data], check=True
        )
    return folder


def _quantised(model: str, folder: Path) -> Path:
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    if not (folder / "tokenizer_config.json").exists():
        nf4 = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
        )
        AutoModelForCausalLM.from_pretrained(model, quantization_config=nf4).save_pretrained(folder)
        AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def findings(comparison: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a row for each published figure of what `compare --json` printed."""
    explanation = comparison.get("explanation") or {}
    cause = explanation["sentences"][0] if explanation.get("links") else None
    return [
        {
            "metric": figure["metric"],
            **figure["paired"],
            "verdict": figure["verdict"],
            "outcome": comparison["outcome"],
            "cause": cause,
        }
        for figure in comparison["figures"]
        if figure["experiment"] == "baseline" and (figure["variant"], figure["metric"]) in _FIGURES
    ]


def compare_changes(model: str, folder: Path, docs: Path, dolly: str | None) -> None:
    """Compare the model with each changed copy, and replace its published rows as each comparison ends."""
    name = model.rpartition("/")[2]
    adapter = _fine_tuned(model, folder / f"{name}-dolly", dolly)
    changes: dict[str, list[Any]] = {
        "Fine-tuned": [adapter],
        "Fine-tuned, both at temperature 1": [adapter, *_SAMPLED],
        "Quantised": [_quantised(model, folder / f"{name}-nf4")],
    }
    for change, arguments in changes.items():
        command = ["compare", model, *arguments, "--json", f"--out={folder / name / change}"]
        printed = subprocess.check_output([sys.executable, "-m", "refusal_bench", *command])
        new = pd.DataFrame({"model": model, "change": change, **row} for row in findings(json.loads(printed)))
        kept = pd.read_csv(docs / "changes.csv").query("model != @model or change != @change")
        pd.concat([kept, new]).to_csv(docs / "changes.csv", index=False, lineterminator="\n")
