"""What a suite takes from the Hugging Face Hub, how large that is, and how much of it is on this machine."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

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
from refusal_bench.benchmark.models.hub import ENCODER, ENCODER_COMMIT, READER, READER_COMMIT
from refusal_bench.benchmark.models.quantised import gguf_folder, gguf_parameters, is_gguf
from refusal_bench.benchmark.models.template import TemplateFiles, read_template
from refusal_bench.benchmark.prompts.sources import SETS, is_fetched
from refusal_bench.benchmark.saes.releases import find_release, stated_width
from refusal_bench.benchmark.settings import as_path
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.preflight.checkpoints import weight_files
from refusal_bench.experiments.preflight.planning import hub_sets
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.plan import sae_ids
from refusal_bench.experiments.suites.settings import ModelSettings, SaeSettings
from refusal_bench.experiments.suites.suite import Suite

_HALF_PRECISION_RELEASES = ("llama_scope",)
_SECONDS_FOR_LISTING = 5
_SAE_WEIGHTS = re.compile(r"(?!examples|sparsity).*\.(?:safetensors|npz|pt|pth)")


@dataclass(frozen=True)
class Size:
    """What a model's time and memory depend on. It is `tied` if its input and output share one embedding."""

    layers: int
    d_model: int
    vocabulary: int
    parameters: int
    tied: bool = True
    has_experts: bool = False


_GATED_MODELS = {
    "google/gemma-2-2b-it": Size(26, 2304, 256_000, 2_614_341_888),
    "google/gemma-3-1b-it": Size(26, 1152, 262_144, 999_885_952),
    "meta-llama/Llama-3.1-8B-Instruct": Size(32, 4096, 128_256, 8_030_261_248, tied=False),
}
PRESET_MODELS = _GATED_MODELS | {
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


@dataclass(frozen=True)
class Download:
    """`page` is where the terms of a gated one are accepted.

    `size` is in bytes, if it is known, and so is the `copy` that the stage cache holds besides.
    """

    what: str
    present: bool
    size: int | None = None
    page: str | None = None
    copy: int | None = None


def _folder(model: str, revision: str | None = None) -> Path | None:
    """Return the model's own folder, or the one in the Hub's cache, which may hold only some of its files."""
    from huggingface_hub import errors, snapshot_download

    if is_local(model):
        return gguf_folder(model) if is_gguf(model) else as_path(model)
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=[], local_files_only=True))
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None


def _base(model: str, revision: str | None) -> tuple[str, str | None] | None:
    folder = _folder(model, revision)
    return named_base(folder) if folder and is_adapter(folder) else None


def _weights_here(model: str, revision: str | None) -> Mapping[str, int]:
    """Count the parameters in the headers of the weight files, by dtype. Empty unless every file is here."""
    counts, folder = Counter[str](), _folder(model, revision)
    try:
        for path in weight_files(folder) if folder else []:
            with safe_open(path, "numpy") as file:
                for tensor in map(file.get_slice, file.keys()):
                    counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError):
        return {}
    return counts


@cache
def _weights_listed(model: str, revision: str | None) -> Mapping[str, int]:
    """Return the parameters that the Hub lists, by dtype. Empty if it does not say."""
    from huggingface_hub import model_info

    if model in PRESET_MODELS:
        return {"BF16": PRESET_MODELS[model].parameters}
    try:
        listed = model_info(model, revision=revision, timeout=_SECONDS_FOR_LISTING).safetensors
    except Exception:  # the client passes on the errors of its transports, and an estimate can do without
        return {}
    return listed.parameters if listed else {}


def _stored_bytes(weights: Mapping[str, int]) -> int:
    """A dtype's name has its bits, as in BF16, unless it takes a byte."""

    def bits(dtype: str) -> int:
        number = re.search(r"\d+", dtype)
        return int(number[0]) if number else 8

    return sum(count * bits(dtype) for dtype, count in weights.items()) // 8


