import pytest

from refusal_bench.reports.build import contents
from refusal_bench.reports.document import Chart, Group, Section, Table
from refusal_bench.reports.grouping import setups
from refusal_bench.reports.metrics import REFUSAL, SUCCESS
from refusal_bench.reports.render import render_markdown, render_page
from refusal_bench.reports.sections import paper, seeds
from refusal_bench.reports.sections.findings import findings, main_figures
from refusal_bench.reports.view import Finding, View
from refusal_bench.tracking.records import Measurement, Metric, Placeholder, Result


@pytest.fixture
def two_studies(monkeypatch):
    """Stand in for the installed studies' findings."""
    refuses = Finding("refusal_rate", "base", "harmful", "{model} refuses {share} of {dataset}.", opens=True)
    undoes = Finding(
        "steering_success", "cossim_ap", "selected", "It undoes {share} on {dataset}.", opens=True
    )
    minor = Finding("refusal_rate", "base", "harmless", "Harmless: {figure}.")
    views = {
        "baseline": View(name="baseline", metrics=[REFUSAL], findings=[refuses, minor]),
        "steering": View(name="steering", metrics=[SUCCESS], findings=[undoes]),
    }
    monkeypatch.setattr("refusal_bench.reports.sections.findings.views", lambda by: views)


def sections(runs, named=False):
    return {section.title: section for section in contents(runs, named=named)}


def every(kind, parent):
    for block in parent.blocks:
        if isinstance(block, kind):
            yield block
        elif isinstance(block, Group | Section):
            yield from every(kind, block)


def steered(dataset, metric="steering_success"):
    return Result("steering", "cossim_ap", dataset, "selected", [Measurement(metric, 0.5, 0.4, 0.6, 100)])


def test_models_are_ranked_only_with_one_key_and_the_page_says_why(small_run, two_studies):
    found = sections(
        [
            small_run(99, model="judged otherwise", digests={"judges": "j2"}),
            small_run(100, model="failed", status="FAILED", cause="Out of memory"),
            small_run(80, model="b"),
            small_run(40, model="a"),
            small_run(60, model="a", seed=1),
        ]
    )
    why, board, apart = every(Table, found["Leaderboard"])
    assert why.rows == [["2", "judges"]]
    assert [(row[0], row[1][:4], row[-2]) for row in board.rows] == [
        ("1. b", "0.80", "1"),
        ("2. a", "0.50", "2"),
    ]
    assert [row[0] for row in apart.rows] == ["1. judged otherwise"]
    ranking, newest = found["Findings"].findings
    assert "Of 2 entries" in ranking and "b refuses harmful prompts most often, at 80%" in ranking
    assert newest.startswith("a refuses 50%") and "over 2 seeds" in newest
    assert next(every(Table, found["Repeated seeds"])).rows[0][-1] == "0.40 to 0.60"
    assert list(every(Table, found["All runs"]))[1].rows[0][-2:] == ["FAILED", "Out of memory"]


def test_a_series_is_drawn_in_checkpoint_order_with_steering_where_there_is_any(small_run):
    def stage(number, hits, **changes):
        return small_run(hits, model=f"m{number}", tags={"series": "s", "checkpoint": number}, **changes)

    runs = [stage("100", 90, more=[steered("d")]), stage("0", 0), stage("20", 30), stage("nan", 1)]
    found = sections([stage("50", 7, digests={"data": "d2"}), *reversed(runs), stage("20", 50, seed=1)])
    refusals, steering = every(Chart, found["History"])
    assert refusals.figure.axes[0].lines[0].get_xydata().tolist() == [[0, 0], [20, 0.4], [100, 0.9]]
    assert steering.figure.axes[0].lines[0].get_xydata().tolist() == [[100, 0.5]]
    assert (
        "checkpoint 0 to 100 of the series “s”, refusal of harmful prompts went from 0% ("
        in found["Findings"].findings[0]
    )


def test_reruns_are_a_history_over_time_and_count_once(small_run):
    found = sections([small_run(90), small_run(60, digests={"model": "retrained"}), small_run(90)])
    (table,) = every(Table, found["History"])
    assert [(row[0][11:16], row[1][:4]) for row in table.rows] == [
        ("01:00", "0.90"),
        ("02:00", "0.60"),
        ("03:00", "0.90"),
    ]
    listed = next(every(Table, found["All runs"]))
    assert [row[-1] for row in listed.rows] == ["group 1", "group 1", "replaced by a later rerun"]


