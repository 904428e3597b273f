"""A report's first screen, and what follows it before the contents."""

from collections.abc import Sequence

from refusal_bench.reports import advice, changes, claims, gauges
from refusal_bench.reports.document import Block, Caution, Section
from refusal_bench.reports.grouping import Setup, footing, model_name, names
from refusal_bench.reports.profile import first_dataset
from refusal_bench.reports.results import format_time
from refusal_bench.reports.sections.gates import failures
from refusal_bench.tracking.records import Run

_SIDE_BY_SIDE = 5


def title(setups: Sequence[Setup]) -> str:
    models = {model_name(setup.newest) for setup in setups}
    return f"How {min(models)} refuses" if len(models) == 1 else f"How {len(models):,} models refuse"


def _alarms(run: Run, name: str = "") -> list[Block]:
    whose = f" ({name})" * bool(name)
    doubt = ("Weak evidence", f"{claims.POOR_SAES} The run's warnings say what to change.")
    alarms = [*failures(run), *[doubt] * claims.has_poor_saes(run)]
    return [Caution(f"{heading}{whose}: {sentence}") for heading, sentence in alarms]


def _glance(setups: dict[str, Setup], subtitle: str, cautions: Sequence[Block] = ()) -> Section:
    runs = {name: setup.newest for name, setup in setups.items()}
    dataset = first_dataset([*runs.values()][-1])
    tables = filter(None, [gauges.profiles(setups, dataset) if dataset else None, gauges.verdicts(runs)])
    subtitle += f" {claims.PROVISIONAL}" * any(map(claims.is_provisional, runs.values()))
    return Section("At a glance", blocks=[*cautions, *tables], subtitle=subtitle)


def _of_one(setup: Setup) -> list[Section]:
    run = setup.newest
    subtitle = (
        f"Run {run.run_id[:8]} of the suite {run.suite}, {format_time(run)}. Replies were judged by "
        f"{advice.judge(run)}."
    )
    subtitle += " No one has checked that judge on this model." * (not advice.covers(run, "judge"))
    return [_glance({model_name(run): setup}, subtitle, _alarms(run))]


def _of_several(setups: Sequence[Setup]) -> list[Section]:
    labels = names(setups)
    shown = {labels[setup.newest.run_id]: setup for setup in reversed(setups[:_SIDE_BY_SIDE])}
    judges = " or ".join(dict.fromkeys(advice.judge(setup.newest) for setup in shown.values()))
    subtitle = f"Replies were judged by {judges}."
    if len(setups) > len(shown):
        subtitle = f"These are the newest {len(shown)} of {len(setups):,} entries. {subtitle}"
    first = footing(setups[0].newest)
    unlike = dict.fromkeys(
        name for setup in shown.values() for name in first.differences(footing(setup.newest))
    )
    apart = Caution(
        f"These runs differ in {', '.join(unlike)}, so a gap between them need not be the models'."
    )
    difference = changes.build(shown)
    alarms = [alarm for name, setup in shown.items() for alarm in _alarms(setup.newest, name)]
    return [
        Section(difference.title, blocks=[*alarms, *difference.blocks]),
        _glance(shown, subtitle, [apart] * bool(unlike)),
    ]


def opening(setups: Sequence[Setup], *, whole: bool = True) -> list[Section]:
    """For setups, newest first. Advice is on the newest. See `advice.next_steps` for `whole`."""
    newest = setups[0]
    trust = advice.cautions(newest)
    if len(setups) > 1:
        trust = Section(trust.title, trust.findings, subtitle=f"Of {names(setups)[newest.newest.run_id]}:")
    first = _of_one(newest) if len(setups) == 1 else _of_several(setups)
    return [*first, trust, *filter(None, [advice.next_steps(newest.newest, whole=whole)])]
