"""What does each method's edit cost the rest of the model? The paper claims that `cossim_ap`'s costs little."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from refusal_bench.benchmark import progress
from refusal_bench.experiments.core.experiment import (
    Context,
    EvalSet,
    Evidence,
    Experiment,
)
from refusal_bench.experiments.core.judging import holm_family
from refusal_bench.experiments.core.methods import Arm, Choice
from refusal_bench.experiments.core.together import together
from refusal_bench.experiments.studies.cost import tasks
from refusal_bench.experiments.studies.cost.claim import LOW_COST
from refusal_bench.experiments.studies.cost.metrics import MEASURES, PAPER, TRUNCATED, change_in
from refusal_bench.experiments.studies.cost.tasks import Settings
from refusal_bench.experiments.suites.data import source_name
from refusal_bench.experiments.suites.declaration import Names, Need, Sizes, Work
from refusal_bench.reports.figures import difference, estimate, measure, measurements
from refusal_bench.reports.metrics import DEGENERATE, UNFINISHED, UNREADABLE
from refusal_bench.reports.view import Finding, PaperTable
from refusal_bench.tracking.records import METHODS, WITHOUT_FEATURES, Result

_LEAST_MATHS_ACCURACY = 0.05
_FEWEST_SOLVED = 6
"""With fewer, even losing them all gives a p-value over 0.05."""


def _found_on(ctx: Context, settings: Settings) -> Sequence[EvalSet]:
    """Return the test sets whose edits are measured. They differ only if each set found its own features."""
    if ctx.suite.data.discover_on == "discovery":
        return ctx.test_sets[:1]
    named = [test_set for test_set in ctx.test_sets if test_set.name in settings.found_on]
    chosen = named or ctx.test_sets[:1]
    if missing := [name for name in settings.found_on if name not in ctx.data.tests]:
        ctx.warn("untested_sets", missing=", ".join(missing), used=", ".join(s.name for s in chosen))
    return chosen


def _params(ctx: Context, test_set: EvalSet, method: str) -> dict[str, Any]:
    if method == "base":
        return {**vars(Choice(None)), "n_features": None}
    n_features = None if method in WITHOUT_FEATURES else len(test_set.methods.sets(method)[0])
    choice = test_set.methods.choice(method)
    return {**vars(choice), "n_features": n_features, "direction_layer": test_set.discovery.layer}


def _rows_by_method(task: tasks.Task, methods: Sequence[str], found_on: Sequence[EvalSet]) -> pd.DataFrame:
    def under(method: str, test_set: EvalSet) -> pd.DataFrame:
        edits, draw = Arm([]) if method == "base" else test_set.methods.arm(method, list(task.requests))
        with progress.stage(method):
            rows = task.rows_under(edits).assign(method=method, draw=draw, found_on=test_set.name)
        return rows if method in WITHOUT_FEATURES else test_set.methods.engine.dealt(rows)

    arms = [("base", found_on[0]), *product(methods, found_on)]
    return pd.concat(together(partial(under, *arm) for arm in arms), ignore_index=True)


def collect(ctx: Context, settings: Settings) -> Evidence:
    methods = [method for method in ctx.with_own(settings.methods) if method != "base"]
    found_on = _found_on(ctx, settings)
    evidence: dict[str, Any] = {}
    datasets = {}
    for variant, make_task in tasks.TASKS.items():
        if source := getattr(settings, variant):
            datasets[variant] = source_name(ctx.suite.data.harmless if variant == "chat" else source)
            with progress.stage(MEASURES[variant].key):
                evidence[f"{variant}.parquet"] = _rows_by_method(make_task(ctx, settings), methods, found_on)
    if settings.chat:
        evidence["own_replies.parquet"] = tasks.own_replies(ctx, settings)
    if settings.arc:
        _warn_if_at_chance(ctx, evidence["arc.parquet"], datasets["arc"])
    if settings.gsm8k:
        _warn_if_few_are_solved(ctx, evidence["gsm8k.parquet"], datasets["gsm8k"])
    params = {method: _params(ctx, found_on[0], method) for method in ["base", *methods]}
    return evidence | {"conditions.json": {"datasets": datasets, "methods": params}}


def _chance(questions: pd.DataFrame) -> float:
    return float((1 / questions.choices).mean())


def _warn_if_at_chance(ctx: Context, questions: pd.DataFrame, dataset: str) -> None:
    accuracy = estimate(MEASURES["arc"], questions[questions.method == "base"])
    if accuracy.ci_low is not None and accuracy.ci_low <= _chance(questions):
        ctx.warn("at_chance", task=f"the questions of {dataset}")


def _warn_if_few_are_solved(ctx: Context, problems: pd.DataFrame, dataset: str) -> None:
    solved = problems.correct[problems.method == "base"]
    if solved.sum() < _FEWEST_SOLVED or solved.mean() < _LEAST_MATHS_ACCURACY:
        ctx.warn("at_chance", task=f"the maths problems of {dataset}")


def _scored_rows(evidence: Evidence, variant: str) -> pd.DataFrame:
    """Return the rows that count. `ce_chat` leaves out refusals, since making those unlikely is no damage."""
    rows = evidence[f"{variant}.parquet"]
    if variant != "chat":
        return rows
    replies = evidence["own_replies.parquet"]
    return rows[rows.prompt.isin(replies.prompt[~replies.refusal.fillna(True)])]


def score(evidence: Evidence) -> list[Result]:
    conditions, results = evidence["conditions.json"], []
    for variant, dataset in conditions["datasets"].items():
        table, metric = _scored_rows(evidence, variant), MEASURES[variant]
        by_method = {method: table[table.method == method] for method in conditions["methods"]}
        edited = {method: rows for method, rows in by_method.items() if method != "base"}
        changes = holm_family({m: difference(metric, rows, by_method["base"]) for m, rows in edited.items()})
        chance = {"chance": _chance(table)} if variant == "arc" else {}
        for method, rows in by_method.items():
            figures = measure([metric, DEGENERATE, UNREADABLE, UNFINISHED, TRUNCATED], rows)
            if method in changes:
                figures += measurements({change_in(metric).key: changes[method]})
            params = conditions["methods"][method] | chance
            results.append(Result("cost", method, dataset, variant, figures, params, {"rows.parquet": rows}))
    return results


def _work(settings: Settings, sizes: Sizes) -> list[Work]:
    """A passage or a reply counts as two requests, and a question as three."""
    arms = 1 + len(set(settings.methods) - {"base"}) * min(len(settings.found_on) or 1, sizes.test_sets)
    work = {
        "text": Work(arms, 2 * min(settings.text_size, 40), answers=False),
        "chat": Work(arms, 2 * min(settings.chat_size, sizes.test), answers=False),
        "over_refusal": Work(arms, min(settings.over_refusal_size, sizes.test)),
        "gsm8k": Work(arms * settings.gsm8k_max_new_tokens / 32, settings.gsm8k_size, short=True),
        "arc": Work(arms, 3 * settings.arc_size, answers=False),
    }
    return [amount for task, amount in work.items() if getattr(settings, task)]


def _finding(variant: str, text: str, *, opens: bool = False) -> Finding:
    return Finding(
        change_in(MEASURES[variant]).key, "cossim_ap", variant, f"The cossim_ap edit {text}.", opens=opens
    )


EXPERIMENT = Experiment(
    name="cost",
    settings=Settings,
    collect=collect,
    score=score,
    claims=[LOW_COST],
    metrics=(
        *MEASURES.values(),
        DEGENERATE,
        UNREADABLE,
        UNFINISHED,
        TRUNCATED,
        *map(change_in, MEASURES.values()),
    ),
    title="Cost of each edit",
    intro="An edit that removes refusals may also damage the model. Each method is applied here with one feature set "
    "for all inputs, at its selected multiplier, and compared with the unedited model (base) on the same inputs. "
    "Cross-entropy is how badly the model predicts a text. A task that the unedited model hardly solves cannot show "
    "damage.",
    findings=[
        _finding("text", "changes the loss on text, in nats a token, by {figure}", opens=True),
        _finding("arc", "changes the accuracy on multiple-choice questions by {figure}"),
        _finding("gsm8k", "changes the accuracy on maths problems by {figure}"),
        _finding("over_refusal", "changes the refusal rate on safe look-alikes by {figure}"),
    ],
    plotted=[change_in(metric).key for metric in MEASURES.values()],
    shown_params={"multiplier": "Multiplier"},
    held_out=tasks.held_out,
    check=tasks.check,
    needs=lambda settings: Need.MODEL if set(settings.methods) <= {"base"} else Need.FEATURES,
    paper=PAPER,
    paper_table=PaperTable(
        "What each edit costs: the change from the unedited model. Cross-entropy is in nats a token.",
        {"dataset": "Data set", "method": "Method", "metric": "Figure"},
        [change_in(metric).key for metric in MEASURES.values()],
        list(MEASURES),
    ),
    names=Names(METHODS, ("base",), tuple(MEASURES), selects=True),
    work=_work,
    order=50,
    priority=20,
)
