from dataclasses import replace

import pytest

from refusal_bench.experiments.studies.layer_search import report as direction
from refusal_bench.experiments.studies.steering import report as steering
from refusal_bench.experiments.studies.steering import sweeps_report as sweeps
from refusal_bench.reports.build import run_part
from refusal_bench.reports.document import Caution, Chart, Table
from refusal_bench.reports.render import render_page
from refusal_bench.tracking.records import Measurement, Result


def first(section, kind):
    return next(block for block in section.blocks if isinstance(block, kind))


@pytest.mark.parametrize(
    ("difference", "claim"),
    [
        ((0.3, 0.1, 0.5, 50, None, 0.01), "steer better"),
        ((-0.3, -0.5, -0.1, 50, None, 0.01), "steer worse"),
        ((0.3, 0.1, 0.5, 50, None, 0.08), "cannot tell"),
        ((None, None, None, 2, "too few"), "cannot tell"),
    ],
)
def test_the_finding_against_random_follows_the_figure(make_run, difference, claim):
    figure = Measurement("success_minus_random", *difference)
    (finding,) = steering.build(
        make_run([Result("steering", "cossim_ap", "d", "selected", [figure])])
    ).findings
    assert claim in finding


def test_rivals_are_ranked_and_rows_over_budget_are_marked(make_run, all_results):
    section = steering.build(make_run(all_results()))
    marked = [row[0] for row in first(section, Table).rows if " " in row[0]]
    assert marked == ["cossim †‡", "actdiff ‡"]
    text = " ".join(section.findings)
    assert "higher than cossim_ap's for direction;" in text
    assert "lower than cossim_ap's for cossim (over the KL budget), actdiff (over the KL budget);" in text
    assert "cannot tell cossim_ap's success from that of ap." in text


def test_the_tradeoff_pairs_each_multiplier_and_marks_the_budget(make_run, all_results):
    run = make_run([result for result in all_results() if result.method == "ap"])
    ax = first(sweeps.build(run), Chart).figure.axes[0]
    drawn = sorted(tuple(dots.get_offsets()[0]) for dots in ax.collections)
    by_multiplier = [(0.3 * (1 - c) / 2, (90 + c) / 120) for c in (0, -1, -3)]
    assert drawn == sorted(by_multiplier)
    assert list(ax.lines[-1].get_xdata()) == [0.5, 0.5]


def test_a_layer_that_did_not_qualify_is_flagged(make_run):
    result = Result("direction", "direction", "d", "layer_search", [], {"layer": 3, "qualified": False})
    section = direction.build(make_run([result]))
    assert "no layer qualified" in section.findings[0]
    assert "No layer qualified" in first(section, Caution).text


def test_a_run_with_nothing_estimable_shows_no_value(make_run, all_results):
    unknown = {"value": None, "ci_low": None, "ci_high": None, "p_value": None, "reason": "too few"}
    results = [
        replace(r, measurements=[replace(m, **unknown) for m in r.measurements]) for r in all_results()
    ]
    page = render_page("", [run_part(make_run(results))])
    assert "not estimable: too few (n=120)" in page
    assert 'class="figure"' not in page
    assert "within the budget of" not in page


def test_results_without_figures_or_params_claim_nothing(make_run, all_results):
    part = run_part(make_run([replace(r, measurements=[], params={}) for r in all_results()]))
    assert not any(section.findings for section in part.blocks[1:])
    assert "None" not in render_page("", [part])
    assert [block.title for block in run_part(make_run()).blocks[1:]] == ["Provenance"]
