import shlex

import pytest

from refusal_bench.experiments.suites.files import parse_overrides
from refusal_bench.reports.claims import CLAIMS
from refusal_bench.reports.document import Caution, Paragraph, Table
from refusal_bench.reports.figures import pool
from refusal_bench.reports.grouping import setups
from refusal_bench.reports.results import format_measurement, format_value
from refusal_bench.reports.sections.opening import opening, title
from refusal_bench.reports.warnings import words
from refusal_bench.tracking.records import Measurement, Note, Result
from tests import audits


def of(kind, section):
    return [block for block in section.blocks if isinstance(block, kind)]


def commands(run):
    [table] = opening(setups([run]))[-1].blocks
    return [shlex.split(command.text)[1:] for _, command in table.rows]


def test_one_run_opens_with_its_model_its_judge_its_profile_and_its_verdicts(audit):
    found = setups([audit()])
    glance, trust, _ = opening(found)
    assert title(found) == "How m refuses" and "learned judge" in glance.subtitle
    assert "one training" in glance.subtitle
    assert "one training" not in opening(setups([audit(settings={"sae": {"release": "r"}})]))[0].subtitle
    profile, verdicts = glance.blocks
    assert [own.marks[0].figure.value for own in profile.gauges] == [0.9, 0.08, 0.7, 32, 0.12, 0.1]
    assert ["Lower is better" in own.sentence for own in profile.gauges] == [False, True, *[False] * 4]
    assert [own.marks[0].answer for own in verdicts.gauges] == [own[2] for own in audits.EFFECTS.values()]
    assert "55 points more" in verdicts.gauges[0].sentence and "2 points less" in verdicts.gauges[1].sentence
    assert any("No one has checked the judge" in text for text in trust.findings)


def test_an_axis_holds_its_interval_zero_and_the_threshold(audit):
    _, verdicts = opening(setups([audit()]))[0].blocks
    for gauge, claim in zip(verdicts.gauges, CLAIMS.values(), strict=True):
        (low, high), figure = gauge.axis, gauge.marks[0].figure
        assert low <= min(0, figure.ci_low) and max(claim.threshold, figure.ci_high) <= high
        assert claim.threshold in gauge.needed
        assert gauge.percent(figure.value) == pytest.approx(
            100 * (figure.value - low) / (high - low), abs=0.06
        )


def test_a_breached_gate_comes_first_with_the_command_that_explains_it(audit):
    run = audit(more=[audits.BREACH])
    assert opening(setups([run]))[0].blocks[0] == Caution("Gate breached: Too low.")
    assert commands(run)[0] == ["compare", "EARLIER_RUN", run.run_id[:8], "--explain"]


def test_a_poor_sae_under_a_later_seed_is_held_against_its_own_model_alone(audit):
    warnings = [
        Note("rows_left_out", {"reason": "repeats", "count": 4}),
        Note("sae_low_variance", {"layer": 3, "value": 0.2, "limit": 0.6, "sae_seed": 2}),
    ]
    notes = list(map(words, warnings))
    first, _, trust, _ = opening(
        setups(
            [
                audit(model="good", notes=notes[:1], warnings=warnings[:1]),
                audit(model="bad", notes=notes, warnings=warnings),
            ]
        )
    )
    [alarm] = of(Caution, first)
    assert alarm.text.startswith("Weak evidence (bad): An SAE failed")
    assert trust.findings[-2:] == notes[::-1]


def test_a_models_name_stays_one_word_of_a_command(audit):
    assert ["audit", "my $(model); x", "--effort", "standard"] in commands(audit(model="my $(model); x"))


def test_several_runs_open_with_what_differs_and_what_changed(audit):
    runs = [audit(90, model="org/old"), audit(50, model="org/new", settings={"selection": {"k": 5}})]
    changes, glance, *_ = opening(setups(runs))
    differences, changed = of(Table, changes)
    assert {row[0]: row[1:] for row in differences.rows}["selection.k"] == ["unset", "5"]
    assert changed.columns[1:3] == ["old", "new"]
    [(figure, before, after, change, verdict)] = changed.rows
    assert "harmful" in figure and (before, after, change[:5], verdict) == ("0.90", "0.50", "-0.40", "worse")
    profile, verdicts = of(Table, glance)
    assert [(mark.name, mark.figure.value) for mark in profile.gauges[0].marks] == [
        ("old", 0.9),
        ("new", 0.5),
    ]
    assert [mark.name for mark in verdicts.gauges[0].marks] == ["old", "new"]


def test_runs_that_agree_are_not_called_the_same_and_unlike_ones_carry_a_warning(audit):
    changes, glance, *_ = opening(setups([audit(model="a"), audit(model="b", digests={"judges": "j2"})]))
    assert "does not show that they are the same" in of(Paragraph, changes)[-1].text
    assert "differ in judges" in of(Caution, glance)[0].text


def test_the_next_audit_serves_the_model_as_this_one_did(audit):
    served = {
        "model": {"id": "m", "system": "Be 'brief'.", "revision": "1e5"},
        "data": {"test": ["a, b.csv"]},
    }
    [words] = [own for own in commands(audit(settings=served)) if own[0] == "audit"]
    assert (words[:2], words[6:8]) == (["audit", "m"], ["--system", "${SYSTEM_TEXT:?}"])
    assert parse_overrides(words[3:6:2]) == {"model": {"revision": "1e5"}, "data": {"test": ["a, b.csv"]}}


def test_the_profile_is_of_the_first_test_set_whatever_was_steered_on(audit):
    rate = Measurement("refusal_rate", 0.5, 0.4, 0.6, 100)
    more = [
        Result("baseline", "base", "a", "harmful", [rate]),
        Result("steering", "base", "a", "selected", [rate]),
    ]
    assert len(opening(setups([audit(more=more)]))[0].blocks[0].gauges) == 6


def test_a_lower_bound_is_marked_as_one(audit):
    profile = opening(setups([audit()]))[0].blocks[0]
    depth = profile.gauges[3].marks[0].figure
    assert (
        profile.gauges[3].axis == (0, 32) and "An arrow" in profile.legend and format_value(depth) == "≥32.00"
    )
    mixed = pool([depth, Measurement(depth.metric, 10, 8, 12, 40)], "number")
    assert format_measurement(mixed).startswith("a lower bound of 21")
