"""sae-lens's list of pretrained SAEs, read from its file, since importing sae-lens takes seconds."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from refusal_bench.benchmark.errors import InputError

_NOT_RESIDUAL = re.compile("transcoder|mlp|att|temporal|clt")
_LAYER = re.compile(r"(?:(?<=layer_)|(?<=layer)|(?<=blocks\.)|(?<=^l))\d+")
_FEWEST_LAYERS = 3


@dataclass(frozen=True)
class Release:
    """`paths` maps each SAE's id to its place in the Hub repository."""

    repo_id: str
    paths: Mapping[str, str]


@cache
def _entries() -> Any:
    """The releases by name, or none if sae-lens has moved the file."""
    spec = find_spec("sae_lens")
    path = Path(spec.origin).with_name("pretrained_saes.yaml") if spec and spec.origin else None
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return yaml.load(path.read_bytes(), loader) if path and path.is_file() else {}


def _nearest(word: str, valid: Iterable[str]) -> str:
    return "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(word, list(valid), n=1))


def find_release(name: str, ids: Iterable[str]) -> Release:
    """The release, once it is known to hold `ids`. As in sae-lens, an unlisted name with a slash is a repository."""
    if name not in _entries():
        if "/" in name or not _entries():
            return Release(name, {sae_id: sae_id for sae_id in ids})
        raise InputError(
            f"sae.release: sae-lens has no release {name!r}.{_nearest(name, _entries())} "
            "A Hub repository is written owner/name."
        )
    entry = _entries()[name]
    release = Release(entry["repo_id"], {str(sae["id"]): str(sae["path"]) for sae in entry["saes"]})
    for sae_id in ids:
        if sae_id not in release.paths:
            raise InputError(
                f"The release {name} has no SAE {sae_id!r}.{_nearest(sae_id, release.paths)} "
                "Correct sae.id or sae.layers."
            )
    return release


def listed_ids(name: str) -> set[str]:
    """Empty for a release that sae-lens does not list."""
    return set(find_release(name, ()).paths)


def l0_by_dashboard(neuronpedia_id: str) -> float | None:
    """Gemma Scope's canonical SAEs state their L0 only in their paths, and a saved one keeps only this id."""
    for sae in (sae for entry in _entries().values() for sae in entry["saes"]):
        if sae.get("neuronpedia") == neuronpedia_id and (l0 := re.search(r"average_l0_(\d+)", sae["path"])):
            return float(l0[1])
    return None


def release_for(model: str, d_model: int) -> tuple[str, str] | None:
    """A release of residual-stream SAEs that were trained on this very model, and their id with `{layer}`.

    Of those with at least three layers it has the most, and then the fewest features. The list names
    some of Google's models without their owner.
    """
    names, layer_counts = (
        {model.casefold(), model.casefold().removeprefix("google/")},
        Counter[tuple[str, str]](),
    )
    for name, entry in _entries().items():
        if str(entry["model"]).casefold() in names and not _NOT_RESIDUAL.search(name):
            layer_counts.update(
                (name, _LAYER.sub("{layer}", str(sae["id"]), count=1)) for sae in entry["saes"]
            )
    usable = [pair for pair, layers in layer_counts.items() if layers >= _FEWEST_LAYERS]
    return max(
        usable,
        key=lambda pair: (layer_counts[pair], -(stated_width(pair[0], pair[1], d_model) or 0), pair),
        default=None,
    )


def stated_width(release: str, sae_id: str, d_model: int) -> int | None:
    """The number of features, where the names give it, as in `width_65k` or `8x`."""
    for name in (sae_id, release):
        if match := re.search(r"(?:width_|-w)(\d+)([km])(?![a-z])", name):
            nominal = int(match[1]) * (10**3 if match[2] == "k" else 10**6)
            power = 2 ** round(math.log2(max(nominal, 1)))
            return power if abs(power - nominal) < 0.05 * power else nominal
        if match := re.search(r"_(\d+)x$", name):
            return int(match[1]) * d_model
    return None
