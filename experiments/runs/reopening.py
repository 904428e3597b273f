"""Opening a stored run's model and SAEs again. Nothing is trained, and none of the run's prompts is needed."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from glob import escape, glob
from pathlib import Path
from typing import Any

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.checkpoint import Shape, model_shape
from refusal_bench.experiments.cache import Cache, Stored, saes_digest
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.prepare.model import open_model
from refusal_bench.experiments.prepare.saes import given_saes
from refusal_bench.experiments.runs.weights import trained_saes, tuned_weights
from refusal_bench.experiments.suites.files import merge, parse_overrides, sets_key
from refusal_bench.experiments.suites.suite import Suite, parse_suite, stored_suite
from refusal_bench.tracking.records import Run


def _exists(path: str) -> bool:
    return bool(glob(escape(path).replace("{layer}", "*")))  # noqa: PTH207 (Path.glob takes no absolute pattern)


@contextmanager
def _noticing_a_move(key: str, path: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if path and Path(path).is_absolute() and not _exists(path):
            raise InputError(f"{error} If it has moved, pass overrides=['{key}=NEW_PLACE'].") from error
        raise


def suite_of(run: Run, overrides: Sequence[str] = ()) -> Suite:
    """Return the run's suite, at the commit that it studied. No reply is judged, so its judges are left out."""
    changes = parse_overrides(overrides)
    pinned: dict[str, Any] = {}
    if (commit := run.digests.get("commit")) and not sets_key(changes, "model.id"):
        pinned["model"] = {"revision": commit}
    if layers := run.digests.get("sae_layers"):
        pinned["sae"] = {"layers": layers.split(",")}
    settings = stored_suite({**run.settings, "judge": {}, "own": {}}).stored()
    return parse_suite(merge(merge(settings, pinned), changes), past=True)


def reopen_model(run: Run, suite: Suite) -> CachedModel:
    """Return the model that the suite names, or the run's tuned one. No weights are loaded."""
    cache = Cache()
    if suite.tune.enabled and suite.tune.stop_after != 0:
        return open_model(suite.model, cache, tuned_weights(run, cache))
    with _noticing_a_move("model.id", suite.model.id):
        return open_model(suite.model, cache)


def studied_model(run: Run, suite: Suite) -> CachedModel:
    """Like `reopen_model`, but refuse weights other than those that the run studied."""
    model = reopen_model(run, suite)
    if model.weights.digest != run.digests.get("model"):
        raise InputError(
            f"Run {run.run_id[:8]} studied weights with digest {run.digests.get('model')}, and its model.id now "
            f"gives {model.weights.digest}. Put the run's own model back, or run the suite again."
        )
    return model


def shape_of(model: CachedModel) -> Shape:
    return model_shape(str(model.weights.path), None)


@dataclass(frozen=True)
class RunModel:
    """The shape of a run's model, and the names under which a user may have loaded it."""

    shape: Shape
    names: Sequence[str]

    def check(self, model: Any, what: str) -> None:
        """Refuse a model of another shape, and warn of one from another place."""
        config = model.config.get_text_config()
        if Shape(config.num_hidden_layers, config.hidden_size) != self.shape:
            raise InputError(
                f"{what} belongs to a model with {self.shape.layers} layers of width {self.shape.d_model}, not "
                f"{config.num_hidden_layers} of width {config.hidden_size}. Use the model that load_model gives."
            )
        if model.name_or_path not in self.names:
            warnings.warn(
                f"{what} was found in {self.names[0]}, and may mean something else in "
                f"{model.name_or_path or 'this model'}. load_model gives the run's own model.",
                stacklevel=3,
            )


def run_model(run: Run, suite: Suite, model: CachedModel) -> RunModel:
    names = [run.model]
    if model.weights.digest == run.digests.get("model"):
        names += [str(model.weights.path), *([] if suite.tune.enabled else [suite.model.id])]
    return RunModel(shape_of(model), names)


def reopen_saes(run: Run, suite: Suite, model: CachedModel, sae_seed: int = 0) -> dict[int, Stored]:
    """Return the folders of the run's SAEs, and refuse any others. A later seed's hold only its chosen features."""
    if suite.sae.is_trained:
        saes = trained_saes(run, suite.sae.layers, model.cache, sae_seed)
    else:
        with _noticing_a_move("sae.path", suite.sae.path):
            saes = given_saes(suite.sae, model.cache, shape_of(model).d_model, run.versions)
    if sae_seed == 0 and saes_digest(saes) != run.digests.get("saes"):
        raise InputError(
            f"Run {run.run_id[:8]} used SAEs with digest {run.digests.get('saes')}, and its sae settings now give "
            f"{saes_digest(saes)}. Use the run's own SAEs, or run the suite again."
        )
    return saes
