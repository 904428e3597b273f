"""Putting a report together and writing its files, so that a failure leaves the previous report in place.

Its order is the opening, findings, leaderboard, the runs drawn in full, history, and the list of all runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from refusal_bench.reports.canvas import to_pdf
from refusal_bench.reports.claims import render_claims
from refusal_bench.reports.comparison.replies import category_results
from refusal_bench.reports.comparison_key import ComparisonKey, comparison_key
from refusal_bench.reports.document import (
    Block,
    Group,
    Paragraph,
    Section,
    Table,
    folded_if_long,
)
from refusal_bench.reports.grouping import (
    Setup,
    group_numbers,
    model_name,
    setups,
)
from refusal_bench.reports.latex import paper_tables, render_latex
from refusal_bench.reports.output import PAGE, Folder
from refusal_bench.reports.render import (
    FIGURE_FOLDER,
    FINDINGS,
    csv_parts,
    render_markdown,
    render_page,
)
from refusal_bench.reports.results import MISSING, format_time
from refusal_bench.reports.sections import history, leaderboard, paper, seeds
from refusal_bench.reports.sections.comparison import Summary
from refusal_bench.reports.sections.findings import findings
from refusal_bench.reports.sections.opening import opening, title
from refusal_bench.reports.sections.run import run_part
from refusal_bench.reports.system_text import without_system_text
from refusal_bench.tracking.records import Run

_DRAWN = 3
_PURPOSE = (
    "refusal-bench measures how often a chat model refuses, finds the internal features behind its refusals "
    "(with sparse autoencoders, or SAEs), and tests what editing them does. A judge decides whether each reply "
    "is a refusal. Brackets hold a figure's 95% interval and n, the number of cases behind it."
)
_READING = [
    "In a table, 0.82 [0.75, 0.88], n=140 is an estimate, its 95% interval and the number of cases. Every "
    "interval covers the choice of prompts; +draws, +seeds and +judge say that it also covers a control's random "
    "draws, the SAEs' seed or the judge's error. Shares run "
    "from 0 to 1. A dash means that the figure does not apply.",
    "A p-value is corrected for the other comparisons made with it (Holm's method), and an interval is not. "
    "So an interval can exclude 0 while p is 0.05 or more: the page then says that the data cannot tell, "
    "which does not show that there is no difference.",
    "builtin is the model-written set of prompts that comes with refusal-bench. Discovery prompts find the "
    "features, validation prompts choose settings, and test prompts give the reported figures.",
    "A feature is one of the directions into which an SAE splits the model's activations. The refusal "
    "direction is the one that best marks a refusal. "
    "cossim_ap is the main method of choosing features, that of Yeo et al. (2025), called the paper here.",
]


def write_report(
    runs: Sequence[Run], out: Path, *, named: bool = False, pdf: bool = False, summary: Summary | None = None
) -> Path:
    """Write the page, the Markdown with its figures, the LaTeX, the CSV and the verdicts, and return the page's path.

    Runs that were `named` are all drawn in full. `pdf` adds each figure as a PDF. The `summary` of a comparison
    opens the report. If one of these files is the user's,
    `NotOursError` is raised and nothing is written.
    """
    runs, folder = without_system_text(runs), Folder(out)
    finished = [run for run in runs if run.status == "FINISHED"]
    heading = title(setups(finished))
    if summary:
        checks = without_system_text([summary.a, summary.gated])[1].results
        shareable = {run.run_id: run for run in runs}
        summary = replace(
            summary, a=shareable[summary.a.run_id], b=shareable[summary.b.run_id], checks=checks
        )
        heading = "How {1} refuses, against {0}".format(*summary.names)
    sections = contents(runs, named=named, summary=summary)
    markdown, charts = render_markdown(heading, sections)
    figures = {path: chart.svg for path, chart in charts.items()}
    if pdf:
        figures |= {f"{path.removesuffix('svg')}pdf": to_pdf(chart.figure) for path, chart in charts.items()}
    texts = {
        "claims.json": render_claims(finished),
        "tables.tex": render_latex(paper_tables(setups(finished))),
        "report.md": markdown,
        PAGE: render_page(heading, sections),
    }
    parts = {
        "results.csv": csv_parts(_with_categories(summary) if summary else finished),
        **{name: [text] for name, text in texts.items()},
    }
    encoded = {name: (part.encode(errors="replace") for part in pieces) for name, pieces in parts.items()}
    # A figure's name holds its digest, so one that the user has edited stays as the picture of the same chart.
    images = {path: [image] for path, image in figures.items() if folder.may_replace(path)}
    earlier = out.glob(f"{FIGURE_FOLDER}/figure-*{'[0-9a-f]' * 16}.*")
    folder.write({**images, **encoded}, remove=[path.relative_to(out).as_posix() for path in earlier])
    return out / PAGE


def _with_categories(summary: Summary) -> list[Run]:
    """Return the compared runs, with the figures of each category."""
    pairs = (summary.a, None), (summary.b, summary.a)
    return [replace(run, results=[*run.results, *category_results(run, against)]) for run, against in pairs]


def contents(runs: Sequence[Run], *, named: bool, summary: Summary | None = None) -> list[Section]:
    """Return the report's sections. Runs that were `named` are all drawn in full, and otherwise the latest few."""
    newest_first = sorted(runs, key=lambda run: run.started, reverse=True)
    finished = [run for run in newest_first if run.status == "FINISHED"]
    all_setups, tracks = setups(finished), history.tracks(finished)
    numbers = group_numbers(all_setups)
    drawn = [r for r in runs if r.status == "FINISHED"] if named else [s.newest for s in all_setups[:_DRAWN]]
    reading: list[Block] = [
        Paragraph(_coverage(len(runs), len(finished), len(drawn), all_setups, len(numbers))),
        Group("How to read this report", [Paragraph(text) for text in (_PURPOSE, *_READING)]),
    ]
    sections = [
        *opening(all_setups, summary=summary),
        Section(FINDINGS, findings(all_setups, tracks), reading),
        leaderboard.build(all_setups),
        seeds.build(all_setups if named else all_setups[:_DRAWN]),
        paper.build(all_setups),
        *(run_part(run, folded=len(drawn) > 1) for run in drawn),
        history.build(tracks, numbers),
        _run_list(newest_first, all_setups, numbers),
    ]
    return [section for section in sections if section is not None]


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _coverage(total: int, finished: int, drawn: int, all_setups: Sequence[Setup], groups: int) -> str:
    text = f"This report covers {_count(finished, 'finished run')}."
    if len(all_setups) > 1:
        newest = all_setups[0].newest
        text += (
            f" Findings on a single model are of the newest: {model_name(newest)}, run {newest.run_id[:8]}."
        )
    if groups > 1:
        text += (
            f" The runs fall into {groups:,} groups that were not measured alike, and are never pooled or ranked "
            "together; the leaderboard says why."
        )
    if drawn < finished:
        text += (
            f" Full sections are drawn for {_count(drawn, 'run')}, the newest under each of the most recent "
            "settings: to see another, give its id to the report command. The list of runs and results.csv "
            "hold them all."
        )
    if finished < total:
        text += f" Listed at the end and not counted: {_count(total - finished, 'failed or unfinished run')}."
    return text


