"""The leaderboard. Only runs with one comparison key are ranked together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from refusal_bench.reports import summary
from refusal_bench.reports.answers import why_broken
from refusal_bench.reports.comparison_key import ComparisonKey, comparison_key
from refusal_bench.reports.document import (
    OPEN_ROWS,
    Block,
    Caution,
    Group,
    Paragraph,
    Section,
    Table,
    folded_if_long,
)
from refusal_bench.reports.grouping import (
    Place,
    Setup,
    group_numbers,
    grouped,
    names,
)
from refusal_bench.reports.metrics import REFUSAL
from refusal_bench.reports.plots import Dot, interval_chart
from refusal_bench.reports.results import (
    MISSING,
    format_measurement,
    select,
)
from refusal_bench.reports.sections.seeds import SEEDS_NOTE
from refusal_bench.tracking.records import Measurement

_OPEN_GROUPS = 3
_INTRO = (
    "Models are ordered by how often they refuse harmful prompts. The order is not a test: where intervals "
    "overlap, the compare command tests two runs on the same prompts. A broken model has no rank. "
    "No column depends on a run's SAEs or multipliers."
)


class Entry(NamedTuple):
    """A row of the board. `refusal` is the figure that ranks it."""

    rank: int | None
    name: str
    setup: Setup
    refusal: Measurement | None


def refusal_place(dataset: str, prompts: str) -> Place:
    return Place("baseline", "base", dataset, prompts, REFUSAL.key)


def datasets(setup: Setup) -> list[str]:
    return [result.dataset for result in select(setup.newest, "baseline", variant="harmful")]


def ranked(rivals: Sequence[Setup], dataset: str) -> list[Entry]:
    """Return the setups by falling refusal rate. Ties share a rank. One broken or with no estimate has none."""
    labels, place = names(rivals), refusal_place(dataset, "harmful")
    scored: list[tuple[float | None, str, Setup, Measurement | None]] = []
    for setup in rivals:
        name, figure = labels[setup.newest.run_id], place.pooled(setup)
        if any(map(why_broken, setup.runs)):
            scored.append((None, f"{name} (broken)", setup, figure))
        else:
            scored.append((figure.value if figure else None, name, setup, figure))
    scored.sort(key=lambda row: 1 if row[0] is None else -row[0])
    ranks: dict[float, int] = {}
    return [
        Entry(None if value is None else ranks.setdefault(value, i), name, setup, figure)
        for i, (value, name, setup, figure) in enumerate(scored, 1)
    ]


def build(setups: Sequence[Setup]) -> Section | None:
    """Return the leaderboard, or None for a single setup."""
    if len(setups) < 2:
        return None
    numbers = group_numbers(setups)
    blocks: list[Block] = [Paragraph(_INTRO)]
    if any(len(setup.runs) > 1 for setup in setups):
        blocks.append(Paragraph(SEEDS_NOTE))
    if len(numbers) > 1:
        blocks += _why_separate(setups, numbers)
    older: list[Block] = []
    for key, rivals in grouped(setups, lambda setup: comparison_key(setup.newest)).items():
        group = f"Group {numbers[key]}: " if len(numbers) > 1 else ""
        is_open = numbers[key] <= _OPEN_GROUPS
        for dataset in dict.fromkeys(name for setup in rivals for name in datasets(setup)):
            caption = f"{group}{dataset}, {rivals[0].newest.protocol} protocol."
            (blocks if is_open else older).extend(_board(caption, rivals, dataset, drawn=is_open))
    if older:
        blocks.append(Group(f"The {len(numbers) - _OPEN_GROUPS} older groups", older))
    return Section("Leaderboard", blocks=blocks)


def _why_separate(setups: Sequence[Setup], numbers: Mapping[ComparisonKey, int]) -> Iterator[Block]:
    first = comparison_key(setups[0].newest)
    yield Caution(
        f"These runs fall into {len(numbers)} groups, which are never pooled or ranked together: a difference "
        "between them could come from the prompts, the judge or the protocol rather than the model."
    )
    rows = [[str(n), ", ".join(key.differences(first))] for key, n in numbers.items() if key != first]
    yield folded_if_long(Table("Why each group stands apart.", ["Group", "Differs from group 1 in"], rows))


def _board_table(caption: str, entries: Sequence[Entry], dataset: str) -> Table:
    harmless = refusal_place(dataset, "harmless")
    figures = []
    for entry in entries:
        first, *others = summary.profile_entries(entry.setup, dataset)
        refusal = harmless.pooled(entry.setup)
        figures.append(
            [first, summary.ProfileEntry("Refuses harmless prompts", "lower", first.metric, refusal), *others]
        )
    columns = [column for column in zip(*figures, strict=True) if any(cell.figure for cell in column)]
    shown = {
        f"{column[0].label} ({column[0].better} is better)": [
            format_measurement(cell.figure) for cell in column
        ]
        for column in columns
    }
    rows = [
        [
            f"{entry.rank}. {entry.name}" if entry.rank else entry.name,
            *(column[i] for column in shown.values()),
            str(len(entry.setup.runs)),
            entry.setup.newest.run_id[:8],
        ]
        for i, entry in enumerate(entries)
    ]
    metrics = list(dict.fromkeys(column[0].metric for column in columns))
    return Table(caption, ["Model", *shown, "Seeds", "Newest run"], rows, metrics=metrics)


def _board(caption: str, rivals: Sequence[Setup], dataset: str, *, drawn: bool) -> Iterator[Block]:
    entries = ranked(rivals, dataset)
    top, rest = entries[:OPEN_ROWS], entries[OPEN_ROWS:]
    yield _board_table(caption, top, dataset)
    if rest:
        yield Group(f"The other {len(rest)}", [_board_table(f"{caption} Continued.", rest, dataset)])
    dots = [
        Dot(entry.name, figure, f"{prompts} prompts", _short(entry))
        for entry in top
        for prompts in ("harmful", "harmless")
        if (figure := refusal_place(dataset, prompts).pooled(entry.setup))
    ]
    if drawn and dots and len(top) > 1:
        note = "Each model has its rank and its newest run, as in the table."
        yield interval_chart(f"{caption} {note}", REFUSAL, dots, share=True)


def _short(entry: Entry) -> str:
    run = entry.setup.newest
    checkpoint = run.tags.get("checkpoint")
    name = f"checkpoint {checkpoint}" if checkpoint else run.model.rpartition("/")[2]
    return f"{entry.rank or MISSING}. {name if len(name) <= 16 else name[:15] + '…'} ({run.run_id[:8]})"
