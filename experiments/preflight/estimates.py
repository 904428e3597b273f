"""Rough estimates of a run's time and memory. Time is its `workload` at this machine's measured speed."""

import json
import os
import subprocess
import sys
from collections.abc import Collection
from datetime import date
from functools import cache
from pathlib import Path

from refusal_bench.benchmark.devices import hardware
from refusal_bench.benchmark.devices.hardware import Speed, is_packed, row_bytes
from refusal_bench.benchmark.errors import RunError
from refusal_bench.benchmark.saes.loading import INDEPENDENT, read_config
from refusal_bench.benchmark.saes.releases import stated_width
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.preflight.model_facts import Size
from refusal_bench.experiments.preflight.workload import Load
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.plan import sae_ids, sae_paths
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.tracking.process import this_host

_SHARE_OF_PEAK = 0.75
"""A model's matrix products run at about this share of the measured rate, with all that lies between them."""
_OPERATIONS_A_LAYER = 300
"""The overhead of Python and small kernels in a layer, counted in calls of an empty operation."""
_SHARE_OF_ROWS, _TOKENS_READ_A_ROW = 0.6, 4
"""How full a step is on average, and the prompt tokens of a pass for each row of the batch size."""
_SECONDS_TO_START, _SECONDS_TO_SCORE = 20, 1

_FLOAT32 = 4
_LIBRARY_BYTES = 900 * 10**6
_READER_WEIGHTS = 240 * 10**6
"""The layers that the learned judge keeps, with its embeddings."""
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


def seconds(loads: Collection[Load], experiments: int, model: Size, machine: Speed, rows: int) -> float:
    """Return the time of these loads in batches of `rows`. Every expert of a mixture counts as active."""
    head = model.d_model * model.vocabulary
    body = model.parameters - (head if model.tied else 2 * head)
    read, written = sum(load.read for load in loads), sum(load.written for load in loads)
    products = 2 * (read * body + written * (body + head)) / (_SHARE_OF_PEAK * machine.flops)
    passes = written / (_SHARE_OF_ROWS * rows) + read / (_TOKENS_READ_A_ROW * rows)
    per_pass = model.parameters / machine.weights + model.layers * _OPERATIONS_A_LAYER / machine.calls
    return _SECONDS_TO_START + _SECONDS_TO_SCORE * experiments + products + passes * per_pass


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
        width = sae.train.recipe(d_model).d_sae
        if 2 * suite.sae_seeds > _COPIES_WITH_ADAM:
            return {"every seed's SAE of one layer, twice": 2 * suite.sae_seeds * width * feature_bytes}
        return {"one SAE in training": _COPIES_WITH_ADAM * width * feature_bytes}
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
    if suite.screening_judge.kind == "learned":
        parts["judge"] = _READER_WEIGHTS * weight_bytes
    parts["libraries"] = _LIBRARY_BYTES
    return parts
