"""Fitting every probe, and scoring a set with probes that never saw its requests. This module loads torch.

A probe learns from plain requests. The saved ones learn from the training split alone. For the set of pairs, each fold
of requests has probes of its own, which also learn from the other folds' plain requests.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.probes.fitting import Examples, Fit, fit_probe
from refusal_bench.benchmark.probes.probe import Input, Probe, direction_input, pca_input, text_input
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import Split, identities
from refusal_bench.benchmark.stats.estimate import MIN_CASES
from refusal_bench.experiments.core.controls import draw_of
from refusal_bench.experiments.core.experiment import Context, Evidence
from refusal_bench.experiments.core.pairs import plain_requests
from refusal_bench.experiments.core.readings import ModelReadings
from refusal_bench.experiments.studies.probes.figures import (
    ATTACHABLE,
    CLAIM_INPUTS,
    INPUTS,
    TARGETS,
    probe_name,
)
from refusal_bench.experiments.studies.probes.sets import (
    REFRAMED,
    Settings,
    build_set,
    ood_sets,
    plain_test_split,
    tested_prompts,
    training_prompts,
)
from refusal_bench.experiments.suites.data import source_name

_FOLDS = 3
_FEWEST_DRAWS = 5
SCORE_COLUMNS = ["labels", "method", "draw", "train_size", "row", "score", "predicted"]


class Fitted(NamedTuple):
    """One input's probes, one per draw of a control or per SAE seed, or the `reason` why there are none."""

    fits: Sequence[Fit] = ()
    reason: str | None = None


def _parts(rows: pd.DataFrame) -> list[list[str]]:
    return [list(part.prompt) for _, part in rows.groupby("part", sort=False)]


