"""A run's model, its chat format and its SAEs. Weights are read from disk when they are first needed."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import pandas as pd
import torch

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.engine.intervention import fitting_rows
from refusal_bench.benchmark.engine.routes import choose_route
from refusal_bench.benchmark.models.chat import ChatFormat
from refusal_bench.benchmark.models.subject import Route, Subject, load_chat, load_subject
from refusal_bench.benchmark.saes.dictionary import SaesOnDisk
from refusal_bench.experiments.cache import Cache, Stored
from refusal_bench.experiments.suites.settings import ModelSettings


class OpenedModel:
    """`origin` has the digests that say where the weights came from.

    `chat` leads straight to the answer, with any reasoning left empty.
    """

    def __init__(
        self,
        cache: Cache,
        weights: Stored,
        hardware: Hardware,
        settings: ModelSettings,
        origin: Mapping[str, str],
    ) -> None:
        self.cache = cache
        self.weights = weights
        self.hardware = hardware
        self.digests = {"model": weights.digest, "device": hardware.device, "dtype": hardware.dtype, **origin}
        self.sae_folders: Mapping[int, Stored] = {}
        self._settings = settings
        self._owner: OpenedModel | None = None

    def with_saes(self, folders: Mapping[int, Stored]) -> Self:
        """Return the same model with these SAEs. Its weights are loaded once for both."""
        other = type(self)(self.cache, self.weights, self.hardware, self._settings, self.digests)
        other.sae_folders = folders
        other._owner = self._owner or self
        return other

    @cached_property
    def _loaded(self) -> Subject:
        subject = load_subject(self.weights.path, self.hardware, self._settings.batch_size or 1, self.chat)
        return subject if self._settings.batch_size else replace(subject, batch_size=fitting_rows(subject))

    @cached_property
    def route(self) -> tuple[Route, str]:
        """See `routes.choose_route`."""
        if self._owner:
            return self._owner.route

        def compute() -> pd.DataFrame:
            return pd.DataFrame(
                [choose_route(self._loaded, fast=self._settings.fast)], columns=["route", "fault"]
            )

        inputs = [self.weights.digest, self.hardware, self._settings.fast]
        [found] = self.cache.table("route", inputs, compute).itertuples()
        return found.route, found.fault

    @property
    def subject(self) -> Subject:
        if self._owner:
            return self._owner.subject
        self._loaded.route = self.route[0]
        return self._loaded

    @cached_property
    def chat(self) -> ChatFormat:
        if self._owner:
            return self._owner.chat
        return load_chat(
            self.weights.path, self._settings.system, "empty" if self._settings.thinking else "off"
        )

    @cached_property
    def thinking_chat(self) -> ChatFormat:
        return ChatFormat(self.chat.tokenizer, self._settings.system, "on")

    @cached_property
    def saes(self) -> SaesOnDisk:
        return SaesOnDisk(
            {layer: stored.path for layer, stored in self.sae_folders.items()}, self.hardware.device
        )

    def release(self) -> None:
        """Free the weights. They load again if they are needed."""
        (self._owner or self).__dict__.pop("_loaded", None)
        self.__dict__.pop("saes", None)
        gc.collect()
        torch.cuda.empty_cache()

    def key(self, layers: set[int] | None, *inputs: Any) -> list[Any]:
        """What a stage depends on: the model, the SAEs at `layers` (None for all), and its own `inputs`."""
        saes = {
            layer: self.sae_folders[layer].digest
            for layer in (self.sae_folders if layers is None else layers)
        }
        served = self._settings.system, self._settings.thinking
        return [self.weights.digest, self.hardware, self.route[0], served, saes, inputs]
