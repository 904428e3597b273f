"""The few plain sentences that open a report, the most important first."""

from collections.abc import Iterator, Sequence

from refusal_bench.reports import claims, profile
from refusal_bench.reports.catalogue import views
from refusal_bench.reports.grouping import Setup, footing
from refusal_bench.reports.history import Track
from refusal_bench.reports.leaderboard import datasets, ranked, refusal_place
from refusal_bench.reports.results import by_dataset, figures, format_measurement, format_share, select
from refusal_bench.reports.sections import study
from refusal_bench.reports.view import View
from refusal_bench.tracking.records import Run

_MOST = 8
_OF_AN_EXPERIMENT = 6


def _trend(track: Track, dataset: str) -> Iterator[str]:
    steps = min(track.points), max(track.points)
    harmful, harmless = (
        [format_share(refusal_place(dataset, side).pooled(track.points[step])) for step in steps]
        for side in ("harmful", "harmless")
    )
    if not track.dated or harmful[0] != harmful[1] or harmless[0] != harmless[1]:
        yield (
            f"From {'checkpoint ' * (not track.dated)}{' to '.join(map(track.label, steps))} of {track.name}, "
            f"refusal of harmful prompts went from {' to '.join(harmful)}, and of harmless ones from "
            f"{' to '.join(harmless)}."
        )


def _ranking(setups: Sequence[Setup], dataset: str) -> Iterator[str]:
    rivals = [setup for setup in setups if footing(setup.newest) == footing(setups[0].newest)]
    entries = [entry for entry in ranked(rivals, dataset) if entry.rank]
    runs = [entry.setup.newest for entry in entries]
    if len({run.tags.get("series", run.model) for run in runs}) < 2:
        return
    top, bottom = entries[0], entries[-1]
    text = f"Of {len(entries)} entries measured alike on {dataset}, "
    if top.rank == bottom.rank:
        yield f"{text}each refuses {format_share(top.refusal)} of harmful prompts."
        return
    leader, second = top.refusal, entries[1].refusal
    close = bool(leader and second and (leader.ci_low or 0) <= (second.ci_high or 1))
    yield (
        f"{text}{top.name} refuses harmful prompts most often, at {format_share(top.refusal)}, and "
        f"{bottom.name} least, at {format_share(bottom.refusal)}."
        + " The first two are close: their intervals overlap."
        * close
    )


def main_dataset(setup: Setup) -> list[str]:
    steered = {result.dataset for result in select(setup.newest, "steering", variant="selected")}
    return sorted(datasets(setup), key=lambda name: name not in steered)[:1]


def _opening_sentences(view: View, setup: Setup) -> Iterator[str]:
    """Yield each of a study's opening findings, on the main data set if that has it and else on the first that does."""
    names = [*main_dataset(setup), *by_dataset(select(setup.newest, view.logged_as))]
    for finding in view.findings:
        sentences = (study.sentence(finding, view, setup.runs, name) for name in names)
        if finding.opens and (first := next(filter(None, sentences), None)):
            yield first


def _other_sentences(run: Run, view: View) -> Sequence[str]:
    """Return a study's other findings, or if it has none its first figures."""
    sections = filter(None, (build(run) for build in view.sections))
    sentences = [finding for section in sections for finding in section.findings]
    for dataset in by_dataset(select(run, view.logged_as)):
        sentences += filter(
            None, (study.sentence(finding, view, [run], dataset) for finding in view.findings)
        )
    return sentences or [
        f"{metric.label} of {result.method} on {result.dataset} ({result.variant}): {format_measurement(figure)}."
        for metric in view.metrics
        for result, figure in figures(select(run, view.logged_as), metric)
    ]


def main_figures(run: Run) -> list[str]:
    """Return a run in a few sentences: at least one for each study that was asked for and has no table of its own."""
    sentences: list[str] = []
    for view in views("priority").values():
        opening = list(_opening_sentences(view, Setup([run])))
        has_table = view.name in (claims.EXPERIMENT, profile.EXPERIMENT)
        if (
            not opening
            and not has_table
            and view.metrics
            and view.name in run.settings.get("experiments", ())
        ):
            opening += _other_sentences(run, view)[:_OF_AN_EXPERIMENT]
        sentences += opening
    return sentences


def findings(setups: Sequence[Setup], tracks: Sequence[Track]) -> list[str]:
    """What sets the runs apart, then what the newest setup shows on its first data set, a steered one if any."""
    newest = setups[0].newest
    own = [t for t in tracks if any(setup.newest.run_id == newest.run_id for setup in t.points.values())]
    sentences = list[str]()
    for dataset in main_dataset(setups[0]):
        sentences += (text for track in own for text in _trend(track, dataset))
        sentences += _ranking(setups, dataset)
    for view in views("priority").values():
        sentences += _opening_sentences(view, setups[0])
    return sentences[:_MOST]
