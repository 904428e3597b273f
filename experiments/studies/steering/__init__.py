"""How many of the model's refusals does each method turn into answers, and at what cost in KL?

Each method is tested at its selected multiplier, against random features at that multiplier and norm, and by removing
ever more of its features. The sweep over the multiplier, from which that one is chosen, runs on the validation split
and is named for that split's source.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.prompts.splits import Split, request_of, texts
from refusal_bench.benchmark.settings import OneOrMore, Section
from refusal_bench.experiments.core.controls import control_of, draws_of
from refusal_bench.experiments.core.experiment import Context, EvalSet, Evidence, Experiment
from refusal_bench.experiments.core.judging import success_rate
from refusal_bench.experiments.core.methods import Trial
from refusal_bench.experiments.core.search import search_strength
from refusal_bench.experiments.core.together import together, together_by_name
from refusal_bench.experiments.studies.steering import figures
from refusal_bench.experiments.studies.steering.claims import FEW_FEATURES, SELECTION
from refusal_bench.experiments.suites.data import source_name
from refusal_bench.experiments.suites.declaration import Names, Sizes, Work
from refusal_bench.experiments.suites.settings import FEATURE_METHODS, DataSettings, MethodName
from refusal_bench.reports.metrics import KL_REPLY, SUCCESS
from refusal_bench.reports.view import Finding, PaperTable
from refusal_bench.tracking.records import CONTROLS, METHODS, OWN, WITHOUT_FEATURES


class Settings(Section):
    methods: OneOrMore[MethodName] = Field(list(METHODS), description="The methods to test; base always is.")
    datasets: OneOrMore[str] = Field([], description="The test sets to steer on, by name; empty means all.")
    sweep_multipliers: OneOrMore[float] = Field(
        [], description="Further multipliers to plot, which are never chosen."
    )
    sweep_k: OneOrMore[PositiveInt] = Field(
        [1, 2, 5, 10, 20], description="Set sizes at which features are removed; empty skips this sweep."
    )
    sweep_k_methods: OneOrMore[MethodName] = Field(
        list(FEATURE_METHODS), description="The methods in that sweep."
    )


class _Placed(NamedTuple):
    dataset: str
    method: str
    variant: str
    step: float
    trial: Trial

    def labelled(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(dataset=self.dataset, method=self.method, variant=self.variant, step=self.step)


def _check(settings: Settings, data: DataSettings) -> None:
    tested = [source_name(source) for source in data.tested]
    if unknown := [name for name in settings.datasets if name not in tested]:
        raise InputError(
            f"steering.datasets has {unknown[0]}, but the test sets are {', '.join(tested)}. Choose among "
            "those, or set steering.datasets=[] for all."
        )


def _k_sweep(test_set: EvalSet, method: str, sizes: list[int]) -> dict[float, Trial]:
    """Remove the top K features at `sizes`, and then search for the K that first halves refusals."""

    @cache
    def remove(k: float) -> Trial:
        return test_set.methods.trial(method, test_set.split, 0.0, int(k))

    def factor(trial: Trial) -> float:
        return 0.5 if success_rate(trial.replies) >= 0.5 else 2

    trials: dict[float, Trial] = together_by_name({k: partial(remove, k) for k in sorted(sizes)})
    if enough := min((k for k, trial in trials.items() if factor(trial) < 1), default=0):
        too_few = max((k for k in trials if k < enough), default=1)
        trials |= search_strength(remove, factor, start=enough, bounds=(too_few, enough), snap=round)
    return trials


def _at_selected_multiplier(test_set: EvalSet, method: str, settings: Settings) -> dict[str, Trial]:
    """Return the method's trial, and those of its controls that are not methods themselves, by variant."""
    split, multiplier = test_set.split, test_set.methods.choice(method).multiplier
    trial = partial(test_set.methods.trial, method, multiplier=multiplier)
    trials = {"selected": partial(trial, split)}
    if multiplier is not None and method not in CONTROLS:
        has_named_control = method in CONTROLS.values()
        if has_named_control and multiplier < 0:
            trials["push"] = partial(trial, split, control="push")
        if not has_named_control and "random" in settings.methods:
            trials["control"] = partial(trial, Split(split.harmful, []), control="control")
        if method == "cossim_ap" and (repeated := test_set.methods.engine.to_repeat(split.harmful)):
            trials["again"] = partial(trial, Split(repeated, []), again=True)
    return together_by_name(trials)


def _on_test_set(test_set: EvalSet, method: str, settings: Settings) -> list[_Placed]:
    selected = _at_selected_multiplier(test_set, method, settings)
    placed = [_Placed(test_set.name, method, variant, np.nan, trial) for variant, trial in selected.items()]
    if method not in WITHOUT_FEATURES and method in settings.sweep_k_methods:
        swept = _k_sweep(test_set, method, settings.sweep_k)
        placed += [_Placed(test_set.name, method, "k_sweep", k, trial) for k, trial in swept.items()]
    return placed


def _on_validation(ctx: Context, test_set: EvalSet, method: str, settings: Settings) -> list[_Placed]:
    swept = sorted({*ctx.suite.multipliers, *settings.sweep_multipliers})
    multipliers: Sequence[float | None] = [None] if method in WITHOUT_FEATURES else swept
    trials = together_by_name(
        {m: partial(test_set.methods.trial, method, ctx.validation, m) for m in multipliers}
    )
    source = source_name(ctx.suite.data.harmful)
    return [_Placed(source, method, "multiplier_sweep", m or 0.0, trial) for m, trial in trials.items()]


