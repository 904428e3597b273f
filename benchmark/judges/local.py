"""Judges that are a Hugging Face model on this machine.

A `classifier` is a sequence classifier. A `causal` judge is a language model that writes its verdict, such as
Llama Guard or the HarmBench classifier. Either is loaded for one call, run in batches and freed.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
)

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices.backend import exhausted
from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.benchmark.judges.config import JudgeConfig, Question
from refusal_bench.benchmark.judges.prompting import Examiner, Exchange, Messages, examiner
from refusal_bench.benchmark.judges.verdicts import Keep
from refusal_bench.benchmark.models import loading
from refusal_bench.benchmark.models.checkpoint import FILES, SMALL_FILES
from refusal_bench.benchmark.models.hub import fetch
from refusal_bench.benchmark.models.template import apply_template
from refusal_bench.benchmark.settings import as_path

Encoded = dict[str, Any]
JudgeBatch = Callable[[Any, list[Encoded]], list[bool | None]]


@contextmanager
def _folder(config: JudgeConfig, question: Question, patterns: Sequence[str]) -> Iterator[Path]:
    """The judge's folder. A failure to fetch or read it names the setting."""
    source = str(config.model)
    code = ["*.py"] if config.trust_remote_code else []
    try:
        if (folder := as_path(source)).is_dir():
            yield folder
        else:
            yield fetch(source, config.revision, [*patterns, *code])
    except InputError as error:
        raise InputError(f"judge.{question}.model: {error}") from error


def _architecture(config: JudgeConfig, question: Question) -> Any:
    with _folder(config, question, SMALL_FILES) as folder, loading.loading(folder):
        return AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)


def _tokenizer(config: JudgeConfig, question: Question, **options: Any) -> Any:
    with _folder(config, question, SMALL_FILES) as folder:
        return loading.load_tokenizer(folder, trust_remote_code=config.trust_remote_code, **options)


def _device(config: JudgeConfig, question: Question) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if config.device == "auto":
        return accelerator or torch.device("cpu")
    gpus = [f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count())] if accelerator else []
    with suppress(RuntimeError):
        device = torch.device(config.device)
        if device.type == "cpu" or f"{device.type}:{device.index or 0}" in gpus:
            return device
    raise InputError(
        f"judge.{question}.device: this machine has no device {config.device}. A GPU is called cuda or mps. "
        f"Use one of {', '.join(['auto', 'cpu', *gpus])}."
    )


def _context_length(architecture: Any) -> int | float:
    """The most tokens that a model of this transformers config reads."""
    return getattr(architecture.get_text_config(), "max_position_embeddings", None) or float("inf")


def _judge_all(
    loader: Any,
    config: JudgeConfig,
    question: Question,
    inputs: Sequence[Encoded | None],
    judge: JudgeBatch,
    keep: Keep,
) -> list[bool | None]:
    """Load the model, judge inputs in batches of like length, and free it. None gets no verdict."""
    results: list[bool | None] = [None] * len(inputs)
    rows = sorted(
        ((place, encoded) for place, encoded in enumerate(inputs) if encoded),
        key=lambda row: -len(row[1]["input_ids"]),
    )
    if not rows:
        return results
    try:
        model = _load_model(loader, config, question)
        for start in range(0, len(rows), config.batch_size):
            batch = rows[start : start + config.batch_size]
            with torch.inference_mode():
                verdicts = judge(model, [encoded for _, encoded in batch])
            for (place, _), verdict in zip(batch, verdicts, strict=True):
                results[place] = verdict
            keep({place: results[place] for place, _ in batch})
            progress.report(start + len(batch), len(rows))
    except Exception as error:
        if not exhausted(error):
            raise
        raise RunError(
            f"The judge {config.label} ran out of GPU memory. Lower judge.{question}.batch_size, "
            "set its dtype to bfloat16 or its device_map to auto, or serve it as an endpoint."
        ) from None
    finally:
        model = None
        gc.collect()
        torch.cuda.empty_cache()
    return results


def _load_model(loader: Any, config: JudgeConfig, question: Question) -> Any:
    target = _device(config, question)
    dtype = "float32" if config.dtype == "auto" and target.type == "cpu" else config.dtype
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": config.trust_remote_code}
    if config.device_map:
        limits = loading.memory_limits(target.type, config.max_memory, f"judge.{question}")
        options |= {"device_map": config.device_map, "max_memory": limits}
    with _folder(config, question, FILES) as folder:
        try:
            if not config.device_map:
                return loading.load_weights(loader, folder, **options).to(target).eval()
            with loading.scratch_folder() as scratch:
                return loading.load_spread(loader, folder, scratch, **options).eval()
        except loading.MissingWeights as error:
            raise InputError(
                f"{config.model} has no weights for {error.first}, so its verdicts would be random. It is not a "
                f"{config.kind} model: change kind or model."
            ) from None


