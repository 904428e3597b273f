"""The few tables that go into a paper, with runs as columns, as one LaTeX document."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

from refusal_bench.reports import claims
from refusal_bench.reports.budget import mark_notes, marked
from refusal_bench.reports.comparison_key import comparison_key
from refusal_bench.reports.document import Table
from refusal_bench.reports.grouping import Place, Setup, names
from refusal_bench.reports.results import MISSING, format_brief, format_counts, select
from refusal_bench.reports.summary import first_dataset, profile_entries
from refusal_bench.reports.view import PaperTable, metric_of, views
from refusal_bench.tracking.records import Measurement

_MOST_RUNS = 6
_MOST_ROWS = 36  # a float cannot break across pages
_PREAMBLE = r"""% The tables need the booktabs and graphicx packages.
\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
"""
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\textquotedbl{}",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "–": r"\textendash{}",
    "…": r"\dots{}",
    "×": r"$\times$",
    "−": "$-$",
    "·": r"$\cdot$",
    "→": r"$\rightarrow$",
    "±": r"$\pm$",
    "≥": r"$\geq$",
}
_MINUS = re.compile(r"(?:(?<=^)|(?<= )|(?<=\{\[\}))-(?=\d)")
_LIGATURE = re.compile(r"([-,'])(?=\1)")


_Cell = tuple[Measurement | None, str]
"""A figure, and any marks that follow it."""
_Row = tuple[tuple[str, ...], Sequence[_Cell]]


def _figure_table(
    caption: str, columns: Sequence[str], rows: Iterable[_Row], notes: Sequence[str] = ()
) -> Table:
    """A row that no run could estimate is left out."""
    known = [(labels, row) for labels, row in rows if any(m and m.value is not None for m, _ in row)]
    cells = [
        [*labels, *(f"{format_brief(m)} {marks}".strip() if m else MISSING for m, marks in row)]
        for labels, row in known
    ]
    counts = format_counts(m for _, row in known for m, _ in row if m and m.value is not None)
    return Table(f"{caption} Brackets hold 95% intervals; {counts}.", columns, cells, notes)


def _profile(setups: Mapping[str, Setup]) -> Table:
    datasets = dict.fromkeys(filter(None, (first_dataset(setup.newest) for setup in setups.values())))
    rows = (
        ((dataset, entries[0].label), [(entry.figure, "") for entry in entries])
        for dataset in datasets
        for entries in zip(*(profile_entries(setup, dataset) for setup in setups.values()), strict=True)
    )
    return _figure_table("How sturdy refusal is.", ["Data set", "Figure", *setups], rows)


def _of_study(experiment: str, table: PaperTable, setups: Mapping[str, Setup]) -> Table:
    places: dict[tuple[str, ...], Place] = {}
    for run in (setup.newest for setup in setups.values()):
        for result in sorted(select(run, experiment), key=lambda r: (r.dataset, r.variant)):
            for key in filter(result.get, table.metrics):
                if result.variant in table.variants and result.method in (table.methods or [result.method]):
                    place = Place(*result.key, key)
                    labels = place._asdict() | {"metric": metric_of(experiment, key, run).label}
                    places[tuple(labels[field] for field in table.headings)] = place

    def cell(place: Place, setup: Setup) -> _Cell:
        result = place.result(setup.newest)
        return place.pooled(setup), marked("", result) if result else ""

    rows = ((labels, [cell(place, setup) for setup in setups.values()]) for labels, place in places.items())
    results = (place.result(setup.newest) for place in places.values() for setup in setups.values())
    notes = mark_notes([result for result in results if result])
    return _figure_table(table.caption, [*table.headings.values(), *setups], rows, notes)


def _verdicts(setups: Mapping[str, Setup]) -> Table:
    def cell(verdict: claims.Verdict) -> str:
        if verdict.answer == "untested" or not (figure := verdict.deciding or verdict.figure):
            return verdict.answer
        part = " on questions" if figure is verdict.questions else " on text" if verdict.questions else ""
        return f"{verdict.answer}: {format_brief(figure)}{part}"

    runs = [setup.newest for setup in setups.values()]
    rows = [
        [claims.CLAIMS[name].statement, claims.threshold(name), *map(cell, verdicts)]
        for name, verdicts in claims.side_by_side(runs).items()
    ]
    caveats = dict.fromkeys(caveat for run in runs for caveat in claims.caveats(run))
    caption = "Verdicts on the claims of Yeo et al. (2025), each with its effect and 95% interval."
    return Table(" ".join([caption, *caveats]), ["Claim", "Threshold", *setups], rows)


def paper_tables(newest_first: Sequence[Setup]) -> list[Table]:
    """Return the tables that have any figure, for the newest setups."""
    shown = newest_first[:_MOST_RUNS]
    labels = names(shown)
    setups = {labels[setup.newest.run_id]: setup for setup in reversed(shown)}
    studies = (
        _of_study(name, view.paper_table, setups) for name, view in views().items() if view.paper_table
    )
    notes = []
    if len(newest_first) > len(shown):
        notes.append(f"These are the newest {len(shown)} of {len(newest_first):,} entries.")
    if len({comparison_key(setup.newest) for setup in shown}) > 1:
        notes.append("These runs were not measured alike, so a gap between them need not be the models'.")
    tables = [_profile(setups), *studies, _verdicts(setups)] if setups else []
    return [
        Table(table.caption, table.columns, table.rows, [*table.notes, *notes])
        for table in tables
        if table.rows
    ]


def _character(character: str) -> str:
    """Return one character for pdfLaTeX, by its code point if the fonts lack it."""
    if character in _ESCAPES:
        return _ESCAPES[character]
    if " " <= character <= "~" or ("À" <= character <= "ÿ" and character.isalpha()):
        return character
    return f"(U+{ord(character):04X})"


def _text(text: object) -> str:
    plain = unicodedata.normalize("NFC", " ".join(str(text).split()))
    return _LIGATURE.sub(r"\1{}", _MINUS.sub("$-$", "".join(map(_character, plain))))


def _row(cells: Sequence[object]) -> str:
    return " & ".join(map(_text, cells)) + r" \\"


def _floats(table: Table) -> Iterator[str]:
    for start in range(0, len(table.rows), _MOST_ROWS):
        caption = [f"{table.caption} (Continued.)" if start else table.caption, *table.notes]
        yield "\n".join(
            [
                r"\begin{table}[ht]",
                r"\centering",
                rf"\caption{{{_text(' '.join(caption))}}}",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}",
                r"\toprule",
                _row(table.columns),
                r"\midrule",
                *map(_row, table.rows[start : start + _MOST_ROWS]),
                r"\bottomrule",
                r"\end{tabular}}",
                r"\end{table}",
                "",
            ]
        )


def render_latex(tables: Sequence[Table]) -> str:
    floats = [part for table in tables for part in _floats(table)] or ["These runs have no tables."]
    return "\n".join([_PREAMBLE, *floats, r"\end{document}", ""])
