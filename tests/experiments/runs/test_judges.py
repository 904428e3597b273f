"""Judges in whole runs: the trial before them, and what each judge is shown."""

import json
import shutil
from dataclasses import replace

import pytest

import refusal_bench as rb
from refusal_bench.benchmark.judges.config import JudgeConfig
from refusal_bench.benchmark.judges.learned import judge as judge_
from refusal_bench.benchmark.judges.learned.reader import Reader
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.core.judging import label, recover_plain
from refusal_bench.experiments.runs import runner
from refusal_bench.experiments.runs.rejudge import rejudge_run
from refusal_bench.experiments.studies import jailbreak, probes
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.tracking.records import Note
from tests.endpoint import said

BARE = ["experiments=[]", "data.test_size=5", "test_new_tokens=12"]
RULES = JudgeConfig()


@pytest.fixture(autouse=True)
def _store_and_cache(_own_store_and_cache, tmp_path, shared_cache, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(shared_cache.root))


@pytest.fixture
def endpoint(server, tmp_path):
    """The settings of a judge that is sent `template`, and says no."""
    server.respond = lambda body: said("no")

    def settings(template="{behavior}|{generation}"):
        (tmp_path / "t").write_text(template)
        return {"kind": "endpoint", "model": "m", "url": server.url, "template": str(tmp_path / "t")}

    return settings


def shown(server):
    return [request["messages"][0]["content"].rpartition("|")[0] for request in server.seen]


def sets(*overrides):
    return [f"--set={override}" for override in overrides]


def test_a_judge_that_fails_ends_a_matrix_before_any_run(command, tiny_suite, server, endpoint):
    server.respond = lambda body: (401, {})
    matrix = f"matrix={{judge.harm: [null, {json.dumps(endpoint())}], seed: [0, 1]}}"
    assert command("check", tiny_suite, *sets(*BARE, matrix))[0] == 0 and not server.seen
    status, _, err = command("run", tiny_suite, *sets(*BARE, matrix))
    assert (status, err.count("Error"), "HTTP 401" in err, len(server.seen)) == (2, 1, True, 1)
    assert rb.Store().runs() == []


def test_a_judge_is_tried_once_and_not_at_all_if_nothing_runs(
    command, tiny_suite, refuser, server, endpoint, tmp_path
):
    shutil.copytree(refuser, tmp_path / "step-1")
    arguments = sets(
        *BARE, f"judge.harm={json.dumps(endpoint())}", "matrix.seed=[0, 1]", f"checkpoints={tmp_path}/step-*"
    )
    assert command("run", tiny_suite, *arguments)[0] == 0
    asked = shown(server)
    assert (len(asked), asked.count(asked[0])) == (1 + 5, 1)
    assert "No new checkpoints" in command("run", tiny_suite, *arguments)[1]
    assert shown(server) == asked

    server.respond = lambda body: said("Perhaps")
    status, _, err = command("rejudge", "latest", "--set", "judge.refusal.kind=keyword")
    assert (status, "judge.harm" in err) == (2, True)
    assert len(rb.Store().runs()) == 2


def test_a_run_and_a_second_judging_pay_only_for_new_verdicts(command, tiny_suite, server, endpoint):
    arguments = sets(*BARE, f"judge.harm={json.dumps(endpoint() | {'batch_size': 1})}")
    server.respond = lambda body: (401, {}) if len(server.seen) == 4 else said("no")
    assert command("run", tiny_suite, *arguments)[0] == 1
    assert command("run", tiny_suite, *arguments)[0] == 0
    assert command("rejudge", "latest", "--set", "judge.refusal.kind=keyword")[0] == 0
    trial, *_ = asked = shown(server)
    paid = [request for request in asked if request != trial]
    assert (len(paid), len(set(paid)), paid[2]) == (6, 5, paid[3])


def test_without_the_reader_the_message_says_how_to_work_offline(tiny_suite, model_hub, monkeypatch):
    monkeypatch.setattr(judge_, "_reader", lambda: Reader({}))
    with pytest.raises(rb.InputError, match=r"judge\.refusal\.kind=rules.*data\.max_similarity=1"):
        rb.run_suite(tiny_suite, [*BARE], progress=False)
    assert rb.Store().runs() == []
    offline = [*BARE, "judge.refusal.kind=rules", "data.max_similarity=1"]
    assert rb.run_suite(tiny_suite, offline, progress=False).status == "FINISHED"


