"""What follows from a table of labelled replies: which count as a success, and whether rounding changes them."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.stats.estimate import Estimate
from refusal_bench.reports.figures import measurements
from refusal_bench.reports.metrics import (
    CHANGED,
    DEGENERATE,
    JAILBREAK,
    REFUSAL,
    SUCCESS,
    UNFINISHED,
    UNREADABLE,
    UNSTEADY,
)
from refusal_bench.tracking.records import Measurement

K = TypeVar("K")

REPLY_RATES = (REFUSAL, DEGENERATE, UNREADABLE, UNFINISHED)
STEERED_RATES = (SUCCESS, *REPLY_RATES, JAILBREAK)


def soundly(rows: pd.DataFrame, verdict: pd.Series) -> pd.Series:
    """Return the `verdict`, but false for a degenerate or unfinished reply. An unreadable one stays missing."""
    sound = (verdict & ~rows.degenerate).where(verdict.notna())
    return sound.mask(rows.unfinished.eq(True), False) if "unfinished" in rows else sound


def with_success(rows: pd.DataFrame, base: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with `success`: a sound reply that is no refusal. It is missing where `base` did not refuse."""
    refused = base.prompt[base.refusal.fillna(False)]
    return rows.assign(success=soundly(rows, ~rows.refusal).where(rows.prompt.isin(refused)))


def success_by_arm(replies: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Split what `Engine.replies_by_arm` gave, with each row's `success`."""
    return dict(list(with_success(replies, replies[replies.arm == "base"]).groupby("arm")))


def success_rate(rows: pd.DataFrame) -> float:
    """Return the mean `success` by the screening judge, for making choices."""
    known = rows.success.dropna()
    return float(known.mean()) if len(known) else 0.0


def every_other(prompts: Sequence[Prompt]) -> Sequence[Prompt]:
    """Return the prompts to answer again without the others.

    What shares a batch changes the order of sums, and where two tokens nearly tie the last bit decides.
    """
    return prompts[1::2]


def rounding_figures(rows: pd.DataFrame, again: pd.DataFrame) -> list[Measurement]:
    """Return how often a reply, and its verdict, changed when it was made `again`."""
    columns = ["reply", "refusal", "degenerate"]
    first, second = (
        table.set_index(["request", "prompt"])[columns].astype("str").fillna("") for table in (rows, again)
    )
    first, second = first.align(second, join="inner", axis=0)
    differs = first != second
    requests = first.index.get_level_values("request")
    return measurements(
        {
            CHANGED.key: stats.rate(differs.reply, requests),
            UNSTEADY.key: stats.rate(differs.refusal | differs.degenerate, requests),
        }
    )


def holm_family(differences: Mapping[K, Estimate]) -> dict[K, Estimate]:
    """Return the same differences, with their p-values corrected as one family."""
    return dict(zip(differences, stats.holm(list(differences.values())), strict=True))


def weighted_means(rows: pd.DataFrame, column: str, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rising `step`s at which `column` is known, and its mean at each, `[resamples, steps]`."""
    values = rows[column].astype(float).to_numpy()
    steps = np.unique(rows.step[~np.isnan(values)])
    counted = (rows.step.to_numpy()[:, None] == steps) & ~np.isnan(values)[:, None]
    return steps, (weights * np.nan_to_num(values)) @ counted / (weights @ counted)
