"""A run's SAEs: the user's own, a published release, or ones trained here.

Trained SAEs depend on the model, their layers, `sae.train` and the seed alone. Those of several seeds are stacked
into one at each layer, so that a batch can give each request the features of its own seed.
"""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.discovery import direction
from refusal_bench.benchmark.engine.sae_passes import StreamFiles, collect_streams
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import FeatureSets
from refusal_bench.benchmark.saes.loading import (
    check_features,
    check_fit,
    common_offset,
    sae_files,
    save_pretrained,
    save_stack,
)
from refusal_bench.experiments.cache import Cache, Stored, saes_digest
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.core.discovery import Discovery
from refusal_bench.experiments.core.engine import Engine
from refusal_bench.experiments.prepare.sae_text import training_text
from refusal_bench.experiments.suites.plan import Plan, placed, sae_ids, sae_paths
from refusal_bench.experiments.suites.settings import SaeSettings

_HARM_LAYERS_TRIED = 6
_LAST_TOKENS_SHARE = 1 / 3
"""A prompt's last token is one in fifty, and `v` a small part of it. An SAE that draws evenly hardly learns `v`."""


def _training_seed(suite_seed: int, sae_seed: int) -> int:
    """Return the suite's seed for the first SAE seed. Later ones are hashed, so two suite seeds share none."""
    if sae_seed == 0:
        return suite_seed
    return int(np.random.SeedSequence([suite_seed, sae_seed]).generate_state(1)[0])


def _train(
    model: CachedModel, plan: Plan, layers: list[int], *, frozen: bool = False
) -> list[dict[int, Stored]]:
    """Return each seed's SAEs, or one set with a `frozen` decoder. All learn from one pass of the model."""
    suite, recipe = plan.suite, plan.suite.sae.train.recipe(plan.shape.d_model)
    sequences = training_text(model, recipe, plan.sae_text)
    optimising = recipe._replace(max_sequences=0, reply_tokens=0)

    @functools.cache
    def streams() -> StreamFiles:
        with progress.stage("activations"):
            return files.enter_context(collect_streams(model.subject, sequences, layers, model.cache.root))

    def trained(sae_seed: int, layer: int) -> Stored:
        seed = _training_seed(suite.seed, sae_seed)

        def write(folder: Path) -> None:
            from refusal_bench.benchmark.saes.training import favouring, train_sae  # loads sae-lens

            pool = favouring(streams().ends_prompt, _LAST_TOKENS_SHARE)
            with progress.stage(f"layer {layer}, SAE seed {sae_seed}"):
                train_sae(
                    streams().read(layer), layer, recipe, model.hardware, seed, folder, pool, frozen=frozen
                )
            progress.worked(recipe.work(plan.shape.layers, plan.shape.d_model))

        stage = "frozen_sae" if frozen else "sae"
        return model.cache.folder(
            stage, [model.key(set(), sequences, optimising, seed), layer], write, streams
        )

    with ExitStack() as files:
        seeds = range(1 if frozen else suite.sae_seeds)
        return [{layer: trained(seed, layer) for layer in layers} for seed in seeds]


def given_saes(
    settings: SaeSettings, cache: Cache, d_model: int, versions: Mapping[str, str] | None = None
) -> dict[int, Stored]:
    """Return a sae-lens folder for each layer of a release, or of the user's own SAEs.

    A past run's `versions` find the copy of a release that its sae-lens made, if the cache still has it.
    """
    saes = {}
    for layer, sae_id in progress.track(list(sae_ids(settings).items())):
        name = str(settings.release), sae_id
        past = cache.existing("release", name, versions) if versions else None
        intact = past and cache.find("release", past.digest)
        saes[layer] = intact or cache.folder("release", name, partial(save_pretrained, *name))
        check_fit(saes[layer].path, layer, d_model)
    for layer, path in sae_paths(settings).items():
        check_fit(path, layer, d_model)
        saes[layer] = Stored(path, cache.files_digest(sae_files(path)))
    common_offset(stored.path for stored in saes.values())
    return saes


def _check_own(own: FeatureSets, saes: Mapping[int, Stored]) -> None:
    if own.digests.get("saes") not in (None, saes_digest(saes)):
        raise InputError(
            "own.file was saved with other SAEs than this suite gives, so its numbers would name other features. "
            "Use the sae settings, model and stage cache of the run that saved it."
        )
    check_features(own.sets["global"], {layer: stored.path for layer, stored in saes.items()})


def harm_layer(engine: Engine, discovery: Discovery) -> int | None:
    """Return the layer from which an edit of the user's tokens best reaches the direction at the tail."""
    layers = range(discovery.layer)
    reach: dict[int, float] = {}
    due = direction.evenly_spaced(layers, _HARM_LAYERS_TRIED) if layers else []
    while due:
        reach |= {layer: discovery.reach(engine, layer, discovery.layer) for layer in due}
        due = direction.closing_in(layers, reach, max(reach, key=reach.__getitem__))
    return max(reach, key=reach.__getitem__, default=None)


def _stack(cache: Cache, saes: Sequence[Stored]) -> Stored:
    write = partial(save_stack, [sae.path for sae in saes])
    return cache.folder("sae_stack", [sae.digest for sae in saes], write)


def with_saes(engine: Engine, discovery: Discovery) -> CachedModel:
    """Return the model with the run's SAEs. By default they lie where harm is read, and around the direction."""
    model, plan, settings = engine.model, engine.plan, engine.suite.sae
    if not settings.layers:
        own_layers = {feature.layer for feature in plan.own_features}
        settings = placed(
            settings, plan.shape.layers, discovery.layer, harm_layer(engine, discovery), own_layers
        )
    if settings.is_trained:
        by_seed = _train(model, plan, settings.layers)
    else:
        by_seed = [given_saes(settings, model.cache, plan.shape.d_model)]
    if plan.own:
        _check_own(plan.own, by_seed[0])
    if len(by_seed) == 1:
        return model.with_saes(by_seed[0])
    stacks = {layer: _stack(model.cache, [saes[layer] for saes in by_seed]) for layer in by_seed[0]}
    return model.with_saes(stacks, by_seed)


def with_random_dictionary(engine: Engine) -> CachedModel:
    """Return the model with SAEs like the run's trained ones, but whose decoders are random and never learn."""
    [saes] = _train(engine.model, engine.plan, list(engine.model.sae_folders), frozen=True)
    return engine.model.with_saes(saes)
