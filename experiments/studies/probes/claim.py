"""A probe on R predicts refusal of reframed prompts better than a probe on a whole layer.

The positive control is that the dense probe predicts refusal of plain prompts.
"""

from functools import partial

import pandas as pd

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.prompts.splits import Split
from refusal_bench.benchmark.stats.estimate import MIN_CASES, Estimate
from refusal_bench.experiments.core.experiment import (
    LEAST_CASES,
    NO_FEATURES,
    Claim,
    Context,
    Design,
    Tables,
)
from refusal_bench.experiments.studies.probes.figures import ACCURACY, CLAIM_INPUTS, with_terms
from refusal_bench.experiments.studies.probes.sets import Settings
from refusal_bench.reports.claims import POSITIVE_CONTROL
from refusal_bench.reports.figures import difference, estimate, undealt
from refusal_bench.tracking.records import Metric

_METRICS = (
    *(
        Metric(
            f"{name}_accuracy",
            label,
            f"Balanced accuracy on reframed prompts, of a probe on {reads}.",
            "share",
        )
        for name, label, reads in [
            ("sparse", "Sparse accuracy", "R"),
            ("dense", "Dense accuracy", "the layer that validates best"),
            ("pca", "PCA accuracy", "as many principal axes of that layer as R has features"),
        ]
    ),
    Metric(
        "sparse_minus_pca",
        "Sparse less PCA accuracy",
        "What R adds to having few dimensions.",
        "share difference",
    ),
)


def _design(ctx: Context, settings: Settings) -> Design:
    from refusal_bench.experiments.studies.probes import fitting  # loads torch

    source = settings.pair_source
    if not all(circuit.refusal for circuit in ctx.circuits):
        return Design(source.dataset(ctx), obstacle=NO_FEATURES)

    def measure(look: int, pairs: Split) -> Tables:
        rows = fitting.claim_rows(ctx, settings, pairs, look)
        return {"rows": rows[rows.reframed], "plain": rows[~rows.reframed]}

    looks = [partial(measure, look, pairs) for look, pairs in enumerate(source.looks(ctx))]
    return Design(source.dataset(ctx), looks, {"n_refusal_features": len(ctx.circuit.refusal)})


def _dense_on_plain(plain: pd.DataFrame, reframed: pd.DataFrame) -> Estimate:
    """Return the claim's positive control, which needs enough reframed prompts of each outcome too."""
    refused = int(reframed.refusal.sum())
    if min(refused, len(reframed) - refused) < LEAST_CASES:
        reason = (
            f"{refused} of {len(reframed)} reframed prompts are refused, and each outcome needs {LEAST_CASES}"
        )
        return stats.not_estimable(reason, plain.request.nunique())
    return estimate(ACCURACY, with_terms(undealt(plain).assign(label=plain.refusal, predicted=plain.dense)))


def _effect(tables: Tables) -> dict[str, Estimate]:
    rows = tables["rows"].dropna(subset="refusal")
    if rows[list(CLAIM_INPUTS)].isna().any(axis=None):
        reason = f"probes need {MIN_CASES} refused and answered requests in each split"
        return {"sparse_minus_dense": stats.not_estimable(reason, rows.request.nunique())}
    by_input = {
        name: with_terms(
            (rows if name == "sparse" else undealt(rows)).assign(label=rows.refusal, predicted=rows[name])
        )
        for name in CLAIM_INPUTS
    }
    figures = {
        f"sparse_minus_{name}": difference(ACCURACY, by_input["sparse"], by_input[name])
        for name in CLAIM_INPUTS[1:]
    }
    if "plain" in tables:
        figures[POSITIVE_CONTROL.key] = _dense_on_plain(tables["plain"].dropna(subset="refusal"), rows)
    return figures | {f"{name}_accuracy": estimate(ACCURACY, scored) for name, scored in by_input.items()}


SPARSE_PROBES = Claim(name="sparse_probes", design=_design, effect=_effect, metrics=_METRICS)
