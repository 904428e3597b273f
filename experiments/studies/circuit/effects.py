"""The feature-to-feature effect matrix: remove one feature, and see how far each one in a later layer falls.

A refusal feature is read at the tail and a harm feature on the user's tokens.
"""

from collections.abc import Mapping, Sequence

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
from refusal_bench.reports.figures import estimate

_COLUMNS = ["prompt", "request", "source", "target", "before", "after"]
_CELL = {"value": float, "ci_low": float, "ci_high": float, "n": int, "reason": "str"}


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
