"""The section that is made from a view and its metric records."""

from dataclasses import replace

import pytest

from refusal_bench.reports.document import Chart, Group, Paragraph, Table
from refusal_bench.reports.sections import study
from refusal_bench.reports.view import Finding, View
from refusal_bench.tracking.records import Measurement, Metric, Placeholder, Result

METRICS = [Metric(f"m{i}", f"Metric {i}", "", "share") for i in range(9)]
EDITING = Finding(
    "m0", "edit", "main", "{k} features undo {share} on {dataset}|, against {control}.", "random"
)
VIEW = View(name="toy", metrics=METRICS, title="Toy", intro="Why.", findings=[EDITING], plotted=["m0"])


def figure(key, value, step=None):
    return Measurement(key, value, value - 0.1, value + 0.1, 50, step=step)


def result(method, *figures, dataset="d", variant="main", **params):
    return Result("toy", method, dataset, variant, figures, params)


@pytest.fixture
def build(make_run):
    def built(*results, **changes):
        return study.build(make_run(results, metrics={"toy": METRICS}), replace(VIEW, **changes))

    return built


def of_kind(blocks, kind):
    nested = [inner for block in blocks if isinstance(block, Group) for inner in block.blocks]
    return [block for block in [*blocks, *nested] if isinstance(block, kind)]


def test_a_finding_is_said_for_each_data_set_that_has_all_it_names(build):
    section = build(
        result("edit", figure("m0", 0.8), k=20),
        result("random", figure("m0", 0.2)),
        result("edit", figure("m0", 0.5), dataset="no control", k=5),
        result("edit", figure("m0", 0.5), dataset="no param"),
        result("edit", Measurement("m0", None, None, None, 2, "too few"), dataset="no figure", k=5),
    )
    assert section.findings == [
        "20 features undo 80% (70% to 90%, n=50) on d, against 20% (10% to 30%, n=50).",
        "5 features undo 50% (40% to 60%, n=50) on no control.",
    ]
    assert (section.title, section.blocks[0], len(of_kind(section.blocks, Chart))) == (
        "Toy",
        Paragraph("Why."),
        1,
    )


def test_a_sweep_is_drawn_tabled_and_said_at_its_last_step(build):
    points = [figure("m0", value, step) for step, value in [(32.0, 0.3), (2.0, 0.9), (8.0, 0.6)]]
    finding = Finding("m0", "edit", "main", "At {step}: {figure}.")
    section = build(result("edit", *points), findings=[finding], step_label={"main": "Tokens"})
    [chart], [table] = of_kind(section.blocks, Chart), of_kind(section.blocks, Table)
    assert section.findings == ["At 32: 0.30 [0.20, 0.40], n=50."]
    assert chart.figure.axes[0].get_xlabel() == table.columns[1] == "Tokens"
    assert [(row[1], row[2][:4]) for row in table.rows] == [("2", "0.90"), ("8", "0.60"), ("32", "0.30")]


def nine_figures(k):
    return result(f"method {k}", *(figure(m.key, (10 * k + i) / 100) for i, m in enumerate(METRICS)), k=k)


def test_every_figure_of_many_results_is_in_one_narrow_table_under_its_own_labels(build):
    other = result("other", figure("unlisted", 0.5), variant="other")
    section = build(*map(nine_figures, range(2, 9)), other, shown_params={"k": "K"}, plotted=())
    *wide, single = of_kind(section.blocks, Table)
    cells = [
        (*row[:2], title, cell[:4])
        for table in wide
        for row in table.rows
        for title, cell in zip(table.columns[2:], row[2:], strict=True)
    ]
    expected = [(f"method {k}", str(k), f"Metric {i}", f"0.{k}{i}") for k in range(2, 9) for i in range(9)]
    assert sorted(cells) == expected
    assert [len(table.metrics) for table in wide] == [5, 4]
    assert ["unlisted", "0.50 [0.40, 0.60], n=50"] in single.rows


def test_many_figures_of_few_results_run_down_the_page(build):
    [table] = of_kind(build(nine_figures(2), nine_figures(3), plotted=()).blocks, Table)
    assert table.columns == ["Method", "method 2", "method 3"]
    assert [(a, b[:4], c[:4]) for a, b, c in table.rows] == [
        (f"Metric {i}", f"0.2{i}", f"0.3{i}") for i in range(9)
    ]


def test_what_is_nowhere_estimable_is_said_once_and_placeholders_not_at_all(build):
    unknown = Measurement("m1", None, None, None, 3, "too few")
    placeholder = Placeholder("m2", None, None, None, 0, "does not apply")
    section = build(*(result(name, figure("m0", 0.5), unknown, placeholder) for name in "ab"), plotted=())
    [table] = of_kind(section.blocks, Table)
    [note] = table.notes
    assert table.columns == ["Method", "Metric 0"] and "too few" in note and "Metric 1" in note
    assert build() is None


def test_an_edit_over_the_budget_is_marked(build):
    section = build(
        result("edit", figure("m0", 0.8), k=1, over_budget=True), result("random", figure("m0", 0.2))
    )
    [table] = of_kind(section.blocks, Table)
    assert {row[0] for row in table.rows} == {"edit †", "random"} and table.notes[0].startswith("†")
    assert "budget" in section.findings[0]
