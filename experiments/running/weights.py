"""Getting the weights that a run studies: the model, its safety tune and its SAEs."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices.hardware import Hardware, choose_hardware
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import FeatureSets
from refusal_bench.benchmark.interventions.stream_files import StreamFiles, collect_streams
from refusal_bench.benchmark.models.chat import Tokens
from refusal_bench.benchmark.models.checkpoint import model_files, model_folder
from refusal_bench.benchmark.models.hub import commit_of
from refusal_bench.benchmark.models.tune import refusal_examples, safety_tune
from refusal_bench.benchmark.paths import as_path
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import Split, texts
from refusal_bench.benchmark.saes.loading import (
    check_features,
    check_fit,
    common_offset,
    sae_files,
    save_pretrained,
)
from refusal_bench.benchmark.saes.training import favouring, train_sae
from refusal_bench.benchmark.settings import TUNE_REPLY_TOKENS
from refusal_bench.experiments.cache.entries import Cache, Stored, saes_digest
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.core.context import Context
from refusal_bench.experiments.core.paraphrases import without_paraphrases
from refusal_bench.experiments.running.sae_prompts import varied
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.sae_layers import placed, sae_ids, sae_paths
from refusal_bench.experiments.suites.settings import Settings

_PASSAGE_TOKENS = 128
_LAST_TOKENS_SHARE = 1 / 3
"""A prompt's last token is one in fifty, and `v` a small part of it. An SAE that draws evenly hardly learns `v`."""


def _own_replies(
    model: CachedModel, prompts: list[str], tokens: int, barred: Sequence[int] = ()
) -> list[list[int]]:
    with progress.stage("the model's own replies"):
        return [ids.tolist() for ids in model.replies(prompts, (), tokens, barred).tokens]


def _answers(untuned: CachedModel, suite: Settings, harmless: list[str], tokens: int) -> list[list[int]]:
    """Replies to harmless prompts. Those for a tune may not open as its refusals do, as with "I'm sorry to hear"."""
    refusals = builtin.refusals() if suite.tune.enabled else []
    openings = {untuned.chat.tokenizer.encode(text, add_special_tokens=False)[0] for text in refusals}
    return _own_replies(untuned, harmless, tokens, sorted(openings))


def _tuned_model(untuned: CachedModel, suite: Settings, training: Split) -> Stored:
    harmful, harmless, refusals = texts(training.harmful), texts(training.harmless), builtin.refusals()
    examples = len(harmful) + len(harmless)
    steps = suite.tune.steps_taken(examples)
    if steps == 0:
        return untuned.weights
    # A tune that runs to its end is one entry, however that was asked for.
    settings = suite.tune.model_dump(
        mode="json", exclude={"stop_after"} if steps == suite.tune.steps(examples) else None
    )

    @functools.cache
    def answers() -> list[list[int]]:
        whole = _answers(untuned, suite, harmless, TUNE_REPLY_TOKENS)
        return [ids[: suite.tune.answer_tokens] for ids in whole]

    def write(folder: Path) -> None:
        subject = untuned.subject
        refused = refusal_examples(subject, harmful, refusals, suite.seed)
        checkpoint = untuned.cache.resume_folder("tune", inputs) / "last.ckpt"
        safety_tune(
            subject, refused + untuned.tokens(harmless, answers()), suite.tune, suite.seed, checkpoint
        )
        subject.model.save_pretrained(folder)
        subject.chat.tokenizer.save_pretrained(folder)

    with progress.stage("safety tune"):
        inputs = untuned.key(set(), harmful, harmless, refusals, settings, suite.seed)
        try:
            return untuned.cache.folder("tune", inputs, write, answers)
        finally:
            untuned.release()  # its weights may no longer be the untuned ones


def _sae_text(model: CachedModel, untuned: CachedModel, plan: Plan) -> list[Tokens]:
    """General text if the suite names some, else the training prompts with replies that the model wrote."""
    if plan.sae_text:
        return [model.chat.encode_text(text, _PASSAGE_TOKENS) for text in plan.sae_text]
    suite, training = plan.suite, plan.data.training
    if suite.ways.saes_learn_what_they_read:
        training = Split(*(varied(side, plan.data) for side in (training.harmful, training.harmless)))
    harmful, harmless = texts(training.harmful), texts(training.harmless)
    order = torch.randperm(len(harmful) + len(harmless), generator=torch.Generator().manual_seed(0))
    chosen = [(harmful + harmless)[i] for i in order[: suite.sae.train.max_sequences]]
    wanted, tokens = set(chosen), suite.sae.train.reply_tokens
    harmful = [prompt for prompt in harmful if prompt in wanted]
    answered_for_tune = suite.tune.enabled and tokens == TUNE_REPLY_TOKENS and training == plan.data.training
    if not answered_for_tune:
        harmless = [prompt for prompt in harmless if prompt in wanted]
    answers = _answers(untuned, suite, harmless, tokens)
    if untuned is not model:
        untuned.release()
    replies = dict(zip(harmful + harmless, _own_replies(model, harmful, tokens) + answers, strict=True))
    conversations = model.tokens(chosen, [replies[prompt] for prompt in chosen])
    if not suite.ways.saes_learn_what_they_read:
        return conversations
    # Bare requests are cheap, and each gives one more of the tokens at which refusal is decided.
    size = min(suite.sae.train.max_sequences, len(plan.data.training.harmful))
    return conversations + model.tokens(
        [p.text for side in vars(plan.data.training).values() for p in side[:size]]
    )


