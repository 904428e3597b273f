import json
from dataclasses import replace

import pandas as pd
import pytest

from refusal_bench.benchmark import stats
from refusal_bench.reports.comparison.runs import compare_runs, to_json
from refusal_bench.reports.comparison.text import to_text
from refusal_bench.reports.figures import measurements, share
from refusal_bench.tracking.records import Measurement, Result

DIGESTS = {"saes": "s", "data": "d", "judges": "j"}


def rate(outcomes, where=("baseline", "base", "harmful"), metric="refusal_rate", prompts=None, **params):
    column = "success" if metric == "steering_success" else "refusal"
    prompts = prompts or [f"prompt {i}" for i in range(len(outcomes))]
    rows = pd.DataFrame({"prompt": prompts, "request": prompts, column: pd.array(outcomes, "boolean")})
    rows["reply"] = [f"REPLY {outcome}" for outcome in outcomes]
    figures = measurements({metric: share(rows, column)})
    return Result(*where[:2], "set", where[2], figures, params, {"rows.parquet": rows})


def chosen(*indices):
    sets = [{"key": "global", "features": [{"layer": 3, "index": i} for i in indices]}]
    files = {"features.json": {"version": 1, "scope": "global", "sets": sets}}
    return Result("steering", "cossim_ap", "set", "selected", [], {}, files)


@pytest.fixture
def compare(make_run):
    def both(a, b, **changes):
        return compare_runs(make_run(a, digests=DIGESTS), make_run(b, **{"digests": DIGESTS} | changes))

    return both


def text(comparison, **options):
    blocks = to_text(comparison, **options)
    return "\n".join(b if isinstance(b, str) else f"{b.caption} {b.rows} {b.notes}" for b in blocks)


def test_minor_figures_do_not_drown_a_primary_one(compare):
    def results(lost):
        minor = [rate([True] * 30, ("circuit", "cossim_ap", f"arm {i}")) for i in range(12)]
        outcomes = [False] * lost + [True] * (30 - lost)
        return [*minor, rate(outcomes, ("steering", "ap", "selected")), rate(outcomes)]

    found = to_json(compare(results(0), results(7)))
    first, [minor] = found["figures"][0], [f for f in found["figures"] if f["method"] == "ap"]
    assert found["correction"]["family_sizes"] == {"primary": 1, "secondary": 13}
    assert (first["experiment"], first["verdict"], first["paired"]["p_holm"]) == (
        "baseline",
        "worse",
        2 / 2**7,
    )
    assert (minor["verdict"], minor["paired"]["p_holm"]) == ("not significant", 13 * 2 / 2**7)


@pytest.mark.parametrize(
    ("where", "verdict"),
    [
        (("baseline", "base", "harmful"), "worse"),
        (("baseline", "base", "harmless"), "better"),
        (("induction", "base", "strength_sweep"), "changed"),
    ],
)
def test_fewer_refusals_are_worse_only_on_harmful_prompts(compare, where, verdict):
    changes = compare([rate([True] * 12, where)], [rate([False] * 12, where)]).changes
    [change] = (change for change in changes if change.key.metric == "refusal_rate")
    assert change.verdict == verdict


def test_success_is_paired_where_both_bases_refused_with_draws_averaged(compare):
    where, prompts = ("steering", "random", "selected"), [f"p{i}" for i in range(8)] * 2
    a = rate([None, *[False] * 7] * 2, where, "steering_success", prompts, multiplier=0)
    draws = [*[True] * 7, None, True, *[False] * 6, None]
    b = rate(draws, where, "steering_success", prompts, multiplier=-3)
    comparison = compare([a], [b])
    [figure] = to_json(comparison)["figures"]
    assert (figure["paired"]["n"], figure["paired"]["difference"]) == (6, 0.5)
    assert figure["difference"] == pytest.approx(8 / 14)
    assert "×0 in A, ×-3 in B" in text(comparison)


