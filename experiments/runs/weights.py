"""The weights that a run made itself: storing them with the run, and getting them back.

A run holds its tuned model, its first seed's SAEs whole, and of later seeds the features that it chose. Earlier
releases left all of that in the stage cache, where it is found by its digest.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Features, FeatureSets
from refusal_bench.benchmark.saes.loading import read_config, save_features
from refusal_bench.experiments.cache import Cache, Stored, saes_digest
from refusal_bench.experiments.core.experiment import PREPARED, Context
from refusal_bench.tracking.records import METHODS, Run
from refusal_bench.tracking.writer import RunWriter

TUNED_MODEL = "tuned_model"
_COMBINATIONS = 4096
"""The most ways in which cached SAEs of the other layers are matched with one of the first."""


def _sae_folder(sae_seed: int, layer: int) -> str:
    return f"saes/seed_{sae_seed}/layer_{layer}"


def features_artifact(sae_seed: int) -> str:
    """Return the name of the file that holds a seed's R, its H and each method's global set."""
    return f"{PREPARED}/features_of_seed_{sae_seed}.json"


def store_tuned_model(writer: RunWriter, ctx: Context) -> None:
    if ctx.suite.tune.enabled and ctx.plan.tune_steps[0] > 0:
        writer.log_folder(TUNED_MODEL, ctx.model.weights.path)


def _unstacked(features: Features, saes: Mapping[int, Stored], seed: int) -> Features:
    """Turn indices into the stack of all seeds' SAEs into indices into this seed's `saes`."""
    return (
        tuple(replace(f, index=f.index - seed * read_config(saes[f.layer].path)["d_sae"]) for f in features)
        if seed
        else features
    )


def store_saes(writer: RunWriter, ctx: Context) -> None:
    """Log each seed's feature sets, and the SAEs behind them if they were trained here."""
    writer.log_digests(ctx.digests)
    sections = map(ctx.suite.section, ctx.plan.experiments)
    named = {method for section in sections for method in getattr(section, "methods", ())}
    methods = [method for method in selection.installed() if method in METHODS or method in named]
    for seed, model in enumerate(ctx.model.seeds):
        sets = ctx.circuits[seed].sets | {m: ctx.methods.discoveries[seed].features(m) for m in methods}
        sets = {key: _unstacked(features, model.sae_folders, seed) for key, features in sets.items()}
        saved = FeatureSets("all", "global", sets, ctx.digests | {"saes": saes_digest(model.sae_folders)})
        writer.log_artifacts({features_artifact(seed): saved.to_json()})
        for layer, sae in model.sae_folders.items() if ctx.suite.sae.is_trained else ():
            if seed == 0:
                writer.log_folder(_sae_folder(seed, layer), sae.path)
            elif used := {f.index for features in sets.values() for f in features if f.layer == layer}:
                with TemporaryDirectory() as scratch:
                    save_features(sae.path, used, Path(scratch, "sae"))
                    writer.log_folder(_sae_folder(seed, layer), Path(scratch, "sae"))


def _holder(run: Run) -> Run:
    """Return the run that stores the weights. For a rejudged run, that is its source."""
    while run.load_source and not run.folders:
        run = run.load_source()
    return run


def _fetched(run: Run, name: str, cache: Cache) -> Stored:
    return cache.folder("stored", [run.run_id, name], run.folders[name])


def _lost(run: Run, what: str, cache: Cache) -> InputError:
    return InputError(
        f"Run {run.run_id[:8]} was made before runs held their own {what}, and the stage cache at {cache.root} does "
        "not have them. Set REFUSAL_BENCH_CACHE to the cache that it ran with, or run the suite again."
    )


def tuned_weights(run: Run, cache: Cache) -> Stored:
    """Return the folder of the model that the run tuned."""
    if cached := cache.find("tune", run.digests.get("model", "")):
        return cached
    if TUNED_MODEL in (holder := _holder(run)).folders:
        return _fetched(holder, TUNED_MODEL, cache)
    raise _lost(run, "tuned weights", cache)


def _saes_in_cache(cache: Cache, layers: Sequence[int], wanted: str) -> dict[int, Stored] | None:
    """Find the cached SAEs whose joint digest is `wanted`.

    A run has one digest for all its SAEs. They were trained one after another, so those nearest in time are tried.
    """
    trained_at: dict[int, dict[Stored, float]] = {layer: {} for layer in layers}
    for sae in cache.stored("sae"):
        hook = re.search(r"\d+", read_config(sae.path).get("hook_name") or "")
        if hook and int(hook[0]) in layers:
            trained_at[int(hook[0])][sae] = (sae.path / "cfg.json").stat().st_mtime
    first, *others = trained_at.values()
    nearest = max(2, int(_COMBINATIONS ** (1 / max(1, len(others)))))
    for anchor, time in first.items():
        options = [sorted(times, key=lambda sae: abs(times[sae] - time))[:nearest] for times in others]
        for rest in product(*options):
            saes = dict(zip(layers, (anchor, *rest), strict=True))
            if saes_digest(saes) == wanted and all(cache.find("sae", sae.digest) for sae in saes.values()):
                return saes
    return None


def trained_saes(run: Run, layers: Sequence[int], cache: Cache, sae_seed: int = 0) -> dict[int, Stored]:
    """Return the folders of the SAEs that the run trained, by layer."""
    holder = _holder(run)
    names = {layer: _sae_folder(sae_seed, layer) for layer in layers}
    if stored := {
        layer: _fetched(holder, name, cache) for layer, name in names.items() if name in holder.folders
    }:
        return stored
    if cached := _saes_in_cache(cache, layers, run.digests.get("saes", "")):
        return cached
    raise _lost(run, "SAEs", cache)
