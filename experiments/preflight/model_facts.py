"""A model's shape, size and chat template, found without loading or fetching its weights."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.checkpoint import (
    Shape,
    chat_folder,
    is_adapter,
    is_local,
    model_shape,
    named_base,
)
from refusal_bench.benchmark.models.quantised import gguf_folder, gguf_parameters, is_gguf
from refusal_bench.benchmark.models.template import TemplateFiles, read_template
from refusal_bench.benchmark.settings import as_path
from refusal_bench.experiments.preflight.checkpoints import weight_files
from refusal_bench.experiments.suites.settings import ModelSettings

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

_SECONDS_FOR_LISTING = 5


@dataclass(frozen=True)
class Size:
    """What a model's time and memory depend on. It is `tied` if its input and output share one embedding."""

    layers: int
    d_model: int
    vocabulary: int
    parameters: int
    tied: bool = True
    has_experts: bool = False


GATED_MODELS = {
    "google/gemma-2-2b-it": Size(26, 2304, 256_000, 2_614_341_888),
    "google/gemma-3-1b-it": Size(26, 1152, 262_144, 999_885_952),
    "meta-llama/Llama-3.1-8B-Instruct": Size(32, 4096, 128_256, 8_030_261_248, tied=False),
}
PRESET_MODELS = GATED_MODELS | {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Size(30, 576, 49_152, 134_515_008),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Size(24, 2048, 49_152, 1_711_376_384),
}
"""So that `check` can describe them without the Hub or a login. All are stored in bfloat16."""


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a model without loading it. It is not `reachable` if only `PRESET_MODELS` describes it."""

    shape: Shape
    size: Size | None
    template: TemplateFiles | None = None
    reachable: bool = True


def local_folder(model: str, revision: str | None = None) -> Path | None:
    """Return the model's own folder, or the one in the Hub's cache, which may hold only some of its files."""
    from huggingface_hub import errors, snapshot_download

    if is_local(model):
        return gguf_folder(model) if is_gguf(model) else as_path(model)
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=[], local_files_only=True))
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None


def adapter_base(model: str, revision: str | None) -> tuple[str, str | None] | None:
    folder = local_folder(model, revision)
    return named_base(folder) if folder and is_adapter(folder) else None


def weights_here(model: str, revision: str | None) -> Mapping[str, int]:
    """Count the parameters in the headers of the weight files, by dtype. Empty unless every file is here."""
    counts, folder = Counter[str](), local_folder(model, revision)
    try:
        for path in weight_files(folder) if folder else []:
            with safe_open(path, "numpy") as file:
                for tensor in map(file.get_slice, file.keys()):
                    counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError):
        return {}
    return counts


def hub_listing(model: str, revision: str | None) -> "ModelInfo | None":
    """Return what the Hub says of the model, or None if it does not answer."""
    from huggingface_hub import model_info

    try:
        return model_info(model, revision=revision, timeout=_SECONDS_FOR_LISTING)
    except Exception:  # the client passes on the errors of its transports, and an estimate can do without
        return None


@cache
def weights_listed(model: str, revision: str | None) -> Mapping[str, int]:
    """Return the parameters that the Hub lists, by dtype. Empty if it does not say."""
    if model in PRESET_MODELS:
        return {"BF16": PRESET_MODELS[model].parameters}
    listing = hub_listing(model, revision)
    return listing.safetensors.parameters if listing and listing.safetensors else {}


def _size(model: str, revision: str | None, shape: Shape) -> Size | None:
    """Return the size of the model, or of an adapter's base. None if its config or its weights do not tell."""
    model, revision = adapter_base(model, revision) or (model, revision)
    if not (folder := local_folder(model, revision)):
        return None
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    config |= config.get("text_config") or {}
    weights = {"GGUF": gguf_parameters(model)} if is_gguf(model) else weights_here(model, revision)
    if not weights and not is_local(model):
        weights = weights_listed(model, revision)
    if not weights or "vocab_size" not in config:
        return PRESET_MODELS.get(model)
    return Size(
        shape.layers,
        shape.d_model,
        config["vocab_size"],
        sum(weights.values()),
        tied=config.get("tie_word_embeddings", True),
        has_experts=bool(config.get("num_experts_per_tok")),
    )


def look_up(settings: ModelSettings) -> ModelFacts:
    """Describe a model. Its config.json and chat template are downloaded, unless they are at hand."""
    name, revision = settings.id, settings.revision
    try:
        shape = model_shape(name, revision)
        folder = chat_folder(name, revision)
    except InputError:
        if name not in PRESET_MODELS or revision or as_path(name).is_dir():
            raise
        size = PRESET_MODELS[name]
        return ModelFacts(Shape(size.layers, size.d_model), size, reachable=False)
    return ModelFacts(shape, _size(name, revision, shape), read_template(folder, name))
