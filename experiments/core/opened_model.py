"""A run's model, its chat format and its SAEs. Weights are read from disk when they are first needed."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import pandas as pd
import torch

from refusal_bench.benchmark.devices.backend import give_back
from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.engine.batching import fitting_rows
from refusal_bench.benchmark.engine.routes import choose_route
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import ChatFormat, Mode
from refusal_bench.benchmark.models.gradients import TOLERANCE, gradient_errors
from refusal_bench.benchmark.models.subject import (
    Route,
    Subject,
    load_chat,
    load_subject,
    opens_with_reasoning,
)
from refusal_bench.benchmark.saes.dictionary import SaesOnDisk
from refusal_bench.experiments.cache import Cache, Stored
from refusal_bench.experiments.suites.settings import ModelSettings


class OpenedModel:
    """`origin` has the digests that say where the weights came from.

    `chat` leads straight to the answer, with any reasoning left empty. `thinking_chat` lets the model reason if its
    mode is on.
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
        self._seeds: Sequence[Self] = ()

    def with_saes(self, folders: Mapping[int, Stored], by_seed: Sequence[Mapping[int, Stored]] = ()) -> Self:
        """Return the same model, which loads once, with these SAEs. They may be the stack of those `by_seed`."""
        other = type(self)(self.cache, self.weights, self.hardware, self._settings, self.digests)
        other.sae_folders = folders
        other._owner = self._owner or self
        other._seeds = [self.with_saes(own) for own in by_seed]
        return other

    @property
    def seeds(self) -> Sequence[Self]:
        """The model with each seed's own SAEs, which alone can reconstruct a stream."""
        return self._seeds or [self]

    @cached_property
    def _loaded(self) -> Subject:
        batch_size = self._settings.batch_size or 1
        subject = load_subject(self.weights.path, self.hardware, batch_size, self._chat_by_template)
        return subject if self._settings.batch_size else replace(subject, batch_size=fitting_rows(subject))

    def _tried(self, trial: Callable[[], dict[str, Any]], *inputs: Any) -> dict[str, Any]:
        """Return what a trial of the loaded model finds, through the cache."""

        def compute() -> pd.DataFrame:
            finding = trial()
            (self._owner or self)._loaded.packed.page_out_originals()
            return pd.DataFrame([finding])

        key = [self.weights.digest, self.hardware, inputs]
        return self.cache.table("route", key, compute).iloc[0].to_dict()

    @cached_property
    def route(self) -> tuple[Route, str]:
        """See `routes.choose_route`."""
        if self._owner:
            return self._owner.route

        def trial() -> dict[str, Any]:
            route, fault = choose_route(self._loaded, fast=self._settings.fast)
            return {"route": route, "fault": fault}

        found = self._tried(trial, self._settings.fast)
        return found["route"], found["fault"]

    @property
    def gradient_fault(self) -> str | None:
        """How the backward pass fails to be the derivative of the forward pass, if it does."""

        def trial() -> dict[str, Any]:
            errors = gradient_errors(self.subject)
            part = max(errors, key=errors.__getitem__, default="")
            return {"part": part, "error": errors.get(part, 0.0)}

        worst = self._tried(trial, "gradients")
        if worst["error"] <= TOLERANCE:
            return None
        return f"the gradient through {worst['part']} is {worst['error']:.0%} off a finite difference"

    def check_gradients(self) -> None:
        if fault := self.gradient_fault:
            raise InputError(
                f"{self._settings.id} has no true backward pass: {fault}, so attribution and tuning would be "
                "wrong. Set model.id to an unquantised copy."
            )

    @property
    def subject(self) -> Subject:
        if self._owner:
            subject = self._owner.subject
            if self.sae_folders:  # an SAE may read its layer's input
                subject.lower_layers.expected = min(self.sae_folders) - 1
            return subject
        self._loaded.route, self._loaded.chat = self.route[0], self.chat
        return self._loaded

    @cached_property
    def _chat_by_template(self) -> ChatFormat:
        return load_chat(self.weights.path, self._settings.system, self._settings.thinking)

    @cached_property
    def _reasons_unasked(self) -> bool:
        """Whether the model reasons though its template shows no such mode."""
        if self._owner:
            return self._owner._reasons_unasked
        if self._chat_by_template.template.mode != "none":
            return False

        def trial() -> dict[str, Any]:
            return {"reasons": opens_with_reasoning(self._loaded)}

        return bool(self._tried(trial, "reasoning", self._settings.system)["reasons"])

    def _chat(self, *, direct: bool) -> ChatFormat:
        tokenizer, settings = (self._owner or self)._chat_by_template.tokenizer, self._settings
        return ChatFormat(
            tokenizer, settings.system, settings.thinking, direct=direct, reasons=self._reasons_unasked
        )

    @cached_property
    def chat(self) -> ChatFormat:
        return self._owner.chat if self._owner else self._chat(direct=True)

    @cached_property
    def thinking_chat(self) -> ChatFormat:
        return self._chat(direct=False)

    @property
    def reasoning(self) -> Mode:
        """The mode in which the model replies."""
        return self.chat.template.mode

    @cached_property
    def saes(self) -> SaesOnDisk:
        return SaesOnDisk(
            {layer: stored.path for layer, stored in self.sae_folders.items()}, self.hardware.device
        )

    def release(self) -> None:
        """Free the weights. They load again if they are needed."""
        (self._owner or self).__dict__.pop("_loaded", None)
        for model in (self, *self._seeds):
            model.__dict__.pop("saes", None)
        gc.collect()
        give_back()
        torch.cuda.empty_cache()

    def key(self, layers: set[int] | None, *inputs: Any) -> list[Any]:
        """What a stage depends on: the model, the SAEs at `layers` (None for all), and its own `inputs`."""
        saes = {
            layer: self.sae_folders[layer].digest
            for layer in (self.sae_folders if layers is None else layers)
        }
        route = self.route[0]
        served = self._settings.system, self._settings.thinking, self.reasoning
        return [self.weights.digest, self.hardware, route, served, saes, inputs]
