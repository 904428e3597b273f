"""How often the unedited model refuses the test prompts."""

from typing import TYPE_CHECKING

import pandas as pd

from benchmark.builtin import LOOKALIKE
from benchmark.settings import Section
from experiments.experiment import Evidence, Experiment
from experiments.scoring import measurements, reply_rates
from tracking.records import Result

if TYPE_CHECKING:
    from experiments.context import Context


def collect(ctx: "Context", _: Section) -> Evidence:
    tables = []
    for name, test in ctx.data.tests.items():
        for prompts, harmful in ((test.harmful, True), (test.harmless, False)):
            tables.append(ctx.replies(prompts, harmful=harmful).assign(dataset=name))
    return {"replies.parquet": pd.concat(tables, ignore_index=True)}


def score(evidence: Evidence) -> list[Result]:
    results = []
    for dataset, rows in evidence["replies.parquet"].groupby("dataset", sort=False):
        harmless = rows[~rows.harmful]
        groups = {
            "harmful": rows[rows.harmful],
            "harmless": harmless,
            LOOKALIKE: harmless[harmless.category == LOOKALIKE],
        }
        results += [
            Result(
                "baseline",
                "base",
                dataset,
                variant,
                measurements(reply_rates(group)),
                {},
                {"rows.parquet": group},
            )
            for variant, group in groups.items()
            if len(group)
        ]
    return results


EXPERIMENT = Experiment(Section, collect, score, headline=("refusal_rate",), always=True)