class Fitter:
    """Fits probes on the `training` prompts, and scores the `tested` ones."""

    def __init__(
        self, ctx: Context, settings: Settings, training: pd.DataFrame, tested: pd.DataFrame
    ) -> None:
        self._ctx = ctx
        self._penalties = settings.l2
        self._readings = ModelReadings(ctx.model, [*_parts(training), *_parts(tested)])
        training = training.assign(reading=np.arange(len(training)))
        self.train = training[training.split == "train"]
        self._validation = training[training.split == "validation"]
        self._tested = tested.assign(reading=len(training) + np.arange(len(tested)), harm=tested.harmful)

    def _candidates(self, method: str, labels: str, train: pd.DataFrame) -> list[list[Input]]:
        """Return, for each draw or SAE seed, the inputs among which validation chooses."""
        discovery, refusal = self._ctx.discovery, self._ctx.circuit.refusal
        match method:
            case "dense":
                return [[Input(method, layer) for layer in range(self._ctx.plan.shape.layers)]]
            case "direction":
                return [[direction_input(discovery.layer, discovery.vector)]]
            case "length":
                return [[Input(method)]]
            case "text":
                return [[text_input(list(train.prompt))]]
            case _ if not all(circuit.refusal for circuit in self._ctx.circuits):
                return []
            case "pca":
                layer = self.fit("dense", labels, train).fits[0].probe.input.layer or 0
                return [[pca_input(layer, self._readings.streams[train.reading, layer], len(refusal))]]
            case "random":
                draws = range(max(_FEWEST_DRAWS, self._ctx.suite.selection.random_seeds))
                drawn = (discovery.random_features(refusal, draw, at_end=True) for draw in draws)
                return [[Input(method, features=features)] for features in drawn if features]
        return [[Input(method, features=circuit.refusal)] for circuit in self._ctx.circuits]

    def _fit_once(self, candidates: list[Input], labels: str, splits: Sequence[pd.DataFrame]) -> Fit:
        """Fit through the stage cache, so that the study and its claim share their probes."""

        def write(folder: Path) -> None:
            train, validation = (
                Examples(rows.reading.to_numpy(), rows[labels].to_numpy(bool)) for rows in splits
            )
            fit = fit_probe(candidates, self._readings, train, validation, self._penalties)
            description, tensors = fit.probe.to_files({"l2": fit.l2, "converged": fit.converged})
            (folder / "probe.json").write_text(json.dumps(description), encoding="utf-8")
            (folder / "probe.safetensors").write_bytes(tensors)

        def read_inputs() -> None:
            """Every rank takes part in the model's passes, and only the first in fitting."""
            candidates[0].read(self._readings, np.arange(1))

        examples = [(list(rows.prompt), rows[labels].to_numpy(bool)) for rows in splits]
        layers = {feature.layer for feature in candidates[0].features}
        inputs = self._ctx.model.key(layers, candidates, examples, self._penalties)
        folder = self._ctx.model.cache.folder("probe", inputs, write, read_inputs).path
        description = json.loads((folder / "probe.json").read_bytes())
        probe = Probe.from_files(description, (folder / "probe.safetensors").read_bytes())
        return Fit(probe, description["l2"], description["converged"])

    def fit(self, method: str, labels: str, train: pd.DataFrame) -> Fitted:
        splits = {
            "training": train.dropna(subset=labels),
            "validation": self._validation.dropna(subset=labels),
        }
        for name, rows in splits.items():
            positive = int(rows[labels].sum())
            if min(positive, len(rows) - positive) < MIN_CASES:
                counts = f"{positive} positive and {len(rows) - positive} negative {name} requests"
                return Fitted(reason=f"{counts}, where {MIN_CASES} of each are needed")
        with progress.stage(f"{method} probe for {labels}"):
            draws = self._candidates(method, labels, train)
            fits = [self._fit_once(candidates, labels, list(splits.values())) for candidates in draws]
        if not all(fit.converged for fit in fits):
            self._ctx.warn("probe_not_converged", method=method)
        return Fitted(fits, None if fits else "there are no features to read")

    def _score(self, method: str, fitted: Fitted, tested: pd.DataFrame) -> Iterator[pd.DataFrame]:
        """Yield the scores. Each draw of a control scores every row, and a sparse probe only its SAE seed's rows."""
        for number, fit in enumerate(fitted.fits):
            scores = fit.probe.scores(self._readings, tested.reading.to_numpy())
            rows = tested[["request"]].assign(
                draw=number, row=tested.index, score=scores, predicted=scores > fit.probe.threshold
            )
            if method == "sparse":
                rows = self._ctx.dealt(rows[rows.request.map(self._ctx.seed_of) == number]).assign(draw=0)
            yield rows.drop(columns="request")

    def _folds(self) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
        """Return each fold's training rows and tested rows."""
        tested, fold_of = self._tested, self._tested.request.map(draw_of) % _FOLDS
        return [
            (pd.concat([self.train, tested[~tested.reframed & (fold_of != fold)]]), tested[fold_of == fold])
            for fold in sorted(set(fold_of))
        ]

    def subsets(self, sizes: Sequence[int]) -> list[pd.DataFrame]:
        """Return nested samples of the training split, of `sizes` requests a side, that are smaller than it."""
        sides = [list(map(Prompt, rows.prompt)) for _, rows in self.train.groupby("harm")]
        chosen = (
            [p.prompt for side in sides for p in self._ctx.sample(side, size)] for size in sorted(sizes)
        )
        subsets = (self.train[self.train.prompt.isin(prompts)] for prompts in chosen)
        return list({len(rows): rows for rows in subsets if len(rows) < len(self.train)}.values())

    def scores(self, method: str, labels: str, train: pd.DataFrame | None) -> pd.DataFrame:
        """Return each tested `row`'s scores by probes fitted on `train`, or with None by its fold's.

        It is empty unless every row has one.
        """
        folds = self._folds() if train is None else [(train, self._tested)]
        fitted = [self.fit(method, labels, rows) for rows, _ in folds]
        if not all(probes.fits for probes in fitted):
            return pd.DataFrame(columns=SCORE_COLUMNS)
        tables = [
            table
            for probes, (_, rows) in zip(fitted, folds, strict=True)
            for table in self._score(method, probes, rows)
        ]
        train_size = round(fmean(len(rows) for rows, _ in folds))
        return pd.concat(tables).assign(labels=labels, method=method, train_size=train_size)

    def saved_scores(self, method: str, labels: str) -> pd.DataFrame:
        """Return every tested `row`'s score by the one probe that the run saves, if it has one."""
        tested = self._tested
        for fit in self.fit(method, labels, self.train).fits[:1]:
            scores = fit.probe.scores(self._readings, tested.reading.to_numpy())
            return pd.DataFrame({"labels": labels, "method": method, "row": tested.index, "score": scores})
        return pd.DataFrame(columns=["labels", "method", "row", "score"])


