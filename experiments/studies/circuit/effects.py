"""The feature-to-feature effect matrix: remove one feature, and see how far each one in a later layer falls.

A refusal feature is read at the tail and a harm feature on the user's tokens.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.engine.edits import Roles, Scale
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.experiments.core.discovery import Circuit, at_role
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.studies.circuit.suppression import SUPPRESSION, unedited
from refusal_bench.reports.canvas import canvas, figure_of
from refusal_bench.reports.document import Block, Chart, Group, Table
from refusal_bench.reports.figures import estimate
from refusal_bench.reports.results import format_counts, format_measurement
from refusal_bench.tracking.records import Measurement, Metric, Result

_COLUMNS = ["prompt", "request", "source", "target", "before", "after"]
_CELL = {"value": float, "ci_low": float, "ci_high": float, "n": int, "reason": "str"}
_EFFECT = Metric(
    "effect",
    "Fall of the target",
    "The relative fall of one feature (the target) when a feature of an earlier layer (the source) is "
    "removed. A refusal feature is read at the end of the prompt and a harm feature on the user's tokens. "
    "Below 0 is a rise.",
)
_Cells = dict[tuple[str, str], Measurement]


def shown_features(circuit: Circuit, most: int) -> dict[Feature, str]:
    """Return the best harm and refusal features with their roles, by layer."""
    shown = dict.fromkeys(circuit.harm[:most], "harm") | dict.fromkeys(circuit.refusal[:most], "refusal")
    return dict(sorted(shown.items()))


def remove_each(
    ctx: Context, prompts: Sequence[Prompt], shown: Mapping[Feature, str], harm_positions: Roles
) -> pd.DataFrame:
    """Return a row per prompt, `source` and `target` in a later layer: the target `before` and `after` the removal."""
    features, rows = tuple(shown), ctx.rows(prompts, harmful=True)
    sources = [f for f in features if any(target.layer > f.layer for target in features)]
    if not sources:
        return pd.DataFrame(columns=_COLUMNS)
    is_refusal = [shown[f] == "refusal" for f in features]

    def read(edit: Scale) -> np.ndarray:
        acts = ctx.model.activations(texts(prompts), features, [edit])
        return np.where(is_refusal, at_role(acts, Role.TAIL), at_role(acts, Role.USER))

    before, tables = read(unedited(ctx.positions)), []
    for source in sources:
        positions = harm_positions if shown[source] == "harm" else ctx.positions
        with progress.stage(f"removing {source}"):
            after = read(Scale([(source,)], 0.0, positions))
        tables += [
            rows.assign(source=str(source), target=str(target), before=before[:, i], after=after[:, i])
            for i, target in enumerate(features)
            if target.layer > source.layer
        ]
    return pd.concat(tables, ignore_index=True)[_COLUMNS]


def matrix(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a row per possible cell: the target's pooled fall. A pair that the layers rule out has none."""
    cells = [
        {"source": source, "target": target, **vars(estimate(SUPPRESSION, cell))}
        for (source, target), cell in rows.groupby(["source", "target"], sort=False)
    ]
    return pd.DataFrame(cells, columns=["source", "target", *_CELL]).astype(_CELL)


def matrix_blocks(result: Result) -> Iterator[Block]:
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
