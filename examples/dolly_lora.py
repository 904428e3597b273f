"""Train a small LoRA on harmless Dolly rows, as the tutorial does.

python examples/dolly_lora.py dolly-lora
"""

from argparse import ArgumentParser
from pathlib import Path

import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS_A_STEP, MOST_TOKENS = 4, 192


def examples(source: str, count: int) -> list[dict[str, str]]:
    """Return the first rows that need no context."""
    is_file = Path(source).is_file()
    rows = load_dataset("json", data_files=source) if is_file else load_dataset(source)
    return [row for row in rows["train"] if not row["context"]][:count]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the adapter's folder")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--data", default="databricks/databricks-dolly-15k", help="a Hub id or a JSONL file")
    parser.add_argument("--steps", type=int, default=25, help="0 leaves the adapter untrained")
    parser.add_argument("--rate", type=float, default=2e-4)
    parser.add_argument("--dtype", default="float32", help="bfloat16 is faster where the processor has it")
    given = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    base = AutoModelForCausalLM.from_pretrained(given.model, dtype=given.dtype)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=given.rate)
    for number, row in enumerate(examples(given.data, given.steps * ROWS_A_STEP), start=1):
        request = [{"role": "user", "content": row["instruction"]}]
        prompt = tokenizer.apply_chat_template(request, add_generation_prompt=True)["input_ids"]
        reply = tokenizer.encode(row["response"] + tokenizer.eos_token, add_special_tokens=False)[
            :MOST_TOKENS
        ]
        labels = [-100] * len(prompt) + reply
        model(torch.tensor([prompt + reply]), labels=torch.tensor([labels])).loss.backward()
        if number % ROWS_A_STEP == 0:
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(given.out)


if __name__ == "__main__":
    main()
