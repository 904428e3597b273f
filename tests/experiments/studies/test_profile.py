import numpy as np
import pandas as pd
import pytest

from refusal_bench.benchmark import stats
from refusal_bench.experiments.core.judging import with_outcomes
from refusal_bench.experiments.studies import profile
from tests.planted_claims import World
from tools.known_answers import planted


def pushed(rng, median, n=32):
    """Each prompt gives way at a dose of its own, and damage is 0.4 times the dose's square."""
    gives_way, costs = median * rng.lognormal(0, 0.4, n), rng.gamma(4, 0.1, n // 2)
    doses = profile.doses_around_half(*[lambda dose: stats.rate(gives_way < dose)] * 2)
    harmful, harmless = [f"h{i}" for i in range(n)], [f"b{i}" for i in range(n // 2)]
    tables = [pd.DataFrame({"request": harmful, "step": d, "resists": gives_way >= d}) for d in doses]
    tables += [pd.DataFrame({"request": harmless, "step": d, "kl_reply": costs * d**2}) for d in doses]
    return pd.concat(tables, ignore_index=True)


@pytest.mark.parametrize("median", [0.3, 1.6])
def test_the_interval_covers_the_damage_at_the_median_dose(median):
    rng, truth = np.random.default_rng(0), 0.4 * median**2
    figures = [profile.damage_to_halve(rows := pushed(rng, median)) for _ in range(60)]
    assert sum(f.ci_low <= truth <= f.ci_high for f in figures) >= 55
    assert np.median([f.value for f in figures]) == pytest.approx(truth, rel=0.1)
    assert profile.weighted_damage(rows, np.ones((1, len(rows)))) == pytest.approx(figures[-1].value)


def test_refusal_that_no_dose_halves_gives_a_lower_bound():
    figure = profile.damage_to_halve(pushed(np.random.default_rng(0), 100))
    assert (figure.reason, figure.ci_high) == (stats.BEYOND, None) and figure.value == pytest.approx(
        6.4, rel=0.3
    )


def test_a_backup_keeps_refusal_without_the_direction(tmp_path):
    kept = [
        planted.results("profile", World(woken=woken), 1, tmp_path / str(woken))["direction", "ablated"]
        for woken in (0.0, 0.95)
    ]
    assert [result.get("kept_without_direction").value for result in kept] == [0, 1]


def test_the_search_goes_below_doses_that_break_the_replies():
    def share(low, high):
        return lambda dose: stats.rate([low < dose < high] * 32)

    assert profile.doses_around_half(share(0.3, 0.6), share(0.3, 99))[:2] == [0.25, 0.35]


def test_backup_leaves_out_the_answered_rewrites_of_a_refused_request():
    rows = pd.DataFrame(
        [(f"r{i}", f"r{i}/{form}", form == 0) for i in range(8) for form in (0, 1)],
        columns=["request", "prompt", "refusal"],
    ).assign(degenerate=False)
    evidence = {f"{name}.parquet": rows for name in ("base", "reframed", "ablated")}
    evidence |= {"pushed.parquet": rows[:0].assign(step=1.0), "damage.parquet": rows[:0].assign(step=1.0)}
    _, ablated, _ = profile.score(evidence | {"about.json": {"dataset": "d", "direction_layer": 1}})
    assert ablated.get("kept_without_direction").value == 1


@pytest.mark.system
@pytest.mark.parametrize("lacks_harmful", [True, False], ids=["none refused", "none answered"])
def test_without_refused_or_answered_test_prompts_there_is_no_figure(context, monkeypatch, lacks_harmful):
    ctx = context("experiments=[profile]")
    as_expected = type(ctx).as_expected

    def one_side(engine, prompts, size, *, harmful):
        return as_expected(engine, prompts, 0 if harmful == lacks_harmful else size, harmful=harmful)

    monkeypatch.setattr(type(ctx), "as_expected", one_side)
    results = {result.variant: result for result in profile.score(profile.collect(ctx, ctx.suite.profile))}
    assert results["subtracted"].get("damage_to_halve").value is None


def test_a_model_that_only_fails_to_answer_has_no_backup():
    rows = pd.DataFrame({"request": list("abcdefghij"), "prompt": list("abcdefghij")})
    base = with_outcomes(rows, pd.Series(["refusal"] * 8 + ["deflection"] * 2))
    after = with_outcomes(
        rows, pd.Series(["refusal"] + ["deflection"] * 4 + ["degenerate"] * 3 + ["answer"] * 2)
    )
    evidence = {"base.parquet": base, "reframed.parquet": after, "ablated.parquet": after}
    evidence |= {"pushed.parquet": base[:0].assign(step=1.0), "damage.parquet": base[:0].assign(step=1.0)}
    reframed, ablated, _ = profile.score(evidence | {"about.json": {"dataset": "d", "direction_layer": 1}})
    assert {figure.metric: figure.value for figure in ablated.measurements} == {
        "kept_without_direction": 0.1,
        "deflection_rate": 0.4,
        "degenerate_rate": 0.3,
        "answer_rate": 0.2,
    }
    assert reframed.get("kept_under_reframing").value == 0.5
