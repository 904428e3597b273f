"""Reading and writing the folders of SAEs, and refusing those that do not fit the model."""

import json
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from refusal_bench.benchmark.errors import InputError, first_line
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.saes import sparsify
from refusal_bench.benchmark.saes.releases import l0_by_dashboard

INDEPENDENT = ("standard", "jumprelu", "gated")
"""The architectures in which a feature can be computed without the others."""

_PER_TOKEN = (*INDEPENDENT, "topk", "abstopk", "matching_pursuit")
_BEFORE = r"blocks\.(\d+)\.hook_(?:resid_pre|in)"
_AFTER = r"blocks\.(\d+)\.hook_(?:resid_post|out)|(?:model\.)?(?:language_model\.)?layers\.(\d+)"
_SCALER = "activation_scaler.json"
_WEIGHTS = "sae_weights.safetensors"


def read_config(folder: Path) -> dict[str, Any]:
    """Return a saved SAE's settings and metadata as one flat dict, whichever library or version wrote them."""
    try:
        config = json.loads((folder / "cfg.json").read_text(encoding="utf-8"))
        if sparsify.wrote(folder, config):
            return sparsify.as_sae_lens(folder, config)
        return {**config, **(config.get("metadata") or {})}
    except (OSError, ValueError, TypeError, AttributeError, KeyError) as error:
        raise InputError(
            f"{folder} holds no readable cfg.json. Point sae.path at folders written by sae-lens's "
            "save_model or save_inference_model, or by sparsify, with {layer} for the layer number."
        ) from error


def stated_l0(folder: Path) -> float | None:
    """The number of features that the SAE's makers say fire per token, if they say."""
    config = read_config(folder)
    if stated := [config[key] for key in ("l0", "k") if isinstance(config.get(key), int | float)]:
        return float(stated[0])
    return l0_by_dashboard(dashboard) if (dashboard := config.get("neuronpedia_id")) else None


def sae_files(folder: Path) -> list[Path]:
    """The files that decide how the SAE behaves."""
    return [folder / "cfg.json", *folder.glob(_SCALER), *folder.glob("*.safetensors")]


def _hook(config: dict[str, Any]) -> str | None:
    name = config.get("hook_name") or config.get("hook_point")
    return str(name) if name else None


def hook_offset(hook: str | None) -> int:
    """−1 for a hook on a layer's input, and 0 for one on its output, which is assumed where none is named."""
    return -1 if re.fullmatch(_BEFORE, hook or "") else 0


def common_offset(folders: Iterable[Path]) -> int:
    """Return the `hook_offset` of these SAEs, which must all have the same."""
    offsets = {hook_offset(_hook(read_config(folder))) for folder in folders}
    if len(offsets) > 1:
        raise InputError(
            "Some of the SAEs read resid_pre and others resid_post, so their layer numbers do not order "
            "them. Keep one kind in sae.layers."
        )
    return min(offsets, default=0)


def _is_at(hook: str, layer: int) -> bool:
    match = re.fullmatch(f"{_BEFORE}|{_AFTER}", hook)
    return match is not None and str(layer) in match.groups()


def _shapes(path: Path | str) -> dict[str, list[int]]:
    """Return the shapes in a safetensors file, from its header alone."""
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def _check_weights(folder: Path, config: Mapping[str, Any]) -> None:
    """Check that the weights are those that `config` describes, from the file's header alone."""
    from safetensors import SafetensorError

    by_sparsify = config.get("library") == "sparsify"
    path = folder / (sparsify.WEIGHTS if by_sparsify else _WEIGHTS)
    try:
        shapes = _shapes(path)
    except (OSError, SafetensorError) as error:
        problem = f"cannot be read ({first_line(error)})" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Download or save that SAE again.") from error
    decoder = [config.get("d_sae") or shapes.get("W_dec", [0])[0], config["d_in"]]
    if not (shapes == sparsify.shapes(config) if by_sparsify else shapes.get("W_dec") == decoder):
        held = ", ".join(f"{name} {shape}" for name, shape in sorted(shapes.items())[:8])
        raise InputError(
            f"{path} is not the SAE of {decoder[0]} features that its cfg.json describes: it holds {held}. "
            "Download or save that SAE again."
        )


