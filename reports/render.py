"""A report in each of its formats: an HTML page, Markdown, and every figure as CSV.

The page is self-contained, runs no script and fetches nothing. The Markdown is GitHub's, with each chart as a file
beside it.
"""

import base64
import csv
import hashlib
import html
import io
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from urllib.parse import quote

import jinja2

from refusal_bench.reports import mechanism
from refusal_bench.reports.document import (
    Block,
    Caution,
    Chart,
    Command,
    Group,
    Link,
    Paragraph,
    Section,
    Table,
    Tokens,
)
from refusal_bench.reports.results import decoding
from refusal_bench.tracking.records import Run

FINDINGS = "Findings"
"""The title of the section that the contents precede."""

_FIGURE = re.compile(r"(\S+) (\[\S+(?:, \S+| or more)\]), (n=\d+.*)")

FIGURE_FOLDER = "report-figures"
_BOLD_FROM = 0.5
# Brackets that hold a numeric interval and underscores inside a word are inert, and stay readable.
_MARKUP = re.compile(
    r"(?P<inert>\[[-\d.e]+, [-\d.e]+\](?![(:\[])|(?<=[^\W_])_(?=[^\W_]))|[\\`*_\[\]<>|~$&#]",
)
_LIST_MARKER = re.compile(r"^(\d*)([-+]|(?<=\d)[.)](?= |$))")

_FOLLOW_ANCHORS = b"""
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = () => (document.querySelector(link.getAttribute("href")).scrollIntoView(), false);
}
"""

COLUMNS = (
    *("run_id", "suite", "model", "experiment", "method", "dataset", "variant"),
    *("metric", "value", "ci_low", "ci_high", "n"),
    *("protocol", "step", "p_value", "reason", "multiplier", "seed", "covers", "decoding"),
)


def render_page(title: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        kind=lambda block: type(block).__name__,
        base64=lambda data: base64.b64encode(data).decode(),
        figure_parts=_FIGURE.fullmatch,
    )
    return environment.get_template("page.html.j2").render(
        title=title, sections=sections, findings=FINDINGS, mechanism=mechanism.TITLE
    )


def framed(page: bytes) -> bytes:
    """Return the page for MLflow's sandboxed frame, where a link to an anchor works only by a script."""
    digest = base64.b64encode(hashlib.sha256(_FOLLOW_ANCHORS).digest())
    page = page.replace(b"default-src 'none';", b"default-src 'none'; script-src 'sha256-%s';" % digest, 1)
    return page.replace(b"</body>", b"<script>%s</script>\n</body>" % _FOLLOW_ANCHORS, 1)


def render_markdown(title: str, sections: Sequence[Section]) -> tuple[str, dict[str, Chart]]:
    """Return the text, and the charts that it refers to, by the relative path of their SVG."""
    figures: dict[str, Chart] = {}
    return "\n\n".join([f"# {markdown_line(title)}", *_markdown_blocks(sections, 2, figures)]) + "\n", figures


def markdown_table(table: Table) -> str:
    """Return a table with its caption and footnotes."""
    rows = [[_markdown_cell(cell) for cell in row] for row in [table.columns, *table.rows]]
    rows.insert(1, ["---"] * len(table.columns))
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([markdown_line(table.caption), grid, *map(markdown_line, table.notes)])


def _markdown_text(text: str) -> str:
    return _MARKUP.sub(lambda match: match["inert"] or f"\\{match[0]}", re.sub(r"\s+", " ", text))


def markdown_line(text: str) -> str:
    """Return the text escaped for the start of a line, where a dash or a number could open a list."""
    return _LIST_MARKER.sub(r"\1\\\2", _markdown_text(text).strip())


def _markdown_cell(cell: str | Link | Command) -> str:
    if isinstance(cell, str):
        return _markdown_text(cell)
    if isinstance(cell, Command):
        return f"<code>{_markdown_text(cell.text)}</code>"
    return (
        f"[{_markdown_text(cell.text)}]({quote(cell.url, safe=':/?=&#%')})"
        if cell.is_web
        else _markdown_text(cell.text)
    )


