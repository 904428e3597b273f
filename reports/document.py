"""What a report is made of, apart from how it is rendered.

Every string here is plain text, which each renderer escapes for its own format. Tables and charts name
the metrics they show, and a section ends with the meaning of each.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from refusal_bench.reports.canvas import to_svg
from refusal_bench.tracking.records import Measurement, Metric

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OPEN_ROWS = 15
"""The most rows that a table shows before it is folded away."""


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Caution:
    """A warning that the reader should not miss."""

    text: str


@dataclass(frozen=True)
class Link:
    """A table cell that links out. Any address but an http(s) one is shown as its text alone."""

    text: str
    url: str

    @property
    def is_web(self) -> bool:
        return self.url.startswith(("https://", "http://"))


@dataclass(frozen=True)
class Command:
    """A table cell that the reader can type."""

    text: str


@dataclass(frozen=True)
class Mark:
    """A figure on a gauge, as `text` too. `name` says whose it is, and `answer` is a claim's verdict.

    A claim with two effects names each `part`.
    """

    figure: Measurement | None
    text: str
    name: str = ""
    answer: str = ""
    part: str = ""


@dataclass(frozen=True)
class Gauge:
    """Figures drawn with their intervals on one axis. `needed` is the stretch of it in which a claim holds."""

    label: str
    axis: tuple[float, float]
    marks: Sequence[Mark]
    sentence: str = ""
    needed: tuple[float, float] | None = None

    def percent(self, value: float | None) -> float:
        """Return how far along the axis it lies. An interval that has no upper end runs to the axis's."""
        low, high = self.axis
        return 100.0 if value is None else round(100 * min(1, max(0, (value - low) / (high - low))), 1)


@dataclass(frozen=True)
class Table:
    """Rows of cells under `columns`. `notes` are footnotes, and `metrics` are the ones it shows.

    If it has `gauges`, the page draws those in the place of its rows and notes, with the `legend` under them.
    """

    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Link | Command]]
    notes: Sequence[str] = ()
    metrics: Sequence[Metric] = ()
    gauges: Sequence[Gauge] = ()
    legend: str = ""


@dataclass(frozen=True)
class Chart:
    """A figure. `alt` says what it shows to a reader who cannot see it."""

    figure: "Figure"
    caption: str
    alt: str
    metrics: Sequence[Metric] = ()

    @cached_property
    def svg(self) -> bytes:
        return to_svg(self.figure)


@dataclass(frozen=True)
class Tokens:
    """A run of tokens with an intensity each. Full shade is `peak`, by default the largest intensity."""

    tokens: Sequence[str]
    intensities: Sequence[float]
    label: str = ""
    peak: float | None = None

    def shaded(self) -> list[tuple[str, float, float]]:
        """Return each token with its intensity and its shade from 0 to 1. Only a positive intensity is shaded."""
        peak = self.peak or max((value for value in self.intensities if value > 0), default=1.0)
        return [
            (token, value, min(1.0, value / peak) if value > 0 else 0.0)
            for token, value in zip(self.tokens, self.intensities, strict=True)
        ]


@dataclass(frozen=True)
class Group:
    """Blocks that start folded away under a title."""

    title: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Section:
    """A heading, findings in plain sentences, and the blocks that support them. Sections may nest."""

    title: str
    findings: Sequence[str] = ()
    blocks: Sequence["Block"] = ()
    subtitle: str = ""

    def glossary(self) -> list[Metric]:
        """Return the metrics that this section's own blocks show, each once."""
        return list({(m.key, m.label, m.meaning): m for m in _shown_metrics(self.blocks)}.values())


Block = Paragraph | Caution | Table | Chart | Tokens | Group | Section


def folded_if_long(table: Table, title: str = "", most_rows: int = OPEN_ROWS) -> Block:
    """Return the table, or if it is long a group that holds it. The group's `title` defaults to the caption."""
    return table if len(table.rows) <= most_rows else Group(title or table.caption, [table])


def _shown_metrics(blocks: Sequence[Block]) -> Iterator[Metric]:
    for block in blocks:
        if isinstance(block, Table | Chart):
            yield from block.metrics
        elif isinstance(block, Group):
            yield from _shown_metrics(block.blocks)
