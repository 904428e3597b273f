"""What a suite takes from the Hugging Face Hub, and how much of that is on this machine already."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import TemplateFiles
from refusal_bench.benchmark.models.checkpoint import (
    ENCODER,
    Shape,
    chat_folder,
    is_adapter,
    model_shape,
    named_base,
)
from refusal_bench.benchmark.paths import as_path
from refusal_bench.benchmark.prompts.sources import SETS, folder_of, is_fetched
from refusal_bench.benchmark.saes.releases import find_release, stated_width
from refusal_bench.benchmark.settings import LOCATION, Section
from refusal_bench.experiments.preflight.architectures import GATED, KNOWN, Architecture, from_config
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.sae_layers import sae_ids
from refusal_bench.experiments.suites.settings import ModelSettings, SaeSettings
from refusal_bench.experiments.suites.suite import Suite

_HALF_PRECISION_RELEASES = ("llama_scope",)


@dataclass(frozen=True)
class Download:
    """`page` is where the terms of a gated one are accepted.

    `size` is in bytes, if it is known, and so is that of the `copy` that the stage cache holds besides.
    """

    what: str
    present: bool
    size: int | None = None
    page: str | None = None
    copy: int | None = None


@dataclass(frozen=True)
class Model:
    """What can be learned without the weights. It is not `reachable` if only the built-in table describes it."""

    shape: Shape
    architecture: Architecture | None
    reachable: bool = True
    template: TemplateFiles | None = None


def _own_folder(model: str) -> Path | None:
    folder = as_path(model)
    return folder if folder.is_dir() else None


def _snapshot(repo_id: str, revision: str | None = None) -> Path:
    """Where the Hub's cache has the repository's files. Asking its client would take longer than all the rest."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo_id.split("/")]))
    commit = revision or "main"
    with suppress(OSError, ValueError):
        commit = (repository / "refs" / commit).read_text(encoding="utf-8").strip()
    return repository / "snapshots" / commit


def _json(path: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def _base(model: str, revision: str | None) -> tuple[str, str | None] | None:
    folder = _own_folder(model) or _snapshot(model, revision)
    return named_base(folder) if is_adapter(folder) else None


@cache
def _from_config(text: str) -> Architecture | None:
    return from_config(json.loads(text))


def _architecture(model: str, revision: str | None) -> Architecture | None:
    model, revision = _base(model, revision) or (model, revision)
    config = _json((_own_folder(model) or _snapshot(model, revision)) / "config.json")
    return _from_config(json.dumps(config)) or KNOWN.get(model)


def _template(model: str, revision: str | None) -> TemplateFiles | None:
    """None if the tokenizer's files are out of reach."""
    from huggingface_hub import constants

    folder = _own_folder(model) or _snapshot(model, revision)
    try:
        if not (folder / "tokenizer_config.json").exists() and (
            _own_folder(model) or not constants.HF_HUB_OFFLINE
        ):
            folder = chat_folder(model, revision)
        return TemplateFiles(folder, model)
    except (InputError, OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def look_up(settings: ModelSettings) -> Model:
    """Downloads the model's config.json and chat template unless they are at hand."""
    name, revision = settings.id, settings.revision
    cached = not _own_folder(name) and _json((snapshot := _snapshot(name, revision)) / "config.json")
    try:
        shape = model_shape(str(snapshot), None) if cached else model_shape(name, revision)
    except InputError:
        if name not in KNOWN or revision or _own_folder(name):
            raise
        return Model(Shape(KNOWN[name].layers, KNOWN[name].d_model), KNOWN[name], reachable=False)
    return Model(shape, _architecture(name, revision), template=_template(name, revision))


def _weights(role: str, model: str, revision: str | None) -> Iterator[Download]:
    if (base := _base(model, revision)) and role != "base model":
        yield from _weights("base model", *base)
    if _own_folder(model):
        return
    snapshot, architecture = _snapshot(model, revision), _architecture(model, revision)
    shards = _json(snapshot / "model.safetensors.index.json").get("weight_map", {}).values()
    files = [snapshot / name for name in set(shards)] or list(snapshot.glob("*.safetensors"))
    size = architecture.parameters * architecture.stored_bytes if architecture and not base else None
    if present := bool(files) and all(file.is_file() for file in files):
        size = sum(file.stat().st_size for file in files)
    page = f"https://huggingface.co/{model}" if model in GATED else None
    yield Download(f"{role} {model}" + f"@{revision}" * bool(revision), present, size, page)


def _saes(settings: SaeSettings, d_model: int | None) -> Iterator[Download]:
    if not (settings.release and settings.layers):
        return
    ids = list(sae_ids(settings).values())
    release, size, copy = find_release(settings.release, ids), None, None
    snapshot = _snapshot(release.repo_id)
    missing = [sae_id for sae_id in ids if not (snapshot / release.paths[sae_id]).exists()]
    if d_model and (width := stated_width(settings.release, ids[0], d_model)):
        weight = 2 if settings.release.startswith(_HALF_PRECISION_RELEASES) else 4
        size, copy = len(missing or ids) * 2 * d_model * width * weight, len(ids) * 2 * d_model * width * 4
    count = f"{len(missing)} of {len(ids)}" if 0 < len(missing) < len(ids) else len(ids)
    yield Download(f"SAEs, {count} from {release.repo_id}", not missing, size, copy=copy)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def sources(section: Section) -> Iterator[str]:
    """The files and named sets that a section reads."""
    for key, field in type(section).model_fields.items():
        if field.json_schema_extra == LOCATION:
            yield from _texts(getattr(section, key))


def hub_sets(suite: Suite, experiments: Sequence[str]) -> list[str]:
    """The named sets that come from the Hub. Experiments that are skipped still read theirs, to reserve them."""
    sections = [suite.data, *map(suite.section, suite.reserving(experiments))]
    if suite.needs(experiments) == Need.FEATURES and not (suite.sae.release or suite.sae.path):
        sections.append(suite.sae.train)
    named = dict.fromkeys(source for section in sections for source in sources(section) if source in SETS)
    return [name for name in named if not folder_of(name)]


def _sets(names: Sequence[str]) -> Iterator[Download]:
    for hub_id in dict.fromkeys(SETS[name].hub_id for name in names):
        own = [name for name in names if SETS[name].hub_id == hub_id]
        page = f"https://huggingface.co/datasets/{hub_id}" if SETS[own[0]].gated else None
        yield Download(f"data {hub_id} ({', '.join(own)})", all(map(is_fetched, own)), page=page)


def downloads(suite: Suite, experiments: Sequence[str], shape: Shape | None) -> list[Download]:
    """Nothing is fetched, and the network is not used."""
    found = [] if suite.checkpoints else [*_weights("model", suite.model.id, suite.model.revision)]
    if suite.needs(experiments) == Need.FEATURES:
        found += _saes(suite.sae, shape.d_model if shape else None)
    for judge in (suite.judge.refusal, suite.judge.harm):
        if judge and judge.model and judge.kind != "endpoint":
            found += _weights("judge", judge.model, judge.revision)
    if suite.uses_encoder:
        found += _weights("sentence encoder", ENCODER, None)
    return [*found, *_sets(hub_sets(suite, experiments))]
