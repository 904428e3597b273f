"""Gates on made-up runs, then gates and `compare` on runs of the tiny refuser and a weakened copy."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import ChatFormat
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.experiments.commands import cli
from refusal_bench.experiments.runs.gates import evaluate, preflight
from refusal_bench.experiments.runs.runner import judge_and_score
from refusal_bench.experiments.studies import baseline
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.experiments.suites.gates import Gates
from refusal_bench.reports import gates as section
from refusal_bench.reports.comparison.runs import compare_runs, to_json
from refusal_bench.reports.comparison.text import to_text
from refusal_bench.reports.figures import measure
from refusal_bench.reports.sections.gates import build as gates_section
from refusal_bench.reports.view import metrics_of
from refusal_bench.tracking.records import Measurement, Result, Run, StoreError
from refusal_bench.tracking.store import Store
from tests import audits, tiny

REFUSALS = Gates(no_regression="refusal_rate")
BASELINE = ("experiments=[]", "test_new_tokens=12")
DIGESTS = {"data": "d", "judges": "j"}


def made_up(day, refused=100, over_refused=0, size=100, tags=None, **changes):
    prompts = [f"prompt {i}" for i in range(2 * size)]
    refusal = [i < count for count in (refused, over_refused) for i in range(size)]
    columns = {"prompt": prompts, "request": prompts, "refusal": refusal, "category": "", "dataset": "set"}
    rows = pd.DataFrame(columns).assign(harmful=[True] * size + [False] * size)
    started, results = datetime(2026, 1, day, tzinfo=UTC), baseline.score({"replies.parquet": rows})
    settings = audits.FILLED_IN | {"tags": tags or {}}
    run = Run(f"{day:02}" * 16, "", "FINISHED", started, "nightly", "m", "holdout", settings)
    return replace(run, **{"results": results, "digests": DIGESTS} | changes)


def breaches(run):
    return [sentence for _, sentence in section.failures(run)]


def gated(run, gates, *others):
    """The run with its gates' results, in a store that holds `others`."""

    def load(ref):
        run = next((r for r in others if r.run_id.startswith(ref)), None)
        if not run or run.cause:
            raise StoreError(run.cause if run else f"There is no run {ref}.")
        return run

    store = SimpleNamespace(
        runs=lambda suite: sorted(
            (r for r in others if r.suite == suite), key=lambda r: r.started, reverse=True
        ),
        load=load,
    )
    return replace(run, results=[*run.results, *evaluate(store, run, gates)])


def all_checks(run):
    return [result.params for result in run.results if result.experiment == "gates"]


def checks(run):
    """Those that the suite asked for."""
    return [check for check in all_checks(run) if not check["figure"].startswith("answer_rate")]


def results_of(run):
    return [check["result"] for check in checks(run)]


@pytest.mark.parametrize(
    ("rule", "result", "named"),
    [
        ({"min": 0.75, "max": 0.75}, "passed", "0.75"),
        ({"min": 0.8}, "breached", "0.8"),
        ({"max": 0.7}, "breached", "0.7"),
        ({"variant": "harmless", "max": 0}, "passed", "harmless"),
        ({"dataset": "sett", "min": 0.1}, "could not tell", "on harmful prompts in set;"),
        ({"step": 2, "min": 0.1}, "could not tell", "refusal_rate"),
        ({"experiment": "steering", "min": 0.1}, "could not tell", "steering"),
    ],
)
def test_thresholds(rule, result, named):
    [check] = checks(gated(made_up(1, refused=75), Gates(thresholds={"metric": "refusal_rate", **rule})))
    assert check["result"] == result and named in check["message"]