def test_figures_without_a_test_say_why(compare):
    def halving(estimate):
        figures = measurements({"features_to_halve_refusal": estimate})
        return Result("steering", "cossim_ap", "set", "selected", figures)

    extra = Result("sae", "sae", "heldout", "layer_1", [Measurement("l0", 3, 2, 4, 9)])
    five, two = halving(stats.Estimate(5, 2, 10, 60)), halving(stats.Estimate(2, 1, 5, 60))
    comparison = compare([five, extra], [two])
    [figure] = to_json(comparison)["figures"]
    assert (figure["difference"], figure["paired"], figure["verdict"]) == (-3, None, "not tested")
    assert "cannot be paired" in text(comparison) and "only in A: 1 (sae on heldout)" in text(comparison)
    [figure] = to_json(compare([five], [halving(stats.not_estimable("none halves it"))]))["figures"]
    assert (figure["difference"], figure["why_not_tested"]) == (None, "not estimable in B: none halves it")


def test_flips_show_prompts_as_text_and_replies_only_when_asked(compare):
    prompts = ["better", "[red]\x1b[2J\nworse", *"abcd"]
    a, b = (
        rate([flag, not flag, None if flag else True, *[True] * 3], prompts=prompts) for flag in (False, True)
    )
    comparison = compare([a], [b])
    flips = [(f["prompt"], f["b"], f["is_worse"]) for f in to_json(comparison)["flips"]]
    assert flips == [(prompts[1], False, True), ("better", True, False)]
    assert "now not refused: [red]\\x1b[2J\\nworse" in text(comparison)
    assert "REPLY" not in text(comparison, everything=True) + json.dumps(to_json(comparison))
    assert "A: REPLY True\n      B: REPLY False" in text(comparison, replies=True)
    assert to_json(comparison, replies=True)["flips"][0]["reply_b"] == "REPLY False"


def test_features_are_compared_only_under_the_same_saes(compare):
    [change] = compare([chosen(1, 2, 3)], [chosen(3, 4)]).features
    assert (change.gained, change.lost, change.kept) == (["L3/4"], ["L3/1", "L3/2"], ["L3/3"])
    other = compare([chosen(1)], [chosen(2)], digests=DIGESTS | {"saes": "other"})
    assert other.features == [] and "different SAEs" in text(other)


def test_different_settings_and_ways_of_measuring_are_named(compare):
    assert compare([], []).cautions == []
    settings = {"steering": {"k": 5, "multipliers": [0, -1, -3]}, "seed": 1}
    found = compare([], [], protocol="paper", digests={"judges": "other"}, settings=settings, status="FAILED")
    assert found.settings == [("steering.k", 20, 5), ("seed", None, 1)]
    expected = ["B is FAILED", "did not record its data", "different judges", "different protocols"]
    assert all(words in caution for words, caution in zip(expected, found.cautions, strict=True))


def with_noise(result, changed, unsteady):
    figures = {"changed_reply_rate": stats.wilson(changed, 24), "unsteady_rate": stats.wilson(unsteady, 24)}
    return replace(result, measurements=[*result.measurements, *measurements(figures)])


@pytest.mark.parametrize(
    ("lost", "changed", "weights", "noise"),
    [
        (2, 7, "other", True),
        (2, 0, "other", False),
        (20, 7, "other", False),
        (2, 0, "w", True),
        (20, 0, "w", False),
    ],
)
def test_flips_that_rounding_can_explain_are_not_called_worse(make_run, lost, changed, weights, noise):
    a, b = (with_noise(rate([False] * k + [True] * (48 - k)), changed, 0) for k in (0, lost))
    comparison = compare_runs(
        make_run([a], digests=DIGESTS | {"model": "w"}, settings={"model": {"batch_size": 8}}),
        make_run([b], digests=DIGESTS | {"model": weights}, settings={"model": {"batch_size": 48}}),
    )
    assert [(f["is_noise"], f["is_worse"]) for f in to_json(comparison)["flips"]] == [
        (noise, not noise)
    ] * lost
    assert (f"{lost} worse, 0 better" in text(comparison)) != noise


def test_runs_that_measure_differently_are_set_apart(compare):
    comparison = compare([rate([True] * 8)], [rate([True] * 8)], settings={"test_new_tokens": 8})
    assert ["test_new_tokens" in caution for caution in comparison.cautions] == [True]
