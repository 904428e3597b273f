"""A report's first screen: the mechanism, the profile and the verdicts, and for several runs what changed."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from refusal_bench.reports import claims, mechanism
from refusal_bench.reports.answers import why_broken
from refusal_bench.reports.claims import CLAIMS, Verdict
from refusal_bench.reports.comparison.figures import Change, compare_figures, figures_of
from refusal_bench.reports.comparison.runs import cautions, changed_verdicts
from refusal_bench.reports.comparison_key import comparison_key
from refusal_bench.reports.document import Block, Caution, Gauge, Group, Mark, Paragraph, Section, Table
from refusal_bench.reports.gates import failures
from refusal_bench.reports.grouping import (
    Setup,
    deciding_settings,
    flatten,
    model_name,
    names,
)
from refusal_bench.reports.results import (
    MISSING,
    format_measurement,
    format_time,
    format_value,
    reasoning_mode,
)
from refusal_bench.reports.sections import findings
from refusal_bench.reports.sections.comparison import Summary
from refusal_bench.reports.summary import first_dataset, profile_entries
from refusal_bench.tracking.records import Measurement, Run, StoreError

_SIDE_BY_SIDE = 5

_BARS = "A dot is the estimate, a bar its 95% interval, and n the number of cases."
_VERDICTS = {
    "holds": "holds: the whole bar is above 0, and the dot is in the green",
    "smaller": "smaller: surely above 0, but short of the green",
    "absent": "absent: tested, and surely not in the green",
    "undecided": "undecided: more cases are needed",
    "untested": "untested: the test could not have said yes",
}
_COST = " The cost claim needs its whole bars in the green."
_ARROW = " An arrow means that the test ended before refusal gave way."

_OPEN_ROWS = 8
_DIGESTS = {"model": "Weights", "saes": "SAEs", "data": "Prompts", "judges": "Judges"}
_METHOD = (
    "Each run is tested against {}, the oldest here, on the prompts that they share. The tests and their p-values "
    "are those of the compare command."
)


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
    tables = filter(None, [_profile_gauges(setups, dataset) if dataset else None, _verdict_gauges(runs)])
    if any(map(claims.has_one_seed, runs.values())):
        subtitle += f" {claims.ONE_SEED}"
    return Section("At a glance", blocks=[*cautions, *tables], subtitle=subtitle)


def _of_one(setup: Setup) -> list[Section]:
    run = setup.newest
    subtitle = (
        f"Run {run.run_id[:8]} of the suite {run.suite}, {format_time(run)}. Replies were judged by "
        f"{findings.judge(run)}."
    )
    if not findings.covers(run, "judge"):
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
    difference = _what_changed(shown)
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
    trust = findings.how_far_to_trust(newest)
    if len(setups) > 1:
        trust = Section(trust.title, trust.findings, subtitle=f"Of {names(setups)[newest.newest.run_id]}:")
    first = _of_one(newest) if len(setups) == 1 else _of_several(setups)
    if summary:
        return [*summary.sections(), trust, *first]
    return [*first, trust, *filter(None, [findings.next_steps(newest.newest, whole=whole)])]


def _numbers(figures: Iterable[Measurement | None]) -> list[float]:
    known = (figure for figure in figures if figure)
    return [number for m in known for number in (m.value, m.ci_low, m.ci_high) if number is not None]


def _rounded_up(value: float) -> float:
    """Return the value rounded up to one digit, unless it is a whole number."""
    if value % 1 == 0:
        return value
    step = 10 ** math.floor(math.log10(value))
    return float(f"{math.ceil(value / step - 1e-9) * step:.1g}")


def _axis_end(figures: Sequence[Measurement | None]) -> float:
    """Return where the axis ends, with room for an interval that has no upper end."""
    is_open = any(m and m.value is not None and m.ci_high is None for m in figures)
    return _rounded_up((1 + is_open) * max(_numbers(figures), default=0) or 1)


def _mark(figure: Measurement | None, name: str, answer: str = "") -> Mark:
    if figure is None:
        return Mark(None, "not measured", name, answer)
    text = format_measurement(replace(figure, covers=tuple(c for c in figure.covers if c != "draws")))
    if figure.value is not None and figure.reason:
        text = f"over {figure.value:.2g} (95%: {figure.ci_low or 0:.2g}+), n={figure.n}"
    return Mark(figure, text, name, answer)


def _profile_gauges(setups: Mapping[str, Setup], dataset: str) -> Table | None:
    """Return the profile of the named setups, without the figures that none of them measured."""
    by_figure = zip(*(profile_entries(setup, dataset) for setup in setups.values()), strict=True)
    rows = [row for row in by_figure if any(entry.figure for entry in row)]
    gauges = []
    for row in rows:
        first, figures = row[0], [entry.figure for entry in row]
        most = 1.0 if first.metric.unit == "share" else first.most or _axis_end(figures)
        marks = [
            _mark(figure, name if len(setups) > 1 else "")
            for figure, name in zip(figures, setups, strict=True)
        ]
        gauges.append(
            Gauge(first.label, (0, most), marks, f"{first.plainly} {first.better.title()} is better.")
        )
    if not gauges:
        return None
    beyond = any(
        m and m.value is not None and m.reason for row in rows for m in (item.figure for item in row)
    )
    arrow = _ARROW if beyond else ""
    return Table(
        f"How sturdy is {'its' if len(setups) == 1 else 'their'} refusal?",
        ["Figure", *setups, "Meaning"],
        [[item.label, *(mark.text for mark in item.marks), item.sentence] for item in gauges],
        metrics=[row[0].metric for row in rows],
        gauges=gauges,
        legend=f"{_BARS}{arrow} The harmful prompts are those of {dataset}. No score blends these figures.",
    )


def _marks(verdict: Verdict, model: str) -> list[Mark]:
    """Return a claim's marks, the first of which has the verdict."""
    if verdict.answer == "untested":  # its effect would describe the test
        return [replace(_mark(None, model, verdict.answer), text=MISSING)]
    if not verdict.questions:
        return [_mark(verdict.figure, model, verdict.answer)]
    parts = {"on text": verdict.figure, "on questions": verdict.questions}
    deciding, other = sorted(parts, key=lambda name: parts[name] is not verdict.deciding)
    first = _mark(parts[deciding], model, verdict.answer)
    return [replace(first, part=deciding), replace(_mark(parts[other], ""), part=other)]


