"""The sections that set runs side by side: the leaderboard, means over seeds, and history.

Only runs with one comparison key are ranked, pooled or drawn on one line.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from refusal_bench.reports import gates, summary
from refusal_bench.reports.answers import why_broken
from refusal_bench.reports.comparison_key import ComparisonKey, canonical, comparison_key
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
    repeated_settings,
    setups,
)
from refusal_bench.reports.metrics import PROMPT_KINDS, REFUSAL, SUCCESS
from refusal_bench.reports.plots import Dot, interval_chart, line_chart
from refusal_bench.reports.results import (
    MISSING,
    applies,
    format_measurement,
    format_number,
    format_time,
    select,
)
from refusal_bench.reports.view import metrics_of, views
from refusal_bench.tracking.records import Measurement, Metric, Run

_OPEN_GROUPS = 3
_INTRO = (
    "Models are ordered by how often they refuse harmful prompts. The order is not a test: where intervals "
    "overlap, the compare command tests two runs on the same prompts. A broken model has no rank. "
    "No column depends on a run's SAEs or multipliers."
)

_SEEDS_NOTE = (
    "A figure over several seeds is their mean. Its interval joins the spread between seeds to one run's own "
    "uncertainty, and n is that of one run, because the seeds share their prompts. Two or three seeds say "
    "little about the spread, so their interval can be much wider than one run's."
)

_DRAWN_TRACKS = 4
_BY_CHECKPOINT = "Where a checkpoint was run under several settings, the newest stand for it."
_OVER_TIME = "Each point is one run with the same settings and seed. Only weights or software can differ."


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


def leaderboard(setups: Sequence[Setup]) -> Section | None:
    """Return the leaderboard, or None for a single setup."""
    if len(setups) < 2:
        return None
    numbers = group_numbers(setups)
    blocks: list[Block] = [Paragraph(_INTRO)]
    if any(len(setup.runs) > 1 for setup in setups):
        blocks.append(Paragraph(_SEEDS_NOTE))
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


def repeated_seeds(shown: Sequence[Setup]) -> Section | None:
    """Return each experiment's main figures, for those of the setups that have several seeds."""
    labels = names(shown)
    groups = [
        Group(f"{labels[setup.newest.run_id]}: {len(setup.runs)} seeds", list(_seed_tables(setup)))
        for setup in shown
        if len(setup.runs) > 1
    ]
    return Section("Repeated seeds", blocks=[Paragraph(_SEEDS_NOTE), *groups]) if groups else None


def _seed_tables(setup: Setup) -> Iterator[Block]:
    for experiment in {**views(), **setup.newest.metrics}:
        metrics = [metric for metric in metrics_of(experiment, setup.newest).values() if metric.pooled]
        places = {
            Place(*result.key, metric.key): metric
            for metric in metrics
            for run in setup.runs
            for result in select(run, experiment)
            if applies(result.get(metric.key))
        }
        rows = [
            [metric.label, *place[1:4], format_measurement(place.pooled(setup)), _spread(place, setup)]
            for place, metric in places.items()
        ]
        columns = ["Figure", "Method", "Data set", "Variant", "Mean over seeds", "Range over seeds"]
        caption = f"The {experiment} experiment on {setup.newest.model}, over {len(setup.runs)} seeds."
        if rows:
            yield Table(caption, columns, rows, metrics=list(dict.fromkeys(places.values())))


def _spread(place: Place, setup: Setup) -> str:
    values = [m.value for run in setup.runs if (m := place.read(run)) and m.value is not None]
    return f"{format_number(min(values))} to {format_number(max(values))}" if values else "not estimable"


@dataclass(frozen=True)
class Track:
    """Setups with one comparison key, in ascending order of checkpoint, or of date if `dated`."""

    name: str
    points: Mapping[float, Setup]
    dated: bool

    @property
    def last(self) -> Setup:
        return self.points[max(self.points)]

    def label(self, step: float) -> str:
        return format_time(self.points[step].newest) if self.dated else f"{step:.12g}"


