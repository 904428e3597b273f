"""What the `classifier` and `causal` judges share: a Hugging Face model is loaded, run in batches and freed."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
)

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices.backend import exhausted
from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.benchmark.judges.config import JudgeConfig, Question
from refusal_bench.benchmark.judges.verdicts import Keep
from refusal_bench.benchmark.models import loading
from refusal_bench.benchmark.models.checkpoint import FILES, SMALL_FILES
from refusal_bench.benchmark.models.hub import fetch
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


def read_architecture(config: JudgeConfig, question: Question) -> Any:
    with _folder(config, question, SMALL_FILES) as folder, loading.loading(folder):
        return AutoConfig.from_pretrained(folder, trust_remote_code=config.trust_remote_code)


def load_tokenizer(config: JudgeConfig, question: Question, **options: Any) -> Any:
    with _folder(config, question, SMALL_FILES) as folder:
        return loading.load_tokenizer(folder, trust_remote_code=config.trust_remote_code, **options)


def choose_device(config: JudgeConfig, question: Question) -> torch.device:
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


def context_length(architecture: Any) -> int | float:
    """The most tokens that a model of this transformers config reads."""
    return getattr(architecture.get_text_config(), "max_position_embeddings", None) or float("inf")


def judge_all(
    loader: Any,
    config: JudgeConfig,
    question: Question,
    inputs: Sequence[Encoded | None],
    judge: JudgeBatch,
    keep: Keep,
) -> list[bool | None]:
    """Load the model, judge inputs in batches of similar length, and free it. An input of None gets no verdict."""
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
    target = choose_device(config, question)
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


def input_device(model: Any) -> torch.device:
    """Where inputs go. Weights that are offloaded to the disk lie on no device."""
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