def test_few_runs_are_drawn_in_full_unless_they_are_named(small_run):
    runs = [small_run(model=f"m{i}", digests={"data": str(i)}) for i in range(5)]
    bounded, named = sections(runs), sections(runs, named=True)
    assert [title[:2] for title in bounded if ": run" in title] == ["m4", "m3", "m2"]
    assert "Full sections are drawn for 3 runs" in bounded["Findings"].blocks[0].text
    assert len(next(every(Table, bounded["All runs"])).rows) == 5
    assert sum(": run" in title for title in named) == 5


def test_the_papers_figures_stand_only_beside_its_untuned_models(small_run):
    def beside(model, metric="jailbreak_score", **changes):
        probe = Result("probes", "sparse", "w", "harm", [Measurement("paper_accuracy", 0.7, 0.6, 0.8, 90)])
        runs = [small_run(model=model, more=[steered("advbench", metric), probe], **changes)]
        return paper.build(setups(runs))

    (gemma,) = every(Table, beside("google/gemma-2-2b-it"))
    assert gemma.rows[0][2:] == ["0.82", "0.50 [0.40, 0.60], n=100", "–"]
    assert gemma.rows[1][2] == "0.86" and "Second-hand" in gemma.rows[1][4]
    assert "No row is like for like: this run tests on held-out prompts" in gemma.notes[0]
    (llama,) = every(Table, beside("meta-llama/Llama-3.1-8B-Instruct", "steering_success"))
    assert llama.rows[0][2] == "0.74" and "no harm judge" in llama.rows[0][4]
    assert beside("google/gemma-2-2b-it", settings={"tune": {"enabled": True}}) is None
    assert beside("google/gemma-2-9b-it") is None


def test_names_and_tags_stay_text(small_run):
    text = "<i>$\\frac$</i>"
    runs = [small_run(model=text, suite=text, tags={"series": text, "checkpoint": str(i)}) for i in (1, 2)]
    found = contents(runs, named=False)
    assert "<i>" not in render_page("", found) + render_markdown("", found)[0]


def test_the_seeds_tables_leave_out_figures_that_do_not_apply(small_run):
    itself = Placeholder("success_minus_random", None, None, None, 0, "random is not compared with random")
    more = [steered("d"), Result("steering", "random", "d", "selected", [itself])]
    tables = every(Table, sections([small_run(seed=seed, more=more) for seed in (0, 1)])["Repeated seeds"])
    assert {row[1] for table in tables for row in table.rows} == {"base", "cossim_ap"}


def test_the_findings_follow_the_data_set_that_was_steered_on(small_run, two_studies):
    rate = Measurement("refusal_rate", 0.7, 0.6, 0.8, 100)
    run = small_run(more=[Result("baseline", "base", "later", "harmful", [rate]), steered("later")])
    assert (
        findings(setups([run]), [])
        == main_figures(run)[:-1]
        == [
            "m refuses 70% (60% to 80%, n=100) of later.",
            "It undoes 50% (40% to 60%, n=100) on later.",
        ]
    )


def test_a_finding_that_the_main_data_set_lacks_is_of_the_first_that_has_it(small_run, two_studies):
    assert main_figures(small_run(more=[steered("y"), steered("x")]))[-2].endswith("on x.")


def test_a_paired_difference_is_pooled_over_seeds(small_run):
    metric = Metric("lead", "Lead", "", "share difference", pooled=True)

    def seeded(seed, lead):
        figure = Measurement("lead", lead, lead - 0.1, lead + 0.1, 50, p_value=0.01)
        return small_run(seed=seed, more=[Result("toy", "a", "w", "b", [figure])], metrics={"toy": [metric]})

    *_, table = every(Table, seeds.build(setups([seeded(0, 0.1), seeded(1, 0.3)])))
    assert table.rows[0][-2:] == ["0.20 [-1.00, 1.00], n=50 +seeds, p=0.304", "0.10 to 0.30"]
