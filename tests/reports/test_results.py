import pytest

from refusal_bench.reports.results import format_measurement, results_table, select
from refusal_bench.tracking.records import Measurement, Metric, Result


@pytest.mark.parametrize(
    ("figure", "text"),
    [
        (Measurement("m", 0.821, 0.749, 0.88, 140), "0.82 [0.75, 0.88], n=140"),
        (Measurement("m", None, None, None, 3, "too few"), "not estimable: too few (n=3)"),
        (Measurement("m", 0.0033, -0.0, 0.019, 300), "0.003 [0.000, 0.019], n=300"),
        (Measurement("m", -0.2, -0.3, -0.1, 9, p_value=0.049), "-0.20 [-0.30, -0.10], n=9, p=0.049"),
        (None, "–"),
    ],
)
def test_format_measurement(figure, text):
    assert format_measurement(figure) == text


def test_layers_sort_as_numbers(make_run):
    run = make_run([Result("sae", "sae", "heldout", f"layer_{n}", []) for n in (10, 9, 100)])
    assert [r.variant for r in select(run, "sae")] == ["layer_9", "layer_10", "layer_100"]


def test_a_table_leaves_out_absent_metrics_and_sweep_points():
    logged = [Measurement("a", 0.5, 0.4, 0.6, 9), Measurement("b", 0.5, 0.4, 0.6, 9, step=1)]
    metrics = [Metric("a", "A", "First."), Metric("b", "B", "Second.")]
    table = results_table("", [Result("e", "m", "d", "v", logged)], {"Method": lambda r: r.method}, metrics)
    assert (table.columns, table.rows) == (["Method", "A"], [["m", "0.50 [0.40, 0.60], n=9"]])
