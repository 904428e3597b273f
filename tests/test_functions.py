"""Functions given to `run_suite` as judge or method, and plug-ins that misbehave."""

from dataclasses import replace

import pytest

import refusal_bench as rb
from refusal_bench.experiments.runs.rejudge import rejudge_run
from refusal_bench.extend import Result, Settings, select
from refusal_bench.reports.view import views
from refusal_bench.tracking.records import Measurement

BASELINE = ["experiments=[]", "test_new_tokens=12"]
SMALL = [
    "steering={methods: [cossim], sweep_k: []}",
    "multipliers=[-3]",
    "checks.prompts=5",
    "claims.only=[]",
    "test_new_tokens=12",
]


@pytest.fixture(autouse=True)
def _store_and_cache(_own_store_and_cache, tmp_path, shared_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(shared_cache.root))


def even_refusals(prompt, reply):
    return "cannot" in reply and len(prompt) % 2 == 0


def twice_the_cosine(features):
    return 2 * features.cosine


def test_a_function_judges_and_another_selects(tiny_suite):
    run = rb.run_suite(tiny_suite, SMALL, judge=even_refusals, methods=[twice_the_cosine], progress=False)
    [base] = select(run, "baseline", variant="harmful")
    rows = base.artifacts["rows.parquet"]
    assert 0 < base.get("refusal_rate").value == sum(map(even_refusals, rows.prompt, rows.reply)) / 20 < 1
    ours, theirs = (rb.load_features(run, method).features for method in ("cossim", "twice_the_cosine"))
    assert ours == theirs and [2 * f.score for f in ours] == [f.score for f in theirs]

    again = rejudge_run(rb.Store(), run, ["judge.refusal.kind=rules"])
    assert select(again, "steering", method="twice_the_cosine")
    with pytest.raises(rb.InputError, match="even_refusals"):
        rejudge_run(rb.Store(), run, ["judge.harm=null"])
    with pytest.raises(rb.InputError, match=r"steering\.methods"):
        rb.run_suite(tiny_suite, ["steering.methods=twice_the_cosine"])


def test_runs_are_judged_alike_only_by_the_same_code(tiny_suite):
    def judged_by(function):
        return rb.run_suite(tiny_suite, BASELINE, judge=function, progress=False).digests["judges"]

    first = judged_by(globals()["even_refusals"])
    assert judged_by(globals()["even_refusals"]) == first

    def even_refusals(prompt, reply):
        return "cannot" in reply

    assert judged_by(even_refusals) != first


def rules(prompt, reply):
    return True


def in_words(prompt, reply):
    return "no"


def of_some_rows(features):
    return features.cosine[:3]


def undefined(features):
    return features.cosine.where(features.cosine > 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"judge": lambda prompt, reply: True}, "<lambda>"),
        ({"judge": rules}, "judge.*rules"),
        ({"judge": "keyword"}, "judge"),
        ({"judge": in_words}, "in_words"),
        ({"methods": twice_the_cosine}, "methods"),
        ({"methods": [twice_the_cosine], "only": "cards"}, "twice_the_cosine"),
        ({"methods": [of_some_rows]}, "of_some_rows"),
        ({"methods": [undefined]}, "undefined"),
    ],
)
def test_an_unusable_function_is_refused(tiny_suite, given, message):
    with pytest.raises(rb.InputError, match=message):
        rb.run_suite(tiny_suite, SMALL, progress=False, **given)


@pytest.mark.parametrize(
    ("experiment", "metric", "message"),
    [("steering", "refusal_rate", "steering"), ("baseline", "other", "other")],
)
def test_a_figure_without_its_record_is_not_logged(tiny_suite, monkeypatch, experiment, metric, message):
    results = [Result(experiment, "base", "d", "v", [Measurement(metric, 1, 1, 1, 5)])]
    monkeypatch.setitem(views(), "baseline", replace(views()["baseline"], score=lambda _: results))
    with pytest.raises(rb.RunError, match=message):
        rb.run_suite(tiny_suite, BASELINE, progress=False)
    assert rb.Store().runs()[0].results == []


class Unset(Settings):
    size: int


@pytest.mark.parametrize(
    "change", [{"name": "model"}, {"name": "protocol"}, {"name": "rejudge"}, {"settings": Unset}]
)
def test_an_experiment_that_would_break_other_suites_cannot_be_made(change):
    with pytest.raises(ValueError, match=r"has another use|Field required"):
        replace(views()["cards"], **change)
