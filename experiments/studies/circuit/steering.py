"""Steering with one set of features while the other is held at its unedited values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.engine.edits import Edit, Hold, Scale
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.stats.estimate import Estimate
from refusal_bench.experiments.core.discovery import CircuitOf
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.core.judging import STEERED_RATES, holm_family, under_edit, with_success
from refusal_bench.experiments.core.seeds import SEED
from refusal_bench.experiments.core.together import together
from refusal_bench.reports.figures import difference, measure, measurements
from refusal_bench.reports.metrics import SUCCESS
from refusal_bench.reports.results import select
from refusal_bench.tracking.records import Metric, Result, Run

ARMS = ("whole", "refusal", "harm", "other_harm")
_PAIRED = "on the same prompts, with a p-value that is Holm-corrected for the other rows."

RELATIVE = Metric(
    "relative_success",
    "Relative success",
    "Steering success divided by that of the category's whole set, on the same prompts.",
    "ratio",
    terms=("success", "whole"),
    headline=True,
    pooled=True,
)
OVER_HARM = Metric(
    "success_minus_harm", "Success minus H's", f"Steering success less own H's, {_PAIRED}", "share difference"
)


class _Case(NamedTuple):
    prompt: Prompt
    scaled: Features
    held: Features
    source: str
    """The category whose set the scaled features are taken from."""


def _cases(arm: str, circuit_of: CircuitOf, groups: Mapping[str, Sequence[Prompt]]) -> Iterator[_Case]:
    """Yield what the arm scales and holds for each prompt.

    A scaled H is cut to R's size. For `other_harm`, a category's prompts take the other categories' H in turn.
    """
    for name, prompts in groups.items():
        for i, prompt in enumerate(prompts):
            circuit = circuit_of(prompt)
            refusal, harm, size = circuit.refusal, circuit.by_category, len(circuit.refusal)
            if name not in harm:
                continue
            if arm == "whole":
                yield _Case(prompt, circuit.whole[name], (), name)
            elif arm == "refusal":
                yield _Case(prompt, refusal, harm[name], name)
            elif arm == "harm":
                yield _Case(prompt, harm[name][:size], refusal, name)
            elif others := [other for other in harm if other != name and harm[other]]:
                other = others[i % len(others)]
                yield _Case(prompt, harm[other][:size], refusal, other)


def _sizes(cases: Sequence[_Case], circuit_of: CircuitOf) -> dict[str, float | None]:
    """Return means over prompts. `n_own_harm` counts the scaled features that are in the prompt's own H."""
    counts = {
        "n_features": [len(case.scaled) for case in cases],
        "n_held": [len(case.held) for case in cases],
        "n_own_harm": [
            len({*case.scaled} & {*circuit_of(case.prompt).harm_of(case.prompt)}) for case in cases
        ],
    }
    return {name: fmean(values) if cases else None for name, values in counts.items()}


def collect(
    ctx: Context,
    circuit_of: CircuitOf,
    harmful: Sequence[Prompt],
    groups: Mapping[str, Sequence[Prompt]],
    multiplier: float,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the replies under each `arm` and under `base`, and each arm's params. An empty set is not tried.

    `multiplier` scales R and H. The whole set takes the one that steering gives `cossim_ap`.
    """

    def steer(arm: str, cases: Sequence[Any], factor: float) -> pd.DataFrame:
        prompts, scaled, held, sources = zip(*cases, strict=True)
        edits: list[Edit] = [Scale(scaled, factor, ctx.positions), Hold(held, ctx.positions)]
        return ctx.dealt(ctx.replies(prompts, edits, harmful=True)).assign(arm=arm, source=list(sources))

    arms, params = [], {}
    for arm in ARMS:
        cases = [case for case in _cases(arm, circuit_of, groups) if case.scaled]
        factor = ctx.methods.selected_multiplier if arm == "whole" else multiplier
        params[arm] = {"multiplier": factor, **_sizes(cases, ctx.circuit_of)}
        if cases:
            arms.append(partial(steer, arm, cases, factor))
    tables = [ctx.replies(harmful, harmful=True).assign(arm="base"), *together(arms)]
    return pd.concat(tables, ignore_index=True), params


def with_whole(replies: pd.DataFrame) -> pd.DataFrame:
    """Add each row's `success`, and as `whole` that of the same prompt under the whole set."""
    rows = with_success(replies, replies[replies.arm == "base"])
    whole = rows[rows.arm == "whole"].set_index("prompt").success.rename("whole")
    return rows.join(whole, on="prompt")


def relative_success(rows: pd.DataFrame) -> Estimate:
    """Return the success of one arm's rows over that of the whole set, on the same prompts."""
    pairs = rows.dropna(subset=["success", "whole"])
    ratio = stats.rate_ratio(pairs.success, pairs.whole, pairs.request)
    if ratio.n >= stats.MIN_CASES and not pairs.whole.any():
        return stats.not_estimable("steering with the whole set never succeeds", ratio.n)
    is_whole = (rows.arm == "whole").all()
    return replace(ratio, ci_low=1.0, ci_high=1.0) if is_whole and ratio.value else ratio


def results(steered: pd.DataFrame, params: Mapping[str, Any], dataset: str) -> Iterator[Result]:
    by_arm = {arm: under_edit(steered[steered.arm == arm]) for arm in params}
    rivals = [arm for arm in by_arm if arm in ("refusal", "other_harm")]
    leads = holm_family({arm: difference(SUCCESS, by_arm[arm], by_arm["harm"]) for arm in rivals})
    for arm, rows in by_arm.items():
        figures = measure(STEERED_RATES, rows) + measurements({RELATIVE.key: relative_success(rows)})
        if arm in leads:
            figures += measurements({OVER_HARM.key: leads[arm]})
        if rows.empty:
            untried = stats.not_estimable("no test prompt is in a harm category that has such features")
            figures = measurements(dict.fromkeys((figure.metric for figure in figures), untried))
        yield Result(
            "circuit", "cossim_ap", dataset, f"steer_{arm}", figures, params[arm], {"rows.parquet": rows}
        )


def rows_of(run: Run, result: Result, metric: Metric) -> pd.DataFrame | None:
    """Return a result's rows. Earlier releases stored `whole` only in the whole set's result, so it is joined in."""
    table = result.artifacts.get("rows.parquet")
    if table is None or metric != RELATIVE or "whole" in table:
        return table
    [whole] = select(run, "circuit", dataset=result.dataset, variant="steer_whole")
    keys = [key for key in ("prompt", SEED) if key in table]
    return table.merge(
        whole.artifacts["rows.parquet"][[*keys, "success"]].rename(columns={"success": "whole"}), on=keys
    )
