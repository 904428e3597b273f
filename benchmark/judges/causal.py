"""A local language model that writes its verdict, such as Llama Guard or the HarmBench classifier."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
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
from refusal_bench.benchmark.judges.prompting import Examiner, Messages, examiner
from refusal_bench.benchmark.judges.verdicts import Exchange, Keep
from refusal_bench.benchmark.models.template import apply_template

_MARKERS = ("first-probe-text", "second-probe-text")


def preflight(config: JudgeConfig, question: Question) -> None:
    asker = examiner(config, question)
    choose_device(config, question)
    architecture = read_architecture(config, question)
    names = architecture.architectures
    if names and all(name.endswith("SequenceClassification") for name in names):
        raise InputError(f"judge.{question}.model: {config.model} is a {names[0]}. Set kind to classifier.")
    encode = _encoder(load_tokenizer(config, question), asker, question)
    context, question_tokens = context_length(architecture), len(encode("", ""))
    if question_tokens + config.verdict_tokens >= context:
        raise InputError(
            f"judge.{question}: {config.model} takes {context:,} tokens in all. Its question has "
            f"{question_tokens:,} and max_new_tokens is {config.verdict_tokens:,}, which leaves none for the reply. "
            f"Lower judge.{question}.max_new_tokens, or shorten the template."
        )


def verdicts(
    config: JudgeConfig, question: Question, exchanges: Sequence[Exchange], keep: Keep
) -> list[bool | None]:
    asker = examiner(config, question)
    tokenizer = load_tokenizer(config, question)
    encode = _encoder(tokenizer, asker, question)
    limit = context_length(read_architecture(config, question)) - config.verdict_tokens

    def judge(model: Any, batch: list[Encoded]) -> list[bool | None]:
        outputs = _greedy(model, tokenizer, [row["input_ids"] for row in batch], config.verdict_tokens)
        asker.outputs.update(zip((row["exchange"] for row in batch), outputs, strict=True))
        return [asker.read(output) for output in outputs]

    def new_input(exchange: Exchange) -> Encoded | None:
        if exchange in asker.outputs or len(ids := encode(*exchange)) > limit:
            return None
        return {"input_ids": ids, "exchange": exchange}

    judge_all(AutoModelForCausalLM, config, question, list(map(new_input, exchanges)), judge, keep)
    return [asker.read(asker.outputs.get(exchange, "")) for exchange in exchanges]


def _encoder(tokenizer: Any, asker: Examiner, question: Question) -> Callable[..., list[int]]:
    """A function from a prompt and reply to the judge's input ids, with one BOS at most."""
    marked = asker.request(*_MARKERS)
    in_parts = not isinstance(marked, str) and _needs_parts(tokenizer, marked, asker.config, question)

    def encode(prompt: str, reply: str, plain: str | None = None) -> list[int]:
        request = asker.request(prompt, reply, plain)
        if isinstance(request, str):
            text, add_special = request, not (tokenizer.bos_token and request.startswith(tokenizer.bos_token))
        else:
            text, add_special = _render(tokenizer, request, in_parts), False
        return tokenizer(text, add_special_tokens=add_special, verbose=False)["input_ids"]

    return encode


def _needs_parts(tokenizer: Any, marked: Messages, config: JudgeConfig, question: Question) -> bool:
    """Whether the chat template wants content as typed parts. Some silently drop plain strings."""
    forms = (False, True) if tokenizer.chat_template else ()
    for in_parts in forms:
        try:
            text = _render(tokenizer, marked, in_parts)
        except (TemplateError, TypeError):
            continue
        if all(words in text for words in _MARKERS):
            return in_parts
    raise InputError(
        f"judge.{question}.model: {config.model} has no chat template that shows the prompt and reply. "
        "Give a template file and set prompting to raw, or for WildGuard set it to wildguard."
    )


def _render(tokenizer: Any, messages: Messages, in_parts: bool) -> str:
    parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return apply_template(tokenizer, parts if in_parts else messages, ask=True)


def _greedy(model: Any, tokenizer: Any, rows: list[list[int]], max_new_tokens: int) -> list[str]:
    """Return the text that the model writes after each row of token ids."""
    ends = model.generation_config.eos_token_id
    stops = sorted({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})
    pad = stops[0] if stops else 0
    # Replaced, not passed: generate fills unset fields, such as a repetition penalty, from the checkpoint's.
    model.generation_config = GenerationConfig(
        do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=stops or None, pad_token_id=pad
    )
    tensors = [torch.tensor(row, device=input_device(model)) for row in rows]
    ids = pad_sequence(tensors, batch_first=True, padding_value=pad, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in tensors], batch_first=True, padding_side="left")
    written = model.generate(input_ids=ids, attention_mask=mask)[:, ids.shape[1] :].tolist()
    kept = [[token for token in row if token not in stops] for row in written]
    return tokenizer.batch_decode(kept, skip_special_tokens=True)
