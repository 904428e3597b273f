"""The controls of an edit. Each has the edit's norm, and gives every request a random draw of its own.

Requests and draws are then sampled together, so one pass over the prompts gives an interval that covers both.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np
import pandas as pd

from refusal_bench.benchmark.engine.edits import (
    Ablate,
    AblationControl,
    Edit,
    FeatureEdit,
    NormMatchedControl,
)
from refusal_bench.benchmark.features import Feature, Features
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import request_of, texts
from refusal_bench.experiments.core.engine import Engine
from refusal_bench.reports.figures import measure
from refusal_bench.tracking.records import OWN, OWN_RANDOM, Measurement, Metric

NORM_PROMPTS = 12
NORMS = (
    Metric(
        "edit_norm",
        "Norm of the edit",
        "What the edit adds to a prompt's stream, over its tokens and the layers.",
        terms=("edit_norm",),
    ),
    Metric(
        "control_norm", "Norm of the control", "The same for the edit's control.", terms=("control_norm",)
    ),
)

Pick = Callable[[Features, int], Features]
"""Given a set and the number of a draw, the random features that match it."""


def draw_of(request: str) -> int:
    """Return the request's draw. It depends on the request alone, so other prompts do not change its control."""
    return int(request[:7], 16)


def draws_of(prompts: Sequence[Prompt]) -> list[int]:
    return [draw_of(request_of(prompt)) for prompt in prompts]


def with_draws(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a control's rows with each request's `draw`, so that their intervals are known to cover the draws."""
    return rows.assign(draw=rows.request.map(draw_of))


def _stand_ins(features: Features, drawn: Features) -> dict[Feature, Feature]:
    """Pair each edited feature with a drawn one of its layer. If the layer has too few, some are used twice."""
    pairs: dict[Feature, Feature] = {}
    for layer in {f.layer for f in drawn}:
        edited = [f for f in features if f.layer == layer]
        others = [f for f in drawn if f.layer == layer]
        pairs |= {f: others[i % len(others)] for i, f in enumerate(edited)}
    return pairs


def _sets_by_prompt(edit: FeatureEdit, prompts: int) -> Sequence[Features]:
    return edit.sets if len(edit.sets) > 1 else list(edit.sets) * prompts


def along_features(engine: Engine, edit: FeatureEdit, drawn: Sequence[Features]) -> list[NormMatchedControl]:
    """Return the control that has the norm of `edit`, but moves along each prompt's `drawn` features."""
    pairs = list(map(_stand_ins, _sets_by_prompt(edit, len(drawn)), drawn))
    lenders = sorted({f for pair in pairs for f in pair.values()})
    if not lenders:
        return []
    row_of = {f: row for row, f in enumerate(lenders)}
    stand_ins = [{f: row_of[other] for f, other in pair.items()} for pair in pairs]
    return [NormMatchedControl(edit, engine.model.decoders(tuple(lenders)), stand_ins)]


def random_features(engine: Engine, edit: FeatureEdit, draws: Sequence[int], pick: Pick) -> list[Edit]:
    """Return the control of `edit` along matched random features. Each prompt has one of `draws`."""
    drawn = list(map(cache(pick), _sets_by_prompt(edit, len(draws)), draws))
    return [*along_features(engine, edit, drawn)]


def random_direction(ablation: Ablate, draws: Sequence[int], seed: int) -> list[Edit]:
    width = len(ablation.vector)
    others = np.array([np.random.default_rng([seed, draw]).standard_normal(width) for draw in draws])
    return [AblationControl(ablation.vector, others, ablation.roles)]


def push(edit: FeatureEdit, vector: np.ndarray) -> list[Edit]:
    """Return the control that subtracts `vector`, at the norm of an `edit` that lowers its features."""
    return [NormMatchedControl(edit, vector[None], [{f: 0 for features in edit.sets for f in features}])]


def norms(
    engine: Engine, prompts: Sequence[Prompt], edit: Sequence[Edit], control: Sequence[Edit]
) -> pd.DataFrame:
    """Return rows with the `edit_norm` and the `control_norm` that the two arms really have on each prompt."""
    norm = partial(engine.model.edit_norms, texts(prompts))
    return engine.rows(prompts, harmful=True).assign(edit_norm=norm(edit), control_norm=norm(control))


def norms_beside(tables: Mapping[str, pd.DataFrame]) -> dict[str, list[Measurement]]:
    """Return the figures of a claim's table of `norms`."""
    return {"norms": measure(NORMS, tables["norms"])} if "norms" in tables else {}


def control_of(method: str) -> str:
    """Return the name of the method that is this one's random control."""
    return OWN_RANDOM if method == OWN else "random"
