"""Rough estimates of a run's time and memory, with an empty stage cache.

Time is the count of requests, which each experiment declares as `Work`, times what a request costs on this machine.
"""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from datetime import date
from functools import cache
from pathlib import Path

from refusal_bench.benchmark.devices import hardware
from refusal_bench.benchmark.devices.hardware import TOKENS_PER_ROW, Speed, is_packed, row_bytes
from refusal_bench.benchmark.errors import RunError
from refusal_bench.benchmark.saes.loading import INDEPENDENT, read_config
from refusal_bench.benchmark.saes.releases import stated_width
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.preflight.downloads import Size
from refusal_bench.experiments.suites.data import Data, source_name
from refusal_bench.experiments.suites.declaration import Need, Sizes, Work, declared
from refusal_bench.experiments.suites.plan import sae_ids, sae_paths
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.tracking.process import this_host

_PROMPT_TOKENS = 22
_TRAINING_PROMPTS = 775
_SHARE_OF_PEAK = 0.75
"""A model's matrix products run at about this share of the measured rate, with all that lies between them."""
_OPERATIONS_A_LAYER = 300
"""In calls of an operation that does no work: what Python and small kernels add to a layer."""
_SHARE_OF_FIRST_SEED = 0.7
"""A further SAE seed makes no choices, and finds the replies that need no features in the cache."""
_SECONDS_TO_START, _SECONDS_TO_SCORE = 20, 4

_FLOAT32 = 4
_LIBRARY_BYTES = 900 * 10**6
_COPIES_WITH_ADAM = 4
"""A weight in training has its gradient and two moments beside it."""
_INDEPENDENT_RELEASES = ("gemma-scope", "llama_scope", "-andyrdt")


