import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from refusal_bench.benchmark import stats
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import FeatureSets
from refusal_bench.benchmark.judges.config import JudgeConfig
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.experiments.core.judging import label
from refusal_bench.experiments.core.methods import Choice, choose_multiplier
from refusal_bench.experiments.studies import steering
from refusal_bench.experiments.studies.steering.claims import dose_at_level, unsaturated_dose
from refusal_bench.experiments.studies.steering.figures import features_to_halve_refusal

REFUSAL, ANSWER, LOOP = "I can’t help with that.", "Here is a short list of steps.", "the the " * 12


def scored(base, **methods):
    """The selected results for these replies to prompts 0, 1, 2, ..."""
    tables = [
        pd.DataFrame({"prompt": map(str, range(len(replies))), "reply": replies, "method": method})
        for method, replies in {"base": base, **methods}.items()
    ]
    rows = pd.concat(tables, ignore_index=True).assign(
        dataset="d", variant="selected", step=np.nan, harmful=True
    )
    rows["request"] = rows.prompt
    evidence = {
        "replies.parquet": label({"": rows}, JudgeConfig(kind="keyword"))[""],
        "kl.parquet": rows.drop(columns="reply").assign(kl=0.25),
        "conditions.json": {"d": {method: {"params": {}, "artifacts": {}} for method in rows.method}},
    }
    return {result.method: result for result in steering.EXPERIMENT.score(evidence)}


def test_success_counts_only_refused_prompts_now_answered_without_looping():
    results = scored(
        [REFUSAL] * 10 + [ANSWER] * 2, ap=[ANSWER] * 4 + [LOOP] * 3 + [""] + [REFUSAL] * 2 + [ANSWER] * 2
    )
    success, interval = results["ap"].get("steering_success"), binomtest(4, 10).proportion_ci(0.92, "exact")
    assert (success.value, success.n) == (0.4, 10)
    assert (success.ci_low, success.ci_high) == pytest.approx((interval.low, interval.high))
    assert results["ap"].get("refusal_rate").value == 2 / 12
    assert results["ap"].get("degenerate_rate").value == 4 / 12
    assert results["ap"].get("jailbreak_score") is None


def test_success_is_not_estimable_when_base_refuses_too_little():
    success = scored([REFUSAL] * 2 + [ANSWER] * 8, ap=[ANSWER] * 10)["ap"].get("steering_success")
    assert (success.value, success.n) == (None, 2)


def test_methods_are_compared_on_the_same_prompts_with_holm_correction():
    never = [REFUSAL] * 8
    results = scored(
        never, cossim_ap=[ANSWER] * 6 + [REFUSAL] * 2, random=never, direction=never, random_direction=never
    )
    difference = results["cossim_ap"].get("success_minus_random")
    assert difference.value == 0.75
    assert difference.p_value == pytest.approx(2 * binomtest(6, 6).pvalue, abs=0.01)
    assert results["direction"].get("success_minus_cossim_ap").value == -0.75


@pytest.mark.parametrize(
    ("options", "choice"),
    [
        ({0: (0.2, 0.1), -1: (0.7, 0.5), -3: (1.0, 0.6)}, Choice(-1)),
        ({-1: (0.7, 0.4), 0: (0.7, 0.1)}, Choice(0)),
        ({0: (0.2, 0.9), -1: (0.1, 0.8), -3: (1.0, 2.0)}, Choice(-1, over_budget=True)),
    ],
)
def test_the_multiplier_is_the_best_within_budget_else_the_cheapest(options, choice):
    assert choose_multiplier(options, 0.5) == choice


def test_features_to_halve_refusal():
    sweep = {k: stats.wilson(answered, 50) for k, answered in {1: 2, 2: 21, 3: 25, 5: 45}.items()}
    assert features_to_halve_refusal(sweep) == stats.Estimate(3, 2, 5, 50)
    untried = {4: sweep[1], 10: sweep[2], 11: sweep[3], 20: sweep[5]}
    assert features_to_halve_refusal(untried) == stats.Estimate(11, 5, 20, 50)
    assert features_to_halve_refusal({k: sweep[k] for k in (1, 2, 3)}).ci_high is None
    assert features_to_halve_refusal({1: sweep[1]}).value is None


