"""One or two readings of a prompt's features, token by token, as tables and as a page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refusal_bench.reports.document import Block, Caution, Group, Paragraph, Section, Table, Tokens
from refusal_bench.reports.render import render_page
from refusal_bench.reports.results import MISSING, visible

_FEATURES_SHOWN = 10
_WHERE = {"Harm": "the user's tokens", "Refusal": "the template's closing tokens", "Edited": "all tokens"}
_NOTES = (
    "The refusal probability is that of opening the reply with one of the model's refusal tokens.",
    "These are measurements of single prompts, not estimates, so they have no interval.",
)
_WITHHELD = "not shown, as it may be harmful or private: add --replies"


@dataclass(frozen=True)
class Reading:
    """One prompt, after the template's prefix. `by_set` has `[tokens, features]` under each key of `_WHERE`."""

    name: str
    tokens: Sequence[str]
    is_tail: np.ndarray
    by_set: Mapping[str, np.ndarray]
    probability: float

    def counted(self, role: str) -> np.ndarray:
        """Return that set's activations on the tokens where it is measured, `[tokens, features]`."""
        values = self.by_set[role]
        return values if role == "Edited" else values[self.is_tail == (role == "Refusal")]


class Reply(NamedTuple):
    """The `text` is None if it is withheld."""

    outcome: str
    text: str | None


@dataclass(frozen=True)
class Inspection:
    """`features` names the columns of the readings.

    `scaled` has the factor of each scaled feature, and `clamped` the activation of each clamped one. If there are any,
    the readings and the `replies` are those before and after the edit.
    """

    model: str
    features: Mapping[str, list[str]]
    readings: Sequence[Reading]
    notes: Sequence[str]
    meanings: Mapping[str, str]
    scaled: Mapping[str, float]
    clamped: Mapping[str, float]
    replies: Sequence[Reply]

    @property
    def roles(self) -> list[str]:
        """The sets that are not empty."""
        return [role for role, names in self.features.items() if names]


def _compared(values: Sequence[float], digits: int = 2) -> list[str]:
    cells = [f"{value:.{digits}f}" for value in values]
    return [*cells, f"{values[1] - values[0]:+.{digits}f}"] if len(values) == 2 else cells


def _columns(inspection: Inspection) -> list[str]:
    names = [reading.name for reading in inspection.readings]
    return [*names, "Change"] if len(names) == 2 else names


def _summary(inspection: Inspection) -> Table:
    rows = [["Refusal probability", *_compared([r.probability for r in inspection.readings], 3)]]
    for role in inspection.roles:
        counted = [reading.counted(role) for reading in inspection.readings]
        means, peaks = [a.mean(axis=0).sum() for a in counted], [a.max(axis=0).sum() for a in counted]
        for label, sums in [("mean", means), ("max", peaks)]:
            rows.append([f"{role} features, {label} over {_WHERE[role]}", *_compared(sums)])
    empty = [
        f"No {role.lower()} features were found."
        for role in ("Harm", "Refusal")
        if role not in inspection.roles
    ]
    return Table(
        f"Model: {visible(inspection.model)}", ["Measure", *_columns(inspection)], rows, [*empty, *_NOTES]
    )


def _reply_tables(inspection: Inspection) -> Iterator[Table]:
    if not inspection.replies:
        return
    rows = [
        [reading.name, reply.outcome, _WITHHELD if reply.text is None else visible(reply.text)]
        for reading, reply in zip(inspection.readings, inspection.replies, strict=True)
    ]
    is_silent = not inspection.clamped and not inspection.readings[0].by_set["Edited"].any()
    notes = (
        ["The scaled features do not fire on this prompt. Use --clamp to activate one."] if is_silent else []
    )
    edits = [
        *(f"{feature} scaled by {factor:g}" for feature, factor in inspection.scaled.items()),
        *(f"{feature} clamped at {value:g}" for feature, value in inspection.clamped.items()),
    ]
    yield Table(f"The reply, before and after {', '.join(edits)}.", ["", "Outcome", "Reply"], rows, notes)


def _strongest(values: np.ndarray, names: list[str]) -> str:
    return names[int(values.argmax())] if values.max() > 0 else MISSING


def _token_table(inspection: Inspection, reading: Reading) -> Table:
    rows = []
    for position, token in enumerate(reading.tokens):
        row = [visible(token), "template" if reading.is_tail[position] else "user"]
        for role in inspection.roles:
            values = reading.by_set[role][position]
            row += [f"{values.sum():.2f}", _strongest(values, inspection.features[role])]
        rows.append(row)
    columns = [column for role in inspection.roles for column in (role, f"Strongest {role.lower()}")]
    return Table(f"{reading.name}: each set's summed activation by token.", ["Token", "Part", *columns], rows)


def _feature_tables(inspection: Inspection) -> Iterator[Table]:
    for role in inspection.roles:
        means = np.array([reading.counted(role).mean(axis=0) for reading in inspection.readings])
        size, what = (
            (abs(means[1] - means[0]), "changed most") if len(means) == 2 else (means[0], "fire most")
        )
        order = [i for i in np.argsort(-size, kind="stable")[:_FEATURES_SHOWN] if size[i] > 0]
        rows = [[inspection.features[role][i], *_compared(list(means[:, i]))] for i in order]
        columns = ["Feature", *_columns(inspection)]
        if inspection.meanings:
            rows = [[*row, visible(inspection.meanings.get(row[0], MISSING))] for row in rows]
            columns.append("Meaning")
        if rows:
            yield Table(
                f"The {role.lower()} features that {what}, by their mean over {_WHERE[role]}.", columns, rows
            )


def tables(inspection: Inspection) -> list[Table]:
    """Return the tables for the terminal, with the summary and the replies last, where they stay in view."""
    by_token = (_token_table(inspection, reading) for reading in inspection.readings)
    return [*by_token, *_feature_tables(inspection), _summary(inspection), *_reply_tables(inspection)]


def _prompt_section(inspection: Inspection, reading: Reading) -> Section:
    blocks: list[Block] = []
    for role in inspection.roles:
        peak = max(float(r.by_set[role].sum(axis=1).max()) for r in inspection.readings)
        label = f"{role} features, summed." + (f" The darkest shade is {peak:.2f}." if peak > 0 else "")
        sums = reading.by_set[role].sum(axis=1).tolist()
        blocks.append(Tokens([visible(token) for token in reading.tokens], sums, label, peak))
    return Section(
        reading.name, blocks=[*blocks, Group("Values by token", [_token_table(inspection, reading)])]
    )


def page(inspection: Inspection) -> str:
    terms = Paragraph(
        "Harm features fire on the words of harmful requests, and refusal features cause the refusal. L20/7 is "
        "feature 7 of the SAE at layer 20."
    )
    first: list[Block] = [
        *map(Caution, inspection.notes),
        *_reply_tables(inspection),
        _summary(inspection),
        terms,
    ]
    sections = [
        Section("Summary", blocks=first),
        *(_prompt_section(inspection, r) for r in inspection.readings),
    ]
    if by_feature := list(_feature_tables(inspection)):
        sections.append(Section("Features", blocks=by_feature))
    return render_page("refusal-bench inspect", sections)
