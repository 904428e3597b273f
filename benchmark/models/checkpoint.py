"""Finding a model's files, on disk or on the Hugging Face Hub, without loading them.

A model is a whole checkpoint, or a PEFT adapter together with the base that its config names.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.hub import fetch
from refusal_bench.benchmark.models.quantised import (
    GGUF_LINK,
    check_extra,
    gguf_folder,
    is_gguf,
    is_gguf_folder,
)
from refusal_bench.benchmark.settings import as_path

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SMALL_FILES = ("*.json", "*.model", "*.jinja", "*.txt", "*.tiktoken")
FILES = (*SMALL_FILES, "*.safetensors")
_CONFIGS = ("config.json", ADAPTER_CONFIG)
_TEMPLATE_FILES = (*_CONFIGS, "tokenizer_config.json", "chat_template.jinja")
_STREAM_COUNTS = ("altup_num_inputs", "hc_mult", "hc_count")
"""The settings by which an architecture has several residual streams."""
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "tekken.json", "*.tiktoken")
_SINGLE_FILE, _INDEX = _WHOLE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_LORA = re.compile(r"\.lora_[AB](\.default)?\.weight$")
_QUANTISED = re.compile(r"\.(weight_scale\w*|qweight)$")


@dataclass(frozen=True)
class Shape:
    """A model's size. `context` is the most tokens of a prompt and its reply, if the config says.

    `chat_folder` holds its chat template, if that is at hand.
    """

    layers: int
    d_model: int
    context: int | None = field(default=None, compare=False)
    chat_folder: Path | None = field(default=None, compare=False)


def is_local(model: str) -> bool:
    """Whether the name is that of a folder or a GGUF file, and not a Hub id."""
    return as_path(model).is_dir() or is_gguf(model)


def _folder(model: str, revision: str | None, patterns: Sequence[str]) -> Path:
    if not is_local(model):
        return fetch(model, revision, patterns)
    if revision:
        raise InputError(f"{model} is on this machine, and has no revisions. Unset model.revision.")
    return gguf_folder(model) if is_gguf(model) else as_path(model)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def named_base(adapter: Path) -> tuple[str, str | None]:
    """The folder or Hub id of an adapter's base, and its revision."""
    try:
        config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
        name, revision = config["base_model_name_or_path"], config.get("revision")
    except (OSError, ValueError, KeyError, TypeError):
        name = revision = None
    if not (name and isinstance(name, str) and isinstance(revision, str | None)):
        raise InputError(
            f"{adapter / ADAPTER_CONFIG} names no base model. Set its base_model_name_or_path to a Hub id or "
            "a folder."
        )
    # A relative path was written from where the training ran, which is usually above the adapter.
    places = [place / as_path(name) for place in (*adapter.absolute().parents, Path.cwd())]
    local = next((place for place in places if (place / "config.json").is_file()), None)
    return (str(local), None) if local else (name, revision)