@cache
def measured(device: str, dtype: str) -> Speed | None:
    """Return this machine's speed, or None if it cannot be measured.

    It is measured once a day, in a process of its own so that this one need not import torch.
    """

    def write(folder: Path) -> None:
        command = [sys.executable, "-P", "-m", hardware.__name__, device, dtype]
        (folder / "speed.json").write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)

    limits = [os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")]
    try:
        stored = Cache().folder("speed", [this_host(), str(date.today()), limits, device, dtype], write)
    except (subprocess.CalledProcessError, RunError):
        return None
    return Speed(*json.loads((stored.path / "speed.json").read_bytes()))


def _sizes(suite: Suite, data: Data | None) -> Sizes:
    """Return the sizes of the splits, or the most that the suite allows if the prompts are not here."""
    discovery, validation = suite.data.discovery_size, suite.data.validation_size
    harmless = suite.data.test_size or suite.data.sample_size
    tests = dict.fromkeys(map(source_name, suite.data.test or [suite.data.harmful]), harmless)
    if data:
        discovery, validation = len(data.discovery.harmful), len(data.validation.harmful)
        tests = {name: len(split.harmful) for name, split in data.tests.items()}
        harmless = len(next(iter(data.tests.values())).harmless)
    test = next(iter(tests.values()))
    return Sizes(
        discovery=test if suite.data.discover_on == "test" else discovery,
        validation=validation,
        choosing=min(validation, suite.selection.choose_on or validation),
        test=test,
        test_sets=sum(tests.values()) / test,
        multipliers=len(suite.multipliers),
        saes=len(suite.sae.layers) or suite.sae.count,
        by_test_set=tests,
        harmless_test=harmless,
    )


def _preparation(suite: Suite, need: Need, sizes: Sizes, depth: int) -> Iterator[Work]:
    """Yield the requests of the tune, and of finding the direction, the SAEs and the features."""
    discoveries = sizes.test_sets if suite.data.discover_on == "test" else 1
    if suite.tune.enabled:
        yield Work(1, _TRAINING_PROMPTS, short=True)
        yield Work(4 * suite.tune.epochs, _TRAINING_PROMPTS, answers=False)
    if need == Need.MODEL:
        return
    layers = len(suite.direction.layers) or depth
    if suite.direction.coarse:
        layers = min(layers, suite.direction.coarse + 3)
    yield Work(2, discoveries * sizes.discovery + sizes.validation, short=True)
    yield Work(2 * discoveries, sizes.discovery, answers=False)
    yield Work(3 * layers, sizes.choosing, answers=False)
    if need == Need.DIRECTION:
        return
    steps = 10 if suite.selection.estimator == "paper" else 1
    attributed = sizes.discovery + min(sizes.discovery, suite.selection.attribution_prompts)
    yield Work(3 * discoveries, sizes.discovery, answers=False)
    yield Work((1 + 2 * steps) * discoveries, attributed, answers=False)
    if suite.sae.is_trained:
        sequences = min(suite.sae.train.max_sequences, _TRAINING_PROMPTS)
        yield Work(suite.sae.train.reply_tokens / suite.max_new_tokens, sequences, short=True)
        yield Work(4, sequences, answers=False)


def _experiment(suite: Suite, name: str, sizes: Sizes) -> list[Work]:
    experiment, settings = declared()[name], suite.section(name)
    repeats = 1.0
    if experiment.each_seed and experiment.needs(settings) == Need.FEATURES:
        repeats += _SHARE_OF_FIRST_SEED * (suite.sae_seeds - 1)
    return [work._replace(calls=work.calls * repeats) for work in experiment.work(settings, sizes)]


def _reply_tokens(suite: Suite, *, short: bool) -> float:
    thinking = suite.model.thinking_tokens / 2 if suite.model.thinking else 0
    if short:
        return thinking + suite.max_new_tokens
    if suite.judge.refusal.judge.settled:  # about half of the replies refuse, and are cut short
        return thinking + (suite.max_new_tokens + suite.test_tokens) / 2
    return thinking + suite.test_tokens


def seconds(
    suite: Suite, experiments: Sequence[str], data: Data | None, model: Size, machine: Speed, rows: int
) -> float:
    """Return the run's time in batches of `rows`. Every expert of a mixture counts as active."""
    need, sizes = suite.needs(experiments), _sizes(suite, data)
    requests = list(_preparation(suite, need, sizes, model.layers))
    for name in experiments:
        requests += _experiment(suite, name, sizes)

    head = model.d_model * model.vocabulary
    body = model.parameters - (head if model.tied else 2 * head)
    per_weight = 2 / (_SHARE_OF_PEAK * machine.flops)
    per_pass = model.parameters / machine.weights + model.layers * _OPERATIONS_A_LAYER / machine.calls
    total = float(_SECONDS_TO_START + _SECONDS_TO_SCORE * len(experiments))
    for work in requests:
        steps, batch = 1.0, rows / 4
        if work.answers:
            steps = _reply_tokens(suite, short=work.short)
            batch = rows * min(1, TOKENS_PER_ROW / (2 * _PROMPT_TOKENS + steps))
        products = work.prompts * (_PROMPT_TOKENS * body + steps * (body + head)) * per_weight
        passes = math.ceil(work.prompts / batch) * steps * per_pass
        total += work.calls * (products + passes)

    if need == Need.FEATURES and suite.sae.is_trained:
        train = suite.sae.train
        tokens = suite.sae_seeds * sizes.saes * train.steps * train.batch_size
        weights = 2 * model.d_model * train.d_sae
        # Each weight meets three products a step, and choosing the top features takes as long again.
        total += tokens * 6 * weights * per_weight
    return total


def _sae_memory(suite: Suite, d_model: int) -> dict[str, int | None]:
    """One SAE is loaded at a time, but one whose features compete stays whole at each layer that is edited."""
    sae, feature_bytes = suite.sae, 2 * d_model * _FLOAT32
    if sae.path:
        configs = [read_config(path) for path in sae_paths(sae).values()]
        width = max(config.get("d_sae") or 0 for config in configs)
        independent = all(config.get("architecture", "standard") in INDEPENDENT for config in configs)
    elif sae.release:
        width = max(stated_width(sae.release, sae_id, d_model) or 0 for sae_id in sae_ids(sae).values())
        independent = any(part in sae.release for part in _INDEPENDENT_RELEASES)
    else:
        return {"one SAE in training": _COPIES_WITH_ADAM * sae.train.d_sae * feature_bytes}
    if independent or len(sae.layers) == 1:
        return {"one SAE": width * feature_bytes or None}
    return {f"up to {len(sae.layers)} SAEs": len(sae.layers) * width * feature_bytes or None}


def memory(
    suite: Suite, need: Need, model: Size, weight_bytes: int, rows: int, machine: Speed | None
) -> dict[str, int | None]:
    """Return the bytes on the device by what takes them, with None where that is not known."""
    model_bytes = model.parameters * weight_bytes
    parts: dict[str, int | None] = {"model": model_bytes}
    if (
        machine
        and machine.dtype != "float16"
        and suite.model.fast
        and is_packed(machine.device, model_bytes, machine.memory)
    ):
        parts["its packed copy"] = model_bytes
    if suite.tune.enabled:
        trained = model.parameters * (1 - suite.tune.frozen_share)
        parts["tune"] = round(trained * (_COPIES_WITH_ADAM * _FLOAT32 - weight_bytes))
    if need == Need.FEATURES:
        parts |= _sae_memory(suite, model.d_model)
    parts["batch"] = rows * row_bytes(model.layers, model.d_model, model.vocabulary, weight_bytes)
    parts["libraries"] = _LIBRARY_BYTES
    return parts
