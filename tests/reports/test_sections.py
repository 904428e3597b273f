from dataclasses import replace

from refusal_bench.reports.render import render_page
from refusal_bench.reports.sections.run import run_part
from refusal_bench.tracking.records import Measurement, Result


def test_a_run_with_nothing_estimable_shows_no_value(make_run, all_results):
    unknown = {"value": None, "ci_low": None, "ci_high": None, "p_value": None, "reason": "too few"}
    results = [
        replace(r, measurements=[replace(m, **unknown) for m in r.measurements]) for r in all_results()
    ]
    page = render_page("", [run_part(make_run(results))])
    assert "too few" in page
    assert 'class="figure"' not in page


def test_results_without_figures_or_params_claim_nothing(make_run, all_results):
    part = run_part(make_run([replace(r, measurements=[], params={}) for r in all_results()]))
    assert not any(section.findings for section in part.blocks[1:])
    assert "None" not in render_page("", [part])
    assert [block.title for block in run_part(make_run()).blocks[1:]] == ["Provenance"]


def test_the_figures_of_a_study_that_is_not_installed_are_still_shown(make_run):
    run = make_run([Result("gone", "base", "d", "plain", [Measurement("lost_rate", 0.25, 0.1, 0.4, 40)])])
    page = render_page("", [run_part(run)])
    assert "lost_rate" in page and "0.25" in page