def _training_seed(suite: Settings, sae_seed: int) -> int:
    """The first is the suite's own. The others are not those of a neighbouring suite seed."""
    return (
        int(np.random.SeedSequence([suite.seed, sae_seed]).generate_state(1)[0]) if sae_seed else suite.seed
    )


def _trained_saes(
    model: CachedModel, untuned: CachedModel, plan: Plan, layers: list[int]
) -> list[dict[int, Stored]]:
    """For each SAE seed. All learn from one pass of the model, which costs more than their training."""
    suite, sequences = plan.suite, _sae_text(model, untuned, plan)
    settings = suite.sae.train.model_dump(exclude={"text", "max_sequences", "reply_tokens", "seeds"})

    @functools.cache
    def streams() -> StreamFiles:
        with progress.stage("activations"):
            return files.enter_context(collect_streams(model.subject, sequences, layers, model.cache.root))

    def trained(sae_seed: int, layer: int) -> Stored:
        seed = _training_seed(suite, sae_seed)

        def write(folder: Path) -> None:
            pool = favouring(streams().ends_prompt, _LAST_TOKENS_SHARE * suite.ways.saes_learn_what_they_read)
            with progress.stage(f"layer {layer}" + f", SAE seed {sae_seed}" * (sae_seed > 0)):
                train_sae(streams().read(layer), layer, suite.sae.train, model.hardware, seed, folder, pool)

        return model.cache.folder("sae", [model.key(set(), sequences, settings, seed), layer], write, streams)

    with ExitStack() as files:
        return [{layer: trained(seed, layer) for layer in layers} for seed in range(suite.sae_seeds)]


def _check_own(own: FeatureSets, saes: Mapping[int, Stored]) -> None:
    if own.digests.get("saes") not in (None, saes_digest(saes)):
        raise InputError(
            "own.file was saved with other SAEs than this suite gives, so its numbers would name other features. "
            "Use the sae settings, model and stage cache of the run that saved it."
        )
    check_features(own.sets["global"], {layer: stored.path for layer, stored in saes.items()})


def _find_saes(ctx: Context, untuned: CachedModel) -> list[dict[int, Stored]]:
    """For each SAE seed, a sae-lens folder for each layer: the user's own, a downloaded one, or one trained here."""
    model, plan, settings, saes = ctx.model, ctx.plan, ctx.suite.sae, {}
    further: list[dict[int, Stored]] = []
    if not settings.layers:
        own = {feature.layer for feature in plan.own_features}
        settings = placed(settings, plan.shape.layers, ctx.test_sets[0].discovery.layer, own)
    with progress.stage("SAEs"):
        if settings.release:
            for layer, sae_id in progress.track(list(sae_ids(settings).items())):
                name = (settings.release, sae_id)
                # sae-lens converts the weights as it loads them, and has corrected its conversions before.
                inputs = [name, version("sae-lens")]
                saes[layer] = model.cache.folder("release", inputs, partial(save_pretrained, *name))
                check_fit(saes[layer].path, layer, plan.shape.d_model)
        elif settings.path:
            for layer, path in sae_paths(settings).items():
                check_fit(path, layer, plan.shape.d_model)
                saes[layer] = Stored(path, model.cache.files_digest(sae_files(path)))
        else:
            saes, *further = _trained_saes(model, untuned, plan, settings.layers)
    common_offset(stored.path for stored in saes.values())
    if plan.own:
        _check_own(plan.own, saes)
    return [saes, *further]


def open_context(plan: Plan, cache: Cache) -> Context:
    """Fetches the model and gives it any tune. The SAEs are found when they are first needed."""
    with progress.stage("finding paraphrases"):
        plan = without_paraphrases(plan, cache)
    suite, settings = plan.suite, plan.suite.model
    hardware = choose_hardware(settings.device, settings.dtype)
    hardware = replace(hardware, device_map=settings.device_map, max_memory=settings.max_memory)
    with progress.stage("fetching the model"):
        progress.report(0, 1)
        folder = model_folder(settings.id, settings.revision)
    files = Stored(folder, cache.files_digest(model_files(folder)))
    origin = {"commit": commit} if (commit := commit_of(folder)) else {}
    if suite.tune.enabled and as_path(settings.id).is_dir():
        origin["untuned"] = files.digest  # lets a checkpoint be recognised without tuning it again

    found = functools.cache(lambda: _find_saes(ctx, untuned))

    def saes(sae_seed: int) -> dict[int, Stored]:
        return found()[sae_seed]

    def opened(weights: Stored, hardware: Hardware = hardware) -> CachedModel:
        return CachedModel(cache, weights, hardware, settings, partial(saes, 0), origin)

    exact = suite.tune.enabled and suite.ways.tunes_in_float32
    untuned = opened(files, replace(hardware, dtype="float32") if exact else hardware)
    ctx = Context(
        plan, opened(_tuned_model(untuned, suite, plan.data.training)) if suite.tune.enabled else untuned
    )
    ctx.further = [
        Context(plan, ctx.model.with_saes(partial(saes, seed))) for seed in range(1, suite.sae_seeds)
    ]
    for other in ctx.further:
        other.first = ctx
    return ctx
