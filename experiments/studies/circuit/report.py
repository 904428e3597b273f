"""The circuit study's own part of a report: the lists of R and H, and the effect matrix as a heat map."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from refusal_bench.benchmark.features import FeatureSets
from refusal_bench.reports.canvas import canvas, figure_of
from refusal_bench.reports.document import Block, Chart, Group, Table
from refusal_bench.reports.results import format_counts, format_measurement, select
from refusal_bench.tracking.records import Measurement, Metric, Result, Run

_EFFECT = Metric(
    "effect",
    "Fall of the target",
    "The relative fall of one feature (the target) when a feature of an earlier layer (the source) is "
    "removed. A refusal feature is read at the end of the prompt and a harm feature on the user's tokens. "
    "Below 0 is a rise.",
)
_Cells = dict[tuple[str, str], Measurement]


def blocks(run: Run) -> Iterator[Block]:
    for result in select(run, "circuit", variant="features"):
        sets = FeatureSets.from_json(result.artifacts["features.json"]).sets
        rows = [
            [key, ", ".join(map(str, sets[key])) or "none"] for key in sets if not key.startswith("whole: ")
        ]
        yield Group(
            f"The features of R and H for {result.dataset}", [Table("Best first.", ["Set", "Features"], rows)]
        )
        yield from _matrix_blocks(result)


def _matrix_blocks(result: Result) -> Iterator[Block]:
    names = {f["feature"]: f"{f['role'][0].upper()} {f['feature']}" for f in result.artifacts["matrix.json"]}
    table = result.artifacts["effects.parquet"]
    cells = {
        (names[row.pop("source")], names[row.pop("target")]): Measurement(_EFFECT.key, **row)
        for row in table.astype(object).where(table.notna(), None).to_dict("records")
    }
    if not cells:
        return
    yield _heat_map(result.dataset, list(names.values()), cells)
    rows = [[*pair, format_measurement(effect)] for pair, effect in cells.items()]
    caption = "The intervals are not corrected for the number of cells."
    listing = Table(caption, ["Source", "Target", _EFFECT.label], rows, metrics=[_EFFECT])
    yield Group(f"Every cell of the effect matrix on {result.dataset}", [listing])


def _mark(effect: Measurement) -> str:
    if effect.ci_low is None or effect.ci_high is None:
        return "×"
    return "•" if effect.ci_low > 0 or effect.ci_high < 0 else ""


def _heat_map(dataset: str, names: list[str], cells: _Cells) -> Chart:
    import seaborn as sns
    from matplotlib.patches import Rectangle

    sources, targets = ([name for name in names if any(pair[i] == name for pair in cells)] for i in (0, 1))
    grid = pd.DataFrame(np.nan, index=sources, columns=targets)
    known = {pair: effect.value for pair, effect in cells.items() if effect.value is not None}
    for pair, value in known.items():
        grid.loc[pair] = value
    limit = min(1.0, max([0.1, *map(abs, known.values())]))
    with canvas(max(2.8, 1.6 + 0.22 * len(sources))) as ax:
        colours = sns.diverging_palette(250, 15, sep=1, as_cmap=True)
        bar = {"label": _EFFECT.label}
        sns.heatmap(
            grid,
            vmin=-limit,
            vmax=limit,
            cmap=colours,
            xticklabels=False,
            yticklabels=False,
            cbar_kws=bar,
            ax=ax,
        )
        ax.set_xticks(np.arange(len(targets)) + 0.5, targets, rotation=90, fontsize=8)
        ax.set_yticks(np.arange(len(sources)) + 0.5, sources, fontsize=8)
        ax.set(xlabel="Target", ylabel="Source, removed")
        ax.grid(False)
        for (source, target), effect in cells.items():
            corner = (targets.index(target), sources.index(source))
            ax.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor="#bbbbbb", linewidth=0.5))
            ax.text(corner[0] + 0.5, corner[1] + 0.5, _mark(effect), ha="center", va="center")
    caption = (
        f"Effects between the best harm (H) and refusal (R) features on {dataset}. Only an earlier layer can "
        "act on a later one, so other cells are blank. • marks a 95% interval that excludes 0, and × a cell "
        f"that is not estimable; {format_counts(cells.values())}."
    )
    summary = "None is estimable."
    if known:
        source, target = max(known, key=lambda pair: abs(known[pair]))
        summary = f"The largest is of {source} on {target}: {format_measurement(cells[source, target])}."
    return Chart(figure_of(ax), caption, f"Heat map of effects between features. {summary}", [_EFFECT])
