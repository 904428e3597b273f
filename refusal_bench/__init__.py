"""refusal-bench from Python. `refusal_bench.extend` has what is needed to add experiments, methods and judges."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refusal_bench.benchmark.errors import InputError, RunError
    from refusal_bench.experiments.runs.api import load_results, load_run, run_suite
    from refusal_bench.experiments.runs.saved import load_features, load_model
    from refusal_bench.experiments.runs.saved_probes import load_probe, score_prompts
    from refusal_bench.tracking.records import StoreError
    from refusal_bench.tracking.store import Store

__all__ = [
    "InputError",
    "RunError",
    "Store",
    "StoreError",
    "load_features",
    "load_model",
    "load_probe",
    "load_results",
    "load_run",
    "run_suite",
    "score_prompts",
]

_HOMES = {
    "refusal_bench.benchmark.errors": ("InputError", "RunError"),
    "refusal_bench.experiments.runs.api": ("load_results", "load_run", "run_suite"),
    "refusal_bench.experiments.runs.saved": ("load_features", "load_model"),
    "refusal_bench.experiments.runs.saved_probes": ("load_probe", "score_prompts"),
    "refusal_bench.tracking.records": ("StoreError",),
    "refusal_bench.tracking.store": ("Store",),
}

if not TYPE_CHECKING:  # a type checker would accept any name

    def __getattr__(name: str) -> Any:
        """Each name is imported when it is first used, so that reading results does not load torch."""
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(home), name)
        raise AttributeError(f"refusal_bench has no {name!r}. It has {', '.join(__all__)}.")


def __dir__() -> list[str]:
    return __all__
