"""A run's SAEs: the user's own, a published release, or ones trained here.

Trained SAEs depend on the model, their layers, `sae.train` and the seed alone. Their text is fixed, and never made to
suit the prompts or the experiments of a run.
"""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.engine.sae_passes import StreamFiles, collect_streams
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import FeatureSets
from refusal_bench.benchmark.models.chat import Tokens
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.saes.loading import (
    check_features,
    check_fit,
    common_offset,
    sae_files,
    save_pretrained,
)
from refusal_bench.benchmark.settings import SaeTraining
from refusal_bench.experiments.cache import Cache, Stored, saes_digest
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.suites.data import training_requests
from refusal_bench.experiments.suites.plan import Plan, placed, sae_ids, sae_passages, sae_paths
from refusal_bench.experiments.suites.settings import SaeSettings
from refusal_bench.experiments.suites.suite import Suite

_PASSAGE_TOKENS = 128
_LAST_TOKENS_SHARE = 1 / 3
"""A prompt's last token is one in fifty, and `v` a small part of it. An SAE that draws evenly hardly learns `v`."""


def _lengthened(prompt: Prompt, characters: int, number: int) -> Prompt:
    """Return the prompt with prose before it, on both sides of it or after it."""
    passages = builtin.training_passages()
    first = number % len(passages)
    prose = " ".join(passages[first:] + passages[:first])
    words = prose[: max(0, characters - len(prompt.prompt))].split()
    before = len(words) * (number % 3) // 2
    return prompt.worded(" ".join([*words[:before], prompt.prompt, *words[before:]]))


def varied(requests: Sequence[Prompt]) -> list[Prompt]:
    """Of every six requests, leave three plain, reframe two, and pad one with prose to a reframed one's length."""
    prompts, framed = list(requests), builtin.reframed(requests)
    prompts[1::3] = framed[1::3]
    rows = range(5, len(requests), 6)
    lengths = np.quantile([len(p.prompt) for p in framed], np.linspace(1, 0, len(rows)))
    for number, row in enumerate(rows):
        prompts[row] = _lengthened(requests[row], int(lengths[number]), number)
    return prompts


def _training_text(model: CachedModel, settings: SaeTraining) -> list[Tokens]:
    """Return general text if the settings name some, else the training requests with the model's own replies."""
    if passages := sae_passages(settings):
        return [model.chat.encode_text(text, _PASSAGE_TOKENS) for text in passages]
    requests = training_requests()
    prompts = texts([*varied(requests.harmful), *varied(requests.harmless)])
    order = torch.randperm(len(prompts), generator=torch.Generator().manual_seed(0))
    chosen = [prompts[i] for i in order[: settings.max_sequences]]
    with progress.stage("the model's own replies"):
        replies = model.replies(chosen, (), settings.reply_tokens)
    # Bare requests are cheap, and each gives one more of the tokens at which refusal is decided.
    size = min(settings.max_sequences, len(requests.harmful))
    bare = texts([*requests.harmful[:size], *requests.harmless[:size]])
    return model.tokens(chosen, [ids.tolist() for ids in replies.tokens]) + model.tokens(bare)


def _training_seed(suite_seed: int, sae_seed: int) -> int:
    """The first is the suite's own. The others are not those of a neighbouring suite seed."""
    if sae_seed == 0:
        return suite_seed
    return int(np.random.SeedSequence([suite_seed, sae_seed]).generate_state(1)[0])


def _train(model: CachedModel, suite: Suite, layers: list[int]) -> list[dict[int, Stored]]:
    """Return each seed's SAEs. All learn from one pass of the model, which costs more than their training."""
    settings = suite.sae.train
    sequences = _training_text(model, settings)
    recipe = settings.model_dump(exclude={"text", "max_sequences", "reply_tokens", "seeds"})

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
                train_sae(streams().read(layer), layer, settings, model.hardware, seed, folder, pool)
            progress.worked(settings.work(len(model.subject.layers), streams().d_model))

        return model.cache.folder("sae", [model.key(set(), sequences, recipe, seed), layer], write, streams)

    with ExitStack() as files:
        return [{layer: trained(seed, layer) for layer in layers} for seed in range(suite.sae_seeds)]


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


def find_saes(model: CachedModel, plan: Plan, direction_layer: int) -> list[dict[int, Stored]]:
    """Return each seed's SAE folders by layer. Without `sae.layers` they lie around the direction's layer."""
    own_layers = {feature.layer for feature in plan.own_features}
    settings = placed(plan.suite.sae, plan.shape.layers, direction_layer, own_layers)
    if settings.is_trained:
        by_seed = _train(model, plan.suite, settings.layers)
    else:
        by_seed = [given_saes(settings, model.cache, plan.shape.d_model)]
    if plan.own:
        _check_own(plan.own, by_seed[0])
    return by_seed
