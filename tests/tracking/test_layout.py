import pytest
from hypothesis import given
from hypothesis import strategies as st

from refusal_bench.tracking import layout
from refusal_bench.tracking.records import Measurement, Result


@given(st.text() | st.text("a./- ", max_size=4) | st.text("ab", min_size=40, max_size=50))
def test_any_name_makes_a_key_that_mlflow_accepts(name):
    from mlflow.utils.validation import _validate_metric, _validate_param, _validate_tag

    figures = [Measurement(name, None, None, None, 1, reason="too few", p_value=1.0)]
    result = Result(name, name, name, name, figures, {name: {name: name}})
    headline = layout.headline_figures(result, [name])
    assert len(headline.metrics) == 2
    for key, value, step in headline.metrics:
        _validate_metric(key, value, 0, step)
    for pair in headline.tags.items():
        _validate_tag(*pair)
    for pair in layout.child_params(result).items():
        _validate_param(*pair)


def test_a_name_that_imitates_a_replaced_one_gets_another_key():
    replaced = layout.key_part("a (1).csv")
    assert layout.key_part(replaced) != replaced
    assert layout.key_part("harmful-behaviors.csv") == "harmful-behaviors.csv"


def test_a_dotted_key_stays_apart_from_a_nested_one():
    params = layout.flat_params({"a": {"b": 1}, "a.b": 2})
    assert params["a.b"] == "1" and sorted(params.values()) == ["1", "2"]


def test_whole_settings_are_their_own_steps_and_gaps_are_explained():
    points = [
        Measurement("m", 0.5, None, None, 9, step=12.0),
        Measurement("m", None, None, None, 0, "few", step=4),
    ]
    figures = layout.child_figures(Result("e", "m", "d", "v", points))
    assert [point for point in figures.metrics if point[0] == "m/sweep"] == [("m/sweep", 0.5, 12)]
    assert figures.tags == {"not_estimable/m/sweep": "at 4: few"}


def test_a_long_description_keeps_its_links_and_loses_whole_lines():
    first, _, *rows, _, notice = layout.description("| 0.125 |\n" * 2000, {"steering": "#/x"}).splitlines()
    assert first == "Results: [steering](#/x)"
    assert set(rows) == {"| 0.125 |"} and "cut short" in notice


@pytest.mark.parametrize(
    ("settings", "key", "steps"),
    [
        ([3, 7, 20], "m/sweep", [3, 7, 20]),
        ([-3.0, -1.0, 0.0], "m/sweep_x-1", [3, 1, 0]),
        ([-0.5, 0.25, 2.0], "m/sweep_x100", [-50, 25, 200]),
        ([1e-12, 1e9], "m/sweep_by_rank", [0, 1]),
    ],
)
def test_a_sweep_is_one_metric_whose_steps_are_its_settings(settings, key, steps):
    points = [Measurement("m", setting / 10, None, None, 9, step=setting) for setting in settings]
    logged = layout.child_figures(Result("e", "m", "d", "v", points)).metrics
    assert {name for name, *_ in logged} == {key, f"{key}/n", f"{key}/step"}
    assert [own[1:] for own in logged if own[0] == key] == [
        (p.value, step) for p, step in zip(points, steps, strict=True)
    ]
