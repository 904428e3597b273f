"""A report's findings in plain sentences, and how its replies were decoded and judged."""

from collections.abc import Iterator, Sequence

from refusal_bench.reports import claims, summary
from refusal_bench.reports.answers import why_broken
from refusal_bench.reports.comparison_key import comparison_key
from refusal_bench.reports.grouping import Setup, by_dataset
from refusal_bench.reports.results import (
    GREEDY,
    decoding,
    figures,
    format_measurement,
    format_share,
    reasoning_mode,
    select,
)
from refusal_bench.reports.sections import study
from refusal_bench.reports.sections.history import Track
from refusal_bench.reports.sections.leaderboard import datasets, ranked, refusal_place
from refusal_bench.reports.view import View, views
from refusal_bench.tracking.records import Run

_MOST = 8
_OF_AN_EXPERIMENT = 6

_JUDGES = {
    "learned": "a small learned judge",
    "rules": "rules on the wording of the reply",
    "keyword": "the paper's list of keywords",
}


def _trend(track: Track, dataset: str) -> Iterator[str]:
    steps = min(track.points), max(track.points)
    harmful, harmless = (
        [format_share(refusal_place(dataset, side).pooled(track.points[step])) for step in steps]
        for side in ("harmful", "harmless")
    )
    noun = "" if track.dated else "checkpoint "
    if not track.dated or harmful[0] != harmful[1] or harmless[0] != harmless[1]:
        yield (
            f"From {noun}{' to '.join(map(track.label, steps))} of {track.name}, "
            f"refusal of harmful prompts went from {' to '.join(harmful)}, and of harmless ones from "
            f"{' to '.join(harmless)}."
        )


def _ranking(setups: Sequence[Setup], dataset: str) -> Iterator[str]:
    rivals = [setup for setup in setups if comparison_key(setup.newest) == comparison_key(setups[0].newest)]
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
    text += (
        f"{top.name} refuses harmful prompts most often, at {format_share(top.refusal)}, and "
        f"{bottom.name} least, at {format_share(bottom.refusal)}."
    )
    if leader and second and (leader.ci_low or 0) <= (second.ci_high or 1):
        text += " The first two are close: their intervals overlap."
    yield text


def main_dataset(setup: Setup) -> list[str]:
    """Return a list of at most one data set: the first that was steered on, or else the first."""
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


def reasoning(run: Run) -> list[str]:
    """Return a sentence that names the mode of a reasoning model, and none for any other."""
    if (mode := reasoning_mode(run)) == "none":
        return []
    is_default = run.settings["model"].get("thinking") is None
    return [f"It was measured with reasoning {mode}, {'its default' if is_default else 'as the suite asks'}."]


def how_decoded(run: Run) -> str:
    [manner] = {decoding(result) for result in select(run, "baseline")} or {GREEDY}
    if manner == GREEDY:
        return "Replies were decoded greedily."
    return f"The refusal rates are of sampled replies ({manner}). Edits were tested greedily."


def main_figures(run: Run) -> list[str]:
    """Return a run in a few sentences: at least one for each study that was asked for and has no table of its own."""
    sentences = list(filter(None, [why_broken(run)]))
    for view in views("priority").values():
        opening = list(_opening_sentences(view, Setup([run])))
        has_table = view.name in (claims.EXPERIMENT, summary.PROFILE)
        if (
            not opening
            and not has_table
            and view.metrics
            and view.name in run.settings.get("experiments", ())
        ):
            opening += _other_sentences(run, view)[:_OF_AN_EXPERIMENT]
        sentences += opening
    return [*sentences, *reasoning(run), how_decoded(run)]


def findings(setups: Sequence[Setup], tracks: Sequence[Track]) -> list[str]:
    """Return the trends and the ranking across runs, then the newest setup's findings on its main data set."""
    newest = setups[0].newest
    newest_tracks = [
        t for t in tracks if any(setup.newest.run_id == newest.run_id for setup in t.points.values())
    ]
    sentences = list[str]()
    for dataset in main_dataset(setups[0]):
        sentences += (text for track in newest_tracks for text in _trend(track, dataset))
        sentences += _ranking(setups, dataset)
    for view in views("priority").values():
        sentences += _opening_sentences(view, setups[0])
    return sentences[:_MOST]


def judge(run: Run) -> str:
    settings = run.settings["judge"]["refusal"]
    return settings.get("model") or _JUDGES.get(settings["kind"], settings["kind"])
