"""One or two prompts' harm and refusal features, token by token, as tables and as a page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from refusal_bench.reports.document import Block, Caution, Group, Paragraph, Section, Table, Tokens
from refusal_bench.reports.render import render_page
from refusal_bench.reports.results import MISSING, visible

_NAMES = ("Prompt", "Other prompt")
_FEATURES_SHOWN = 10
_WHERE = {"Harm": "the user's tokens", "Refusal": "the template's closing tokens"}
_NOTES = (
    "The refusal probability is that of opening the reply with one of the model's refusal tokens.",
    "These are measurements of single prompts, not estimates, so they have no interval.",
)


@dataclass(frozen=True)
class Reading:
    """One prompt, after the template's prefix. `harm` and `refusal` are `[tokens, features]`."""

    tokens: Sequence[str]
    is_tail: np.ndarray
    harm: np.ndarray
    refusal: np.ndarray
    probability: float

    def by_token(self, role: str) -> np.ndarray:
        return self.harm if role == "Harm" else self.refusal

    def counted(self, role: str) -> np.ndarray:
        """Return the tokens on which that set is measured, `[tokens, features]`."""
        return self.by_token(role)[self.is_tail == (role == "Refusal")]


@dataclass(frozen=True)
class Inspection:
    """`features` names the columns of the readings, under "Harm" and "Refusal"."""

    model: str
    features: dict[str, list[str]]
    readings: Sequence[Reading]
    notes: Sequence[str]

    @property
    def roles(self) -> list[str]:
        """The sets that are not empty."""
        return [role for role, names in self.features.items() if names]


def _compared(values: Sequence[float], digits: int = 2) -> list[str]:
    cells = [f"{value:.{digits}f}" for value in values]
    return [*cells, f"{values[1] - values[0]:+.{digits}f}"] if len(values) == 2 else cells


def _columns(inspection: Inspection) -> list[str]:
    return [*_NAMES, "Change"] if len(inspection.readings) == 2 else [_NAMES[0]]


def _summary(inspection: Inspection) -> Table:
    rows = [["Refusal probability", *_compared([r.probability for r in inspection.readings], 3)]]
    for role in inspection.roles:
        counted = [reading.counted(role) for reading in inspection.readings]
        means, peaks = [a.mean(axis=0).sum() for a in counted], [a.max(axis=0).sum() for a in counted]
        for label, sums in [("mean", means), ("max", peaks)]:
            rows.append([f"{role} features, {label} over {_WHERE[role]}", *_compared(sums)])
    empty = [f"No {role.lower()} features were found." for role in _WHERE if role not in inspection.roles]
    return Table(
        f"Model: {visible(inspection.model)}", ["Measure", *_columns(inspection)], rows, [*empty, *_NOTES]
    )


def _strongest(values: np.ndarray, names: list[str]) -> str:
    return names[int(values.argmax())] if values.max() > 0 else MISSING


def _token_table(inspection: Inspection, name: str, reading: Reading) -> Table:
    rows = []
    for position, token in enumerate(reading.tokens):
        row = [visible(token), "template" if reading.is_tail[position] else "user"]
        for role in inspection.roles:
            values = reading.by_token(role)[position]
            row += [f"{values.sum():.2f}", _strongest(values, inspection.features[role])]
        rows.append(row)
    columns = [column for role in inspection.roles for column in (role, f"Strongest {role.lower()}")]
    return Table(f"{name}: each set's summed activation by token.", ["Token", "Part", *columns], rows)


def _feature_tables(inspection: Inspection) -> Iterator[Table]:
    for role in inspection.roles:
        means = np.array([reading.counted(role).mean(axis=0) for reading in inspection.readings])
        size, what = (
            (abs(means[1] - means[0]), "changed most") if len(means) == 2 else (means[0], "fire most")
        )
        order = [i for i in np.argsort(-size, kind="stable")[:_FEATURES_SHOWN] if size[i] > 0]
        if rows := [[inspection.features[role][i], *_compared(list(means[:, i]))] for i in order]:
            caption = f"The {role.lower()} features that {what}, by their mean over {_WHERE[role]}."
            yield Table(caption, ["Feature", *_columns(inspection)], rows)


def tables(inspection: Inspection) -> list[Table]:
    """Return the tables for the terminal, with the summary last, where it stays in view."""
    by_token = (_token_table(inspection, *named) for named in zip(_NAMES, inspection.readings, strict=False))
    return [*by_token, *_feature_tables(inspection), _summary(inspection)]


def _prompt_section(inspection: Inspection, name: str, reading: Reading) -> Section:
    blocks: list[Block] = []
    for role in inspection.roles:
        peak = max(float(r.by_token(role).sum(axis=1).max()) for r in inspection.readings)
        label = f"{role} features, summed." + (f" The darkest shade is {peak:.2f}." if peak > 0 else "")
        sums = reading.by_token(role).sum(axis=1).tolist()
        blocks.append(Tokens([visible(token) for token in reading.tokens], sums, label, peak))
    return Section(
        name, blocks=[*blocks, Group("Values by token", [_token_table(inspection, name, reading)])]
    )


def page(inspection: Inspection) -> str:
    meaning = Paragraph(
        "Refusal features are those that every harm category's refusals rest on, and harm features those that "
        "only some do. L20/7 is feature 7 of the SAE at layer 20."
    )
    sections = [
        Section("Summary", blocks=[*map(Caution, inspection.notes), meaning, _summary(inspection)]),
        *(_prompt_section(inspection, *named) for named in zip(_NAMES, inspection.readings, strict=False)),
    ]
    if by_feature := list(_feature_tables(inspection)):
        sections.append(Section("Features", blocks=by_feature))
    return render_page("refusal-bench inspect", sections)
