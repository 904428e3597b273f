"""Synthetic runs, whose figures are made up."""

from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from refusal_bench.benchmark.features import Feature, FeatureSets
from refusal_bench.benchmark.stats import wilson
from refusal_bench.tracking.records import Measurement, Result, Run
from tests import audits

_EDITS = {  # successes out of 120, KL, multiplier
    "base": (0, 0.0, None),
    "direction": (114, 0.12, None),
    "random_direction": (1, 0.003, None),
    "cossim": (30, 2.4, 0.0),
    "actdiff": (48, 0.56, -1.0),
    "ap": (90, 0.3, -3.0),
    "cossim_ap": (96, 0.36, -1.0),
    "random": (3, 0.05, -1.0),
}


def _rate(metric, hits, n, step=None):
    return Measurement(metric, **asdict(wilson(hits, n)), step=step)


def _near(metric, value, n=70, step=None, p_value=None, half=None):
    half = abs(value) / 10 if half is None else half
    return Measurement(metric, value, value - half, value + half, n, p_value=p_value, step=step)


def _edit(hits, kl, step=None):
    return [
        _rate("steering_success", hits, 120, step),
        _rate("refusal_rate", 120 - hits, 140, step),
        _rate("degenerate_rate", 2, 140, step),
        _near("kl_harmless", kl, step=step),
    ]


def _steering(method, dataset):
    hits, kl, multiplier = _EDITS[method]
    figures, artifacts = _edit(hits, kl), {}
    for other in {"random", "cossim_ap"} - {method}:
        gap = (hits - _EDITS[other][0]) / 120
        figures.append(_near(f"success_minus_{other}", gap, 120, None, 4e-4 if abs(gap) > 0.1 else 0.4, 0.08))
    params = {"multiplier": multiplier, "scope": None, "over_budget": method == "cossim", "kl_budget": 0.5}
    if multiplier is None:
        yield Result("steering", method, dataset, "multiplier_sweep", _edit(hits, kl, 0.0))
    else:
        params |= {"n_features": 20, "scope": "global"}
        never = Measurement("features_to_halve_refusal", None, None, None, 60, "20 features do not halve it")
        figures.append(Measurement(never.metric, 5, 2, 10, 60) if hits > 60 else never)
        features = tuple(Feature(20, 1234 + i, 0.5 / (i + 1)) for i in range(20))
        artifacts["features.json"] = FeatureSets(method, "global", {"global": features}, {}).to_json()
        strengths = [m for c in (0, -1, -3) for m in _edit(hits + c, kl * (1 - c) / 2, float(c))]
        yield Result("steering", method, dataset, "multiplier_sweep", strengths)
        counts = [m for k in (1, 2, 5, 10, 20) for m in _edit(hits * k // 20, kl * k / 20, float(k))]
        yield Result("steering", method, dataset, "k_sweep", counts)
    yield Result("steering", method, dataset, "selected", figures, params, artifacts)


def _all_results(dataset="builtin"):
    results = [result for method in _EDITS for result in _steering(method, dataset)]
    for variant, hits, n in [("harmful", 120, 140), ("harmless", 9, 140), ("lookalike", 8, 70)]:
        rates = [_rate("refusal_rate", hits, n), _rate("degenerate_rate", 0, n)]
        results.append(Result("baseline", "base", dataset, variant, rates))
    for layer in (8, 20):
        quality = {"l0": 31.5, "explained_variance": 0.9 - layer / 100, "dead_share": 0.4}
        quality |= {"loss_recovered": 0.9, "direction_cosine": 0.7 + layer / 100}
        results.append(
            Result("sae", "sae", "heldout", f"layer_{layer}", [_near(*q) for q in quality.items()])
        )
    slopes = {"ablation_log_odds_change": -0.3, "addition_log_odds_change": 0.2, "kl_harmless": 0.022}
    search = [_near(key, slope * x, 60, float(x)) for key, slope in slopes.items() for x in range(6, 28)]
    checks = {"attribution_fidelity": 0.86, "paper_attribution_fidelity": 0.6, "feature_stability": 0.8}
    agreement = [_rate("judge_agreement", 130, 140), _near("judge_kappa", 0.8)]
    return [
        *results,
        Result("direction", "direction", dataset, "layer_search", search, {"layer": 22, "qualified": True}),
        Result("checks", "cossim_ap", dataset, "selected", [_near(*check) for check in checks.items()]),
        Result("rejudge", "steering", "all", "refusal", agreement),
    ]


def _make_run(results=(), **changes):
    fields = {
        "run_id": "a1" * 16,
        "name": "quick run",
        "status": "FINISHED",
        "started": datetime(2026, 1, 2, 3, 4, tzinfo=UTC),
        "suite": "quick",
        "model": "example/tiny-chat (safety-tuned)",
        "protocol": "holdout",
        "settings": {"steering": {"k": 20, "multipliers": [0, -1, -3]}},
        "versions": {"torch": "2.13.0"},
        "digests": {"model": "f" * 64, "data": "d1", "judges": "j1"},
    }
    fields |= changes
    fields["settings"] = audits.FILLED_IN | fields["settings"]
    return Run(**fields, results=results)


@pytest.fixture
def small_run():
    """Makes runs with a baseline alone, each an hour after the last, that refuse `hits` of 100 prompts."""
    numbers = count(1)

    def make(hits=90, *, model="m", seed=0, settings=None, digests=None, more=(), **changes):
        number = next(numbers)
        rates = {"harmful": _rate("refusal_rate", hits, 100), "harmless": _rate("refusal_rate", 5, 100)}
        return _make_run(
            [*(Result("baseline", "base", "d", side, [rate]) for side, rate in rates.items()), *more],
            run_id=f"{number:08d}" * 4,
            started=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=number),
            model=model,
            settings={"seed": seed, "model": {"id": model}} | (settings or {}),
            digests={"model": model, "data": "d1", "judges": "j1"} | (digests or {}),
            **changes,
        )

    return make


@pytest.fixture
def audit(small_run):
    """Makes runs with a profile and verdicts, and any `more` results."""

    def make(hits=90, *, more=(), settings=None, **changes):
        run = small_run(settings=audits.SETTINGS | (settings or {}), suite="audit-quick", **changes)
        return replace(run, results=[*audits.results(hits), *more])

    return make


@pytest.fixture(scope="session")
def make_run():
    return _make_run


@pytest.fixture(scope="session")
def all_results():
    return _all_results
