"""SAEs as dictionaries: activations `a_i(x)` and decoder rows `d_i`, with `Σ a_i·d_i` in stream units.

An SAE of layer `l` reads the output of decoder layer `l + offset`: `offset` is −1 at `resid_pre`, else 0.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from refusal_bench.benchmark.devices.backend import ProductsByOneDnn, give_back
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.saes.loading import (
    INDEPENDENT,
    hook_offset,
    kept_features,
    load_sae,
    rows_of,
    sliced,
)

Encoder = Callable[[Tensor], Tensor]

_VALUES_AT_ONCE = 2**22
_SELECTIONS_KEPT = 512
_WIDE = 1024
"""From this many features, oneDNN's product is the faster one."""


@dataclass(frozen=True)
class Selection:
    """A few features of one SAE. `encode` gives `[..., len(indices)]`, and `W_dec` holds their rows."""

    indices: tuple[int, ...]
    encode: Encoder
    W_dec: Tensor
    offset: int

    def select(self, indices: Sequence[int]) -> "Selection":
        if tuple(indices) == self.indices:
            return self
        column = {index: i for i, index in enumerate(self.indices)}
        return _columns(self, indices, [column[index] for index in indices])


def _columns(source: "Dictionary | Selection", indices: Sequence[int], columns: list[int]) -> Selection:
    return Selection(
        tuple(indices), lambda x: source.encode(x)[..., columns], source.W_dec[columns], source.offset
    )


class Dictionary:
    """A whole sae-lens SAE, frozen."""

    def __init__(self, sae: Any) -> None:
        self.sae = sae.eval().requires_grad_(False)
        self.offset = hook_offset(sae.cfg.metadata.hook_name)
        self.W_dec: Tensor = sae.W_dec
        if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
            self.W_dec = sae.W_dec / sae.W_dec.norm(dim=-1, keepdim=True)

    @property
    def independent(self) -> bool:
        """Whether a feature can be computed without the others. It cannot where they compete, as in TopK."""
        return self.sae.cfg.architecture() in INDEPENDENT

    def _scale(self, x: Tensor) -> Tensor | None:
        """Return the factor by which an SAE that normalises each token undoes that, or None for other SAEs."""
        match self.sae.cfg.normalize_activations:
            case "constant_norm_rescale":
                return x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
            case "layer_norm":
                return x.std(dim=-1, keepdim=True)
        return None

    def _products(self) -> Any:
        return ProductsByOneDnn() if len(self.W_dec) >= _WIDE else nullcontext()

    def encode(self, x: Tensor) -> Tensor:
        """Every feature's activation, `[..., d_sae]`."""
        with self._products():
            acts = self.sae.encode(x.float())
        scale = self._scale(x.float())
        return acts if scale is None else acts * scale

    def encode_each(self, xs: Sequence[Tensor]) -> Iterator[Tensor]:
        """`encode` of each `[tokens, d_model]`. Short ones go together, so that the weights are read less often."""
        together = max(1, _VALUES_AT_ONCE // len(self.W_dec) // max(1, *map(len, xs)))
        for start in range(0, len(xs), together):
            part = xs[start : start + together]
            yield from self.encode(torch.cat(list(part))).split([len(x) for x in part])

    def reconstruct(self, x: Tensor) -> Tensor:
        with self._products():
            return self.sae.decode(self.sae.encode(x.float()))

    def select(self, indices: Sequence[int], device: str | None = None) -> Selection:
        """Return these features on `device`. Independent ones are copied out, so that the SAE can be freed."""
        chosen = [int(index) for index in indices]
        sae = sliced(self.sae, chosen) if self.independent else self.sae
        source = Dictionary(sae.to(device) if device else sae)
        if self.independent:
            return Selection(tuple(chosen), source.encode, source.W_dec, self.offset)
        return _columns(source, chosen, chosen)


Dictionaries = Mapping[int, Dictionary]
Sources = Mapping[int, Dictionary | Selection]
"""By layer, at least the features that are asked for."""


def sites(saes: Sources) -> dict[int, int]:
    """For each SAE's layer, rising, the decoder layer whose output it reads. All have one kind of hook."""
    layers = sorted(saes)
    offset = saes[layers[0]].offset if layers else 0
    return {layer: layer + offset for layer in layers}


class SaesOnDisk(Mapping[int, Dictionary]):
    """SAEs by layer, loaded one at a time and freed when the caller lets go, so that memory stays level.

    A folder that `save_features` wrote serves `select` and `decoders` alone, by the features' original indices.
    """

    def __init__(self, folders: Mapping[int, Path], device: str) -> None:
        self._folders, self._device = dict(sorted(folders.items())), device
        self._selections: dict[tuple[int, tuple[int, ...]], Selection] = {}

    def __len__(self) -> int:
        return len(self._folders)

    def __iter__(self) -> Iterator[int]:
        return iter(self._folders)

    def __contains__(self, layer: object) -> bool:
        return layer in self._folders

    def __getitem__(self, layer: int) -> Dictionary:
        if kept_features(self._folders[layer]) is not None:
            raise InputError(
                f"{self._folders[layer]} holds only some features of its SAE. Use the whole SAE."
            )
        return self._load(layer, self._device)

    def _load(self, layer: int, device: str) -> Dictionary:
        give_back()
        sae = load_sae(self._folders[layer], device)
        if sae.cfg.normalize_activations != "none":
            gc.collect()  # such an SAE refers to itself, so nothing else frees the ones before it
        return Dictionary(sae)

    def _select(self, layer: int, indices: tuple[int, ...]) -> Selection:
        if known := self._selections.get((layer, indices)):
            return known
        # On the CPU the file is mapped, and only the parts that are copied out are read.
        whole = self._load(layer, "cpu")
        rows = rows_of(self._folders[layer], indices)
        selection = replace(whole.select(rows, self._device), indices=tuple(map(int, indices)))
        if whole.independent:
            if len(self._selections) == _SELECTIONS_KEPT:
                del self._selections[next(iter(self._selections))]
            self._selections[layer, indices] = selection
        return selection

    def decoders(self, layer: int, indices: list[int]) -> Tensor:
        """Those rows of `W_dec`, on the CPU, where the rest of the file need not be read."""
        return self._load(layer, "cpu").W_dec[rows_of(self._folders[layer], indices)]

    def select(self, features: Iterable[Feature]) -> dict[int, Selection]:
        """Just these features, by layer."""
        indices = defaultdict(set)
        for f in features:
            indices[f.layer].add(f.index)
        return {layer: self._select(layer, tuple(sorted(wanted))) for layer, wanted in indices.items()}
