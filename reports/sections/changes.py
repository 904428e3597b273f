"""How several runs differ in their settings, and which of their figures changed significantly."""

from collections.abc import Iterator, Mapping

from refusal_bench.reports.claims import CLAIMS
from refusal_bench.reports.comparison.figures import Change, compare_figures, figures_of
from refusal_bench.reports.comparison.runs import cautions, changed_verdicts
from refusal_bench.reports.document import Block, Caution, Group, Paragraph, Section, Table
from refusal_bench.reports.grouping import (
    Setup,
    deciding_settings,
    flatten,
    model_name,
)
from refusal_bench.reports.results import (
    format_measurement,
    format_time,
    format_value,
    reasoning_mode,
)
from refusal_bench.tracking.records import Measurement, Run, StoreError

_OPEN_ROWS = 8
_DIGESTS = {"model": "Weights", "saes": "SAEs", "data": "Prompts", "judges": "Judges"}
_METHOD = (
    "Each run is tested against {}, the oldest here, on the prompts that they share. The tests and their p-values "
    "are those of the compare command."
)


def _facts(run: Run) -> dict[str, str]:
    tested = dict.fromkeys(result.dataset for result in run.results if result.experiment == "baseline")
    settings = {key: value for key, value in flatten(deciding_settings(run)) if key != "model.id"}
    digests = {f"{label} (digest)": run.digests.get(name, "unknown")[:8] for name, label in _DIGESTS.items()}
    return {
        "Model": model_name(run),
        "Reasoning": reasoning_mode(run),
        "Test sets": ", ".join(tested),
        **digests,
        **settings,
    }


def _differences(runs: Mapping[str, Run]) -> Iterator[Block]:
    facts = list(map(_facts, runs.values()))
    table = {key: [of_run.get(key, "unset") for of_run in facts] for of_run in facts for key in of_run}
    rows = [[key, *values] for key, values in table.items() if len(set(values)) > 1]
    which = ["Run", *(f"{run.run_id[:8]}, {format_time(run)}" for run in runs.values())]
    yield Table("How the runs differ. All else is the same.", ["", *runs], [which, *rows[:_OPEN_ROWS]])
    if rest := rows[_OPEN_ROWS:]:
        yield Group(f"{len(rest)} more differences", [Table("Further settings.", ["", *runs], rest)])


def _change_row(change: Change) -> list[str]:
    key, test = change.key, change.paired.difference
    edits = " (multipliers {:g} and {:g})".format(*change.multipliers) if change.multipliers else ""
    paired = Measurement(key.metric, test.value, test.ci_low, test.ci_high, test.n, p_value=change.p_holm)
    values = (format_value(side.measurement) for side in (change.a, change.b))
    return [
        f"{change.b.metric.label} {key.place}{edits}",
        *values,
        format_measurement(paired),
        change.verdict,
    ]


def _changed(names: tuple[str, str], a: Run, b: Run) -> Iterator[Block]:
    pair = "{1} against {0}".format(*names)
    try:
        changes = compare_figures(figures_of(a), figures_of(b))
    except StoreError as error:
        yield Caution(f"{pair} cannot be tested. {error}")
        return
    tested = [change for change in changes if change.p_holm is not None]
    moved = [change for change in tested if change.verdict != "not significant"]
    if doubts := cautions(a, b):
        yield Caution(f"{pair}, where A is the older: {' '.join(doubts)}")
    for claim, before, after in changed_verdicts(a, b):
        yield Paragraph(
            f"{pair}: the verdict on “{CLAIMS[claim].statement}” changed from {before} to {after}."
        )
    if not moved:
        yield Paragraph(
            f"{pair}: none of the {len(tested)} figures that could be tested changed significantly, which does not "
            "show that they are the same."
            if tested
            else f"{pair}: no figure could be tested."
        )
        return
    moved.sort(key=lambda c: (c.family != "primary", not c.b.metric.headline, c.key.step is not None))
    columns, rows = (
        ["Figure", *names, "Paired change", "Verdict"],
        list({r[0]: r for r in map(_change_row, moved)}.values()),
    )
    caption = f"{pair}: {len(moved)} of {len(tested)} tested figures changed significantly."
    yield Table(caption, columns, rows[:_OPEN_ROWS], metrics=[c.b.metric for c in moved[:_OPEN_ROWS]])
    if rest := rows[_OPEN_ROWS:]:
        yield Group(f"The other {len(rest)}", [Table(f"{pair}, continued.", columns, rest)])


def what_changed(setups: Mapping[str, Setup]) -> Section:
    """Return how the named setups differ from the first and oldest. Of several seeds, the newest is tested."""
    runs = {name: setup.newest for name, setup in setups.items()}
    (first, oldest), *later = runs.items()
    blocks = [*_differences(runs), Paragraph(_METHOD.format(first))]
    blocks += (block for name, run in later for block in _changed((first, name), oldest, run))
    return Section("What differs, and what changed", blocks=blocks)
