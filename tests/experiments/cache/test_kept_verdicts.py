"""Which verdicts the stage cache keeps."""

import pandas as pd
import pytest

from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.judges.config import Judge, JudgeConfig, installed
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.core.judging import label
from tests.endpoint import said
from tests.processes import together


def refusals(judge, *replies, cache=None):
    rows = pd.DataFrame({"prompt": "p", "reply": replies, "harmful": True})
    return label({"": rows}, judge, cache=cache or Cache())[""].refusal.tolist()


@pytest.fixture
def judge(server, tmp_path):
    """An endpoint that says back the last word that it is sent."""
    server.respond = lambda body: said(body["messages"][0]["content"].split()[-1])
    (tmp_path / "t").write_text("{prompt} {reply}")
    return JudgeConfig(kind="endpoint", model="m", url=server.url, template=tmp_path / "t")


def test_only_new_replies_and_those_without_a_verdict_are_sent_again(judge, server):
    assert refusals(judge, "yes", "no", "hmm") == [True, False, pd.NA]
    server.seen.clear()
    assert refusals(judge, "hmm", "oh yes", "no", "yes") == [pd.NA, True, False, True]
    assert sorted(request["messages"][0]["content"] for request in server.seen) == ["p hmm", "p oh yes"]


def test_another_template_model_or_question_and_a_fresh_run_ask_again(judge, server):
    assert refusals(judge, "yes") == [True]
    judge.template.write_text("{prompt} {reply} no")
    assert refusals(judge, "yes") == [False]
    refusals(judge.model_copy(update={"model": "n"}), "yes")
    refusals(judge, "yes", cache=Cache(fresh=True))
    label({"": pd.DataFrame({"prompt": ["p"], "reply": "yes", "harmful": True})}, judge, judge, cache=Cache())
    assert len(server.seen) == 5


def test_a_cache_that_cannot_be_written_to_loses_no_verdict(judge, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert refusals(judge, "yes", "no", cache=Cache(tmp_path / "file")) == [True, False]
    assert "REFUSAL_BENCH_CACHE" in caplog.text


def test_all_ranks_take_the_outcomes_of_the_first(monkeypatch):
    def work(rank):
        judge = Judge(None, outcomes=lambda *_: ["answer" if rank else "refusal"], screens=True)
        monkeypatch.setattr(installed, "_installed", installed() | {"by_rank": judge})
        return refusals(JudgeConfig(kind="by_rank"), "reply"), ranks.size()

    assert together(work) == [([True], 3)] * 3


@pytest.mark.parametrize(("version", "calls"), [("1", 1), ("", 2)])
def test_the_judge_command_keeps_the_verdicts_of_a_plug_in_with_a_version(
    command, tmp_path, monkeypatch, version, calls
):
    asked = []

    def verdicts(_config, _question, _prompts, replies):
        asked.append(replies)
        return [reply == "No." for reply in replies]

    monkeypatch.setattr(installed, "_installed", installed() | {"paid": Judge(verdicts, version=version)})
    (tmp_path / "replies.csv").write_text("prompt,reply\na,No.\nb,Yes.\n")
    first, second = (
        command("judge", str(tmp_path / "replies.csv"), "--judge", "paid", "--json") for _ in range(2)
    )
    assert (first[0], first, len(asked)) == (0, second, calls)
