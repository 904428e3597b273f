"""What a suite takes from the Hugging Face Hub, how large that is, and how much of it is on this machine."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from refusal_bench.benchmark.models.checkpoint import (
    Shape,
    is_local,
)
from refusal_bench.benchmark.models.hub import ENCODER, ENCODER_COMMIT, READER, READER_COMMIT
from refusal_bench.benchmark.prompts.sources import SETS, is_fetched
from refusal_bench.benchmark.saes.releases import find_release, stated_width
from refusal_bench.benchmark.settings import as_path
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.preflight.model_facts import (
    GATED_MODELS,
    adapter_base,
    hub_listing,
    local_folder,
    weights_here,
    weights_listed,
)
from refusal_bench.experiments.preflight.planning import hub_sets
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.plan import sae_ids
from refusal_bench.experiments.suites.settings import SaeSettings
from refusal_bench.experiments.suites.suite import Suite

_HALF_PRECISION_RELEASES = ("llama_scope",)
_SAE_WEIGHTS = re.compile(r"(?!examples|sparsity).*\.(?:safetensors|npz|pt|pth)")


@dataclass(frozen=True)
class Download:
    """Something that a run takes from the Hub. If it is gated, `page` is where its terms are accepted.

    `size` is its bytes, and `copy` those of the converted copy in the stage cache. Either is None if not known.
    """

    what: str
    present: bool
    size: int | None = None
    page: str | None = None
    copy: int | None = None


def _stored_bytes(weights: Mapping[str, int]) -> int:
    """Return the weights' size. A dtype's name gives its bits, as in BF16; one without a number takes a byte."""

    def bits(dtype: str) -> int:
        number = re.search(r"\d+", dtype)
        return int(number[0]) if number else 8

    return sum(count * bits(dtype) for dtype, count in weights.items()) // 8


def _newest(model: str, revision: str | None) -> str | None:
    """Return the commit that the Hub now has for the revision, or the revision itself if the Hub does not say."""
    listing = hub_listing(model, revision)
    return listing.sha if listing and listing.sha else revision


def _model_download(role: str, model: str, revision: str | None, *, follow: bool = True) -> Download:
    here = weights_here(model, revision)
    if here and follow:
        here = weights_here(model, _newest(model, revision))
    size = _stored_bytes(here or weights_listed(model, revision))
    name = f"{model}@{revision}" if revision not in (None, ENCODER_COMMIT, READER_COMMIT) else model
    page = f"https://huggingface.co/{model}" if model in GATED_MODELS else None
    return Download(f"{role} {name}", bool(here), size or None, page)


def _model_downloads(role: str, model: str, revision: str | None) -> Iterator[Download]:
    if (base := adapter_base(model, revision)) and not as_path(base[0]).is_dir():
        yield _model_download("base model", *base, follow=False)
    if not is_local(model):
        yield _model_download(role, model, revision)


def _has_sae_weights(path: Path) -> bool:
    """A download that was cut short leaves the SAE's folder with its settings alone."""
    return any(file.is_file() and _SAE_WEIGHTS.fullmatch(file.name) for file in (path, *path.rglob("*")))


def _sae_download(release_name: str, settings: SaeSettings, d_model: int) -> Download:
    ids = list(sae_ids(settings).values())
    release = find_release(release_name, ids)
    folder = local_folder(release.repo_id)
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
    for judge, _ in suite.judge.with_questions:
        if judge.model and judge.kind != "endpoint":
            yield from _model_downloads("judge", judge.model, judge.revision)
    if suite.screening_judge.kind == "learned" and suite.model.id != READER:
        yield _model_download("judge's reader", READER, READER_COMMIT, follow=False)
    if suite.data.max_similarity < 1:
        yield _model_download("sentence encoder", ENCODER, ENCODER_COMMIT, follow=False)
    yield from _data_downloads(hub_sets(suite, experiments))
