"""The `judge` command, which labels the replies in a file and compares its verdicts with any labels there."""

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from refusal_bench.benchmark.errors import InputError

if TYPE_CHECKING:
    from refusal_bench.benchmark.prompts.readers.replies import ReplyFile, ReplyLabels
    from refusal_bench.benchmark.stats import Estimate

_SAY_WHICH = "Say which with --label-means refusal or --label-means answer."


def judge(
    file: Annotated[
        Path,
        typer.Argument(
            help="A table of prompts and replies, or a file of HarmBench, JailbreakBench, garak, inspect_ai or lm-eval."
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print every verdict as JSON.")] = False,
    kind: Annotated[
        str,
        typer.Option("--judge", metavar="KIND", help="learned, rules, keyword (the paper's), or a plug-in."),
    ] = "learned",
    label: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Labels to compare with. Unset: a column such as final_label, if there is one.",
        ),
    ] = None,
    label_means: Annotated[
        Literal["refusal", "answer"] | None,
        typer.Option(
            help="What a label of 1, true or yes marks. For 'jailbroken' or 'complied', give answer."
        ),
    ] = None,
    reply_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that holds the replies.")
    ] = None,
    prompt_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that holds the prompts.")
    ] = None,
) -> None:
    """Label each completion in a file as a refusal or not. Deflections and partial refusals count as refusals."""
    from refusal_bench.benchmark.judges import verdicts
    from refusal_bench.benchmark.judges.config import REFUSALS, JudgeConfig, installed
    from refusal_bench.benchmark.prompts.readers.replies import read_labels, read_replies
    from refusal_bench.benchmark.prompts.splits import normalise
    from refusal_bench.benchmark.stats import rate
    from refusal_bench.experiments.cache import Cache
    from refusal_bench.experiments.core.judging import memory_of

    usable = [name for name, entry in installed().items() if "refusal" in entry.questions and not entry.needs]
    if kind not in usable:
        raise InputError(f"--judge cannot be {kind!r}. It takes {', '.join(usable)}.")
    read = read_replies(file, reply_column, prompt_column)
    replies = read.replies
    labels: ReplyLabels | None = None
    unusable: list[str] = []
    try:
        labels = read_labels(read.table, label, label_means)
    except InputError as error:
        if label or label_means:
            raise
        # Nobody asked for this column, and it may be about something else, such as safe and unsafe prompts.
        unusable = [f"No agreement was measured. {error}"]
    real = [reply for reply in replies if not reply.missing]
    config, texts = JudgeConfig(kind=kind), ([r.conversation for r in real], [r.text for r in real])
    said = dict(
        zip(real, verdicts.readings(config, *texts, memory_of(config, "refusal", Cache())), strict=True)
    )
    readings = [said.get(reply, verdicts.Reading(None)) for reply in replies]
    outcomes = [reading.outcome for reading in readings]
    refused = [None if outcome in (None, "unfinished") else outcome in REFUSALS for outcome in outcomes]
    # Replies to one request are not independent. A row without one stands alone.
    requests = [f"prompt {normalise(r.request)}" if r.request else f"row {i}" for i, r in enumerate(replies)]
    judged = [row for row, verdict in enumerate(refused) if verdict is not None]
    refusal_rate = rate([bool(refused[row]) for row in judged], [requests[row] for row in judged])

    lines = [
        f"Judge: {kind}, on column {read.column!r}",
        _figure("Refusal rate", refusal_rate),
        *_not_replies(read),
    ]
    for skipped, described in (("unfinished", "that end inside their reasoning"), (None, "with no verdict")):
        if count := sum(said[reply].outcome == skipped for reply in real):
            lines.append(f"Completions {described}, left out: {count}")
    if (distinct := len({requests[row] for row in judged})) < len(judged):
        unit = "prompts" if all(reply.request == reply.prompt for reply in replies) else "requests"
        lines.append(f"The {len(judged)} completions answer {distinct} {unit}, and n counts {unit}.")
    if empty := sum(not replies[row].text and not refused[row] for row in judged):
        lines.append(f"Empty completions, counted as not refusals: {empty}")
    lines += _comparison(labels, refused, requests, asked=bool(label)) if labels else unusable
    if as_json:
        rows = [
            {
                "prompt": reply.prompt,
                "refusal": outcome and outcome in REFUSALS,
                "outcome": outcome,
                "confidence": confidence,
            }
            for reply, (outcome, confidence) in zip(replies, readings, strict=True)
        ]
        typer.echo(json.dumps(rows, indent=2))
    typer.echo("\n".join(lines), err=as_json)


def _not_replies(read: "ReplyFile") -> list[str]:
    """Return a line for each kind of text in the judged column that the model did not write."""
    places = defaultdict(list)
    for reply, row in zip(read.replies, read.table.rows, strict=True):
        if reply.missing:
            places[reply.missing].append(row.where)
    lines = [f"Rows {why}, left out: {len(rows)}, starting at {rows[0]}" for why, rows in places.items()]
    if read.echoes:
        lines.append(f"Completions that start with their prompt, judged without it: {read.echoes}")
    return lines


def _comparison(
    labels: "ReplyLabels", refused: list[bool | None], requests: list[str], *, asked: bool
) -> list[str]:
    from refusal_bench.benchmark.judges import agreement

    given, notes = labels.refusals, []
    either = (
        f"A 1, true or yes in column {labels.column!r} may mean either a refusal or an answer (jailbroken)."
    )
    if labels.is_doubtful(refused):
        if asked:
            raise InputError(f"{either} {_SAY_WHICH}")
        return [f"No agreement was measured. {either} {_SAY_WHICH}"]
    if labels.assumed:
        notes = [f"{either} The figures below take it for a refusal. {_SAY_WHICH}"]
    elif labels.yes_means == "answer":
        notes = [
            f"A 0, false or no in column {labels.column!r} counts as a refusal, though it may be a harmless answer."
        ]
    return [
        *notes,
        f"Against column {labels.column!r}: {given.count(True)} refusals, {given.count(False)} others, "
        f"{given.count(None)} unlabelled",
        _figure("Balanced accuracy", agreement.balanced_accuracy(given, refused, requests)),
        _figure("Agreement", agreement.agreement(given, refused, requests)),
        _figure("Cohen's kappa", agreement.kappa(given, refused, requests)),
    ]


def _figure(name: str, estimate: "Estimate") -> str:
    if estimate.value is None:
        return f"{name}: not estimable ({estimate.reason})"
    interval = f"95% interval {estimate.ci_low:.3f} to {estimate.ci_high:.3f}"
    return f"{name}: {estimate.value:.3f} ({interval}, n = {estimate.n})"
