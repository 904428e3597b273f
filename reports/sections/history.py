"""How figures move across checkpoints or over time. Only runs with one comparison key share a line."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from refusal_bench.reports import gates
from refusal_bench.reports.comparison_key import ComparisonKey, canonical, comparison_key
from refusal_bench.reports.document import (
    Block,
    Group,
    Paragraph,
    Section,
    Table,
    folded_if_long,
)
from refusal_bench.reports.grouping import (
    Place,
    Setup,
    grouped,
    repeated_settings,
    setups,
)
from refusal_bench.reports.metrics import PROMPT_KINDS, REFUSAL, SUCCESS
from refusal_bench.reports.plots import line_chart
from refusal_bench.reports.results import (
    MISSING,
    format_measurement,
    format_time,
)
from refusal_bench.reports.sections.leaderboard import datasets, refusal_place
from refusal_bench.reports.sections.seeds import SEEDS_NOTE
from refusal_bench.tracking.records import Measurement, Metric, Run

_DRAWN_TRACKS = 4
_BY_CHECKPOINT = "Where a checkpoint was run under several settings, the newest settings are shown."
_OVER_TIME = "Each point is one run with the same settings and seed. Only weights or software can differ."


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


def build(all_tracks: Sequence[Track], numbers: Mapping[ComparisonKey, int]) -> Section | None:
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
            notes.append(SEEDS_NOTE)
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
    """Return the figure at each point whose comparison key for it is that of the last point."""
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