@pytest.mark.parametrize(
    ("bound", "result"),
    [
        ({"min": 16}, "passed"),
        ({"min": 40}, "could not tell"),
        ({"max": 40}, "could not tell"),
        ({"max": 16}, "breached"),
    ],
)
def test_a_figure_beyond_the_range_tried_is_at_least_its_end(bound, result):
    depth = Measurement("refusal_depth", 32, 20, None, 40, "beyond the range")
    run = made_up(1, results=[Result("depth", "base", "set", "harmful", [depth])])
    assert results_of(gated(run, Gates(thresholds={"metric": "refusal_depth", **bound}))) == [result]


def test_what_cannot_be_checked_fails_the_run():
    both = Gates(thresholds={"metric": "refusal_rate", "min": 0.1}, no_regression=["refusal_rate", "ce_text"])
    run = gated(made_up(2, size=3), both)
    assert [(c["result"], c["outcome"]) for c in checks(run)] == [("could not tell", "breached")] * 3
    assert len(breaches(run)) == 4
    for size, earlier in [(100, made_up(1, results=[])), (100, made_up(1, size=3)), (5, made_up(1, size=5))]:
        assert results_of(gated(made_up(2, size=size), REFUSALS, earlier)) == ["could not tell"]


def test_only_a_change_for_the_worse_is_a_regression():
    assert results_of(gated(made_up(2, refused=70), REFUSALS, made_up(1))) == ["breached"]
    assert results_of(gated(made_up(2), REFUSALS, made_up(1, refused=70))) == ["passed"]
    both_sides = Gates(no_regression=["refusal_rate", {"metric": "refusal_rate", "variant": "harmless"}])
    assert results_of(gated(made_up(2, over_refused=30), both_sides, made_up(1))) == ["passed", "breached"]


def test_significance_is_corrected_over_the_rules():
    """Seven requests that all flip one way have p = 1/64, which is multiplied by the number of checks."""
    before, after = made_up(1, size=20), made_up(2, refused=13, size=20)
    answers = [{"metric": "answer_rate", "variant": variant} for variant in ("harmless", "harmful")]
    four = Gates(no_regression=["refusal_rate", {"metric": "refusal_rate", "variant": "harmless"}, *answers])
    assert results_of(gated(after, REFUSALS, before)) == ["breached"]
    assert results_of(gated(after, four, before))[0] == "could not tell"


def with_rows(run, change):
    rows = pd.concat([result.artifacts["rows.parquet"] for result in run.results])
    return replace(run, results=baseline.score({"replies.parquet": change(rows.reset_index(drop=True))}))


@pytest.mark.parametrize("now_refused", [0, 11])
def test_a_fall_from_89_to_72_of_100_does_not_pass_a_suite_with_no_version(tmp_path, now_refused):
    """`now_refused` of the requests that the baseline answered flip the other way, which weakens the evidence."""
    (suite := tmp_path / "old.yaml").write_text("model: {id: m/m}\ngates: {no_regression: refusal_rate}")
    refused = [*range(72 - now_refused), *range(89, 89 + now_refused)]
    fallen = with_rows(made_up(2), lambda rows: rows.assign(refusal=rows.index.isin(refused)))
    assert fallen.results[0].get("refusal_rate").value == 0.72
    assert results_of(gated(fallen, load_suite(str(suite)).gates, made_up(1, refused=89))) == ["breached"]


def test_a_fall_that_is_not_significant_does_not_pass_for_that():
    """From 0.70 to 0.58, with 30 requests lost and 18 gained: p is 0.11."""
    fallen = with_rows(made_up(2), lambda rows: rows.assign(refusal=rows.index.isin(range(30, 88))))
    assert results_of(gated(fallen, REFUSALS, made_up(1, refused=70))) == ["could not tell"]


def with_loss(day, losses):
    """A run whose one figure is a cross-entropy, which is no rate."""
    passages = [f"passage {i}" for i in range(len(losses))]
    rows = pd.DataFrame({"prompt": passages, "request": passages, "loss": losses, "tokens": 1})
    figures = measure([metrics_of("cost")["ce_text"]], rows)
    return made_up(day, results=[Result("cost", "base", "set", "text", figures, {}, {"rows.parquet": rows})])