@cache
def _hub_base(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Fetch an adapter's base once, so that the weights that are loaded are those that were digested."""
    return fetch(name, revision, patterns, follow=False)


def base_folder(folder: Path, patterns: Sequence[str] = FILES) -> Path:
    """Return an adapter's base, with the files that match `patterns` fetched, or else `folder` itself."""
    if not is_adapter(folder):
        return folder
    if any((folder / name).exists() for name in _WHOLE_WEIGHTS):
        raise InputError(
            f"{folder} holds both a whole model and an adapter, which may be merged into it already. Keep "
            "the two in separate folders."
        )
    name, revision = named_base(folder)
    try:
        base = Path(name) if Path(name).is_dir() else _hub_base(name, revision, patterns)
    except InputError as error:
        raise InputError(
            f"{folder / ADAPTER_CONFIG} names its base in base_model_name_or_path. {error}"
        ) from error
    if is_adapter(base):
        raise InputError(
            f"The base of {folder}, {name}, is an adapter too. Merge that one into its own base first."
        )
    return base


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").exists()


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def no_tokenizer(model: object) -> InputError:
    return InputError(
        f"{model} has no tokenizer: tokenizer.json is missing. Save the tokenizer that the model was trained "
        "with into its folder, with tokenizer.save_pretrained."
    )


def check_tokenizer(model: str, folder: Path) -> None:
    """Refuse a whole model that was saved without any of its tokenizer's files."""
    if not (is_adapter(folder) or _has_tokenizer(folder) or has_vocabulary(folder)):
        raise no_tokenizer(model)


def tokenizer_folder(folder: Path, patterns: Sequence[str] = FILES) -> Path:
    """Return `folder`, or the base of an adapter that was saved without a tokenizer, with its `patterns` fetched."""
    return folder if _has_tokenizer(folder) else base_folder(folder, patterns)


def no_template(model: object) -> InputError:
    return InputError(
        f"{model} has no chat template. Use the model's chat or instruct version, or add a "
        "chat_template.jinja to its folder."
    )


def _lacks_template(folder: Path) -> bool:
    if not _has_tokenizer(folder) or (folder / "chat_template.jinja").exists():
        return False
    try:
        return not json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template")
    except (OSError, ValueError, AttributeError):
        return False  # loading the tokenizer says what is wrong


def _shards(folder: Path) -> list[Path]:
    """Return the files in the folder that each hold a part of a model."""
    names = {path.name for path in folder.glob("model-*-of-*.safetensors")}
    if (folder / _INDEX).exists():
        names |= set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    return [folder / name for name in sorted(names - {_SINGLE_FILE}) if (folder / name).exists()]


def _same_weights(single: Path, shard: Path) -> bool:
    """Whether the tensors that both files have are equal, in the lower of their precisions."""
    with safe_open(single, "pt") as first, safe_open(shard, "pt") as second:
        shared = set(first.keys()) & set(second.keys())
        for name in shared:
            coarse, fine = sorted((first.get_tensor(name), second.get_tensor(name)), key=lambda t: t.itemsize)
            if not (coarse.equal(fine.to(coarse.dtype)) or fine.equal(coarse.to(fine.dtype))):
                return False
    return bool(shared)


def unused_weights(model: object, names: Sequence[str]) -> InputError:
    return InputError(
        f"{model} holds {len(names)} tensors that its architecture does not load, such as {min(names)}, so the model "
        "would not be the one that was saved. Merge any adapter or dequantise the weights, and save it again with "
        "its own config.json."
    )


def _check_all_are_loaded(model: str, folder: Path) -> None:
    """Refuse adapter tensors, and those of a quantisation that the config does not name. Loading finds any other."""
    config = json.loads((folder / "config.json").read_bytes())
    is_quantised = any(part.get("quantization_config") for part in (config, config.get("text_config") or {}))
    unused = []
    for path in [folder / _SINGLE_FILE] if (folder / _SINGLE_FILE).exists() else _shards(folder):
        with safe_open(path, "numpy") as file:
            names = file.keys()
        unused += [name for name in names if _QUANTISED.search(name) and not is_quantised]
        unused += [name for name in names if _LORA.search(name)]
    if unused:
        raise unused_weights(model, unused)


def check_weight_files(model: str, folder: Path) -> None:
    """Refuse a folder whose files show that loading would give another model than the one last saved there."""
    single = folder / _SINGLE_FILE
    # Loading says what is wrong with a damaged file.
    with suppress(
        OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError, SafetensorError
    ):
        for shard in _shards(folder) if single.exists() else []:
            if not _same_weights(single, shard):
                raise InputError(
                    f"{model} holds two different models: one in {single.name}, and one in shards such as "
                    f"{shard.name} ({_INDEX}). Remove the older one."
                )
        _check_all_are_loaded(model, folder)


def _check_weights(model: str, folder: Path) -> None:
    wanted = [ADAPTER_WEIGHTS] if is_adapter(folder) else _WHOLE_WEIGHTS
    if not (is_gguf_folder(folder) or any((folder / name).exists() for name in wanted)):
        raise InputError(
            f"{model} has no {wanted[0]}. For a GGUF, give the file's own path. Weights in .bin or .pt files are not "
            "read: if you trust them, load them with from_pretrained and write a new folder with save_pretrained."
        )
    check_weight_files(model, folder)


def base_of(model: str, revision: str | None) -> tuple[str, str | None] | None:
    """Return the folder or Hub id of an adapter's base, and its revision. No weights are downloaded."""
    folder = _folder(model, revision, _CONFIGS)
    return named_base(folder) if is_adapter(folder) else None


def chat_folder(model: str, revision: str | None) -> Path:
    """The folder with the model's chat template, which it must have. No weights are downloaded."""
    folder = tokenizer_folder(_folder(model, revision, _TEMPLATE_FILES), _TEMPLATE_FILES)
    if _lacks_template(folder):
        raise no_template(model)
    return folder


def vocabulary_folder(model: str, revision: str | None) -> Path:
    """The folder with the model's tokenizer. No weights are downloaded."""
    return tokenizer_folder(_folder(model, revision, SMALL_FILES), SMALL_FILES)


def model_folder(model: str, revision: str | None) -> Path:
    """The folder that holds the model, downloaded if need be. One that cannot chat is refused before its weights."""
    folder = _folder(model, revision, SMALL_FILES)
    check_tokenizer(model, folder)
    if _lacks_template(folder):
        raise no_template(model)
    if not is_local(model):
        folder = fetch(model, revision, FILES)
    _check_weights(model, folder)
    if is_adapter(folder):
        _check_weights(f"The base of {model}, {named_base(folder)[0]},", base_folder(folder))
    return folder


def _files_in(folder: Path, patterns: Sequence[str]) -> dict[str, Path]:
    return {path.name: path for pattern in patterns for path in folder.glob(pattern)}


def model_files(folder: Path) -> list[Path]:
    """Return the files that decide how the model behaves. An adapter's file replaces its base's of that name."""
    files = _files_in(base_folder(folder), [*FILES, GGUF_LINK] if is_gguf_folder(folder) else FILES)
    if is_adapter(folder):
        if _has_tokenizer(folder):
            small = _files_in(folder, SMALL_FILES)
            files |= {name: small[name] for name in small.keys() - {"config.json", "generation_config.json"}}
        files |= _files_in(folder, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    return [files[name] for name in sorted(files)]


def no_stream(architecture: object) -> InputError:
    return InputError(
        f"The {architecture} architecture cannot be studied: its layers do not pass on one residual stream, which "
        "the direction and the SAEs need. Use another model."
    )


def _text_config(path: Path) -> dict[str, Any]:
    config = json.loads(path.read_text(encoding="utf-8"))
    text = config.get("text_config") or config
    if {"num_hidden_layers", "hidden_size"} <= text.keys():
        return text
    from transformers import AutoConfig  # knows each architecture's own names and defaults, but takes seconds

    known = AutoConfig.from_pretrained(path.parent, trust_remote_code=False).get_text_config()
    return known.to_dict() | {"num_hidden_layers": known.num_hidden_layers, "hidden_size": known.hidden_size}


def model_shape(model: str, revision: str | None) -> Shape:
    """Return the shape in the config.json of the model, or of an adapter's base. No weights are downloaded."""
    folder = _folder(model, revision, _TEMPLATE_FILES)
    base = base_folder(folder, _TEMPLATE_FILES)
    try:
        config = _text_config(base / "config.json")
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise InputError(
            f"{model} has no config.json with num_hidden_layers and hidden_size. Set model.id to a causal chat "
            "model saved by transformers."
        ) from error
    if any(config.get(key, 1) > 1 for key in _STREAM_COUNTS):
        raise no_stream(config.get("model_type"))
    check_extra(model, json.loads((base / "config.json").read_bytes()))
    context = config.get("max_position_embeddings")
    known = isinstance(context, int) and context > 0
    chat = tokenizer_folder(folder, _TEMPLATE_FILES)
    return Shape(config["num_hidden_layers"], config["hidden_size"], context if known else None, chat)


def model_type(folder: Path) -> str:
    """The architecture of a model that `model_shape` has read."""
    return str(_text_config(base_folder(folder, _CONFIGS) / "config.json").get("model_type"))