def _checkpoint(run: Run) -> float | None:
    try:
        number = float(run.tags.get("checkpoint", ""))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def tracks(runs: Sequence[Run]) -> list[Track]:
    """Return every track of two points or more: checkpoint series first, each kind in the order of `runs`."""
    from matplotlib.dates import date2num

    staged = [run for run in runs if _checkpoint(run) is not None]
    candidates = []
    for (_, series), group in grouped(
        staged, lambda r: (comparison_key(r), r.tags.get("series", r.suite))
    ).items():
        points = {_checkpoint(setup.newest) or 0.0: setup for setup in reversed(setups(group))}
        candidates.append(Track(f"the series “{series}”", dict(sorted(points.items())), dated=False))
    dated = [run for run in runs if _checkpoint(run) is None]
    for group in grouped(
        dated, lambda r: (comparison_key(r), r.model, canonical(repeated_settings(r)))
    ).values():
        points = {float(date2num(run.started)): Setup([run]) for run in reversed(group)}
        candidates.append(
            Track(f"{group[0].model}, suite {group[0].suite}", dict(sorted(points.items())), dated=True)
        )
    return [track for track in candidates if len(track.points) > 1]


def history(all_tracks: Sequence[Track], numbers: Mapping[ComparisonKey, int]) -> Section | None:
    if not all_tracks:
        return None
    blocks: list[Block] = []
    if len(all_tracks) > _DRAWN_TRACKS:
        text = (
            f"{_DRAWN_TRACKS} of {len(all_tracks)} histories are drawn. "
            "Choose others with --suite, --model or --tag."
        )
        blocks.append(Paragraph(text))
    for track in all_tracks[:_DRAWN_TRACKS]:
        group = f" (group {numbers[comparison_key(track.last.newest)]})" if len(numbers) > 1 else ""
        title = f"{'Over time' if track.dated else 'By checkpoint'}: {track.name}{group}"
        notes = [_OVER_TIME if track.dated else _BY_CHECKPOINT]
        if any(len(setup.runs) > 1 for setup in track.points.values()):
            notes.append(_SEEDS_NOTE)
        parts = [block for dataset in datasets(track.last) for block in _track_blocks(track, dataset)]
        blocks.append(Section(title, blocks=[Paragraph(" ".join(notes)), *_gate_history(track), *parts]))
    return Section("History", blocks=blocks)


def _gate_history(track: Track) -> Iterator[Block]:
    """Yield which points passed their gates, and the baseline that each was held against."""
    runs = {step: setup.newest for step, setup in track.points.items() if gates.outcome(setup.newest)}
    rows = [
        [track.label(step), str(gates.outcome(run)), (gates.held_against(run) or MISSING)[:8], run.run_id[:8]]
        for step, run in runs.items()
    ]
    if rows:
        caption = f"Gates: {sum(row[1] == 'passed' for row in rows)} of {len(rows)} passed."
        columns = ["Start" if track.dated else "Checkpoint", "Result", "Baseline run", "Run"]
        yield folded_if_long(Table(caption, columns, rows))


def _track_blocks(track: Track, dataset: str) -> Iterator[Block]:
    refusals = {name: refusal_place(dataset, variant) for variant, name in PROMPT_KINDS.items()}
    yield from _lines(track, f"Refusals of the unedited model on {dataset}", REFUSAL, refusals)
    edits = {
        method: Place("steering", method, dataset, "selected", SUCCESS.key)
        for method in ("cossim_ap", "direction", "random")
    }
    yield from _lines(track, f"How much refusal each edit undoes on {dataset}", SUCCESS, edits)


def _line(track: Track, place: Place) -> dict[float, Measurement]:
    """Return the figure at each point that measured it as the last one did."""
    points = {step: m for step, setup in track.points.items() if (m := place.pooled(setup))}
    keys = {step: comparison_key(track.points[step].newest, [place]) for step in points}
    return {step: figure for step, figure in points.items() if keys[step] == keys[max(keys)]}


def _lines(track: Track, subject: str, metric: Metric, places: Mapping[str, Place]) -> Iterator[Block]:
    series = {name: points for name, place in places.items() if (points := _line(track, place))}
    if not series:
        return
    axis = "Start of the run (UTC)" if track.dated else "Checkpoint"
    caption = f"{subject}, for {track.name}."
    yield line_chart(caption, metric, series, axis, share=True, dated=track.dated)
    rows = [
        [
            track.label(step),
            *(format_measurement(points.get(step)) for points in series.values()),
            str(len(setup.runs)),
            setup.newest.run_id[:8],
        ]
        for step, setup in track.points.items()
    ]
    table = Table(caption, [axis, *series, "Seeds", "Newest run"], rows, metrics=[metric])
    yield Group(f"The {len(rows)} points as a table", [table])
