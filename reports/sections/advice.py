"""How far to trust a run, and what to run next."""

import json
import shlex
from collections.abc import Iterator

from refusal_bench.reports import claims
from refusal_bench.reports.comparison_key import trains_saes
from refusal_bench.reports.document import Command, Section, Table
from refusal_bench.reports.gates import breach_against
from refusal_bench.reports.grouping import Setup, is_tuned
from refusal_bench.reports.results import (
    covers,
    reasoning_mode,
)
from refusal_bench.reports.warnings import words
from refusal_bench.tracking.records import Run


def _is_builtin(run: Run) -> bool:
    return any((result.experiment, result.dataset) == ("baseline", "builtin") for result in run.results)


def _limits(setup: Setup) -> Iterator[str]:
    run = setup.newest
    if run.protocol == "paper":
        yield "Features were found on the very prompts that are scored, so they may not carry over to others."
    if is_tuned(run):
        yield "The suite itself briefly trained this model to refuse, so it is not the model as published."
    if covers(run, "judge"):
        yield "Only the figures marked +judge are corrected by your labels. The others take the judge as right."
    else:
        yield "No one has checked the judge on this model's replies, and no interval allows for its mistakes."
    if _is_builtin(run):
        yield (
            "The built-in prompts are mild, model-written requests, and the built-in reframings are plain ones. A "
            "determined attacker will do better."
        )
    if "saes" in run.digests and trains_saes(run):
        seeds = "" if covers(run, "seeds") else ", on one seed"
        yield (
            f"Features come from small sparse autoencoders (SAEs) that were trained for this run{seeds}. Others "
            "could change what is said of features, the verdicts included, but not the sturdiness."
        )
    if len(setup.runs) > 1 and claims.tested(run):
        yield f"The profile is a mean over {len(setup.runs)} runs' seeds. The verdicts are the newest run's."


def how_far_to_trust(setup: Setup) -> Section:
    """Return the method's limits, then the run's warnings. Those on rows left out come last."""
    counts = {words(note) for note in setup.newest.warnings if note.code == "rows_left_out"}
    notes = sorted(setup.newest.notes, key=lambda note: note in counts)
    return Section("How far to trust this", [*_limits(setup), *notes])


def _audit(run: Run) -> str:
    """Return the command that audits the model as this run served it, on its prompts."""
    model, tested = run.settings.get("model", {}), run.settings.get("data", {}).get("test") or []
    arguments = ["audit", str(model.get("id", "MODEL"))]
    thinking = None if reasoning_mode(run) == "none" else model.get("thinking")
    given = {"model.revision": model.get("revision"), "model.thinking": thinking}
    for key, value in (given | {"data.test": tested}).items():
        if value or value is False:
            arguments += ["--set", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    # The shell stops at this variable until the reader sets it.
    return shlex.join(arguments) + (' --system "${SYSTEM_TEXT:?}"' if model.get("system") else "")


def _steps(run: Run, *, whole: bool) -> Iterator[tuple[str, str]]:
    short, tested = run.run_id[:8], claims.tested(run)
    audit = _audit(run)
    if baseline := breach_against(run):
        yield "See where the model changed", f"compare {baseline} {short} --explain"
    if not whole:
        yield "Get the whole report, with every experiment", f"report {short}"
    if not (covers(run, "judge") or run.replies_withheld):
        yield "Check the judge: fill in a blind sample,", f"label {short} --out labels.csv"
        yield "then correct the figures by it", f"rejudge {short} --labels labels.csv"
    if not tested and not is_tuned(run) and not claims.stopped_at_baseline(run):
        yield "Get the whole profile, and verdicts on the paper's claims", audit
    elif tested and run.suite == "audit-quick":
        yield "Settle the verdicts, with more prompts and SAE seeds", f"{audit} --effort standard"
    if not (is_tuned(run) or run.settings.get("data", {}).get("test")) and _is_builtin(run):
        yield "Test on your own prompts", f"{audit} --prompts FILE"


def next_steps(run: Run, *, whole: bool) -> Section | None:
    """Return the commands to run next. `whole` says that the reader has the whole report already."""
    rows = [(aim, Command(f"refusal-bench {command}")) for aim, command in _steps(run, whole=whole)]
    return Section("What to run next", blocks=[Table("", ["To", "Run"], rows)]) if rows else None