def _markdown_tokens(block: Tokens) -> str:
    """Return the tokens with strong ones in HTML bold, since asterisks fail inside a word."""
    pieces = []
    for bold, run in groupby(block.shaded(), key=lambda token: token[2] >= _BOLD_FROM):
        text = _markdown_text("".join(token for token, _, _ in run))
        pieces.append(f"<b>{text}</b>" if bold else text)
    label = f"{markdown_line(block.label)}: " if block.label else ""
    return f"> {label}“{''.join(pieces)}”"


def _figure_path(chart: Chart) -> str:
    words = "-".join(re.findall("[a-z0-9]{1,16}", chart.caption.lower())[:6])
    return f"{FIGURE_FOLDER}/figure-{words}-{hashlib.sha256(chart.svg).hexdigest()[:16]}.svg"


def _markdown_section(section: Section, level: int, figures: dict[str, Chart]) -> Iterator[str]:
    yield f"{'#' * min(level, 6)} {markdown_line(section.title)}"
    if section.subtitle:
        yield markdown_line(section.subtitle)
    if section.findings:
        yield "\n".join(f"- {markdown_line(finding)}" for finding in section.findings)
    yield from _markdown_blocks(section.blocks, level + 1, figures)
    if metrics := section.glossary():
        yield "\n".join(
            f"- **{markdown_line(m.label)}** ({_markdown_text(m.key)}): {_markdown_text(m.meaning)}"
            for m in metrics
        )


def _markdown_blocks(blocks: Sequence[Block], level: int, figures: dict[str, Chart]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Paragraph():
                yield markdown_line(block.text)
            case Caution():
                yield f"> **Warning:** {_markdown_text(block.text)}"
            case Table() if block.rows:
                yield markdown_table(block)
            case Chart():
                path = _figure_path(block)
                figures[path] = block
                yield f"![{_markdown_text(block.alt)}]({path})\n\n{markdown_line(block.caption)}"
            case Tokens():
                yield _markdown_tokens(block)
            case Group():
                yield f"<details><summary>{html.escape(' '.join(block.title.split()))}</summary>"
                yield from _markdown_blocks(block.blocks, level, figures)
                yield "</details>"
            case Section():
                yield from _markdown_section(block, level, figures)


def _csv_rows(run: Run, cell: Callable[[object], object]) -> Iterator[tuple[object, ...]]:
    """Yield a row per figure in the order of `COLUMNS`, with `cell` applied wherever text can stand."""
    protocol, seed = cell(run.protocol), cell(run.settings.get("seed"))
    for r in run.results:
        names = [*map(cell, (run.run_id, run.suite, run.model, *r.key))]
        setting = cell(r.params.get("multiplier")), seed
        for m in r.measurements:
            figure = cell(m.metric), m.value, m.ci_low, m.ci_high, m.n
            manner = " ".join(m.covers), cell(decoding(r))
            yield *names, *figure, protocol, m.step, m.p_value, cell(m.reason), *setting, *manner


def figure_rows(runs: Sequence[Run]) -> Iterator[tuple[object, ...]]:
    return (row for run in runs for row in _csv_rows(run, lambda cell: cell))


def csv_parts(runs: Sequence[Run]) -> Iterator[str]:
    """Yield the header, and then a run at a time, since a large store's figures take hundreds of megabytes."""
    for rows in ([COLUMNS], *(_csv_rows(run, inert) for run in runs)):
        csv.writer(buffer := io.StringIO()).writerows(rows)
        yield buffer.getvalue()


def inert(cell: object) -> object:
    """Return the cell, with a leading apostrophe if a spreadsheet would run it as a formula."""
    if isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@"))):
        return f"'{cell}"
    return cell