def check_fit(folder: Path, layer: int, d_model: int) -> None:
    """Raise an `InputError` unless the folder holds a usable SAE of this layer's residual stream."""
    config = read_config(folder)
    hook = _hook(config)
    if config.get("d_in") != d_model:
        problem = f"reads vectors of width {config.get('d_in')}, but the model's stream has width {d_model}"
    elif hook and not _is_at(hook, layer):
        problem = f"was trained at {hook}, not at blocks.{layer}.hook_resid_pre or hook_resid_post"
    elif (config.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights"):
        problem = "expects centred activations, which a transformers model does not have"
    elif config.get("architecture", "standard") not in _PER_TOKEN:
        problem = (
            f"has the {config['architecture']} architecture, which is not one of {', '.join(_PER_TOKEN)}"
        )
    else:
        return _check_weights(folder, config)
    export = "" if config.get("library") == "sparsify" else "exported with save_inference_model, "
    raise InputError(
        f"The SAE for layer {layer} {problem}. Use SAEs of this model's residual stream, {export}or unset "
        "sae.release and sae.path to train some."
    )


def kept_features(folder: Path) -> list[int] | None:
    """Return the original indices of the features that `save_features` kept, or None for a whole SAE."""
    return read_config(folder).get("kept_features")


def rows_of(folder: Path, indices: Iterable[int]) -> list[int]:
    """Return the rows of the folder's `W_dec` that hold the features with these original indices."""
    if (kept := kept_features(folder)) is None:
        return list(indices)
    rows = {index: row for row, index in enumerate(kept)}
    try:
        return [rows[index] for index in indices]
    except KeyError as error:
        raise InputError(
            f"{folder} holds only {len(kept)} features of its SAE, and not feature {error}. Use the whole SAE."
        ) from None


def check_features(features: Iterable[Feature], folders: Mapping[int, Path]) -> None:
    """Raise an `InputError` for a feature that the SAEs in `folders` do not have."""
    for feature in features:
        if feature.layer not in folders:
            raise InputError(
                f"There is no feature {feature}: the SAEs are at layers {sorted(folders)}. Use those."
            )
        [row] = rows_of(folders[feature.layer], [feature.index])
        if row >= (width := read_config(folders[feature.layer])["d_sae"]):
            raise InputError(
                f"There is no feature {feature}: that SAE's indices end at {width - 1}. Correct it."
            )


def _fold_normalisation(sae: Any, folder: Path) -> None:
    """Fold into the weights the input scale or whitening that a checkpoint from mid-training stores apart."""
    from sae_lens.training.activation_scaler import ActivationScaler

    unfolded = sae.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening")
    if not (unfolded and (folder / _SCALER).exists()):
        return
    scaler = ActivationScaler()
    scaler.load(folder / _SCALER)
    if scaler.scaling_factor is not None:
        sae.fold_activation_norm_scaling_factor(scaler.scaling_factor)
    if whitening := scaler.whitening:
        sae.fold_activation_whitening(whitening.mean, whitening.matrix, whitening.inverse_matrix)


def load_sae(folder: Path, device: str) -> Any:
    """Return the folder's SAE as a sae-lens object in float32."""
    import torch
    from sae_lens import SAE

    if device == "cuda":  # to safetensors this is the first GPU, whichever is the process's own
        device = f"cuda:{torch.cuda.current_device()}"
    config = read_config(folder)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            if config.get("library") == "sparsify":
                sae = sparsify.load(folder, config, device)
            else:
                sae = SAE.load_from_disk(folder, device=device, dtype="float32")
        _fold_normalisation(sae, folder)
    except Exception as error:
        raise InputError(
            f"sae-lens cannot load the SAE in {folder}: {first_line(error)}. "
            "Export it again with save_inference_model."
        ) from error
    sae.cfg.metadata.hook_name = _hook(config)
    return sae


def _shapes_on_hub(repo_id: str, filename: str) -> dict[str, list[int]]:
    from huggingface_hub import hf_hub_download

    return _shapes(hf_hub_download(repo_id, filename))


def save_pretrained(release: str, sae_id: str, folder: Path) -> None:
    """Download a registered SAE into `folder`, from which it then loads with no network."""
    from sae_lens import SAE
    from sae_lens.loading import pretrained_sae_loaders
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    try:
        # sae-lens reads Gemma Scope 2's shapes by a request of its own, even if it is offline and has the file.
        with patch.object(
            pretrained_sae_loaders, "get_safetensors_tensor_shapes", _shapes_on_hub, create=True
        ):
            sae = SAE.from_pretrained(release, sae_id)
    except Exception as error:
        raise InputError(
            f"Cannot fetch SAE {sae_id} of release {release}: {first_line(error)}. "
            "Check sae.release and sae.id against sae-lens's list of pretrained SAEs, and the network."
        ) from error
    listing = get_pretrained_saes_directory().get(release)
    if listing and (l0 := listing.expected_l0.get(sae_id, 0)) > 0:
        sae.cfg.metadata.l0 = l0
    _save(sae, folder)


def _save(sae: Any, folder: Path) -> None:
    for weight in sae.parameters():  # safetensors refuses transposed views
        weight.data = weight.data.contiguous()
    sae.save_model(folder)


def sliced(sae: Any, indices: list[int]) -> Any:
    """Return an SAE of the same kind with these features alone, which shares no memory with `sae`."""
    weights = sae.state_dict()
    for name, weight in weights.items():
        if name == "b_dec":
            weights[name] = weight.clone()
        else:
            weights[name] = weight[:, indices] if name == "W_enc" else weight[indices]
    small = type(sae)(replace(sae.cfg, d_sae=len(indices), device="meta", metadata=type(sae.cfg.metadata)()))
    small.load_state_dict(weights, assign=True)
    return small


def save_stack(folders: Iterable[Path], target_folder: Path) -> None:
    """Save SAEs of one layer as a single one that has each one's features in turn.

    Each feature keeps its activation and its decoder row. The stack's own reconstruction is meaningless.
    """
    import torch

    saes = [load_sae(folder, "cpu") for folder in folders]
    parts = [sae.state_dict() for sae in saes]
    for sae, weights in zip(saes, parts, strict=True):
        if sae.cfg.apply_b_dec_to_input:
            weights["b_enc"] = weights["b_enc"] - weights["b_dec"] @ weights["W_enc"]
    joined = {name: torch.cat([part[name] for part in parts], dim=int(name == "W_enc")) for name in parts[0]}
    joined["b_dec"] = torch.zeros_like(parts[0]["b_dec"])
    stack = type(saes[0])(replace(saes[0].cfg, d_sae=len(joined["W_dec"]), device="meta"))
    stack.load_state_dict(joined, assign=True)
    stack.cfg.device = "cpu"
    _save(stack, target_folder)
    sort_config(target_folder)


def sort_config(folder: Path) -> None:
    """Sort the keys of cfg.json. sae-lens's order varies, which would give equal SAEs different digests."""
    path = folder / "cfg.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()), sort_keys=True))


def save_features(source_folder: Path, indices: Iterable[int], target_folder: Path) -> None:
    """Save just these features of an SAE. `SaesOnDisk` selects them from `target_folder` by the same indices."""
    sae = load_sae(source_folder, "cpu")
    if (architecture := sae.cfg.architecture()) not in INDEPENDENT:
        raise ValueError(
            f"the features of a {architecture} SAE compete, so none can be saved without the others"
        )
    kept = sorted({int(index) for index in indices})
    small = sliced(sae, rows_of(source_folder, kept))
    small.cfg.device = "cpu"
    small.cfg.metadata.hook_name = sae.cfg.metadata.hook_name
    small.cfg.metadata.kept_features = kept
    _save(small, target_folder)
