"""A rough estimate of the memory that a run needs on its device, from dimensions alone."""

from collections.abc import Sequence

from refusal_bench.benchmark.devices.hardware import Speed, is_packed, row_bytes
from refusal_bench.benchmark.saes.loading import INDEPENDENT, read_config
from refusal_bench.benchmark.saes.releases import stated_width
from refusal_bench.experiments.preflight.architectures import Architecture
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.sae_layers import sae_ids, sae_paths
from refusal_bench.experiments.suites.suite import Suite

_FLOAT32 = 4
_LIBRARIES = 900 * 10**6
_WITH_ADAM = 4
"""Copies of a weight in training: itself, its gradient and two moments."""
_INDEPENDENT_RELEASES = ("gemma-scope", "llama_scope")


def _saes(suite: Suite, d_model: int) -> dict[str, int | None]:
    """One SAE is loaded at a time, but one whose features compete stays whole at each layer that is edited."""
    sae, feature = suite.sae, 2 * d_model * _FLOAT32
    if sae.path:
        configs = [read_config(path) for path in sae_paths(sae).values()]
        width = max(config.get("d_sae") or 0 for config in configs)
        independent = all(config.get("architecture", "standard") in INDEPENDENT for config in configs)
    elif sae.release:
        width = max(stated_width(sae.release, sae_id, d_model) or 0 for sae_id in sae_ids(sae).values())
        independent = sae.release.startswith(_INDEPENDENT_RELEASES)
    else:
        return {"one SAE in training": _WITH_ADAM * sae.train.d_sae * feature}
    if independent or len(sae.layers) == 1:
        return {"one SAE": width * feature or None}
    return {f"up to {len(sae.layers)} SAEs": len(sae.layers) * width * feature or None}


def estimate(
    suite: Suite,
    experiments: Sequence[str],
    model: Architecture,
    weight_bytes: int,
    rows: int,
    machine: Speed | None = None,
) -> dict[str, int | None]:
    """Bytes by what takes them, with None where that is not known."""
    parts: dict[str, int | None] = {"model": model.parameters * weight_bytes}
    if (
        machine
        and machine.dtype != "float16"
        and suite.model.fast
        and is_packed(machine.device, model.parameters * weight_bytes, machine.memory)
    ):
        parts["its packed copy"] = parts["model"]
    if suite.tune.enabled:
        trained = model.parameters * (1 - suite.tune.frozen_share)
        parts["tune"] = round(trained * (_WITH_ADAM * _FLOAT32 - weight_bytes))
    if suite.needs(experiments) == Need.FEATURES:
        parts |= _saes(suite, model.d_model)
    return parts | {
        "batch": rows * row_bytes(model.layers, model.d_model, model.vocabulary, weight_bytes),
        "libraries": _LIBRARIES,
    }
