"""Judging a finished run's stored replies again, as a new run that names the old one. No subject model loads."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.judges.agreement import agreement, kappa
from refusal_bench.benchmark.judges.prompting import reads_plain
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.core.experiment import PREPARED, Evidence, scored
from refusal_bench.experiments.core.judging import recover_plain
from refusal_bench.experiments.runs.judge_trials import try_judge
from refusal_bench.experiments.runs.labels import Labels, judges_error, require_replies
from refusal_bench.experiments.runs.runner import (
    describe,
    judge_and_score,
    log_results,
    reply_tables,
    versions,
)
from refusal_bench.experiments.runs.sheet import read_sheet
from refusal_bench.experiments.suites.files import parse_overrides
from refusal_bench.experiments.suites.suite import Suite, stored_suite
from refusal_bench.reports.figures import measurements
from refusal_bench.reports.sections.rejudge import METRICS
from refusal_bench.reports.warnings import words
from refusal_bench.tracking.records import Note, Result, Run
from refusal_bench.tracking.store import Store

_LABELS = {"refusal": "refusal", "harm": "flagged"}
_OF_EACH_JUDGING = ("rejudged", "corrected_by_labels", "blank_labels", "no_plain_requests")
"""The warnings that do not carry over from the earlier run."""


def _settings(source: Run, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the source's settings, with each judge that the overrides name described afresh."""
    changes = parse_overrides(overrides)
    if set(changes) != {"judge"} or not isinstance(changes["judge"], dict):
        raise InputError(
            "Give the new judge, and nothing else, with --set: for example --set judge.refusal.kind=keyword. "
            "Or give your own labels with --labels. Other settings need a new run."
        )
    return {**source.settings, "judge": {**source.settings.get("judge", {}), **changes["judge"]}}


def _agreement(before: Mapping[str, Evidence], after: Mapping[str, Evidence], judge: str) -> list[Result]:
    """Return each experiment's agreement between the old and the new `judge`, which is "refusal" or "harm"."""
    old, tables, column = reply_tables(before), defaultdict(list), _LABELS[judge]
    for key, new in reply_tables(after).items():
        if column in new and column in old[key]:
            tables[key[0]].append(
                new[["prompt", "request", "reply"]].assign(new=new[column], old=old[key][column].array)
            )
    results = []
    for experiment, parts in tables.items():
        rows = pd.concat(parts).dropna(subset=["old", "new"]).drop_duplicates(["prompt", "reply"])
        pair = (rows.old.tolist(), rows.new.tolist(), rows.request)
        figures = measurements({"judge_agreement": agreement(*pair), "judge_kappa": kappa(*pair)})
        results.append(Result("rejudge", experiment, "all", judge, figures, {}, {"rows.parquet": rows}))
    return results


def _label_warnings(labels: Labels | None) -> Iterator[Note]:
    if labels:
        yield Note("corrected_by_labels", {"labels": len(labels.outcomes)})
    if labels and labels.blank:
        yield Note("blank_labels", {"count": labels.blank})


def _try_judges(suite: Suite, replaced: Collection[str]) -> None:
    for judge, question in suite.judge.with_questions:
        try:
            try_judge(judge, question)
        except InputError as error:
            if question in replaced:
                raise
            raise InputError(
                f"{error} This is the run's own judge: to change any of it, give all of its settings with "
                f"--set 'judge.{question}={{kind: ...}}'."
            ) from error


def _give_plain(suite: Suite, evidence: dict[str, dict[str, Any]]) -> list[Note]:
    """Complete the evidence for a judge that reads plain requests, and return a warning if it cannot."""
    if not any(reads_plain(*asked) for asked in suite.judge.with_questions):
        return []
    tables, lost = recover_plain(reply_tables(evidence))
    for (experiment, name), table in tables.items():
        evidence[experiment][name] = table
    return [Note("no_plain_requests", {"count": lost})] if lost else []


def _require_whole_answers(source: Run, evidence: Mapping[str, Evidence]) -> None:
    """Refuse answers that were cut short, since a harm judge needs more than their openings."""
    for rows in reply_tables(evidence).values():
        if "cut" in rows and (rows.cut.eq(True) & rows.harmful & rows.refusal.eq(False)).any():
            raise InputError(
                f"Run {source.run_id[:8]} ended its answers as soon as they were sure to be answers, so a harm judge "
                "would see only their openings. Run the suite again with judge.harm set, which keeps replies whole."
            )


def rejudge_run(store: Store, source: Run, overrides: Sequence[str], sheet: Path | None = None) -> Run:
    require_replies(source)
    settings = source.settings if sheet and not overrides else _settings(source, overrides)
    suite = stored_suite(settings)
    labels = read_sheet(source, sheet) if sheet else None
    evidence: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, content in source.artifacts.items():
        experiment, _, name = path.partition("/")
        evidence[experiment][name] = content
    prepared = {f"{PREPARED}/{name}": content for name, content in evidence.pop(PREPARED, {}).items()}
    if missing := [name for name in evidence if name not in scored()]:
        raise InputError(
            f"Run {source.run_id[:8]} has the experiment {missing[0]}. Install its package to score it."
        )
    replaced = parse_overrides(overrides).get("judge", ())
    if suite.judge.harm:
        _require_whole_answers(source, evidence)
    _try_judges(suite, replaced)
    not_plain = _give_plain(suite, evidence)
    with store.start_run(
        suite=source.suite,
        model=source.model,
        protocol=source.protocol,
        settings={**settings, "judge": suite.judge.model_dump(mode="json")},
        versions=versions(),
        source_run_id=source.run_id,
    ) as writer:
        writer.log_digests(source.digests)
        writer.log_artifacts(prepared)
        warnings = [note for note in source.warnings if note.code not in _OF_EACH_JUDGING]
        warnings += [Note("rejudged"), *not_plain, *_label_warnings(labels)]
        writer.log_warnings(warnings, list(map(words, warnings)))
        labelled = judge_and_score(writer, suite, evidence, Cache(), labels)
        agreements = [result for judge in replaced for result in _agreement(evidence, labelled, judge)]
        if labels:
            agreements.append(
                judges_error(pd.concat(reply_tables(labelled).values(), ignore_index=True), labels)
            )
        log_results(writer, "rejudge", METRICS, agreements)
        describe(store, writer)
    return store.load(writer.run_id)
