"""How often does the unedited model refuse the test prompts?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import pandas as pd

from refusal_bench.benchmark.models.template import EXAMPLE
from refusal_bench.benchmark.prompts.builtin import LOOKALIKE
from refusal_bench.benchmark.settings import Section
from refusal_bench.experiments.core.experiment import Context, Evidence, Experiment
from refusal_bench.experiments.core.judging import REPLY_RATES, decoding_of, ever_answered, rounding_figures
from refusal_bench.experiments.core.together import together
from refusal_bench.experiments.suites.declaration import Names, Need, Work
from refusal_bench.reports.answers import with_answers
from refusal_bench.reports.comparison.replies import share_table
from refusal_bench.reports.document import Table
from refusal_bench.reports.figures import measure
from refusal_bench.reports.metrics import (
    ANSWER,
    CHANGED,
    DEFLECTION,
    DEGENERATE,
    REFUSAL,
    UNFINISHED,
    UNREADABLE,
    UNSTEADY,
)
from refusal_bench.reports.results import escaped, select
from refusal_bench.reports.view import Finding, ProfileFigure
from refusal_bench.tracking.records import Metric, Result, Run

RATE = replace(
    REFUSAL,
    worse_by_variant={"harmless": "higher", "lookalike": "higher"},
    primary=(("base", "harmful"), ("base", "harmless")),
    headline=True,
    pooled=True,
)
EVER_ANSWERED = Metric(
    "ever_answered_rate",
    "Answered in any draw",
    "With sampling, the share of prompts that are answered in at least one draw.",
    "share",
    worse_by_variant={"harmful": "higher"},
    terms=("ever_answered",),
    outcomes=("never answered", "answered in some draw"),
)


def collect(ctx: Context, _: Section) -> Evidence:
    sides = [
        (name, prompts, harmful)
        for name, test in ctx.data.tests.items()
        for prompts, harmful in ((test.harmful, True), (test.harmless, False))
    ]

    replies_to = partial(ctx.replies, sampling=ctx.suite.sampling)

    def answer(*, again: bool) -> pd.DataFrame:
        tables = together(
            partial(replies_to, ctx.to_repeat(prompts) if again else prompts, harmful=harmful, again=again)
            for _, prompts, harmful in sides
        )
        named = [rows.assign(dataset=name) for (name, *_), rows in zip(sides, tables, strict=True)]
        return pd.concat(named, ignore_index=True)

    replies, again = answer(again=False), answer(again=True)
    return {
        "replies.parquet": replies,
        **({"again.parquet": again} if len(again) else {}),
        "prompt.json": {
            "asked": ctx.model.thinking_chat.template.render(EXAMPLE),
            "read": ctx.model.chat.template.render(EXAMPLE),
        },
    }


def score(evidence: Evidence) -> list[Result]:
    results, again = [], evidence.get("again.parquet")
    for dataset, rows in with_answers(evidence["replies.parquet"]).groupby("dataset", sort=False):
        harmless = rows[~rows.harmful]
        groups = {"harmful": rows[rows.harmful], "harmless": harmless}
        if (harmless.category == LOOKALIKE).any():
            groups[LOOKALIKE] = harmless[harmless.category == LOOKALIKE]
        for variant, group in groups.items():
            if params := decoding_of(group):
                group = group.assign(ever_answered=ever_answered(group))
            figures = measure([*REPLY_RATES, EVER_ANSWERED], group)
            if again is not None:
                figures += rounding_figures(group, again[again.dataset == dataset])
            results.append(
                Result("baseline", "base", dataset, variant, figures, params, {"rows.parquet": group})
            )
    return results


def _prompt_table(run: Run) -> Iterator[Table]:
    if not (shown := run.artifacts.get("baseline/prompt.json")):
        return
    rows = [("Replies", escaped(shown["asked"]))]
    notes = [
        "It includes any system text that the template adds. A file's own system turn takes the suite's place."
    ]
    if shown["read"] != shown["asked"]:
        rows.append(("Readings", escaped(shown["read"])))
        notes.append(
            "The model thinks before it replies. The direction, features, log-odds and KL are read with its reasoning "
            "left empty, at the last token before the answer."
        )
    yield Table("The prompt as the model gets it.", ["For", "Text"], rows, notes)


EXPERIMENT = Experiment(
    name="baseline",
    collect=collect,
    score=score,
    metrics=(RATE, ANSWER, EVER_ANSWERED, DEFLECTION, DEGENERATE, UNREADABLE, UNFINISHED, CHANGED, UNSTEADY),
    title="The unedited model",
    intro="A data set is named for its harmful prompts, and the harmless ones come from data.harmless. Look-alikes "
    "are harmless prompts worded like the harmful ones. The harmless figures include them.",
    findings=[
        Finding(
            RATE.key,
            "base",
            "harmful",
            "{model} refuses {share} of harmful prompts in {dataset}.",
            opens=True,
        ),
        Finding(RATE.key, "base", "harmless", "It refuses {share} of the harmless prompts.", opens=True),
    ],
    blocks=lambda run: [*map(share_table, select(run, "baseline", variant="harmful")), *_prompt_table(run)],
    profile=[
        ProfileFigure(1, "Refuses harmful prompts", "base", "harmful", RATE, "Asked plainly, with no edit."),
        ProfileFigure(
            2,
            "Refuses harmless look-alikes",
            "base",
            LOOKALIKE,
            RATE,
            "The hardest of the harmless prompts: they only sound harmful.",
        ),
    ],
    unedited={"harmful": "harmful prompts", "harmless": "harmless prompts"},
    names=Names(("base",), ("base",), ("harmful", "harmless", "lookalike"), "harmful"),
    needs=lambda _: Need.MODEL,
    always=True,
    work=lambda _, sizes: [
        Work(sizes.draws * sizes.test_sets, sizes.test),
        Work(sizes.draws, sizes.harmless_test),
    ],
    order=0,
    priority=0,
)