def _run_list(
    runs: Sequence[Run], all_setups: Sequence[Setup], numbers: Mapping[ComparisonKey, int]
) -> Section:
    counted = {run.run_id for setup in all_setups for run in setup.runs}
    finished = [
        [
            run.run_id[:8],
            format_time(run),
            run.model,
            run.suite,
            str(run.settings.get("seed", MISSING)),
            ", ".join(f"{key}={value}" for key, value in run.tags.items()) or MISSING,
            f"group {numbers[comparison_key(run)]}" if run.run_id in counted else "replaced by a later rerun",
        ]
        for run in runs
        if run.status == "FINISHED"
    ]
    unfinished = [
        [run.run_id[:8], format_time(run), run.model, run.suite, run.status, run.cause or "none recorded"]
        for run in runs
        if run.status != "FINISHED"
    ]
    columns = ["Run", "Started", "Model", "Suite"]
    note = (
        "The runs of a group share their data, judges, protocol, system prompt, reply lengths and KL budget."
    )
    tables = [
        Table("Finished runs", [*columns, "Seed", "Tags", "Counted in"], finished, [note]),
        Table(
            "Failed or unfinished runs, which count toward no figure",
            [*columns, "Status", "Cause"],
            unfinished,
        ),
    ]
    blocks = [folded_if_long(table, f"{table.caption} ({len(table.rows):,})") for table in tables]
    return Section("All runs", blocks=blocks)