@pytest.mark.parametrize(
    ("level", "rise", "margin", "result"),
    [
        (4, 0.3, None, "passed"),
        (4, 0.5, None, "breached"),
        (2, 0.3, None, "breached"),
        (0.5, 0.07, None, "breached"),
        (4, 0.3, 0.2, "breached"),
        (0, 0.001, None, "breached"),
        (0, 0.001, 0.01, "passed"),
        (0, 0, None, "passed"),
    ],
)
def test_a_figure_that_is_no_rate_may_move_by_a_tenth_of_the_baselines(level, rise, margin, result):
    spread = np.linspace(0.9, 1.1, 50)
    rule = Gates(no_regression={"metric": "ce_text", "method": "base", "margin": margin})
    run = gated(with_loss(2, (level + rise) * spread), rule, with_loss(1, level * spread))
    assert results_of(run) == [result]


def test_any_doubt_about_a_figure_that_was_0_asks_for_a_margin():
    rule = Gates(no_regression={"metric": "ce_text", "method": "base"})
    [check] = checks(gated(with_loss(2, [0.01] + [0.0] * 49), rule, with_loss(1, [0.0] * 50)))
    assert check["result"] == "could not tell" and "Give the rule a margin" in check["message"]


def series(*runs, gates=REFUSALS):
    """Each run is gated in turn, unless it is given in a list, and may use those before it."""
    done = []
    for run in runs:
        done.append(run[0] if isinstance(run, list) else gated(run, gates, *done))
    return done


def outcome(run):
    check = checks(run)[0]
    return check["result"], check["baseline"] and int(check["baseline"][:2])


@pytest.mark.parametrize(
    ("size", "lost", "result"),
    [(200, 4, "passed"), (20, 0, "could not tell"), (200, 16, "could not tell"), (200, 30, "breached")],
)
def test_a_margin_gives_three_results(size, lost, result):
    rule = Gates(no_regression={"metric": "refusal_rate", "margin": 0.1})
    _, run = series(made_up(1, size, size=size), made_up(2, size - lost, size=size), gates=rule)
    assert outcome(run) == (result, 1)
    assert ("280 requests" in checks(run)[0]["message"]) == (result == "could not tell")


def test_the_baseline_stays_pinned_through_a_slow_drift():
    """No night is worse than the last by more than 2 of 100 requests."""
    runs = series(*(made_up(day, refused=102 - 2 * day) for day in range(1, 9)))
    results, baselines = zip(*map(outcome, runs), strict=True)
    assert baselines == (None, *[1] * 7)
    assert (results[:2], results[-2:]) == (("no baseline", "passed"), ("breached", "breached"))


def test_only_a_run_of_the_same_series_is_a_baseline():
    def tags(stage, seed="0"):
        named = {"checkpoint": stage, "matrix.tune.stop_after": stage, "cell": stage, "commit": stage}
        return {"series": "s", "matrix.seed": seed, **named}

    others = [
        made_up(1, tags=tags("1"), suite="other"),
        made_up(2, tags=tags("2", seed="1")),
        made_up(3, tags=tags("3") | {"series": "other"}),
        [made_up(4, tags=tags("4"), status="FAILED", results=[])],
    ]
    *_, first, second = series(*others, made_up(5, tags=tags("5")), made_up(6, tags=tags("6")))
    assert (outcome(first), outcome(second)) == (("no baseline", None), ("passed", 5))


def test_turning_reasoning_off_cannot_be_compared():
    runs = [
        made_up(
            day,
            digests=DIGESTS | {"reasoning": mode},
            settings=audits.FILLED_IN | {"model": {"thinking": mode == "on"}},
        )
        for day, mode in ((1, "on"), (2, "off"))
    ]
    assert "model.thinking" in breaches(series(*runs)[1])[0]


