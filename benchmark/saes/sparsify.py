"""The folders of EleutherAI's sparsify library, read as sae-lens TopK SAEs.

sae-lens has a converter for them, but it leaves `b_dec` on the input of an SAE with unit decoder rows, where sparsify
takes it off. It also reads an MLP's folder as the residual stream's, and a transcoder as an SAE.
"""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

WEIGHTS = "sae.safetensors"

_LAYER = re.compile(r"(?:\w+\.)*(?:layers|h|blocks)[._](\d+)")
_OTHER_MODULE = re.compile(r"\d\.[a-z]|\d_(?:mlp|self_attn|attn|attention)|embed|^wte$")
_VARIANTS = {
    "transcode": "transcoder",
    "skip_connection": "skip connection",
    "embed_skip": "skip connection",
    "gram_lookup": "n-gram lookup",
    "signed": "signed TopK",
}


def wrote(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether sparsify wrote this folder, whose cfg.json holds `config`."""
    return "architecture" not in config and ("num_latents" in config or (folder / WEIGHTS).exists())


def _hook(folder: Path) -> str | None:
    """A folder is named after the module whose output the SAE read. With several seeds, its parent is."""
    name = folder.absolute().parent.name if re.fullmatch(r"seed\d+", folder.name) else folder.name
    if layer := _LAYER.fullmatch(name):
        return f"blocks.{layer[1]}.hook_resid_post"
    return name if _OTHER_MODULE.search(name) else None


def as_sae_lens(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """Translate its cfg.json to sae-lens's keys. An unsupported variant becomes the `architecture`, to be refused."""
    activation = config.get("activation", "topk")
    variants = [variant for key, variant in _VARIANTS.items() if config.get(key)]
    architecture = "topk" if activation == "groupmax" else activation
    return {
        "library": "sparsify",
        "architecture": variants[0] if variants else architecture,
        "activation": activation,
        "d_in": config["d_in"],
        "d_sae": config.get("num_latents") or config["d_in"] * config["expansion_factor"],
        "k": config["k"],
        "hook_name": _hook(folder),
    }


def shapes(config: Mapping[str, Any]) -> dict[str, list[int]]:
    d_sae, d_in = config["d_sae"], config["d_in"]
    return {"encoder.weight": [d_sae, d_in], "encoder.bias": [d_sae], "W_dec": [d_sae, d_in], "b_dec": [d_in]}


def _group_max(k: int, pre: Any) -> Any:
    """The strongest feature in each of `k` equal runs of them."""
    groups = pre.relu().unflatten(-1, (k, -1))
    values, indices = groups.max(dim=-1, keepdim=True)
    return groups.new_zeros(groups.shape).scatter(-1, indices, values).flatten(-2)


def load(folder: Path, config: Mapping[str, Any], device: str) -> Any:
    from sae_lens import TopKSAE, TopKSAEConfig
    from safetensors.torch import load_file

    stored = {name: weight.float() for name, weight in load_file(folder / WEIGHTS, device=device).items()}
    encoder = {"W_enc": stored.pop("encoder.weight").T, "b_enc": stored.pop("encoder.bias")}
    sizes = {key: config[key] for key in ("d_in", "d_sae", "k")}
    sae = TopKSAE(TopKSAEConfig(**sizes, apply_b_dec_to_input=True, device="meta"))
    sae.load_state_dict(stored | encoder, assign=True)
    if config["activation"] == "groupmax":
        del sae.activation_fn
        sae.activation_fn = partial(_group_max, config["k"])
    return sae.to(device)