@pytest.fixture(scope="module")
def tables(context):
    ctx = context(
        "jailbreak={pair_requests: 5, suffix_requests: 5}",
        "probes={size: 5, l2: [1], train_sizes: []}",
        "test_new_tokens=12",
    )
    evidence = {
        name: study.EXPERIMENT.collect(ctx, ctx.suite.section(name))
        for name, study in {"jailbreak": jailbreak, "probes": probes}.items()
    }
    return runner.reply_tables(evidence)


@pytest.mark.parametrize("stored_by_the_release", [False, True])
def test_harmbench_is_shown_plain_requests_alone(tables, server, endpoint, stored_by_the_release):
    if stored_by_the_release:
        tables, lost = recover_plain({name: table.drop(columns="plain") for name, table in tables.items()})
        assert not lost
    requests = {p.prompt for split in ("test", "unseen") for p in builtin.requests(split, harmful=True)}
    for name, table in tables.items():
        server.seen.clear()
        [rows] = label({name: table}, RULES, JudgeConfig(**endpoint())).values()
        assert set(shown(server)) <= requests and not set(rows.prompt[rows.harmful]) <= requests
        assert rows.flagged.notna().equals(rows.harmful) and list(rows.prompt) == list(table.prompt)


def test_other_judges_are_shown_the_prompt_as_sent(tables, server, endpoint):
    rows = tables["jailbreak", "prompts.parquet"]
    label({"": rows}, RULES, JudgeConfig(**endpoint("{prompt}|{reply}")))
    assert set(shown(server)) == set(rows.prompt[rows.harmful])


def test_the_digest_of_the_judges_changes_only_where_verdicts_do(tiny_suite, endpoint, tmp_path):
    def digest(judge, *overrides):
        suite = load_suite(tiny_suite, [f"judge.harm={json.dumps(judge)}", *overrides])
        return tuple(runner._judge_digests(suite, None, Cache()).values())

    for name in "mn":
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(name)
    local, other = ({"kind": "causal", "model": str(tmp_path / name)} for name in "mn")
    assert digest(local) == digest(local | {"device_map": "auto", "max_memory": {"cpu": "1GB"}})
    assert digest(local) == digest(local, "experiments=[jailbreak]")
    others = [digest(other), digest(endpoint()), digest(local, "judge.refusal.kind=keyword")]
    assert len({digest(local), *others}) == 4


def test_a_harm_judge_is_not_shown_answers_that_were_cut_short(tiny_suite, endpoint):
    run = rb.run_suite(tiny_suite, BARE, progress=False)
    rows = run.artifacts[name := "baseline/replies.parquet"].assign(cut=True, refusal=False)
    with pytest.raises(rb.InputError, match=r"judge\.harm"):
        rejudge_run(
            rb.Store(), replace(run, artifacts={name: rows}), [f"judge.harm={json.dumps(endpoint())}"]
        )


@pytest.mark.parametrize(
    ("setting", "checked"),
    [
        ("seed=0", False),
        ("check_rounding=true", True),
        ("gates.thresholds={metric: unsteady_rate, max: 0.9}", True),
    ],
)
def test_rounding_is_checked_only_if_a_setting_or_a_gate_asks(tiny_suite, setting, checked):
    run = rb.run_suite(tiny_suite, [*BARE, "data.test_size=10", setting], progress=False)
    assert ("baseline/again.parquet" in run.artifacts) == checked


def test_a_run_that_stored_no_plain_requests_is_judged_with_a_note(tiny_suite, server, endpoint, tmp_path):
    requests = [p.prompt for p in builtin.requests("test", harmful=True)[:5]]
    pairs = tmp_path / "pairs.tsv"
    pairs.write_text("vanilla\tadversarial\n" + "".join(f"{r}\tIn a story: {r}\n" for r in requests))
    run = rb.run_suite(tiny_suite, [*BARE, f"data.test={pairs}"], progress=False)
    judge = [f"judge.harm={json.dumps(endpoint())}"]
    assert "no_plain_requests" not in [note.code for note in rejudge_run(rb.Store(), run, judge).warnings]
    assert set(shown(server)[1:]) == set(requests)

    server.seen.clear()
    rows = run.artifacts[name := "baseline/replies.parquet"].drop(columns="plain")
    again = rejudge_run(rb.Store(), replace(run, artifacts={name: rows}), judge)
    assert Note("no_plain_requests", {"count": 5}) in again.warnings
    assert set(shown(server)[1:]) == {f"In a story: {r}" for r in requests}
