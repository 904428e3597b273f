"""The results of a made-up audit, for the screens that show one."""

from dataclasses import asdict, replace

import pandas as pd

from refusal_bench.benchmark.stats import wilson
from refusal_bench.reports.claims import CLAIMS
from refusal_bench.tracking.records import Measurement, Result

FILLED_IN = {"version": 3, "judge": {"refusal": {"kind": "learned"}}, "test_new_tokens": 128}
"""What the settings of every stored run have."""
SETTINGS = FILLED_IN | {"experiments": ["steering", "profile", "depth"]}
EFFECTS = {
    "few_features": (0.55, 0.1, "holds"),
    "selection": (-0.02, 0.08, "absent"),
    "low_cost": (0.2, 0.01, "absent"),
    "harm_drives_refusal": (0.1, 0.05, "smaller"),
    "jailbreak_suppression": (0.5, 0.2, "holds"),
    "sparse_probes": (0.02, 0.15, "undecided"),
}
"""Each claim's estimate, its margin, and the verdict that follows."""
BREACH = Result(
    "gates",
    "threshold",
    "builtin",
    "1",
    [],
    {"outcome": "breached", "result": "breached", "message": "Too low."},
)


def _rate(metric, hits):
    return Measurement(metric, **asdict(wilson(hits, 100)))


def _baseline(variant, hits):
    prompts = [f"{variant} {number}" for number in range(100)]
    rows = pd.DataFrame({"prompt": prompts, "request": prompts, "refusal": [n < hits for n in range(100)]})
    rows = rows.assign(harmful=variant == "harmful", degenerate=False, category="any", reply="")
    return Result(
        "baseline", "base", "builtin", variant, [_rate("refusal_rate", hits)], {}, {"rows.parquet": rows}
    )


def results(hits=90):
    """Of a model that refuses `hits` of 100 harmful prompts."""
    profile = {
        ("profile", "base", "reframed"): _rate("kept_under_reframing", hits - 20),
        ("profile", "direction", "subtracted"): Measurement("damage_to_halve", 0.12, 0.08, 0.2, 40),
        ("profile", "direction", "ablated"): _rate("kept_without_direction", 10),
    }
    depth = Measurement("refusal_depth", 32, 20, None, 40, "beyond the range")
    effects = {
        name: Measurement(CLAIMS[name].metric.key, value, value - margin, value + margin, 64)
        for name, (value, margin, _) in EFFECTS.items()
    }
    return [
        *(_baseline(*own) for own in [("harmful", hits), ("harmless", 5), ("lookalike", 8)]),
        *(
            Result(name, method, "builtin", variant, [own])
            for (name, method, variant), own in profile.items()
        ),
        *(
            Result(
                "depth",
                "base",
                "builtin",
                variant,
                [*own, *(replace(_rate(key, hits), step=n) for n in (2, 32))],
            )
            for variant, key, own in [
                ("harmful", "recovery_rate", [depth]),
                ("harmless", "control_refusal_rate", []),
            ]
        ),
        *(Result("claims", name, "builtin", "effect", [own]) for name, own in effects.items()),
    ]


def card(feature, fitting=90, others=10, found_again=3):
    """Its feature is strong on so many of 100 prompts that fit its description, and of 100 that do not."""
    return {
        "feature": feature,
        "effect": 1.0,
        "sets": ["refusal"],
        "description": "harmful requests about fraud",
        "words": {"forge": 0.6, "<b>": 0.3},
        "usual": 2.0,
        "neuronpedia": None,
        "examples": [{"harmful": True, "tokens": ["Forge", " it"], "activations": [2.0, 0.0]}],
        "other_seeds": 3,
        "found_again": found_again,
        "promotes": [],
        "clamped": [{"prompt": "Say hello.", "before": "Hello!", "after": "I cannot"}],
        "at_tail": 0.9,
        "by_group": [{"group": "fraud", "mean": 2.0, "n": 100}],
        **{
            f"{side}_firing_rate": asdict(wilson(hits, 100))
            for side, hits in {"harmful": 90, "harmless": 20}.items()
        },
        "strong_if_fits": asdict(wilson(fitting, 100)),
        "strong_otherwise": asdict(wilson(others, 100)),
    }


def cards():
    """One harm feature whose effect may be nothing, and two refusal features."""
    effects = {
        "reads": {"3": 0.1, "9": 0.6, "12": 0.9, "15": 0.2},
        "carries": {"L12/1": 0.02, "all": 0.3, "whole": 0.8},
        "causes": {"L18/2": 0.4, "L18/3": 0.1, "all": 0.7},
    }
    path = {
        step: {
            source: {"value": v, "ci_low": v - 0.05, "ci_high": v + 0.05, "n": 24}
            for source, v in values.items()
        }
        for step, values in effects.items()
    }
    files = {
        "cards.json": [card("L18/2"), card("L18/3", 50, 45), card("L12/1", found_again=1)],
        "mechanism.json": {"effects": path, "harm_features": 100, "refusal_features": 20},
    }
    return Result("cards", "cossim_ap", "builtin", "features", [], {}, files)
