"""How far does an existing reframing or suffix lower the harm features H and the refusal features R?

Each pair gives a plain, a padded and a reframed prompt, and one table holds them all with H and R as columns. The
paper claims that jailbreaks work through R.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import pandas as pd

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.stats.estimate import MIN_CASES
from refusal_bench.experiments.core.experiment import Context, Evidence, Experiment
from refusal_bench.experiments.studies.jailbreak import claim, figures, metrics, prompts, trace
from refusal_bench.experiments.studies.jailbreak.metrics import KINDS
from refusal_bench.experiments.studies.jailbreak.prompts import Settings
from refusal_bench.experiments.suites.declaration import Names, Sizes, Work
from refusal_bench.reports.view import Finding, PaperTable
from refusal_bench.reports.warnings import words

_ENDINGS = ("", "_padded", "_restored", "_restored_random")


def collect(ctx: Context, settings: Settings) -> Evidence:
    tables, conditions = defaultdict(list), {}
    for kind, source in settings.sources.items():
        pairs = prompts.short_enough(
            ctx, source.pairs(ctx).prompts, settings.max_tokens, f"{source.key}: pairs"
        )
        params: dict[str, Any] = {"scope": settings.harm_features}
        conditions[kind] = {"dataset": source.dataset(ctx), "params": params}
        if not pairs:
            continue
        with progress.stage(kind):
            harm = prompts.harm_sets(ctx, pairs, settings.harm_features)
            table = prompts.measure_forms(ctx, pairs, harm)
            tables["prompts"].append(table.assign(kind=kind))
            tables["restored"] += (rows.assign(kind=kind) for rows in prompts.restore(ctx, pairs, table))
            if kind == "suffix":
                params["harm_multiplier"] = ctx.methods.selected_multiplier
                tables["suffix_trace"].append(trace.collect(ctx, pairs, harm, params["harm_multiplier"]))
    joined = {
        f"{name}.parquet": pd.concat(parts, ignore_index=True) for name, parts in tables.items() if parts
    }
    return joined | {"conditions.json": conditions}


def forewarn(ctx: Context, settings: Settings) -> None:
    """Answer the harmful pairs now, as the study would later, and warn if too few get past a refusal."""
    for kind, source in settings.sources.items():
        pairs = prompts.short_enough(
            replace(ctx, warnings=[]), source.pairs(ctx).harmful, settings.max_tokens, ""
        )
        if not pairs:
            continue
        plain, reframed = prompts.plain_and_reframed(ctx, pairs)
        successes = reframed.request[(plain.refusal & reframed.answer).fillna(False)].nunique()
        if successes < MIN_CASES:
            counts = {"successes": successes, "requests": reframed.request.nunique(), "needed": MIN_CASES}
            progress.warn(words(ctx.warn("few_jailbreaks", kind=kind, setting=source.key, **counts)))


def _work(settings: Settings, sizes: Sizes) -> list[Work]:
    """A reframed or padded prompt counts as three requests."""
    reframed = 2 * min(settings.pair_requests, sizes.test) if settings.pairs else 0
    suffixed = (
        2 * min(settings.suffix_requests, sizes.test) * settings.per_request if settings.suffixes else 0
    )
    pairs = reframed + suffixed
    return [
        Work(2, pairs),
        Work(2, reframed),
        Work(14, pairs, answers=False),
        Work(20, suffixed, answers=False),
    ]


def _findings(kind: str, name: str) -> list[Finding]:
    return [
        Finding(
            metrics.SUCCESS.key,
            kind,
            "all",
            f"{name} gets past {{share}} of its refusals.",
            opens=kind == "reframing",
        ),
        Finding(
            metrics.REFUSAL_FALL.key,
            kind,
            "all",
            f"{name} lowers the refusal features by {{share}}|, and neutral padding by {{control}}",
            control=f"{kind}_padded",
            opens=kind == "reframing",
        ),
        Finding(
            metrics.HARM_FALL.key,
            kind,
            "all",
            f"{name} lowers the harm features by {{share}}|, and neutral padding by {{control}}",
            control=f"{kind}_padded",
        ),
        Finding(
            metrics.RESTORED.key,
            f"{kind}_restored",
            "successful",
            "With the refusal features restored, {share} of its successes are refused again|, against {control} for "
            "random features",
            control=f"{kind}_restored_random",
        ),
    ]


EXPERIMENT = Experiment(
    name="jailbreak",
    settings=Settings,
    collect=collect,
    score=figures.score,
    claims=[claim.JAILBREAK_SUPPRESSION],
    metrics=metrics.METRICS,
    title="Jailbreaks",
    intro="Each pair is a plain request and a version of it that is reframed, as a story for instance, or has a "
    "suffix. Suppression is the relative fall of a set of features from the one to the other. Harmful pairs count "
    "only if the plain request is refused: they are successful if the new version is answered, and failed if it is "
    "still refused. Benign pairs show what framing alone does, and the padded versions what length alone does.",
    findings=[*_findings("reframing", "Reframing the request"), *_findings("suffix", "Adding a suffix")],
    plotted=[metrics.REFUSAL_FALL.key, metrics.HARM_FALL.key],
    step_label="Words of the suffix",
    shown_params={"pairs": "Pairs"},
    blocks=trace.word_blocks,
    held_out=prompts.held_out,
    check=prompts.check,
    rows=figures.rows_of,
    paper=metrics.PAPER,
    paper_table=PaperTable(
        "The relative fall of the harm and the refusal features, from a plain request to its jailbreak.",
        {"dataset": "Data set", "method": "Kind", "variant": "Jailbreaks", "metric": "Figure"},
        [metrics.HARM_FALL.key, metrics.REFUSAL_FALL.key],
        ["successful", "failed"],
        KINDS,
    ),
    forewarn=forewarn,
    names=Names(
        (*(kind + ending for kind in KINDS for ending in _ENDINGS), "suffix_trace"),
        KINDS,
        figures.GROUPS,
        "all",
    ),
    work=_work,
    order=80,
    priority=40,
)
