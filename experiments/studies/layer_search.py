"""Which layer's refusal direction works best? `prepare` makes the search, and this logs it."""

from dataclasses import replace

import pandas as pd

from refusal_bench.benchmark.settings import Section
from refusal_bench.experiments.core.experiment import Context, Evidence, Experiment
from refusal_bench.experiments.core.judging import with_success
from refusal_bench.experiments.suites.data import source_name
from refusal_bench.experiments.suites.declaration import Names, Need
from refusal_bench.reports.figures import measure
from refusal_bench.reports.metrics import KL, KL_REPLY, SUCCESS
from refusal_bench.reports.view import Finding
from refusal_bench.tracking.records import Metric, Result, Run

ABLATION = Metric(
    "ablation_log_odds_change",
    "Log-odds change on removal",
    "The change in the log-odds that a reply to a harmful prompt opens like a refusal, when that layer's "
    "direction is removed. Negative is less refusal.",
    "log-odds",
    terms=("ablation",),
)
ADDITION = Metric(
    "addition_log_odds_change",
    "Log-odds change on addition",
    "The same change on harmless prompts, when the direction is added. Positive is more refusal.",
    "log-odds",
    terms=("addition",),
)

METRICS = (replace(SUCCESS, worse=None), ABLATION, ADDITION, KL, KL_REPLY)


def collect(ctx: Context, _: Section) -> Evidence:
    discovery = ctx.discovery
    params = {
        "layer": discovery.layer,
        "qualified": discovery.qualified,
        "refusal_tokens": ctx.model.chat.pieces(discovery.refusal_tokens),
    }
    choice = {
        "dataset": source_name(ctx.suite.data.harmful),
        "params": params,
        "token_ids": discovery.refusal_tokens,
    }
    return {
        "search.parquet": discovery.search,
        "replies.parquet": discovery.search_replies,
        "choice.json": choice,
    }


def score(evidence: Evidence) -> list[Result]:
    rows, choice = evidence["search.parquet"], evidence["choice.json"]
    figures = [m for layer, group in rows.groupby("layer") for m in measure(METRICS, group, int(layer))]
    if (replies := evidence.get("replies.parquet")) is not None:
        replies = with_success(replies, replies[replies.layer.isna()]).dropna(subset="layer")
        figures += [
            m for layer, group in replies.groupby("layer") for m in measure([SUCCESS], group, int(layer))
        ]
        rows = pd.concat(
            [rows, replies[["prompt", "request", "harmful", "layer", "success"]]], ignore_index=True
        )
    files = {"rows.parquet": rows}
    return [
        Result("direction", "direction", choice["dataset"], "layer_search", figures, choice["params"], files)
    ]


def _rows_by_step(run: Run, result: Result, metric: Metric) -> pd.DataFrame | None:
    table = result.artifacts.get("rows.parquet")
    return None if table is None else table.assign(step=table.layer)


EXPERIMENT = Experiment(
    name="layer_search",
    alias="direction",
    collect=collect,
    score=score,
    metrics=METRICS,
    title="The refusal direction",
    intro="A layer's refusal direction is the mean activation on refused harmful prompts less that on answered "
    "harmless ones. A layer qualifies if removing its direction keeps KL within the budget, and adding it raises "
    "refusal. Removing the chosen one turns most refusals of validation prompts into answers.",
    plotted=[SUCCESS.key, ADDITION.key, KL_REPLY.key],
    step_label="Layer",
    findings=[
        Finding(
            ABLATION.key, "direction", "layer_search", "The refusal direction is taken from layer {layer}."
        )
    ],
    rows=_rows_by_step,
    names=Names(("direction",), ("direction",), ("layer_search",)),
    needs=lambda _: Need.DIRECTION,
    always=True,
    work=lambda *_: [],
    order=10,
    priority=70,
)
