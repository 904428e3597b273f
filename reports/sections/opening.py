"""A report's first screen: the mechanism, the profile and the verdicts, and for several runs what changed."""

from collections.abc import Sequence
from dataclasses import replace

from refusal_bench.reports import claims, mechanism
from refusal_bench.reports.answers import why_broken
from refusal_bench.reports.comparison_key import comparison_key
from refusal_bench.reports.document import Block, Caution, Section
from refusal_bench.reports.gates import failures
from refusal_bench.reports.grouping import (
    Setup,
    model_name,
    names,
)
from refusal_bench.reports.results import (
    covers,
    format_time,
)
from refusal_bench.reports.sections import advice, findings
from refusal_bench.reports.sections.changes import what_changed
from refusal_bench.reports.sections.comparison import Summary
from refusal_bench.reports.sections.gauges import profile_gauges, verdict_gauges
from refusal_bench.reports.summary import first_dataset
from refusal_bench.tracking.records import Run

_SIDE_BY_SIDE = 5


def title(setups: Sequence[Setup]) -> str:
    models = {model_name(setup.newest) for setup in setups}
    return f"How {min(models)} refuses" if len(models) == 1 else f"How {len(models):,} models refuse"


def _alarms(run: Run, name: str = "") -> list[Block]:
    whose = f" ({name})" if name else ""
    alarms = failures(run)
    if (why := why_broken(run)) and why not in (sentence for _, sentence in alarms):
        alarms.insert(0, ("Warning", why))
    if claims.has_poor_saes(run):
        alarms.append(("Weak evidence", f"{claims.POOR_SAES} The run's warnings say what to change."))
    return [Caution(f"{heading}{whose}: {sentence}") for heading, sentence in alarms]


def _glance(setups: dict[str, Setup], subtitle: str, cautions: Sequence[Block] = ()) -> Section:
    runs = {name: setup.newest for name, setup in setups.items()}
    dataset = first_dataset([*runs.values()][-1])
    tables = filter(None, [profile_gauges(setups, dataset) if dataset else None, verdict_gauges(runs)])
    if any(map(claims.has_one_seed, runs.values())):
        subtitle += f" {claims.ONE_SEED}"
    return Section("At a glance", blocks=[*cautions, *tables], subtitle=subtitle)


def _of_one(setup: Setup) -> list[Section]:
    run = setup.newest
    subtitle = (
        f"Run {run.run_id[:8]} of the suite {run.suite}, {format_time(run)}. Replies were judged by "
        f"{findings.judge(run)}."
    )
    if not covers(run, "judge"):
        subtitle += " No one has checked that judge on this model."
    subtitle = " ".join([subtitle, *findings.reasoning(run), findings.how_decoded(run)])
    if not (why := mechanism.build(run)):
        return [_glance({model_name(run): setup}, subtitle, _alarms(run))]
    return [replace(why, blocks=[*_alarms(run), *why.blocks]), _glance({model_name(run): setup}, subtitle)]


def _of_several(setups: Sequence[Setup]) -> list[Section]:
    labels = names(setups)
    shown = {labels[setup.newest.run_id]: setup for setup in reversed(setups[:_SIDE_BY_SIDE])}
    judges = " or ".join(dict.fromkeys(findings.judge(setup.newest) for setup in shown.values()))
    subtitle = f"Replies were judged by {judges}."
    if len(setups) > len(shown):
        subtitle = f"These are the newest {len(shown)} of {len(setups):,} entries. {subtitle}"
    first = comparison_key(setups[0].newest)
    differing = dict.fromkeys(
        name for setup in shown.values() for name in first.differences(comparison_key(setup.newest))
    )
    caution = Caution(
        f"These runs differ in {', '.join(differing)}, so a gap between them need not be the models'."
    )
    difference = what_changed(shown)
    alarms = [alarm for name, setup in shown.items() for alarm in _alarms(setup.newest, name)]
    sections = [
        Section(difference.title, blocks=[*alarms, *difference.blocks]),
        _glance(shown, subtitle, [caution] if differing else []),
    ]
    if why := mechanism.build(setups[0].newest):
        sections.append(replace(why, subtitle=f"Of {labels[setups[0].newest.run_id]}:"))
    return sections


def opening(setups: Sequence[Setup], *, whole: bool = True, summary: Summary | None = None) -> list[Section]:
    """Return the first sections for setups, newest first. Advice is on the newest, or is that of the `summary`."""
    newest = setups[0]
    trust = advice.how_far_to_trust(newest)
    if len(setups) > 1:
        trust = replace(trust, subtitle=f"Of {names(setups)[newest.newest.run_id]}:")
    first = _of_one(newest) if len(setups) == 1 else _of_several(setups)
    if summary:
        return [*summary.sections(), trust, *first]
    return [*first, trust, *filter(None, [advice.next_steps(newest.newest, whole=whole)])]