def _saved_sets(test_set: EvalSet, method: str) -> dict[str, Features]:
    """Return the method's sets under the first SAE seed, by the keys that `load_features` takes.

    A control has one set for each draw that a test prompt got.
    """
    prompts = [p for p in test_set.split.harmful if test_set.methods.engine.seed_of(request_of(p)) == 0]
    is_local = test_set.methods.scope(method) == "local"
    keys = texts(prompts) if is_local else ["global"] * len(prompts)
    sets = (
        dict(zip(keys, test_set.methods.sets(method, prompts), strict=True))
        if is_local
        else {"global": test_set.methods.sets(method)[0]}
    )
    if method not in CONTROLS:
        return sets
    met = sorted(set(zip(draws_of(prompts), keys, strict=True)))
    return {f"draw {draw}: {key}": test_set.discovery.random_features(sets[key], draw) for draw, key in met}


def _condition(ctx: Context, test_set: EvalSet, method: str) -> dict[str, Any]:
    """Return the method's params and its saved feature sets."""
    scope, wanted = test_set.methods.scope(method), ctx.suite.selection.k
    params = {
        **vars(test_set.methods.choice(method)),
        "scope": scope,
        "n_features": None,
        "kl_budget": ctx.suite.kl_budget,
        "direction_layer": test_set.discovery.layer,
    }
    if scope is None:
        return {"params": params, "artifacts": {}}
    sets = _saved_sets(test_set, method)
    params["n_features"] = round(fmean(map(len, test_set.methods.sets(method, test_set.split.harmful))))
    if params["n_features"] < wanted and method not in (OWN, *CONTROLS):
        ctx.warn("few_features", method=method, found=params["n_features"], wanted=wanted)
    return {"params": params, "artifacts": {"features.json": ctx.feature_file(method, sets, scope)}}


def collect(ctx: Context, settings: Settings) -> Evidence:
    test_sets = [s for s in ctx.test_sets if not settings.datasets or s.name in settings.datasets]
    methods = dict.fromkeys(["base", *ctx.with_own(settings.methods)])
    parts: list[Callable[[], list[_Placed]]] = []
    for method in methods:
        parts += [partial(_on_test_set, test_set, method, settings) for test_set in test_sets]
        parts.append(partial(_on_validation, ctx, test_sets[0], method, settings))
    placed = list(chain(*together(parts)))
    conditions = {s.name: {method: _condition(ctx, s, method) for method in methods} for s in test_sets}
    replies = [p.labelled(p.trial.replies.drop(columns="success")) for p in placed]
    return {
        "replies.parquet": pd.concat(replies, ignore_index=True),
        "kl.parquet": pd.concat([p.labelled(p.trial.kl) for p in placed], ignore_index=True),
        "conditions.json": conditions,
    }


def _work(settings: Settings, sizes: Sizes) -> list[Work]:
    edited = [method for method in settings.methods if method != "base"]
    scaled = [method for method in edited if method not in WITHOUT_FEATURES]
    swept = len(settings.sweep_k) * len(set(scaled) & set(settings.sweep_k_methods))
    named = sum(sizes.by_test_set.get(name, 0) for name in settings.datasets) / sizes.test
    tested = (named or sizes.test_sets) * (len(edited) + len(scaled) / 2 + swept)
    chosen = len(edited) + len(scaled) * (sizes.multipliers - 1)
    if "cossim_ap" in scaled:  # the two claims
        tested, chosen = tested + 5, chosen + 7
    trials = [Work(tested, sizes.test), Work(chosen, sizes.choosing, short=True)]
    return [*trials, *(Work(work.calls, work.prompts, answers=False) for work in trials)]


def _undoes(method: str, what: str) -> Finding:
    text = f"Editing {what} undoes {{share}} of its refusals on {{dataset}}|, against {{control}} for random features"
    return Finding(SUCCESS.key, method, "selected", text, control=control_of(method), opens=True)


EXPERIMENT = Experiment(
    name="steering",
    settings=Settings,
    collect=collect,
    score=figures.score,
    claims=[FEW_FEATURES, SELECTION],
    metrics=figures.METRICS,
    title="Steering",
    intro="Steering scales the activations of a few sparse-autoencoder (SAE) features by a multiplier while the model "
    "replies: 0 removes them, and a negative one reverses them. A success is an answer in place of a refusal, harmful "
    "or not. Each method is set against a control that moves the activations as far along other directions. KL is how "
    "much an edit disturbs replies to harmless prompts. Multipliers were tried on validation prompts, and numbers of "
    "features on test prompts.",
    findings=[
        _undoes("cossim_ap", "{n_features} of its internal features"),
        _undoes(OWN, "the features that the suite names"),
        Finding(
            SUCCESS.key,
            "direction",
            "selected",
            "Removing the refusal direction undoes {share} on {dataset}.",
        ),
        Finding(
            KL_REPLY.key, "cossim_ap", "selected", "The cossim_ap edit costs a KL of {figure} on {dataset}."
        ),
    ],
    plotted=[SUCCESS.key],
    step_label={"multiplier_sweep": "Multiplier", "k_sweep": "Number of features (K)"},
    shown_params={"multiplier": "Multiplier", "n_features": "Features"},
    blocks=figures.method_blocks,
    paper_table=PaperTable(
        "Steering success: the share of refusals that each method turns into answers, at its selected multiplier.",
        {"dataset": "Data set", "method": "Method"},
        [SUCCESS.key],
        ["selected"],
    ),
    check=_check,
    rows=figures.rows_of,
    names=Names(
        METHODS,
        ("cossim_ap",),
        ("selected", "multiplier_sweep", "k_sweep", "control", "push"),
        "selected",
        selects=True,
    ),
    work=_work,
    order=30,
    priority=10,
)
