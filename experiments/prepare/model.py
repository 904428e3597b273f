"""The weights that a run studies: the model as it is fetched, and after any safety tune."""

import functools
from dataclasses import replace
from pathlib import Path

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices.hardware import choose_hardware
from refusal_bench.benchmark.models.checkpoint import model_files, model_folder
from refusal_bench.benchmark.models.hub import commit_of
from refusal_bench.benchmark.models.tune import refusal_examples, safety_tune
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.settings import TUNE_REPLY_TOKENS, as_path
from refusal_bench.experiments.cache import Cache, Stored
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.settings import ModelSettings


def open_model(settings: ModelSettings, cache: Cache, weights: Stored | None = None) -> CachedModel:
    """Return the model that the settings name, or those `weights` served as the settings say. Nothing is loaded."""
    hardware = choose_hardware(settings.device, settings.dtype)
    hardware = replace(hardware, device_map=settings.device_map, max_memory=settings.max_memory)
    if weights:
        return CachedModel(cache, weights, hardware, settings, {})
    with progress.stage("fetching the model"):
        progress.report(0, 1)
        folder = model_folder(settings.id, settings.revision)
    origin = {"commit": commit} if (commit := commit_of(folder)) else {}
    return CachedModel(
        cache, Stored(folder, cache.files_digest(model_files(folder))), hardware, settings, origin
    )


def _tuned_weights(untuned: CachedModel, plan: Plan) -> Stored:
    tune, seed = plan.suite.tune, plan.suite.seed
    harmful, harmless = texts(plan.data.training.harmful), texts(plan.data.training.harmless)
    refusals = builtin.refusals()
    taken, whole = plan.tune_steps
    # A tune that runs to its end is one entry, however that was asked for.
    settings = tune.model_dump(mode="json", exclude={"stop_after"} if taken == whole else None)
    inputs = untuned.key(set(), harmful, harmless, refusals, settings, seed)

    @functools.cache
    def answers() -> list[list[int]]:
        """Return the model's replies to the harmless prompts, barred from opening as a refusal does."""
        encode = untuned.chat.tokenizer.encode
        openings = sorted({encode(text, add_special_tokens=False)[0] for text in refusals})
        with progress.stage("the model's own replies"):
            replies = untuned.replies(harmless, (), TUNE_REPLY_TOKENS, openings)
        return [ids[: tune.answer_tokens].tolist() for ids in replies.tokens]

    def write(folder: Path) -> None:
        untuned.check_gradients()
        subject = untuned.subject
        examples = refusal_examples(subject, harmful, refusals, seed) + untuned.tokens(harmless, answers())
        checkpoint = untuned.cache.resume_folder("tune", inputs) / "last.ckpt"
        safety_tune(subject, examples, tune, seed, checkpoint)
        subject.model.save_pretrained(folder)
        subject.chat.tokenizer.save_pretrained(folder)

    try:
        return untuned.cache.folder("tune", inputs, write, answers)
    finally:
        untuned.release()


def tuned(model: CachedModel, plan: Plan) -> CachedModel:
    """Return the model after the plan's safety tune, which is made in float32 so that rounding cannot steer it."""
    settings, weights = plan.suite.model, model.weights
    origin = {name: digest for name, digest in model.digests.items() if name == "commit"}
    if as_path(settings.id).is_dir():
        origin["untuned"] = weights.digest  # lets a checkpoint be recognised without tuning it again
    if plan.tune_steps[0] > 0:
        exact = CachedModel(model.cache, weights, replace(model.hardware, dtype="float32"), settings, {})
        with progress.stage("safety tune"):
            weights = _tuned_weights(exact, plan)
    return CachedModel(model.cache, weights, model.hardware, settings, origin)