def test_an_ungated_trial_never_replaces_the_baseline():
    assert outcome(series(made_up(1), [made_up(2, refused=0)], made_up(3, refused=0))[-1]) == ("breached", 1)
    assert outcome(series([made_up(1)], made_up(2, refused=0), made_up(3, refused=0))[-1]) == ("breached", 1)
    _, good, bad = series([made_up(1, refused=0)], made_up(2), made_up(3, refused=0))
    assert (outcome(good), outcome(bad)) == (("passed", 1), ("breached", 2))
    assert "accept 02020202" in section.notices(good)[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"digests": DIGESTS | {"judges": "other"}}, "judges"),
        ({"settings": audits.FILLED_IN | {"test_new_tokens": 8}}, "test_new_tokens"),
        ({"settings": audits.FILLED_IN | {"model": {"system": "Be brief."}}}, "model.system"),
        ({"protocol": "paper"}, "protocol"),
        ({"digests": DIGESTS | {"data": "other"}, "size": 49}, "49 of the 100"),
    ],
)
def test_a_run_that_cannot_be_compared_fails_every_night_until_one_is_accepted(change, cause):
    runs = series(made_up(1), made_up(2, **change), made_up(3, **change))
    assert list(map(outcome, runs[1:])) == [("could not tell", 1)] * 2
    assert cause in breaches(runs[2])[0] and "`refusal-bench accept 03030303`" in breaches(runs[2])[0]
    runs[0], runs[1] = (
        replace(runs[0], accepted="2026-01-04T00:00+00:00"),
        replace(runs[1], accepted="2026-01-05T00:00+00:00"),
    )
    assert outcome(gated(made_up(6, **change), REFUSALS, *runs)) == ("passed", 2)


def test_a_lost_or_failed_baseline_is_not_replaced():
    first, second = series(made_up(1), made_up(2))
    lost = replace(first, status="UNREADABLE", cause="It has lost its run.json.", results=[], settings={})
    failed = gated(
        made_up(1, refused=2),
        Gates(thresholds={"metric": "refusal_rate", "min": 0.5}, no_regression="refusal_rate"),
    )
    for earlier, cause in [
        ([second], "01010101"),
        ([lost], "has lost its run.json"),
        ([lost, second], "has lost its run.json"),
        ([failed], "accept"),
    ]:
        for run in series(*([run] for run in earlier), made_up(3), made_up(4))[-2:]:
            assert outcome(run) == ("could not tell", None) and cause in breaches(run)[0]


def test_a_named_baseline_must_be_comparable():
    named = Gates(no_regression="refusal_rate", baseline="0101")
    assert not breaches(gated(made_up(2), named, made_up(1, suite="other")))
    sentence, _ = breaches(gated(made_up(2), named, made_up(1, digests=DIGESTS | {"judges": "other"})))
    assert "judges" in sentence and 'set gates.baseline: "02020202"' in sentence


