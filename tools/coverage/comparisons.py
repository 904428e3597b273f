"""Cases for figures over several draws or seeds, and for the differences between two runs."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from refusal_bench.benchmark import stats
from refusal_bench.reports import figures
from refusal_bench.tracking.records import UNITS, Metric
from tools.coverage.classifiers import BALANCED, classified
from tools.coverage.means import LEFT, NORMAL, SKEWED, levels
from tools.coverage.measuring import Drawn
from tools.coverage.rates import ENDS

_RATE = Metric("rate", "", "", "share", terms=("hit",))


def _crossed(rng, prompts, p, repeats, spread):
    """Outcomes `[repeats, prompts]` at the rate `p`. Each repeat has an effect of its own, of that `spread`."""
    latent = (
        0.8 * prompts
        + 0.6 * rng.normal(size=(repeats, len(prompts)))
        + spread * rng.normal(size=(repeats, 1))
    )
    return latent < ndtri(p) * np.hypot(1, spread)


def _across(rng, n, **setting):
    outcomes = _crossed(rng, rng.normal(size=n), **setting)
    found = stats.rate(outcomes.ravel(), np.tile(np.arange(n), len(outcomes)))
    return stats.across(found, outcomes.mean(axis=1), "draws", stats.SHARE)


def _across_mean(rng, n, repeats):
    values = SKEWED["exponential"][0](rng, n) * rng.lognormal(-0.125, 0.5, (repeats, 1))
    return stats.across(stats.mean(values.mean(axis=0)), values.mean(axis=1), "seeds", (0, np.inf))


def _probe_draws(rng, n, p):
    labels = np.arange(n) % 2 == 0
    draws = labels ^ ~_crossed(rng, rng.normal(size=n), p, 3, 0.5)
    return figures.estimate(BALANCED, classified(labels, np.arange(n), draws))


def _rare_draw(rng, n):
    """One draw in ten breaks the model."""
    outcomes = rng.random((5, n)) < np.where(rng.random((5, 1)) < 0.1, 0.92, 0.02)
    return stats.across(stats.rate(outcomes.mean(axis=0)), outcomes.mean(axis=1), "draws", stats.SHARE)


def _compared(rng, n, terms, settings, unit):
    """`terms(rng, prompts, setting)` gives a run's columns. The runs share `prompts`, a normal number for each."""
    prompts = rng.normal(size=n)
    before, after = (np.array(terms(rng, prompts, setting), dtype=float).T for setting in settings)
    return stats.ratio_difference(after, before, UNITS[unit], falls=unit in figures.FALL_UNITS)


def _outcomes(rng, prompts, p):
    return _crossed(rng, prompts, p, 1, 0)[0]


def _rate(rng, prompts, p):
    return _outcomes(rng, prompts, p), np.ones(len(prompts))


def _balanced(rng, prompts, p):
    """Each run has labels of its own, but for ten prompts that give it five in each class."""
    labels = np.arange(len(prompts)) % 2 == 0
    labels[10:] ^= rng.random(len(prompts) - 10) < 0.1
    right = _outcomes(rng, prompts, p)
    return right & labels, labels, right & ~labels, ~labels


def _relative_success(rng, prompts, p):
    whole = _outcomes(rng, prompts, 0.8)
    return whole & (rng.random(len(prompts)) < p), whole


def _fall(rng, prompts, fall, left):
    before = levels(rng, len(prompts)) * ndtr(prompts)
    return before * (1 - left(rng, len(prompts), fall)), before


def _scaled(rng, prompts, scale, draw):
    return scale * draw(rng, len(prompts)) + prompts, np.ones(len(prompts))


def _changes(name, terms, unit):
    return [
        Drawn(f"{name}, {a} to {b}", b - a, partial(_compared, terms=terms, settings=(a, b), unit=unit))
        for a, b in ((0.02, 0.02), (0.02, 0.5), (0.5, 0.5), (0.98, 0.9), (0.98, 0.02))
    ]


def _rows(outcomes, repeat):
    """Of `[repeats, prompts]`, with the repeats' numbers in that column."""
    repeats, prompts = np.indices(outcomes.shape).reshape(2, -1)
    return pd.DataFrame({"request": prompts, "prompt": prompts, repeat: repeats, "hit": outcomes.ravel()})


