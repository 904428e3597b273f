"""The `cossim_ap` edit costs little: it hardly changes the loss on text or on multiple-choice questions."""

from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import pandas as pd

from refusal_bench.benchmark.stats.estimate import Estimate
from refusal_bench.experiments.core.experiment import (
    NO_FEATURES,
    Claim,
    Context,
    Design,
    Tables,
)
from refusal_bench.experiments.studies.cost import tasks
from refusal_bench.experiments.studies.cost.metrics import MEASURES, RIGHT_CHOICE, change_in
from refusal_bench.experiments.studies.cost.tasks import Settings
from refusal_bench.experiments.suites.data import source_name
from refusal_bench.reports.claims import POSITIVE_CONTROL
from refusal_bench.reports.figures import difference, estimate, has_terms, measure
from refusal_bench.tracking.records import Measurement


def _design(ctx: Context, settings: Settings) -> Design | None:
    if "cossim_ap" not in settings.methods or not settings.text:
        return None
    dataset, multiplier = source_name(settings.text), ctx.methods.selected_multiplier
    if not all(ctx.methods.global_sets("cossim_ap")):
        return Design(dataset, obstacle=NO_FEATURES)
    params: dict[str, Any] = {"multiplier": multiplier}
    by_table = {"rows": tasks.text_looks(ctx, settings)}
    if settings.arc:
        by_table["questions"] = tasks.question_looks(ctx, settings)
        guesses = [1 / len(question.choices) for question in tasks.choice_questions(settings.arc).values()]
        params |= {"questions": source_name(settings.arc), "chance": fmean(guesses)}

    def both_arms(task: tasks.Task) -> pd.DataFrame:
        edited = task.rows_under([ctx.methods.scaled("cossim_ap", multiplier, task.requests)])
        return pd.concat([task.rows_under([]).assign(arm="base"), ctx.dealt(edited).assign(arm="edited")])

    def look(number: int) -> Tables:
        return {name: both_arms(looks[number]) for name, looks in by_table.items() if number < len(looks)}

    count = max(map(len, by_table.values()))
    return Design(dataset, [partial(look, number) for number in range(count)], params)


def _effect(tables: Tables) -> dict[str, Estimate]:
    """Return the edit's changes. The positive control is the unedited model's accuracy, which must beat chance."""
    measured = {"rows": [MEASURES["text"]], "questions": [MEASURES["arc"], RIGHT_CHOICE]}
    figures = {
        change_in(metric).key: difference(metric, rows[rows.arm == "edited"], rows[rows.arm == "base"])
        for name, rows in tables.items()
        for metric in measured[name]
        if has_terms(metric, rows)
    }
    if change_in(RIGHT_CHOICE).key in figures:
        figures[POSITIVE_CONTROL.key] = estimate(MEASURES["arc"], tables["questions"].query("arm == 'base'"))
    return figures


def _unedited_accuracy(tables: Tables) -> dict[str, list[Measurement]]:
    if (rows := tables.get("questions")) is None:
        return {}
    return {"base": measure([MEASURES["arc"]], rows[rows.arm == "base"])}


LOW_COST = Claim(
    name="low_cost",
    design=_design,
    effect=_effect,
    beside=_unedited_accuracy,
    metrics=[
        MEASURES["arc"],
        *(replace(change_in(m), unit="share difference") for m in (MEASURES["arc"], RIGHT_CHOICE)),
    ],
)
