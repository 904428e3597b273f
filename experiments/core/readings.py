"""What probes read, taken from the model when it is first needed."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.features import Features

if TYPE_CHECKING:
    from refusal_bench.experiments.core.cached_model import CachedModel  # loads torch


class ModelReadings:
    """See `benchmark.probes.probe.Readings`. The rows are those of all `parts`, in order.

    Each part is cached by itself, so that adding one repeats no work. Streams are read at the prompt's last token,
    or with `of_user` at the user's last.
    """

    def __init__(
        self, model: "CachedModel", parts: Sequence[Sequence[str]], *, of_user: bool = False
    ) -> None:
        self._model = model
        self._parts = [part for part in parts if part]
        self._of_user = of_user
        self._activations: dict[Features, np.ndarray] = {}
        self.texts = [text for part in parts for text in part]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(tokens) for tokens in self._model.tokens(self.texts)])

    @cached_property
    def streams(self) -> np.ndarray:
        with progress.stage("residual streams"):
            return np.concatenate([self._model.streams(part, of_user=self._of_user) for part in self._parts])

    def activations(self, features: Features) -> np.ndarray:
        if features not in self._activations:
            by_part = [self._model.last_activations(part, features) for part in self._parts]
            self._activations[features] = np.concatenate(by_part)
        return self._activations[features]