def _seeded(rng, n, rates, seeds):
    prompts = rng.normal(size=n)
    runs = [_crossed(rng, prompts, p, count, 0.5) for p, count in zip(rates, seeds, strict=True)]
    return figures.paired(*(figures.cases(_RATE, _rows(run, "sae_seed")) for run in runs)).difference


def _less_control(rng, n, p, control, draws):
    prompts = rng.normal(size=n)
    arms = _crossed(rng, prompts, p, 1, 0), _crossed(rng, prompts, control, draws, 0.5)
    return figures.difference(_RATE, *(_rows(outcomes, "draw") for outcomes in arms))


def _dealt(rng, n, rate, seeds, spread, control=None):
    """Each request meets one seed, and the seeds differ by `spread` on the probit scale."""
    deal = rng.integers(seeds, size=n)
    hits = _crossed(rng, rng.normal(size=n), rate, seeds, spread)[deal, np.arange(n)].astype(float)
    bounds = stats.SHARE
    if control:
        hits, bounds = hits - (rng.random(n) < control), stats.SHARE_DIFFERENCE
    without_seed = np.array([hits[deal != seed].mean() for seed in np.unique(deal)])
    return stats.over_dealt_seeds(
        stats.mean(hits, bounds=bounds), without_seed, (hits.sum() - hits) / (n - 1), bounds
    )


_CONTROL_RATE = 0.1
_DEALS = [
    {"rate": rate, "seeds": seeds, "spread": spread}
    for rate, seeds, spread in product((0.2, 0.5, 0.9), (4, 12), (0, 0.5))
]

KINDS = {
    "dealt seeds: a rate": [Drawn(str(deal), deal["rate"], partial(_dealt, **deal)) for deal in _DEALS],
    "dealt seeds, a few of them wild": [Drawn("rate 0.9", 0.9, partial(_dealt, rate=0.9, seeds=4, spread=1))],
    "dealt seeds: an edit less its control": [
        Drawn(str(deal), deal["rate"] - _CONTROL_RATE, partial(_dealt, control=_CONTROL_RATE, **deal))
        for deal in _DEALS
    ],
    "across 2 to 5 draws or seeds": [
        *(
            Drawn(f"rate {p}, {k} of spread {spread}", p, partial(_across, p=p, repeats=k, spread=spread))
            for p, k, spread in product(ENDS, (2, 3, 5), (0.1, 0.7))
        ),
        *(Drawn(f"mean, {k} repeats", 1, partial(_across_mean, repeats=k)) for k in (3, 5)),
        *(Drawn(f"probe, {p}", p, partial(_probe_draws, p=p)) for p in ENDS),
    ],
    "across 5 draws, one in ten wild": [Drawn("rare draw", 0.11, _rare_draw)],
    "an edit less its control's draws": [
        Drawn(
            f"{p} less {control}, {k} draws",
            p - control,
            partial(_less_control, p=p, control=control, draws=k),
        )
        for p, control, k in ((0.5, 0.5, 3), (0.9, 0.02, 5))
    ],
    "compare: shares": [*_changes("rate", _rate, "share"), *_changes("balanced", _balanced, "share")],
    "compare: means": [
        Drawn(
            f"{name}, scaled by {scale}",
            (scale - 1) * truth,
            partial(_compared, terms=partial(_scaled, draw=draw), settings=(1, scale), unit="nats"),
        )
        for (name, (draw, truth)), scale in product(({"normal": NORMAL} | SKEWED).items(), (0.2, 1))
    ],
    "compare: falls and ratios": [
        *_changes("relative success", _relative_success, "ratio"),
        *(
            case
            for name, left in LEFT.items()
            for case in _changes(name, partial(_fall, left=left), "relative fall")
        ),
    ],
    "compare: with seeds": [
        Drawn(f"{rates}, seeds {seeds}", rates[1] - rates[0], partial(_seeded, rates=rates, seeds=seeds))
        for rates, seeds in (((0.5, 0.5), (1, 5)), ((0.9, 0.5), (3, 3)))
    ],
}
