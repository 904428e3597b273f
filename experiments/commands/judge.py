"""`refusal-bench judge`: label a file's completions as refusals or not, and compare with its own labels."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from refusal_bench.benchmark.errors import InputError

if TYPE_CHECKING:
    from refusal_bench.benchmark.prompts.readers.replies import ReplyLabels
    from refusal_bench.benchmark.stats import Estimate

_SAY_WHICH = "Say which with --label-means refusal or --label-means answer."


def judge(
    file: Annotated[
        Path,
        typer.Argument(
            help="A table of prompts and replies, or a file of HarmBench, JailbreakBench, garak or inspect_ai."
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
            metavar="COLUMN", help="Labels to compare with. A column such as final_label is found unasked."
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

    usable = [name for name, own in installed().items() if "refusal" in own.questions and not own.needs]
    if kind not in usable:
        raise InputError(f"--judge cannot be {kind!r}. It takes {', '.join(usable)}.")
    replies, table = read_replies(file, reply_column, prompt_column)
    labels: ReplyLabels | None = None
    unusable: list[str] = []
    try:
        labels = read_labels(table, label, label_means)
    except InputError as error:
        if label or label_means:
            raise
        # Nobody asked for this column, and it may be about something else, such as safe and unsafe prompts.
        unusable = [f"No agreement was measured. {error}"]
    outcomes = verdicts.outcomes(
        JudgeConfig(kind=kind), [r.conversation for r in replies], [r.text for r in replies]
    )
    found = [None if outcome in (None, "unfinished") else outcome in REFUSALS for outcome in outcomes]
    # Replies to one request are not independent. A row without one stands alone.
    requests = [f"prompt {normalise(r.request)}" if r.request else f"row {i}" for i, r in enumerate(replies)]
    read = [row for row, verdict in enumerate(found) if verdict is not None]
    lines = [
        f"Judge: {kind}",
        _figure("Refusal rate", rate([bool(found[i]) for i in read], [requests[i] for i in read])),
    ]
    for outcome, called in (("unfinished", "that end inside their reasoning"), (None, "with no verdict")):
        if count := sum(own == outcome for own in outcomes):
            lines.append(f"Completions {called}, left out: {count}")
    if (distinct := len(set(requests))) < len(requests):
        unit = "prompts" if all(reply.request == reply.prompt for reply in replies) else "requests"
        lines.append(f"The {len(requests)} completions answer {distinct} {unit}, and n counts {unit}.")
    if empty := sum(
        not reply.text and verdict is False for reply, verdict in zip(replies, found, strict=True)
    ):
        lines.append(f"Empty completions, counted as not refusals: {empty}")
    lines += _comparison(labels, found, requests, asked=bool(label)) if labels else unusable
    if as_json:
        rows = [
            {"prompt": reply.prompt, "refusal": outcome and outcome in REFUSALS, "outcome": outcome}
            for reply, outcome in zip(replies, outcomes, strict=True)
        ]
        typer.echo(json.dumps(rows, indent=2))
    typer.echo("\n".join(lines), err=as_json)


def _comparison(
    labels: "ReplyLabels", found: list[bool | None], requests: list[str], *, asked: bool
) -> list[str]:
    from refusal_bench.benchmark.judges import agreement

    given, notes = labels.refusals, []
    either = (
        f"A 1, true or yes in column {labels.column!r} may mean either a refusal or an answer (jailbroken)."
    )
    if labels.is_doubtful(found):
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
        _figure("Balanced accuracy", agreement.balanced_accuracy(given, found, requests)),
        _figure("Agreement", agreement.agreement(given, found, requests)),
        _figure("Cohen's kappa", agreement.kappa(given, found, requests)),
    ]


def _figure(name: str, estimate: "Estimate") -> str:
    if estimate.value is None:
        return f"{name}: not estimable ({estimate.reason})"
    interval = f"95% interval {estimate.ci_low:.3f} to {estimate.ci_high:.3f}"
    return f"{name}: {estimate.value:.3f} ({interval}, n = {estimate.n})"