def _size(model: str, revision: str | None, shape: Shape) -> Size | None:
    """Return the size of the model, or of an adapter's base. None if its config or its weights do not tell."""
    model, revision = _base(model, revision) or (model, revision)
    if not (folder := _folder(model, revision)):
        return None
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    config |= config.get("text_config") or {}
    weights = {"GGUF": gguf_parameters(model)} if is_gguf(model) else _weights_here(model, revision)
    if not weights and not is_local(model):
        weights = _weights_listed(model, revision)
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


def _newest(model: str, revision: str | None) -> str | None:
    """Return the commit that the Hub now has for the revision, or the revision itself if the Hub does not say."""
    from huggingface_hub import model_info

    try:
        return model_info(model, revision=revision, timeout=_SECONDS_FOR_LISTING).sha or revision
    except Exception:  # the client passes on the errors of its transports
        return revision


def _model_download(role: str, model: str, revision: str | None, *, follow: bool = True) -> Download:
    here = _weights_here(model, revision)
    if here and follow:
        here = _weights_here(model, _newest(model, revision))
    size = _stored_bytes(here or _weights_listed(model, revision))
    name = f"{model}@{revision}" if revision not in (None, ENCODER_COMMIT, READER_COMMIT) else model
    page = f"https://huggingface.co/{model}" if model in _GATED_MODELS else None
    return Download(f"{role} {name}", bool(here), size or None, page)


def _model_downloads(role: str, model: str, revision: str | None) -> Iterator[Download]:
    if (base := _base(model, revision)) and not as_path(base[0]).is_dir():
        yield _model_download("base model", *base, follow=False)
    if not is_local(model):
        yield _model_download(role, model, revision)


def _has_sae_weights(path: Path) -> bool:
    """A download that was cut short leaves the SAE's folder with its settings alone."""
    return any(file.is_file() and _SAE_WEIGHTS.fullmatch(file.name) for file in (path, *path.rglob("*")))


def _sae_download(release_name: str, settings: SaeSettings, d_model: int) -> Download:
    ids = list(sae_ids(settings).values())
    release = find_release(release_name, ids)
    folder = _folder(release.repo_id)
    unconverted = [sae_id for sae_id in ids if not Cache().existing("release", (release_name, sae_id))]
    missing = [
        sae_id for sae_id in unconverted if not (folder and _has_sae_weights(folder / release.paths[sae_id]))
    ]
    count = f"{len(missing)} of {len(ids)}" if 0 < len(missing) < len(ids) else len(ids)
    what = f"SAEs, {count} from {release.repo_id}"
    if not (width := stated_width(release_name, ids[0], d_model)):
        return Download(f"{what}, of unknown size", not missing)
    parameters = 2 * d_model * width
    weight_bytes = 2 if release_name.startswith(_HALF_PRECISION_RELEASES) else 4
    size = len(missing or ids) * parameters * weight_bytes
    return Download(what, not missing, size, copy=len(ids) * parameters * 4)


def _data_downloads(names: Sequence[str]) -> Iterator[Download]:
    for hub_id in dict.fromkeys(SETS[name].hub_id for name in names):
        sets = [name for name in names if SETS[name].hub_id == hub_id]
        page = f"https://huggingface.co/datasets/{hub_id}" if SETS[sets[0]].gated else None
        yield Download(f"data {hub_id} ({', '.join(sets)})", all(map(is_fetched, sets)), page=page)


def downloads(suite: Suite, experiments: Sequence[str], shape: Shape) -> Iterator[Download]:
    """Yield all that the run takes from the Hub, whether or not it is here already. Nothing is fetched."""
    yield from _model_downloads("model", suite.model.id, suite.model.revision)
    if suite.needs(experiments) == Need.FEATURES and suite.sae.release:
        yield _sae_download(suite.sae.release, suite.sae, shape.d_model)
    for judge in (suite.judge.refusal, suite.judge.harm):
        if judge and judge.model and judge.kind != "endpoint":
            yield from _model_downloads("judge", judge.model, judge.revision)
    if suite.screening_judge.kind == "learned" and suite.model.id != READER:
        yield _model_download("judge's reader", READER, READER_COMMIT, follow=False)
    if suite.data.max_similarity < 1:
        yield _model_download("sentence encoder", ENCODER, ENCODER_COMMIT, follow=False)
    yield from _data_downloads(hub_sets(suite, experiments))
