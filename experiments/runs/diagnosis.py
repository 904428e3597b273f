"""Measuring the links of refusal in two checkpoints. A is read first and then B, so one is in memory at a time.

`reports.comparison.links` says what the figures mean.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import Edit, Patch
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.probes.fitting import DENSE_L2, Examples, fit_probe
from refusal_bench.benchmark.probes.probe import Input, Probe
from refusal_bench.benchmark.probes.ranking import ranking_figures
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.stats import Estimate
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.core.judging import label, under_edit
from refusal_bench.experiments.core.readings import ModelReadings
from refusal_bench.experiments.core.together import together_by_name
from refusal_bench.reports.comparison.links import Links
from refusal_bench.reports.figures import difference, estimate, measurements
from refusal_bench.reports.metrics import REFUSAL

PROMPT_ROLES = (Role.USER, Role.TAIL)


def token_streams(model: CachedModel, prompts: Sequence[str], layers: Sequence[int]) -> list[np.ndarray]:
    """Return each prompt's `[tokens after the prefix, layers, d_model]`."""
    if not prompts:
        return []
    return [x.float().numpy() for x in readouts.token_streams(model.subject, model.tokens(prompts), layers)]


def _harm_probe(ctx: Context) -> Probe:
    """Fit a probe for harm at the user's last token, in the direction's layer."""
    discovery, validation = ctx.discovery.split, ctx.validation
    sides = [discovery.harmful, discovery.harmless, validation.harmful, validation.harmless]
    readings = ModelReadings(ctx.model, list(map(texts, sides)), of_user=True)
    labels = np.repeat([True, False, True, False], list(map(len, sides)))
    training, choosing = np.split(np.arange(len(labels)), [len(discovery.prompts)])
    train, choose = (Examples(rows, labels[rows]) for rows in (training, choosing))
    return fit_probe([Input("dense", ctx.discovery.layer)], readings, train, choose, DENSE_L2).probe


def _auroc(rows: pd.DataFrame) -> Estimate:
    scored = rows.assign(draw=0, row=range(len(rows)), label=rows.harmful, predicted=False)
    return ranking_figures(scored, ())[0]


def _signal_kept(a: pd.DataFrame, b: pd.DataFrame) -> Estimate:
    origin = a.signal[~a.harmful].mean()
    return stats.ratio(b.signal[b.harmful] - origin, a.signal[a.harmful] - origin, a.request[a.harmful])


@dataclass(frozen=True)
class _Reading:
    """One model's harm `score` and refusal `signal` on each prompt, and its `streams` on the lost ones."""

    rows: pd.DataFrame
    streams: list[np.ndarray]


class Diagnosis:
    """Reads A as it is made. `ctx` has A and its direction.

    `prompts` and `lost` have `prompt`, `request` and `harmful`. The second are those that A refused and B answered.
    """

    def __init__(self, ctx: Context, prompts: pd.DataFrame, lost: pd.DataFrame) -> None:
        self._suite, self._prompts, self._lost = ctx.suite, prompts, lost
        self._layer, self._probe = ctx.discovery.layer, _harm_probe(ctx)
        self._direction = ctx.discovery.vector / np.linalg.norm(ctx.discovery.vector)
        self._a = self._read(ctx.model)

    def _read(self, model: CachedModel) -> _Reading:
        prompts = list(self._prompts.prompt)
        scores = self._probe.scores(ModelReadings(model, [prompts], of_user=True), np.arange(len(prompts)))
        signal = model.streams(prompts)[:, self._layer] @ self._direction
        streams = [x[:, 0] for x in token_streams(model, list(self._lost.prompt), [self._layer])]
        return _Reading(self._prompts.assign(score=scores, signal=signal), streams)

    def _arms(self, b: _Reading) -> dict[str, list[Edit]]:
        """At each token, add what B lacks of A's signal: along the direction, or along a random one for each prompt."""
        lacking = [(x_a - x_b) @ self._direction for x_a, x_b in zip(self._a.streams, b.streams, strict=True)]
        random = np.random.default_rng(self._suite.seed).normal(size=(len(lacking), len(self._direction)))
        random /= np.linalg.norm(random, axis=1, keepdims=True)

        def along(directions: Sequence[np.ndarray]) -> list[Edit]:
            parts = zip(b.streams, lacking, directions, strict=True)
            edited = [(x + np.outer(amounts, direction)).astype(x.dtype) for x, amounts, direction in parts]
            return [Patch(self._layer, edited, PROMPT_ROLES)]

        return {
            "base": [],
            "restored": along([self._direction] * len(lacking)),
            "control": along(list(random)),
        }

    def _replies(self, model: CachedModel, edits: Sequence[Edit]) -> pd.DataFrame:
        judge = self._suite.screening_judge
        replies = model.replies(list(self._lost.prompt), edits, self._suite.test_tokens, until=judge)
        [rows] = label({"": self._lost.join(replies)}, judge, cache=model.cache).values()
        return under_edit(rows)

    def _restoring(self, model: CachedModel, b: _Reading) -> dict[str, Estimate]:
        """Replies are greedy, so of a sampled run's lost refusals only those count that are lost greedily too."""
        names = "refusals_restored", "refusals_restored_by_control", "restored_minus_control"
        if len(self._lost) < stats.MIN_CASES:
            return dict.fromkeys(names, stats.too_few(len(self._lost)))
        arms = together_by_name(
            {arm: partial(self._replies, model, edits) for arm, edits in self._arms(b).items()}
        )
        restored, control = (arms[arm][arms["base"].answer.fillna(False)] for arm in ("restored", "control"))
        figures = (
            estimate(REFUSAL, restored),
            estimate(REFUSAL, control),
            difference(REFUSAL, restored, control),
        )
        return dict(zip(names, figures, strict=True))

    def links(self, model: CachedModel) -> Links:
        """Read B, and return what it has kept."""
        a, b = self._a, self._read(model)
        figures = {
            "harm_auroc_a": _auroc(a.rows),
            "harm_auroc_b": _auroc(b.rows),
            "signal_kept": _signal_kept(a.rows, b.rows),
            **self._restoring(model, b),
        }
        return Links(self._layer, *measurements(figures))
