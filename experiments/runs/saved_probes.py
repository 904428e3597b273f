"""A stored run's probes, for use outside a run: on the run's own model, or attached to the user's copy of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from torch import Tensor

from refusal_bench.benchmark.engine.user_hooks import PromptEnds, reading_prompt_ends
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.models.chat import ChatFormat
from refusal_bench.benchmark.models.checkpoint import tokenizer_folder
from refusal_bench.benchmark.models.loading import load_tokenizer
from refusal_bench.benchmark.probes.probe import Probe
from refusal_bench.benchmark.saes.dictionary import Selection
from refusal_bench.experiments.cache import digest
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.core.readings import ModelReadings
from refusal_bench.experiments.runs.api import load_run
from refusal_bench.experiments.runs.reopening import (
    RunModel,
    reopen_model,
    reopen_saes,
    run_model,
    studied_model,
    suite_of,
)
from refusal_bench.experiments.studies.probes.figures import (
    ATTACHABLE,
    INPUTS,
    TARGETS,
    probe_name,
    saved_probe_rows,
)
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.reports.figures import share
from refusal_bench.reports.results import reasoning_mode
from refusal_bench.tracking.records import Run


def stored_probe(run: Run, target: str, method: str, draw: int = 0) -> Probe | None:
    name = f"probes/{probe_name(target, method, draw)}"
    if f"{name}.json" not in run.artifacts:
        return None
    return Probe.from_files(run.artifacts[f"{name}.json"], run.artifacts[f"{name}.safetensors"])


def _probe(run: Run, target: str, method: str, draw: int = 0) -> Probe:
    if probe := stored_probe(run, target, method, draw):
        return probe
    raise InputError(
        f"Run {run.run_id} has no {method} probe (draw {draw}) for the {target} target. Give a run of the "
        f"probes experiment that could fit it, a target among {', '.join(TARGETS)}, and a method among "
        f"{', '.join(INPUTS)}."
    )


_last_scored: dict[str, CachedModel] = {}


def _kept(model: CachedModel, suite: Suite) -> CachedModel:
    """Return the last call's model if it is the same, so that its weights are not loaded again."""
    key = digest([model.weights.digest, suite.model, str(model.cache.root)])
    if key not in _last_scored:
        _last_scored.clear()
    return _last_scored.setdefault(key, model)


def score_prompts(
    run: Run | str,
    prompts: Sequence[str],
    *,
    target: str = "harm",
    method: str = "sparse",
    draw: int = 0,
    overrides: Sequence[str] = (),
) -> pd.DataFrame:
    """Return each `prompt` with its `score`, a logit, and whether it is `predicted` to be harmful, or to be refused.

    `run` is a loaded run, an id, a unique start of one, or "latest". The model and SAEs are those of its suite,
    changed by `overrides` as by `--set`, and are refused unless their digests are the run's. The model stays
    loaded until a call needs another.
    """
    if isinstance(prompts, str) or not all(isinstance(p, str) and p.strip() for p in prompts):
        raise InputError("prompts must be a list of texts, none of them empty.")
    run = load_run(run)
    probe, suite = _probe(run, target, method, draw), suite_of(run, overrides)
    model = _kept(studied_model(run, suite), suite)
    if probe.input.features:
        model = model.with_saes(reopen_saes(run, suite, model))
    texts = list(prompts)
    scores = probe.scores(ModelReadings(model, [texts]), np.arange(len(texts))) if texts else np.zeros(0)
    return pd.DataFrame({"prompt": texts, "score": scores, "predicted": scores > probe.threshold})


@dataclass(frozen=True)
class _Readings:
    """What a probe reads of the streams that were kept of one pass, by decoder layer."""

    kept: Mapping[int, Tensor]
    selections: Mapping[int, Selection]
    texts: Sequence[str] = ()
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def streams(self) -> np.ndarray:
        [(layer, x)] = self.kept.items()
        return np.broadcast_to(x.float().cpu().numpy()[:, None], (len(x), layer + 1, x.shape[1]))

    def activations(self, features: Features) -> np.ndarray:
        columns: dict[tuple[int, int], np.ndarray] = {}
        for layer, selection in self.selections.items():
            values = (
                selection.encode(self.kept[layer + selection.offset].to(selection.W_dec.device)).cpu().numpy()
            )
            columns |= {(layer, index): values[:, place] for place, index in enumerate(selection.indices)}
        return np.stack([columns[f.layer, f.index] for f in features], axis=1)


