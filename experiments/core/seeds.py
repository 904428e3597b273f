"""Scoring the evidence of earlier releases, which tested every request under every SAE seed.

Each of its tables has the seed as a column. The seeds are scored one at a time, and a figure is then their mean, with
an interval that covers their spread. Params, saved features and the like are the first seed's.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import pandas as pd

from refusal_bench.experiments.core.experiment import Evidence
from refusal_bench.reports.figures import pool
from refusal_bench.tracking.records import Measurement, Metric, Result

SEED = "sae_seed"
_OF_LATER_SEED = re.compile(r"sae_seed_(\d+)/(.+)")
_PER_PROMPT = ("rows.parquet", "kl.parquet")


def split_seeds(evidence: Evidence) -> list[Evidence]:
    """Return each seed's evidence. A later seed's files that are not tables lie in a folder of its own."""
    by_seed: dict[int, dict[str, Any]] = defaultdict(dict, {0: {}})
    joined = {}
    for name, content in evidence.items():
        if later := _OF_LATER_SEED.fullmatch(name):
            by_seed[int(later[1])][later[2]] = content
        elif isinstance(content, pd.DataFrame) and SEED in content:
            joined[name] = content
        else:
            by_seed[0][name] = content
    seeds = sorted({*by_seed, *(int(seed) for rows in joined.values() for seed in rows[SEED].unique())})
    for seed, (name, rows) in product(seeds, joined.items()):
        by_seed[seed][name] = rows[rows[SEED] == seed].drop(columns=SEED).reset_index(drop=True)
    return [by_seed[seed] for seed in seeds]


def _pooled_figures(results: Sequence[Result | None], units: Mapping[str, str]) -> Iterator[Measurement]:
    """Yield each figure pooled over the seeds. A sweep keeps only the points that every seed tried."""
    by_seed = [{(m.metric, m.step): m for m in result.measurements} if result else {} for result in results]
    for metric, step in dict.fromkeys(key for figures in by_seed for key in figures):
        repeats = [figures.get((metric, step)) for figures in by_seed]
        if (step is None or all(repeats)) and (figure := pool(repeats, units.get(metric, "number"))):
            yield figure


def _pooled(results: Sequence[Result | None], units: Mapping[str, str]) -> Result:
    present = {seed: result for seed, result in enumerate(results) if result}
    first = next(iter(present.values()))
    artifacts = dict(first.artifacts)
    for name in set(_PER_PROMPT) & set(artifacts):
        tables = [
            r.artifacts[name].assign(**{SEED: seed}) for seed, r in present.items() if name in r.artifacts
        ]
        artifacts[name] = pd.concat(tables, ignore_index=True)
    figures = list(_pooled_figures(results, units))
    return replace(
        first, measurements=figures, params={**first.params, "sae_seeds": len(results)}, artifacts=artifacts
    )


def pool_seeds(by_seed: Sequence[Sequence[Result]], metrics: Sequence[Metric]) -> list[Result]:
    """Return one result for each that any seed gave."""
    if len(by_seed) == 1:
        return list(by_seed[0])
    units = {metric.key: metric.unit for metric in metrics}
    placed = [{(r.method, r.dataset, r.variant): r for r in results} for results in by_seed]
    places = dict.fromkeys(place for results in placed for place in results)
    return [_pooled([results.get(place) for results in placed], units) for place in places]
