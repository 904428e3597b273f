"""Quantised checkpoints that need the optional extra: bitsandbytes folders, and GGUF files.

A GGUF file is given a small folder of its own, with its config, its tokenizer and a link to it. The rest of the code
then treats it as any model's folder, and transformers unpacks its weights as they load.
"""

import hashlib
from collections.abc import Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from refusal_bench.benchmark.errors import InputError, first_line
from refusal_bench.benchmark.settings import as_path

GGUF_LINK = "model.gguf"


def _require(package: str, model: str) -> None:
    if not find_spec(package):
        raise InputError(f"{model} needs the package {package}. Run: pip install 'refusal-bench[quantised]'")


def check_extra(model: str, config: Mapping[str, Any]) -> None:
    """Refuse a model whose config names a quantisation that is not installed."""
    if (config.get("quantization_config") or {}).get("quant_method") == "bitsandbytes":
        _require("bitsandbytes", model)


def is_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf") and not as_path(model).is_dir()


def _describe(file: Path, folder: Path) -> None:
    from transformers import AutoConfig, AutoTokenizer

    try:
        for part in (AutoConfig, AutoTokenizer):
            part.from_pretrained(file.parent, gguf_file=file.name).save_pretrained(folder)
    except Exception as error:  # the readers of a damaged file can fail in any way
        raise InputError(
            f"Cannot read {file} ({first_line(error)}). It must be one whole GGUF file, of an architecture whose "
            "GGUF transformers can load."
        ) from error


def gguf_folder(model: str) -> Path:
    """Return the folder that stands for a GGUF file. A file that has changed gets a new one."""
    from huggingface_hub import cached_assets_path

    file = as_path(model).resolve()
    if not file.is_file():
        raise InputError(f"{model} is not a file. Correct the path, or fetch it first with `hf download`.")
    _require("gguf", model)
    stamp = repr((file, file.stat().st_size, file.stat().st_mtime_ns, version("transformers")))
    folder = cached_assets_path("refusal-bench", "gguf", hashlib.sha256(stamp.encode()).hexdigest()[:16])
    with FileLock(folder / "lock"):
        if not (folder / GGUF_LINK).exists():
            _describe(file, folder)
            (folder / GGUF_LINK).symlink_to(file)
    return folder


def weight_options(folder: Path) -> dict[str, Any]:
    """Return the options by which `from_pretrained` finds the folder's weights. No pickle is ever read."""
    return {"gguf_file": GGUF_LINK} if is_gguf_folder(folder) else {"use_safetensors": True}


def is_gguf_folder(folder: Path) -> bool:
    return (folder / GGUF_LINK).is_symlink() and not any(folder.glob("*.safetensors"))


def gguf_parameters(model: str) -> int:
    from gguf import GGUFReader

    return sum(int(tensor.n_elements) for tensor in GGUFReader(as_path(model)).tensors)