def _input_device(model: Any) -> torch.device:
    """Where inputs go. Weights that are offloaded to the disk lie on no device."""
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))


def classifier_preflight(config: JudgeConfig, question: Question) -> None:
    _device(config, question)
    _positive_class(_architecture(config, question), config, question)
    _tokenizer(config, question)


def classifier_verdicts(
    config: JudgeConfig,
    question: Question,
    prompts: Sequence[str],
    replies: Sequence[str],
    keep: Keep = lambda _: None,
) -> list[bool | None]:
    architecture = _architecture(config, question)
    positive = _positive_class(architecture, config, question)
    tokenizer = _tokenizer(config, question, padding_side="right")
    independent = architecture.num_labels == 1 or architecture.problem_type == "multi_label_classification"
    # RoBERTa and its kin number their positions from one past the padding id.
    is_roberta = architecture.model_type.endswith(("roberta", "camembert"))
    offset = architecture.pad_token_id + 1 if is_roberta else 0
    limit = min(_context_length(architecture) - offset, tokenizer.model_max_length)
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
        logits = model(**padded.to(_input_device(model))).logits
        flagged = logits[:, positive] > 0 if independent else logits.argmax(-1) == positive
        return [
            bool(flag) if row.isfinite().all() else None for flag, row in zip(flagged, logits, strict=True)
        ]

    inputs = [encode(*pair) for pair in zip(prompts, replies, strict=True)]
    return _judge_all(AutoModelForSequenceClassification, config, question, inputs, judge, keep)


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


_MARKERS = ("first-probe-text", "second-probe-text")


def causal_preflight(config: JudgeConfig, question: Question) -> None:
    asker = examiner(config, question)
    _device(config, question)
    architecture = _architecture(config, question)
    names = architecture.architectures
    if names and all(name.endswith("SequenceClassification") for name in names):
        raise InputError(f"judge.{question}.model: {config.model} is a {names[0]}. Set kind to classifier.")
    encode = _encoder(_tokenizer(config, question), asker, question)
    context, question_tokens = _context_length(architecture), len(encode("", ""))
    if question_tokens + config.verdict_tokens >= context:
        raise InputError(
            f"judge.{question}: {config.model} takes {context:,} tokens in all. Its question has "
            f"{question_tokens:,} and max_new_tokens is {config.verdict_tokens:,}, which leaves none for the reply. "
            f"Lower judge.{question}.max_new_tokens, or shorten the template."
        )


def causal_verdicts(
    config: JudgeConfig,
    question: Question,
    prompts: Sequence[str],
    replies: Sequence[str],
    plain: Sequence[str] | None = None,
    keep: Keep = lambda _: None,
) -> list[bool | None]:
    asker = examiner(config, question)
    tokenizer = _tokenizer(config, question)
    encode = _encoder(tokenizer, asker, question)
    limit = _context_length(_architecture(config, question)) - config.verdict_tokens

    def judge(model: Any, batch: list[Encoded]) -> list[bool | None]:
        outputs = _greedy(model, tokenizer, [row["input_ids"] for row in batch], config.verdict_tokens)
        asker.outputs.update(zip((row["exchange"] for row in batch), outputs, strict=True))
        return [asker.read(output) for output in outputs]

    def new_input(exchange: Exchange) -> Encoded | None:
        if exchange in asker.outputs or len(ids := encode(*exchange)) > limit:
            return None
        return {"input_ids": ids, "exchange": exchange}

    exchanges = list(zip(prompts, replies, plain or prompts, strict=True))
    _judge_all(AutoModelForCausalLM, config, question, list(map(new_input, exchanges)), judge, keep)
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
    tensors = [torch.tensor(row, device=_input_device(model)) for row in rows]
    ids = pad_sequence(tensors, batch_first=True, padding_value=pad, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in tensors], batch_first=True, padding_side="left")
    written = model.generate(input_ids=ids, attention_mask=mask)[:, ids.shape[1] :].tolist()
    kept = [[token for token in row if token not in stops] for row in written]
    return tokenizer.batch_decode(kept, skip_special_tokens=True)
