"""The model folders that a suite's `checkpoints` glob names: their order, their numbers, and whether they are whole."""

import glob
import json
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    has_vocabulary,
    is_adapter,
)

_NUMBER = r"0*(\d+(?:\.\d+)?)"
_COUNTED = rf"(?:checkpoint|ckpt|step|iter|epoch)s?[-_= ]?{_NUMBER}"
_ESCAPED = r"\[([*?[])\]"
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """`name` is the end of its path, from the folder that holds all the matches."""

    folder: Path
    name: str
    number: str | None
    series: str


def _natural(path: str) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", path))]


def _is_fixed(part: str) -> bool:
    return not glob.has_magic(re.sub(_ESCAPED, "", part))


def _number(name: str, pattern: str) -> str | None:
    """The number after a word such as "step", else the only one that the pattern does not spell out."""
    if counted := re.findall(_COUNTED, name, re.IGNORECASE):
        return str(counted[-1])
    spelt_out = Counter(re.findall(_NUMBER, re.sub(r"\[.*?\]", "", pattern)))
    others = Counter(re.findall(_NUMBER, name)) - spelt_out
    return next(iter(others)) if others.total() == 1 else None


def _checkpoint(folder: Path, pattern: Path) -> Checkpoint:
    """The pattern's last part with a wildcard tells the checkpoints of one series apart."""
    open_parts = [place for place, part in enumerate(pattern.parts) if not _is_fixed(part)]
    first, last = (open_parts[0], open_parts[-1]) if open_parts else (len(pattern.parts) - 1,) * 2
    parts, place = list(folder.parts[max(1, first - 1) :]), last - len(pattern.parts)
    name, number = "/".join(parts), _number(parts[place], pattern.parts[place])
    parts[place] = pattern.parts[place]
    return Checkpoint(folder, name, number, "/".join(parts))


def find_checkpoints(pattern: str) -> list[Checkpoint]:
    """The matching folders in natural order, so that step-9 comes before step-10."""
    if pattern.startswith("~/"):
        pattern = str(Path(glob.escape(str(Path.home())), pattern[2:]))
    whole = Path(os.path.normpath(Path(glob.escape(str(Path.cwd())), pattern)))
    matches = {path for path in glob.iglob(str(whole), recursive=True) if Path(path).is_dir()}  # noqa: PTH207
    if not matches:
        raise InputError(
            f"checkpoints: no folder matches {pattern}, beside the suite or in the working folder. Give a glob "
            "of model folders, such as out/checkpoint-*."
        )
    return [_checkpoint(Path(path), whole) for path in sorted(matches, key=_natural)]


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files that a whole model or adapter in this folder has, whether or not they are there."""
    if (folder / _INDEX).exists():
        shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(shards))]
    return [folder / (ADAPTER_WEIGHTS if _holds_adapter(folder) else "model.safetensors")]


def _holds_adapter(folder: Path) -> bool:
    return is_adapter(folder) or (folder / ADAPTER_WEIGHTS).exists()


def unfinished(folder: Path) -> str | None:
    """Return what shows that the model is still being saved, if anything does."""
    adapter = _holds_adapter(folder)
    needs_tokenizer = not adapter or any(folder.glob("tokenizer*"))  # an adapter may leave it to its base
    configs = [folder / (ADAPTER_CONFIG if adapter else "config.json")]
    if needs_tokenizer:
        configs.append(folder / "tokenizer_config.json")
    path = folder / _INDEX
    try:
        weights = weight_files(folder)
        for path in (*configs, *folder.glob("*.json")):
            json.loads(path.read_bytes())
        for path in weights:
            with safe_open(path, "numpy"):
                pass
    except FileNotFoundError:
        return f"it has no {path.name}"
    except OSError:
        return f"{path.name} cannot be read"
    except (ValueError, KeyError, TypeError, AttributeError, SafetensorError):
        return f"{path.name} is incomplete"
    if needs_tokenizer and not has_vocabulary(folder):
        return "it has no tokenizer.json"
    return None