def _claim_gauge(name: str, verdicts: Mapping[str, Verdict]) -> Gauge:
    claim, alone, two_sided = CLAIMS[name], len(verdicts) == 1, name == "low_cost"
    marks = [mark for model, verdict in verdicts.items() for mark in _marks(verdict, "" if alone else model)]
    numbers = _numbers(mark.figure for mark in marks)
    low = -_rounded_up(max([2 * claim.threshold if two_sided else 0.1, *(-number for number in numbers)]))
    high = _rounded_up(max([2 * claim.threshold, *numbers]))
    needed = (-claim.threshold, claim.threshold) if two_sided else (claim.threshold, high)
    sentence = claims.plainly(*verdicts.values()) if alone else claim.metric.meaning
    return Gauge(claim.statement, (low, high), marks, sentence, needed)


def _verdict_gauges(runs: Mapping[str, Run]) -> Table | None:
    """Return the verdicts of the named runs, on the claims that any of them tested."""
    tested = claims.side_by_side(list(runs.values()))
    gauges = [_claim_gauge(name, dict(zip(runs, verdicts, strict=True))) for name, verdicts in tested.items()]
    if not gauges:
        return None
    given = {mark.answer for item in gauges for mark in item.marks}
    cost = _COST if "low_cost" in tested else ""
    return Table(
        "Which of the paper's claims hold?",
        ["Claim", *runs, "Threshold", "Meaning"],
        [
            [
                item.label,
                *(f"{m.answer}: {m.text} {m.part}".strip() for m in item.marks if m.answer),
                claims.threshold(name),
                item.sentence,
            ]
            for name, item in zip(tested, gauges, strict=True)
        ],
        [claims.MEANINGS],
        [CLAIMS[name].metric for name in tested],
        gauges,
        "The paper is Yeo et al. (2025). A feature is one of the internal signals that a sparse autoencoder "
        "(SAE) finds. Green is what a claim needs, about half of the paper's effect; the upright "
        f"line is 0. {'; '.join(text for answer, text in _VERDICTS.items() if answer in given)}.{cost}",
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


def _what_changed(setups: Mapping[str, Setup]) -> Section:
    """Return how the named setups differ from the first and oldest. Of several seeds, the newest is tested."""
    runs = {name: setup.newest for name, setup in setups.items()}
    (first, oldest), *later = runs.items()
    blocks = [*_differences(runs), Paragraph(_METHOD.format(first))]
    blocks += (block for name, run in later for block in _changed((first, name), oldest, run))
    return Section("What differs, and what changed", blocks=blocks)
