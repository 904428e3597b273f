"""A rough estimate of a run's time with an empty stage cache, from its sizes and this machine's measured speed."""

import json
import math
import os
import subprocess
import sys
from datetime import date
from functools import cache
from pathlib import Path

from refusal_bench.benchmark.devices import hardware
from refusal_bench.benchmark.devices.hardware import TOKENS_PER_ROW, Speed
from refusal_bench.benchmark.errors import RunError
from refusal_bench.experiments.cache.entries import Cache
from refusal_bench.experiments.preflight.architectures import Architecture
from refusal_bench.experiments.suites.declaration import Need, Sizes, Work, declared
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.tracking.process import this_host

_PROMPT_TOKENS = 22
_TRAINING_PROMPTS = 775
_SHARE_OF_PEAK = 0.75
"""A model's matrix products run at about this share of the measured rate, with all that lies between them."""
_OPERATIONS_A_LAYER = 300
"""In calls of an operation that does no work: what Python and small kernels add to a layer."""
_SECONDS_TO_START, _SECONDS_TO_SCORE = 20, 4


@cache
def measured(device: str, dtype: str) -> Speed | None:
    """Measured once a day, in a process of its own so that this one need not import torch. None if that fails."""

    def write(folder: Path) -> None:
        command = [sys.executable, "-P", "-m", hardware.__name__, device, dtype]
        (folder / "speed.json").write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)

    limits = [os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")]
    try:
        stored = Cache().folder("speed", [this_host(), str(date.today()), limits, device, dtype], write)
    except (subprocess.CalledProcessError, RunError):
        return None
    return Speed(*json.loads((stored.path / "speed.json").read_bytes()))


def _sizes(suite: Suite, plan: Plan | None) -> Sizes:
    discovery, validation, test = suite.data.discovery_size, suite.data.validation_size, suite.data.test_size
    if plan:
        discovery, validation = len(plan.data.discovery.harmful), len(plan.data.validation.harmful)
        test = sum(len(split.harmful) for split in plan.data.tests.values()) // len(plan.data.tests)
    return Sizes(
        discovery if (suite.protocol == "holdout") else test,
        validation,
        min(validation, suite.selection.choose_on or validation),
        test,
        max(1, len(suite.data.test)),
        len(suite.multipliers),
        len(suite.sae.layers) or suite.sae.count,
    )


def _shared_work(suite: Suite, need: Need, sizes: Sizes, depth: int) -> list[Work]:
    """Of finding the direction, the SAEs and the features."""
    work = []
    if suite.tune.enabled:
        work += [
            Work(1, _TRAINING_PROMPTS, short=True),
            Work(4 * suite.tune.epochs, _TRAINING_PROMPTS, answers=False),
        ]
    if need >= Need.DIRECTION:
        layers = (
            (suite.direction.coarse or 0) + 3
            if suite.direction.coarse
            else len(suite.direction.layers) or depth
        )
        work += [
            Work(2, sizes.discovery + sizes.validation, short=True),
            Work(2, sizes.discovery, answers=False),
        ]
        work.append(Work(3 * layers * (suite.protocol == "holdout"), sizes.choosing, answers=False))
    if need == Need.FEATURES:
        steps = 10 if suite.selection.estimator == "paper" or suite.protocol == "paper" else 1
        attributed = sizes.discovery + min(sizes.discovery, suite.selection.attribution_prompts)
        work += [Work(3, sizes.discovery, answers=False), Work(1 + 2 * steps, attributed, answers=False)]
    if need == Need.FEATURES and not (suite.sae.release or suite.sae.path):
        sequences, share = (
            min(suite.sae.train.max_sequences, _TRAINING_PROMPTS),
            suite.sae.train.reply_tokens / suite.max_new_tokens,
        )
        work += [
            Work(share, sequences, short=True),
            Work(4, sequences, answers=False),
        ]
    return work


def seconds(
    suite: Suite, experiments: list[str], plan: Plan | None, model: Architecture, machine: Speed, rows: int
) -> float:
    need, sizes = suite.needs(experiments), _sizes(suite, plan)
    work = _shared_work(suite, need, sizes, model.layers)
    seeds = suite.sae_seeds
    for name in experiments:
        experiment, settings = declared()[name], suite.section(name)
        repeats = seeds if experiment.each_seed and experiment.needs(settings) == Need.FEATURES else 1
        # A further seed makes no choices, and finds the replies that need no features in the cache.
        work += (
            own._replace(calls=own.calls * (1 + 0.7 * (repeats - 1)))
            for own in experiment.work(settings, sizes)
        )
    thinking = suite.model.thinking * suite.model.thinking_tokens / 2
    # About half of the test replies refuse, and may be cut short.
    tested = (
        (suite.max_new_tokens + suite.test_tokens) / 2
        if suite.judge.refusal.judge.settled
        else suite.test_tokens
    )
    per_weight = 2 / (_SHARE_OF_PEAK * machine.flops)
    body, head = model.active - model.embedding, model.d_model * model.vocabulary
    per_call = model.parameters / machine.weights + model.layers * _OPERATIONS_A_LAYER / machine.calls
    total = 0.0
    for calls, prompts, answers, short in work:
        reply = thinking + (suite.max_new_tokens if short else tested)
        steps = reply if answers else 1
        at_once = rows * min(1, TOKENS_PER_ROW / (2 * _PROMPT_TOKENS + reply)) if answers else rows / 4
        products = prompts * (_PROMPT_TOKENS * body + steps * (body + head)) * per_weight
        total += calls * (products + math.ceil(prompts / at_once) * steps * per_call)
    if need == Need.FEATURES and not (suite.sae.release or suite.sae.path):
        train = suite.sae.train
        # Each weight meets three products a step, and choosing the top features takes as long again.
        total += (
            seeds
            * sizes.saes
            * train.steps
            * train.batch_size
            * 12
            * model.d_model
            * train.d_sae
            * per_weight
        )
    return _SECONDS_TO_START + _SECONDS_TO_SCORE * len(experiments) + total
