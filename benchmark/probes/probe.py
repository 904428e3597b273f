"""A fitted probe, what it reads from a prompt, and the JSON and safetensors pair in which it is saved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save
from sklearn.feature_extraction.text import TfidfVectorizer

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature, Features

_TERMS: dict[str, Any] = {"token_pattern": r"\w+|[^\w\s]", "ngram_range": (1, 2)}
_MOST_TERMS = 5000


class Readings(Protocol):
    """What is known about a list of prompts, one row each."""

    @property
    def texts(self) -> Sequence[str]: ...

    @property
    def lengths(self) -> np.ndarray:
        """Token counts."""

    @property
    def streams(self) -> np.ndarray:
        """`x_l` at the last prompt token, `[prompts, layers, d_model]`."""

    def activations(self, features: Features) -> np.ndarray:
        """`a_i` at the last prompt token, `[prompts, features]`."""


@dataclass(frozen=True, eq=False)
class Input:
    """`vector` is the unit `v` for `direction`, the axes for `pca`, and inverse document frequencies for `text`."""

    method: str
    layer: int | None = None
    features: Features = ()
    vocabulary: Sequence[str] = ()
    vector: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def read(self, readings: Readings, rows: np.ndarray) -> np.ndarray:
        """`[rows, width]`."""
        match self.method:
            case "sparse" | "random":
                return readings.activations(self.features)[rows]
            case "dense":
                return readings.streams[rows, self.layer]
            case "direction":
                return readings.streams[rows, self.layer] @ self.vector[:, None]
            case "pca":
                return readings.streams[rows, self.layer] @ self.vector
            case "length":
                return readings.lengths[rows, None].astype(float)
            case "text":
                vectorizer = TfidfVectorizer(vocabulary=self.vocabulary, **_TERMS)
                vectorizer.idf_ = self.vector
                return vectorizer.transform([readings.texts[row] for row in rows]).toarray()
        raise ValueError(f"{self.method!r} is not a probe input")


def direction_input(layer: int, v: np.ndarray) -> Input:
    return Input("direction", layer, vector=v.astype(float) / (np.linalg.norm(v) or 1.0))


def pca_input(layer: int, training: np.ndarray, width: int) -> Input:
    """The first principal axes of that layer's `training` streams, `[prompts, d_model]`."""
    centred = training.astype(float) - training.mean(axis=0)
    return Input("pca", layer, vector=np.linalg.svd(centred, full_matrices=False).Vh[:width].T)


def text_input(training: Sequence[str]) -> Input:
    """TF-IDF of the words, marks and adjacent pairs of them in the training prompts."""
    vectorizer = TfidfVectorizer(max_features=_MOST_TERMS, **_TERMS).fit(training)
    return Input("text", vocabulary=vectorizer.get_feature_names_out().tolist(), vector=vectorizer.idf_)


FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Probe:
    """Its score is the logit `(x − mean) / scale · weight + bias`, and it says yes above `threshold`."""

    input: Input
    mean: np.ndarray
    scale: np.ndarray
    weight: np.ndarray
    bias: float
    threshold: float

    def scores(self, readings: Readings, rows: np.ndarray) -> np.ndarray:
        # Not a matrix product, whose rounding depends on a row's position and would break ties between equal rows.
        return ((self.input.read(readings, rows) - self.mean) / self.scale * self.weight).sum(1) + self.bias

    def to_files(self, about: Mapping[str, Any]) -> tuple[dict[str, Any], bytes]:
        """`about` is added to the JSON."""
        description = {
            "version": FORMAT_VERSION,
            **about,
            "method": self.input.method,
            "layer": self.input.layer,
            "features": [{"layer": f.layer, "index": f.index} for f in self.input.features],
            "vocabulary": list(self.input.vocabulary),
            "bias": self.bias,
            "threshold": self.threshold,
        }
        arrays = {"mean": self.mean, "scale": self.scale, "weight": self.weight, "vector": self.input.vector}
        return description, save({name: np.ascontiguousarray(a, dtype=float) for name, a in arrays.items()})

    @classmethod
    def from_files(cls, description: Any, tensors: bytes) -> "Probe":
        try:
            if description["version"] != FORMAT_VERSION:
                raise InputError(
                    f"This probe has format version {description['version']!r}, and this release reads "
                    f"version {FORMAT_VERSION}. Upgrade refusal-bench."
                )
            arrays = load(tensors)
            features = tuple(Feature(**f) for f in description["features"])
            reads = Input(
                description["method"],
                description["layer"],
                features,
                description["vocabulary"],
                arrays.pop("vector"),
            )
            return cls(reads, bias=description["bias"], threshold=description["threshold"], **arrays)
        except (KeyError, TypeError, SafetensorError) as error:
            raise InputError(
                f"This probe's files are damaged ({error}). Restore them, or run the suite again."
            ) from error