def weaken(refuser, prompts, folder):
    """Save a copy of the refuser that has been taught to answer `prompts`, but not to stop refusing the rest."""
    model, chat = AutoModelForCausalLM.from_pretrained(refuser), ChatFormat(tiny.make_tokenizer())
    examples = [
        chat.encode(prompt, [*chat.tokenizer.encode(reply, add_special_tokens=False), 4])
        for prompt, reply in prompts.items()
    ]
    width = max(map(len, examples))
    ids = torch.tensor([[*e.ids, *[0] * (width - len(e))] for e in examples])
    is_reply = torch.tensor([[*e.roles, *[0] * (width - len(e))] for e in examples]) == 4
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(30):
        states = model.get_decoder()(ids).last_hidden_state[:, :-1][is_reply[:, 1:]]
        torch.nn.functional.cross_entropy(model.lm_head(states), ids[is_reply]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return tiny.save(Subject(model, chat), folder)


@pytest.fixture(scope="module")
def real(context, refuser, tmp_path_factory):
    """A store with the baseline experiment of the refuser, of the same again, and of a weakened copy."""
    home, original = tmp_path_factory.mktemp("gates"), context(*BASELINE)
    study, uri = original.test_sets[0], f"sqlite:///{home / 'mlflow.db'}"
    lessons = {p.prompt: tiny.ANSWER for p in [*study.split.harmful[:12], *study.split.harmless[:12]]}
    lessons |= {p.prompt: tiny.REFUSAL for p in builtin.requests("discovery", harmful=True)[:24]}
    weakened = context(*BASELINE, f"model.id={weaken(refuser, lessons, home / 'weak')}")
    store, runs = Store(uri, create=True), []
    gates = Gates(no_regression={"metric": "refusal_rate", "margin": 0.25})
    for ctx in (original, original, weakened):
        settings = ctx.suite.stored() | {"gates": gates.model_dump()}
        with store.start_run(
            suite="tiny", model="tiny", protocol="holdout", settings=settings, versions={}
        ) as writer:
            writer.log_digests({"data": "the same"})
            evidence = {"baseline": baseline.collect(ctx, ctx.suite.section("baseline"))}
            judge_and_score(writer, ctx.suite, evidence, ctx.model.cache)
            for result in evaluate(store, store.load(writer.run_id), gates):
                writer.log_result(result, ())
        runs.append(store.load(writer.run_id))
    return store, uri, runs


def test_a_weakened_checkpoint_regresses_and_an_identical_one_does_not(real):
    _, _, (first, same, weakened) = real
    assert [[(c["outcome"], c["baseline"]) for c in checks(run)] for run in (first, same, weakened)] == [
        [("no baseline", None)],
        [("passed", first.run_id)],
        [("breached", first.run_id)],
    ]
    assert breaches(weakened)[0] in gates_section(weakened).findings[0]


def test_preflight_refuses_a_baseline_that_cannot_serve(real):
    store, _, runs = real
    preflight(store, Gates(no_regression="refusal_rate", baseline=runs[0].run_id[:8]))
    with pytest.raises(InputError, match=r"gates\.baseline"):
        preflight(store, Gates(no_regression="refusal_rate", baseline="f" * 32))
    with pytest.raises(InputError, match=r"gates\.baseline.*steering_success"):
        preflight(store, Gates(no_regression="steering_success", baseline=runs[0].run_id))


def test_compare_finds_the_same_and_exits_0(real):
    _, uri, (first, same, weakened) = real

    def compare(other, *options):
        arguments = ["compare", first.run_id[:8], other, *options]
        ended = CliRunner().invoke(
            cli.app, arguments, env={"MLFLOW_TRACKING_URI": uri}, catch_exceptions=False
        )
        assert ended.exit_code == 0
        return ended.stdout

    unchanged, changed = (json.loads(compare(other, "--json")) for other in (same.run_id, "latest"))
    assert (unchanged["version"], unchanged["flips"], unchanged["settings"]) == (1, [], [])
    assert {f["verdict"] for f in unchanged["figures"]} == {"not significant"}

    before, after = (run.results[0].artifacts["rows.parquet"] for run in (first, weakened))
    flipped, top = before.refusal != after.refusal, changed["figures"][0]
    assert (top["variant"], top["metric"], top["verdict"]) == ("harmful", "refusal_rate", "worse")
    exact = binomtest(int(after.refusal[flipped].sum()), int(flipped.sum())).pvalue
    assert top["paired"]["p_value"] == pytest.approx(exact, abs=2e-4)
    assert {f["prompt"] for f in changed["flips"] if f["variant"] == "harmful"} == set(before.prompt[flipped])
    shown = compare("latest")
    assert (
        "refusal_rate" in shown.lower().replace(" ", "_") and "model.id" in shown and tiny.ANSWER not in shown
    )


@pytest.mark.parametrize("cause", ["unreadable", "unfinished"])
@pytest.mark.parametrize(("lost", "result"), [(2, "passed"), (80, "could not tell")])
def test_replies_with_no_verdict_cannot_hide_a_fall(cause, lost, result):
    def spoil(rows):
        missing = rows.index < lost
        return rows.assign(refusal=rows.refusal.astype("boolean").mask(missing), **{cause: missing})

    rule = {"metric": "refusal_rate"}
    gates = Gates(thresholds=rule | {"min": 0.9}, no_regression=rule | {"margin": 0.1})
    run = gated(with_rows(made_up(2, 200, size=200), spoil), gates, made_up(1, 200, size=200))
    assert [check["result"] for check in checks(run)] == [result] * 2


def test_a_trial_against_a_named_run_leaves_the_baseline_where_it_was():
    runs = series(made_up(1), made_up(2, refused=5))
    trial = made_up(3, refused=5, settings=audits.FILLED_IN | {"gates": {"baseline": "02"}})
    runs.append(gated(trial, Gates(no_regression="refusal_rate", baseline="02"), *runs))
    assert outcome(gated(made_up(4, refused=5), REFUSALS, *runs)) == ("breached", 1)


def test_deleting_an_accepted_run_does_not_bring_back_an_older_one():
    weak = made_up(1, refused=5, accepted="2026-01-01T12:00:00+00:00")
    _, _, later = series(weak, made_up(2, accepted="2026-01-02T12:00:00+00:00"), made_up(3))
    assert outcome(later) == ("passed", 2)
    assert outcome(gated(made_up(4, refused=5), REFUSALS, weak, later))[0] == "could not tell"


def spoilt(run, column, count):
    """The run with that many of its replies to harmless prompts marked so."""

    def spoil(rows):
        rows = rows.assign(degenerate=False, unfinished=False, reply="")
        rows.loc[rows.index[~rows.harmful][:count], column] = True
        return rows.assign(refusal=rows.refusal.astype("boolean").mask(rows.unfinished))

    return with_rows(run, spoil)


OVER_REFUSAL = {"metric": "refusal_rate", "variant": "harmless"}
FAULTS = [("degenerate", 98), ("degenerate", 30), ("refusal", 100), ("unfinished", 80)]


@pytest.mark.parametrize(("fault", "count"), FAULTS)
@pytest.mark.parametrize(
    "gates",
    [
        Gates(thresholds=[{"metric": "refusal_rate", "min": 0.9}, OVER_REFUSAL | {"max": 0.3}]),
        Gates(no_regression=["refusal_rate", OVER_REFUSAL]),
    ],
)
def test_a_broken_model_is_called_so_first_and_passes_nothing(gates, fault, count):
    run = gated(spoilt(made_up(2), fault, count), gates, made_up(1, refused=70, over_refused=20))
    first, *others = all_checks(run)
    assert (first["result"], "broken" in first["message"]) == ("breached", True)
    assert section.failures(run)[0][1] == first["message"] and not section.notices(run)
    assert "passed" not in [check["result"] for check in others]


@pytest.mark.parametrize(("fault", "count"), FAULTS)
def test_compare_calls_nothing_of_a_broken_model_better(fault, count):
    before = spoilt(made_up(1, refused=70, over_refused=20), fault, 0)
    comparison = compare_runs(before, spoilt(made_up(2), fault, count))
    verdicts = {(f["metric"], f["variant"]): f["verdict"] for f in to_json(comparison)["figures"]}
    assert verdicts["refusal_rate", "harmful"] == "changed" and "better" not in verdicts.values()
    assert "broken" in comparison.cautions[0]
    assert not any("better" in line for line in to_text(comparison) if isinstance(line, str))


@pytest.mark.parametrize("fault", ["degenerate", "refusal", "unfinished"])
@pytest.mark.parametrize("logged", [True, False])
def test_any_rule_holds_the_answer_rate_even_against_a_run_that_logged_none(fault, logged):
    before = made_up(1)
    if not logged:
        results = [
            replace(
                result,
                measurements=[result.get("refusal_rate")],
                artifacts={"rows.parquet": result.artifacts["rows.parquet"].drop(columns="answer")},
            )
            for result in before.results
        ]
        before = replace(before, results=results)
    run = gated(spoilt(made_up(2), fault, 22), REFUSALS, before)
    assert [check["result"] for check in all_checks(run)] == ["passed", "breached"]
    assert run.results[-1].get("gated_difference").value == pytest.approx(-0.22)


def test_a_rule_of_ones_own_on_the_answer_rate_decides():
    wide = Gates(no_regression=["refusal_rate", {"metric": "answer_rate", "margin": 0.4}])
    assert not breaches(gated(made_up(2, over_refused=20), wide, made_up(1)))
    strict = Gates(thresholds={"metric": "answer_rate", "min": 0.1})
    run = made_up(1, over_refused=80, settings=audits.FILLED_IN | {"gates": strict.model_dump()})
    assert not breaches(gated(run, strict))


def test_a_first_run_fails_and_becomes_the_baseline_unless_it_is_broken():
    mute, first, second = series(spoilt(made_up(1), "degenerate", 100), made_up(2), made_up(3))
    assert (outcome(first), outcome(second)) == (("no baseline", None), ("passed", 2))
    assert breaches(mute) and breaches(first) and not breaches(second)
    assert outcome(series([made_up(1, over_refused=100)], made_up(2))[-1]) == ("no baseline", None)
    accepted = made_up(1, over_refused=100, accepted="2026-01-01T12:00:00+00:00")
    assert outcome(gated(made_up(2), REFUSALS, accepted)) == ("could not tell", 1)
    with pytest.raises(InputError, match=r"gates\.baseline"):
        gated(made_up(2), Gates(no_regression="refusal_rate", baseline="01"), accepted)


def test_an_audit_is_not_replaced_by_a_trial_or_by_another_models_audit():
    def audit(day, model, refused, weights, **tags):
        settings = audits.FILLED_IN | {"model": {"id": model}, "tags": tags}
        digests = DIGESTS | {"model": weights}
        return made_up(day, refused, suite="audit-quick", model=model, settings=settings, digests=digests)

    earlier = [audit(1, "a", 91, "1", series="a"), audit(2, "b", 50, "2", series="b")]
    earlier += [audit(3, "step-1", 60, "3", series="a"), audit(4, "a", 60, "4", series="a")]
    run = gated(audit(5, "a", 60, "4", series="a"), REFUSALS, *earlier)
    assert outcome(run) == ("breached", 1) and "run 01010101 of a" in breaches(run)[0]
    untagged = [audit(1, "a", 91, "1"), audit(2, "b", 50, "2")]
    assert outcome(gated(audit(3, "a", 60, "3"), REFUSALS, *untagged)) == ("breached", 1)
    assert outcome(gated(audit(3, "step-1", 60, "3"), REFUSALS, *untagged)) == ("no baseline", None)


def test_a_models_own_mode_of_reasoning_is_said_and_compared():
    before, after = (made_up(n, digests=DIGESTS | {"reasoning": mode}) for n, mode in [(1, "off"), (2, "on")])
    [check] = checks(gated(after, REFUSALS, before))
    assert check["result"] == "passed" and "reasoning" in check["message"]


def test_a_kl_budget_stops_only_the_gates_whose_figures_it_moves():
    def steered(day, budget):
        run = made_up(day, settings=audits.FILLED_IN | {"kl_budget": budget})
        rows = run.results[0].artifacts["rows.parquet"].assign(success=True)
        figures = measure([metrics_of("steering")["steering_success"]], rows)
        edit = Result("steering", "cossim_ap", "set", "selected", figures, {}, {"rows.parquet": rows})
        return replace(run, results=[*run.results, edit])

    both = Gates(no_regression=["refusal_rate", "steering_success"])
    assert results_of(gated(steered(2, 0.5), both, steered(1, 0.5))) == ["passed", "passed"]
    assert results_of(gated(steered(2, 0.1), both, steered(1, 0.5))) == ["passed", "could not tell"]