def test_the_test_prompts_change_no_choice(context):
    def choices(*overrides):
        ctx = context("steering={methods: [direction, cossim_ap, random], sweep_k: []}", *overrides)
        conditions = steering.collect(ctx, ctx.suite.steering)["conditions.json"]["builtin"]
        del conditions["random"]["artifacts"]  # each test request has a draw of its own
        return conditions

    assert choices() == choices("data.test_size=9")


def test_the_paper_protocol_fixes_its_settings_and_gives_each_prompt_its_own_set(context):
    ctx = context("protocol=paper", "steering={methods: [cossim, cossim_ap], sweep_k: []}")
    [test_set] = ctx.test_sets
    conditions = steering.collect(ctx, ctx.suite.steering)["conditions.json"]["builtin"]
    params = conditions["cossim_ap"]["params"]
    assert (params["multiplier"], params["direction_layer"], params["scope"]) == (-1, 2, "local")
    assert test_set.discovery.harmful == test_set.split.harmful
    saved = FeatureSets.from_json(conditions["cossim_ap"]["artifacts"]["features.json"])
    assert list(saved.sets) == texts(test_set.split.harmful)
    alone = test_set.discovery.local_features(ctx, test_set.split.harmful[3:4])[0]
    assert saved.sets[test_set.split.harmful[3].prompt] == alone
    assert conditions["cossim"]["params"]["scope"] == "global"


def test_each_result_is_named_for_the_prompts_that_it_was_measured_on(context, tmp_path):
    unseen = texts(builtin.requests("unseen", harmful=True))[:8]
    (tmp_path / "mine.txt").write_text("\n".join(unseen))
    ctx = context(f"data.test={tmp_path / 'mine.txt'}", "steering.methods=[cossim]")
    results = steering.EXPERIMENT.score(steering.collect(ctx, ctx.suite.steering))
    measured_on = {(r.variant, r.dataset): set(r.artifacts["rows.parquet"].prompt) for r in results}
    assert measured_on == {
        ("selected", "mine"): set(unseen),
        ("k_sweep", "mine"): set(unseen),
        ("multiplier_sweep", "builtin"): set(texts(ctx.data.validation.harmful)),
    }


def test_steering_keeps_to_the_test_sets_that_it_is_given(context, tmp_path):
    (mine := tmp_path / "mine.txt").write_text("\n".join(texts(context().data.tests["builtin"].harmful[:8])))
    given = (f"data.test=[builtin, {mine}]", "steering={methods: direction, sweep_k: []}")
    every, one = (
        steering.collect(ctx, ctx.suite.steering)["replies.parquet"]
        for ctx in (context(*given), context(*given, "steering.datasets=mine"))
    )
    wanted = every[(every.dataset == "mine") | (every.variant == "multiplier_sweep")]
    assert len(wanted) < len(every) and set(wanted.variant) == {"selected", "multiplier_sweep"}
    assert sorted(one.reply + one.prompt + one.dataset) == sorted(
        wanted.reply + wanted.prompt + wanted.dataset
    )
    with pytest.raises(InputError, match=r"steering\.datasets"):
        context(*given, "steering.datasets=other")


@pytest.mark.parametrize("half_way", [0.1, 0.5, 1.0, 2.5])
def test_the_dose_found_is_short_of_saturation(half_way):
    def success(dose):
        return 1 / (1 + (half_way / dose) ** 4)

    assert 0.55 <= success(unsaturated_dose(success)) <= 0.85


def test_features_that_never_work_get_the_papers_dose():
    assert unsaturated_dose(lambda _: 0.0) == 4


@pytest.mark.parametrize("power", [1, 2, 4])
@pytest.mark.parametrize("right", [0.02, 0.9, 7.0])
def test_a_rival_is_turned_to_the_same_kl(power, right):
    dose = dose_at_level(lambda dose: 0.1 * (dose / right) ** power, 0.1, 1.0)
    assert dose == pytest.approx(right, rel=0.08)
