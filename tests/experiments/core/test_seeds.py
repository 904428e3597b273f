import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from refusal_bench.experiments.core.seeds import pool_seeds, split_seeds
from refusal_bench.tracking.records import Measurement, Metric, Result

METRICS = [Metric("gain", "Gain", "")]


def result(*figures, method="edit", **fields):
    return Result("toy", method, "d", "main", figures, **fields)


def gain(value, step=None, margin=0.1):
    return Measurement("gain", value, value - margin, value + margin, 30, step=step)


def test_tables_with_the_seed_as_a_column_are_split():
    parts = split_seeds(
        {"rows.parquet": pd.DataFrame({"x": [1, 2, 3], "sae_seed": [0, 1, 0]}), "about.json": 7}
    )
    assert [part["rows.parquet"].to_dict("list") for part in parts] == [{"x": [1, 3]}, {"x": [2]}]


def test_evidence_stored_with_a_folder_for_each_later_seed_is_split_too():
    first, second = pd.DataFrame({"x": [1]}), pd.DataFrame({"x": [2]})
    parts = split_seeds({"rows.parquet": first, "sae_seed_1/rows.parquet": second})
    assert [part["rows.parquet"].x.item() for part in parts] == [1, 2]


@settings(deadline=None, max_examples=50)
@given(st.lists(st.integers(-50, 50), min_size=2, max_size=6), st.floats(0.01, 5))
def test_a_pooled_figure_is_the_mean_and_covers_both_the_prompts_and_the_seeds(values, margin):
    def pooled(values):
        [only] = pool_seeds([[result(gain(float(value), margin=margin))] for value in values], METRICS)
        return only.get("gain")

    figure, backwards = pooled(values), pooled(values[::-1])
    between = stats.t.ppf(0.975, len(values) - 1) * pd.Series(values).sem()
    assert (figure.value, figure.n) == (pytest.approx(sum(values) / len(values)), 30)
    assert figure.covers == ("prompts", "seeds")
    for side in (figure.ci_high - figure.value, figure.value - figure.ci_low):
        assert max(margin, between) - 1e-6 <= side <= margin + between + 1e-6
    assert (backwards.ci_low, backwards.ci_high) == pytest.approx((figure.ci_low, figure.ci_high))


def test_a_figure_or_a_result_that_one_seed_lacks_is_not_estimable():
    first = [result(), result(gain(1.0), method="first only")]
    pooled = pool_seeds([first, [result(gain(2.0))]], METRICS)
    assert {r.method: r.get("gain").value for r in pooled} == {"edit": None, "first only": None}


def test_a_sweep_keeps_the_points_that_every_seed_tried():
    by_seed = [[result(gain(1.0, step=1), gain(5.0, step=2))], [result(gain(3.0, step=1), gain(9.0, step=3))]]
    [pooled] = pool_seeds(by_seed, METRICS)
    assert [(m.step, m.value) for m in pooled.measurements] == [(1, 2.0)]


def test_rows_are_every_seeds_and_other_files_the_first_seeds():
    by_seed = [
        [result(params={"k": k}, artifacts={"rows.parquet": pd.DataFrame({"x": [k]}), "features.json": k})]
        for k in (7, 8)
    ]
    [pooled] = pool_seeds(by_seed, METRICS)
    assert pooled.artifacts["rows.parquet"].to_dict("list") == {"x": [7, 8], "sae_seed": [0, 1]}
    assert (pooled.artifacts["features.json"], pooled.params) == (7, {"k": 7, "sae_seeds": 2})
