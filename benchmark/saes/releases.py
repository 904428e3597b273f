"""sae-lens's list of pretrained SAEs, read from its file, since importing sae-lens takes seconds."""

import difflib
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from refusal_bench.benchmark.errors import InputError

_NOT_RESIDUAL = re.compile("transcoder|mlp|att|temporal|clt|_lx[am]_")
_LAYER = re.compile(r"(?:(?<=layer_)|(?<=layer)|(?<=blocks\.)|(?<=^l))\d+")
_CHAT_ENDING = re.compile(r"-(?:it|instruct|chat|thinking)(?:-\d{4})?$")
_FEWEST_LAYERS = 3
_ADVISED_WIDTH, _ADVISED_L0 = 2**16, 60
"""Google advises Gemma Scope 2's "medium" L0, which is 60, and a width of 65k or more. The paper's is 65k too."""
_UNSTATED_WIDTHS = {"-andyrdt": 2**17, "llama_scope_r1": 2**15, "-matryoshka-dc": 2**15, "gemma-2b-": 2**14}
"""The widths of releases whose names do not give them, by a part of the name."""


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
    """Return the ids of the release's SAEs, or none for a Hub repository that sae-lens does not list."""
    return set(find_release(name, ()).paths)


def l0_by_dashboard(neuronpedia_id: str) -> float | None:
    """Return the L0 in the listed path of a canonical Gemma Scope SAE. A saved one has only its Neuronpedia id."""
    for sae in (sae for entry in _entries().values() for sae in entry["saes"]):
        if sae.get("neuronpedia") == neuronpedia_id and (l0 := re.search(r"average_l0_(\d+)", sae["path"])):
            return float(l0[1])
    return None


def _plain_name(model: str) -> str:
    """The list names some of Google's models without their owner, and Meta has renamed some of its own."""
    return model.casefold().removeprefix("google/").replace("meta-llama/meta-", "meta-llama/")


def _series(models: Collection[str]) -> dict[tuple[str, str], dict[int, float | None]]:
    """Return the stated L0 by layer, for each release of these models' streams and each of its ids with `{layer}`."""
    series: dict[tuple[str, str], dict[int, float | None]] = defaultdict(dict)
    for name, entry in _entries().items():
        if _plain_name(str(entry["model"])) not in models or _NOT_RESIDUAL.search(name):
            continue
        for sae in entry["saes"]:
            sae_id = str(sae["id"])
            # Of Gemma Scope's SAEs that are named by their L0, its makers' choice is listed again as canonical.
            if (layer := _LAYER.search(sae_id)) and "average_l0" not in sae_id:
                series[name, _LAYER.sub("{layer}", sae_id, count=1)][int(layer[0])] = sae.get("l0")
    return series


def _best(models: Collection[str], d_model: int, layers: Collection[int]) -> tuple[str, str] | None:
    series = _series(models)

    def merit(choice: tuple[str, str]) -> tuple[float, ...]:
        width = stated_width(*choice, d_model) or math.inf
        l0 = median(stated or _ADVISED_L0 for stated in series[choice].values())
        return (
            "scope" in choice[0],  # Gemma Scope, Llama Scope and Qwen Scope
            0 if layers else len(series[choice]),
            width if width <= _ADVISED_WIDTH else -width,
            -abs(math.log(l0 / _ADVISED_L0)),
        )

    usable = [
        choice for choice, at in series.items() if len(at) >= _FEWEST_LAYERS and at.keys() >= set(layers)
    ]
    return max(usable, key=merit, default=None)


def release_for(model: str, d_model: int, layers: Collection[int] = ()) -> tuple[str, str] | None:
    """Return a release of residual-stream SAEs for the model, else for its base model, and their id with `{layer}`.

    It must have all the `layers`. We prefer, in order: a Scope release; the most layers, if none are given; the most
    features up to the advised width; and the L0 nearest to the advised one.
    """
    name = _plain_name(model)
    stem = _CHAT_ENDING.sub("", name)
    return _best([name], d_model, layers) or _best([stem, f"{stem}-pt", f"{stem}-base"], d_model, layers)


def stated_width(release: str, sae_id: str, d_model: int) -> int | None:
    """The number of features, where it is known or the names give it, as in `width_65k` or `8x`."""
    for name in (sae_id, release):
        if match := re.search(r"(?:width_|-w)(\d+)([km])(?![a-z])", name):
            nominal = int(match[1]) * (10**3 if match[2] == "k" else 10**6)
            power = 2 ** round(math.log2(max(nominal, 1)))
            return power if abs(power - nominal) < 0.05 * power else nominal * 1024 // 1000
        if match := re.search(r"_(\d+)x$", name):
            return int(match[1]) * d_model
        if match := re.search(r"width-2pow(\d+)", name):
            return 2 ** int(match[1])
    return next((width for part, width in _UNSTATED_WIDTHS.items() if part in release), None)