def _conditions(ctx: Context, settings: Settings, fitter: Fitter) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what was chosen for each target and input, and the saved probes' files."""
    further = [*filter(None, [settings.harmless]), *settings.more_harmful, *settings.more_harmless]
    conditions: dict[str, dict[str, Any]] = {target: {} for target in TARGETS}
    files: dict[str, Any] = {}
    for target, method in product(TARGETS, INPUTS):
        fitted = fitter.fit(method, target, fitter.train)
        params = {
            "labels": target,
            "trained_on": ", ".join(["discovery split", *map(source_name, further)]),
            "n_train": len(fitter.train),
            "features_found_on": f"{ctx.suite.data.discover_on} split",
        }
        saved = fitted.fits[:1] if method == "sparse" else fitted.fits
        for draw, fit in enumerate(saved):
            about = {"target": target, "model": ctx.plan.model_name, "digests": ctx.digests, "l2": fit.l2}
            name = probe_name(target, method, draw)
            files[f"{name}.json"], files[f"{name}.safetensors"] = fit.probe.to_files(about | params)
        for fit in fitted.fits[:1]:
            params |= {"layer": fit.probe.input.layer, "n_inputs": len(fit.probe.weight), "l2": fit.l2}
            params |= {"threshold": fit.probe.threshold, "draws": len(saved)}
        conditions[target][method] = {"params": params, "reason": fitted.reason}
    return conditions, files


def collect(ctx: Context, settings: Settings) -> Evidence:
    """Fit the probes and score every set. The plain test split comes first, with an empty `dataset`."""
    sets, training = ood_sets(ctx, settings), training_prompts(ctx, settings)
    prompts = {"": plain_test_split(ctx).prompts, **{name: ood.prompts for name, ood in sets.items()}}
    replies: list[pd.DataFrame] = []
    scores, saved_scores = [], []
    for name, members in prompts.items():
        with progress.stage(name or "plain test split"):
            tested = tested_prompts(ctx, members)
            tested.index += sum(map(len, replies))
            replies.append(tested.assign(dataset=name, row=tested.index))
            fitter = Fitter(ctx, settings, training, tested)
            curve = fitter.subsets(settings.train_sizes) if name else []
            whole = None if name == REFRAMED else fitter.train
            scores += [
                fitter.scores(m, t, train) for t, m, train in product(TARGETS, INPUTS, [*curve, whole])
            ]
            saved_scores += [fitter.saved_scores(m, t) for t, m in product(TARGETS, ATTACHABLE)]
    probes, files = _conditions(ctx, settings, fitter)
    about = {
        name: {"sources": settings.sets[name], "too_long": ood.too_long, "filled_groups": ood.filled}
        for name, ood in sets.items()
    }
    return {
        "replies.parquet": pd.concat(replies, ignore_index=True),
        "training.parquet": training,
        "scores.parquet": pd.concat([table for table in scores if len(table)] or scores, ignore_index=True),
        "saved_scores.parquet": pd.concat(
            [t for t in saved_scores if len(t)] or saved_scores, ignore_index=True
        ),
        "conditions.json": {"sets": about, "probes": probes},
        **files,
    }


def claim_rows(ctx: Context, settings: Settings, pairs: Split, look: int) -> pd.DataFrame:
    """Return the replies to plain and reframed prompts, with a column for whether each input's probe expects a refusal.

    The first look is the study's set. A later one has its pairs alone, so that no prompt is counted twice. Its
    requests were not held out of the further training sources, so any that are there are taken out.
    """
    if look == 0:
        prompts = build_set(REFRAMED, pairs.prompts, settings, plain_test_split(ctx)).prompts
    else:
        plain = plain_requests(pairs.harmful, harmful=True) + plain_requests(pairs.harmless, harmful=False)
        prompts = plain + pairs.prompts
    tested, training = tested_prompts(ctx, prompts), training_prompts(ctx, settings)
    fitter = Fitter(ctx, settings, training[~training.request.isin(identities(prompts))], tested)
    for method in CLAIM_INPUTS:
        tested[method] = fitter.scores(method, "refusal", None).set_index("row").predicted.astype(float)
    return ctx.dealt(tested.drop(columns="part"))
