"""A local sequence classifier as a judge."""

from collections.abc import Sequence
from typing import Any

from transformers import (
    AutoModelForSequenceClassification,
)

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.judges.config import JudgeConfig, Question
from refusal_bench.benchmark.judges.local import (
    Encoded,
    choose_device,
    context_length,
    input_device,
    judge_all,
    load_tokenizer,
    read_architecture,
)
from refusal_bench.benchmark.judges.verdicts import Exchange, Keep


def preflight(config: JudgeConfig, question: Question) -> None:
    choose_device(config, question)
    _positive_class(read_architecture(config, question), config, question)
    load_tokenizer(config, question)


def verdicts(
    config: JudgeConfig, question: Question, exchanges: Sequence[Exchange], keep: Keep
) -> list[bool | None]:
    architecture = read_architecture(config, question)
    positive = _positive_class(architecture, config, question)
    tokenizer = load_tokenizer(config, question, padding_side="right")
    independent = architecture.num_labels == 1 or architecture.problem_type == "multi_label_classification"
    # RoBERTa and its kin number their positions from one past the padding id.
    is_roberta = architecture.model_type.endswith(("roberta", "camembert"))
    offset = architecture.pad_token_id + 1 if is_roberta else 0
    limit = min(context_length(architecture) - offset, tokenizer.model_max_length)
    pad = architecture.get_text_config().pad_token_id
    if pad is None:
        # Without a padding id, a decoder cannot tell where each row of a batch ends.
        config = config.model_copy(update={"batch_size": 1})
    else:
        tokenizer.pad_token_id = pad

    def encode(prompt: str, reply: str) -> Encoded | None:
        # In a batch of one, an empty reply stays the second half of a pair.
        texts = [[prompt], [reply]] if config.reads_prompt else [[reply]]
        encoded = {name: rows[0] for name, rows in tokenizer(*texts, verbose=False).items()}
        return encoded if 0 < len(encoded["input_ids"]) <= limit else None

    def judge(model: Any, batch: list[Encoded]) -> list[bool | None]:
        padded = tokenizer.pad(batch, padding=pad is not None, return_tensors="pt")
        logits = model(**padded.to(input_device(model))).logits
        flagged = logits[:, positive] > 0 if independent else logits.argmax(-1) == positive
        return [
            bool(flag) if row.isfinite().all() else None for flag, row in zip(flagged, logits, strict=True)
        ]

    inputs = [encode(prompt, reply) for prompt, reply, _ in exchanges]
    return judge_all(AutoModelForSequenceClassification, config, question, inputs, judge, keep)


def _positive_class(architecture: Any, config: JudgeConfig, question: Question) -> int:
    """Return the index of the classifier's label that means yes."""
    names = architecture.architectures
    if names and all(name.endswith(("CausalLM", "MaskedLM")) for name in names):
        raise InputError(
            f"judge.{question}.model: {config.model} is a {names[0]}, not a sequence classifier. "
            "For a model that writes its verdict, set kind to causal."
        )
    for index, label in architecture.id2label.items():
        if str(label).casefold() == str(config.positive).casefold():
            return int(index)
    raise InputError(
        f"judge.{question}.positive: {config.model} has no label {config.positive}. "
        f"Choose one of {', '.join(map(str, architecture.id2label.values()))}."
    )