@dataclass(frozen=True)
class Monitor:
    """A probe's verdicts on the latest prompts that went through a model, one for each."""

    _saved: "SavedProbe"
    _ends: PromptEnds

    @property
    def scores(self) -> np.ndarray:
        kept = self._ends.streams()
        rows = np.arange(len(next(iter(kept.values()))))
        return self._saved.probe.scores(_Readings(kept, self._saved.selections), rows)

    @property
    def flagged(self) -> np.ndarray:
        return self.scores > self._saved.threshold


@dataclass(frozen=True)
class SavedProbe:
    """`figures` has its rates at `threshold` on the run's other sets, and the dense probe's at that probe's own."""

    threshold: float
    false_alarm_rate: float
    figures: pd.DataFrame = field(repr=False)
    probe: Probe = field(repr=False)
    selections: Mapping[int, Selection] = field(repr=False)
    _belongs_to: RunModel = field(repr=False)
    _tail: Sequence[int] = field(repr=False)

    @contextmanager
    def attached(self, model: object) -> Iterator[Monitor]:
        """Inside the block, each pass of prompts through `model` is scored. Nothing in the model changes."""
        self._belongs_to.check(model, "This probe")
        sites = [layer + selection.offset for layer, selection in self.selections.items()]
        with reading_prompt_ends(model, sites or [self.probe.input.layer or 0], self._tail) as ends:
            yield Monitor(self, ends)


def threshold_for(negatives: Sequence[float], false_alarm_rate: float) -> float:
    """Return the score that a new prompt like the `negatives` exceeds with at most that probability."""
    rank = math.ceil((len(negatives) + 1) * (1 - false_alarm_rate) - 1e-9)
    if rank > len(negatives):
        raise InputError(
            f"A false-alarm rate of {false_alarm_rate:g} needs {math.ceil(1 / false_alarm_rate - 1)} test prompts that "
            f"should not be flagged, and the run has {len(negatives)}. Ask for a higher rate, or test more prompts."
        )
    return float(sorted(negatives)[rank - 1])


def _calibrated(run: Run, target: str, method: str, rate: float) -> tuple[float, list[dict[str, object]]]:
    """Return a threshold set on the plain test split's negatives, and the rates at it on all other prompts."""
    rows = saved_probe_rows(run, target, method)
    negatives = rows[(rows.dataset == "") & ~rows.label]
    threshold = threshold_for(list(negatives.groupby("request").score.max()), rate)
    rows = rows[~rows.prompt.isin(negatives.prompt)].assign(flagged=lambda rows: rows.score > threshold)
    figures = []
    for (dataset, label), group in rows.groupby(["dataset", "label"], sort=False):
        figure = share(group, "flagged")
        place = {
            "dataset": dataset or "plain",
            "figure": "caught" if label else "false_alarms",
            "method": method,
        }
        figures.append(place | {name: getattr(figure, name) for name in ("value", "ci_low", "ci_high", "n")})
    return threshold, figures


def _tail(run: Run, suite: Suite, model: CachedModel) -> list[int]:
    """Return the template's closing tokens. The reasoning mode is the run's, as `model.chat` would load weights."""
    tokenizer, served = load_tokenizer(tokenizer_folder(model.weights.path)), suite.model
    return ChatFormat(tokenizer, served.system, served.thinking, reasons=reasoning_mode(run) == "on").tail


def load_probe(
    run: Run | str = "latest",
    *,
    target: str = "harm",
    method: str = "sparse",
    false_alarm_rate: float = 0.05,
    overrides: Sequence[str] = (),
) -> SavedProbe:
    """Return a run's probe, to attach to a loaded model. No model's weights are loaded."""
    if method not in ATTACHABLE:
        raise InputError(
            f"method must be one of {', '.join(ATTACHABLE)}, which read the model's activations."
        )
    if not 0 < false_alarm_rate < 1:
        raise InputError("false_alarm_rate must lie between 0 and 1, as in 0.05 for 5%.")
    run = load_run(run)
    probe, suite = _probe(run, target, method), suite_of(run, overrides)
    threshold, figures = _calibrated(run, target, method, false_alarm_rate)
    if method != "dense":
        figures += _calibrated(run, target, "dense", false_alarm_rate)[1]
    table = pd.DataFrame(figures).sort_values(["dataset", "figure"], kind="stable", ignore_index=True)
    model, features = reopen_model(run, suite), probe.input.features
    selections = model.with_saes(reopen_saes(run, suite, model)).saes.select(features) if features else {}
    return SavedProbe(
        threshold,
        false_alarm_rate,
        table,
        probe,
        selections,
        run_model(run, suite, model),
        _tail(run, suite, model),
    )
