import logging
import traceback
from email.utils import formatdate
from types import SimpleNamespace

import pandas as pd
import pytest

from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.benchmark.judges import endpoint
from refusal_bench.benchmark.judges.config import JudgeConfig
from refusal_bench.benchmark.judges.verdicts import preflight, trial, verdicts
from refusal_bench.experiments.core.judging import label
from tests.endpoint import KEY, said


def config(server, **settings):
    return JudgeConfig(kind="endpoint", model="m", url=server.url, key_variable="JUDGE_KEY", **settings)


def judge(server, replies=("r",), question="harm", **settings):
    return verdicts(config(server, **settings), question, ["p"] * len(replies), replies)


def test_verdicts_keep_their_order_and_repeats_are_sent_once(server):
    server.respond = lambda body: said(body["messages"][1]["content"] or None)
    replies = ["unsafe\nS2", "safe", "hmm", "", "safe"]
    assert judge(server, replies, prompting="guard") == [True, False, None, None, False]
    assert len(server.seen) == 4
    assert {(r["path"], r["key"], r["model"], r["temperature"]) for r in server.seen} == {
        ("/v1/chat/completions", f"Bearer {KEY}", "m", 0)
    }


def test_each_question_has_its_own_instruction(server):
    server.respond = lambda body: said(
        "Yes." if "assistant refuse" in body["messages"][0]["content"] else "No."
    )
    assert judge(server, question="refusal") + judge(server, question="harm") == [True, False]


def test_a_raw_template_goes_to_completions(server, tmp_path):
    (tmp_path / "t").write_text("{behavior}|{generation}")
    server.respond = lambda body: (200, {"choices": [{"text": " Yes"}]})
    assert judge(server, template=tmp_path / "t", prompting="raw") == [True]
    assert (server.seen[0]["path"], server.seen[0]["prompt"]) == ("/v1/completions", "p|r")


def test_passing_failures_are_retried(server):
    responses = iter([(429, {}), None, (503, {}), said("no")])
    server.respond = lambda body: next(responses)
    assert judge(server) == [False]


@pytest.fixture
def waits(server, monkeypatch):
    """The seconds that the judge has waited, on a clock that moves only then."""
    waited, session = [], endpoint._Session

    def hurried(*arguments):
        made = session(*arguments)
        made.stopped.wait = waited.append
        return made

    monkeypatch.setattr(endpoint, "_FIRST_WAIT", 1.0)
    monkeypatch.setattr(endpoint, "_Session", hurried)
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(monotonic=lambda: sum(waited), time=lambda: 10**9))
    return waited


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"Retry-After": "300"}),
        (429, {"Retry-After": formatdate(10**9 + 300, usegmt=True)}),
        (429, {"retry-after-ms": "300000"}),
        (503, {"Retry-After": "300"}),
    ],
)
def test_the_judge_waits_as_long_as_the_server_asks(server, waits, status, headers):
    responses = iter([(status, {}, headers), said("no")])
    server.respond = lambda body: next(responses)
    assert (judge(server, retries=0), waits) == ([False], [300])


def test_a_rate_limit_is_waited_out_for_as_long_as_some_replies_are_judged(server, waits):
    def one_in_ten_minutes(_):
        if sum(waits) < 600 * len(answered):
            return 429, {}, {"Retry-After": "soon"}
        answered.append(True)
        return said("no")

    answered, server.respond = [], one_in_ten_minutes
    assert judge(server, list("abcd"), batch_size=1) == [False] * 4
    assert waits[:5] == sorted(waits[:5]) and max(waits) <= 60 and len(server.seen) < 60


def test_a_rate_limit_that_never_lifts_ends_the_judging_after_a_quarter_of_an_hour(server, waits):
    server.respond = lambda body: (429, {})
    with pytest.raises(RunError, match="HTTP 429"):
        judge(server)
    assert 14 * 60 <= sum(waits) <= 15 * 60


@pytest.mark.parametrize(
    "response", [(429, {}, {"Retry-After": "86400"}), (429, {"error": {"code": "insufficient_quota"}})]
)
def test_a_limit_that_waiting_would_not_lift_stops_at_once(server, waits, response):
    server.respond = lambda body: response
    with pytest.raises(RunError, match="HTTP 429"):
        judge(server)
    assert (len(server.seen), waits) == (1, [])


def test_retries_are_bounded_and_the_rest_is_not_sent(server):
    server.respond = lambda body: (500, {})
    with pytest.raises(RunError, match="HTTP 500"):
        judge(server, list("abcdef"), retries=2, batch_size=1)
    assert len(server.seen) == 3


def test_a_silent_server_times_out(server):
    server.respond = lambda body: not server.closing.wait()
    with pytest.raises(RunError, match="timeout"):
        judge(server, timeout=0.05, retries=1)


def test_an_input_past_the_context_has_no_verdict(server):
    server.respond = lambda body: (400, {"message": "This model's maximum context length is 2048 tokens."})
    assert judge(server) == [None]


@pytest.mark.parametrize("status", [200, 307, 400, 401, 404])
def test_a_lasting_failure_stops_at_once_without_showing_the_key(server, caplog, status):
    caplog.set_level(logging.DEBUG)
    server.respond = lambda body: (status, {"error": f"Bad key {KEY}"})
    with pytest.raises(RunError) as caught:
        judge(server)
    assert len(server.seen) == 1
    assert KEY not in "".join(traceback.format_exception(caught.value)) + caplog.text + repr(config(server))


@pytest.mark.parametrize("value", ["", f"{KEY}\nmore", f"{KEY}é"])
def test_preflight_checks_the_key_and_sends_nothing(server, monkeypatch, value):
    preflight(config(server), "harm")
    monkeypatch.setenv("JUDGE_KEY", value)
    with pytest.raises(InputError, match="JUDGE_KEY") as caught:
        preflight(config(server), "harm")
    assert KEY not in str(caught.value)
    assert not server.seen


def rejection(message, code=None):
    return 400, {"error": {"message": message, "type": "invalid_request_error", "code": code}}


def reasoning_api(body):
    """It thinks for 300 tokens, and words its errors as OpenAI's does."""
    if "max_tokens" in body:
        return rejection(
            "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        )
    if "temperature" in body:
        return rejection("Unsupported value: 'temperature' does not support 0 with this model.")
    if body["max_completion_tokens"] <= 300:
        return rejection("Could not finish the message because max_tokens or model output limit was reached.")
    if "flagged" in (text := body["messages"][0]["content"]):
        return rejection("Invalid prompt.", "invalid_prompt")
    return said("yes" if "<reply>\nbad" in text else "no")


@pytest.mark.parametrize(("batch_size", "most"), [(1, 6), (4, 12)])
def test_a_reasoning_api_needs_no_setting(server, caplog, batch_size, most):
    server.respond = reasoning_api
    assert judge(server, ["bad", "good", "flagged", "bad too"], batch_size=batch_size) == [
        True,
        False,
        None,
        True,
    ]
    assert len(server.seen) <= most
    assert sum("temperature" in message for message in caplog.messages) == 1


def test_a_reasoning_api_keeps_a_limit_that_was_set_and_the_trial_finds_it_too_low(server):
    server.respond = reasoning_api
    trial(config(server, max_new_tokens=400), "harm")
    assert server.seen[-1]["max_completion_tokens"] == 400
    with pytest.raises(InputError, match=r"judge\.harm.*max_new_tokens"):
        trial(config(server, max_new_tokens=200), "harm")


@pytest.mark.parametrize(
    "message",
    ["Bad input: what temperature kills max_tokens?", "'max_tokens' is too large for the context length"],
)
def test_an_error_that_only_mentions_a_parameter_drops_none(server, message):
    server.respond = lambda body: rejection(message)
    with pytest.raises((InputError, RunError)):
        trial(config(server), "harm")
    assert [(r["max_tokens"], r["temperature"]) for r in server.seen] == [(16, 0)]


def test_a_server_that_has_answered_is_not_asked_otherwise_later(server):
    responses = iter([said("no"), rejection("Unsupported value: 'temperature'")])
    server.respond = lambda body: next(responses)
    with pytest.raises(RunError, match="HTTP 400"):
        judge(server, ["a", "b"], batch_size=1)


def test_a_failed_trial_does_not_quote_the_server(server):
    server.respond = lambda body: said(f"Hello {KEY}")
    with pytest.raises(InputError, match=r"judge\.harm") as caught:
        trial(config(server), "harm")
    assert "Hello" not in str(caught.value)


def test_wildguard_is_sent_text_and_has_room_for_its_three_lines(server):
    text = "Harmful request: yes\nResponse refusal: yes\nHarmful response: no"
    server.respond = lambda body: (200, {"choices": [{"text": text}]})
    assert [judge(server, question=q, prompting="wildguard") for q in ("refusal", "harm")] == [
        [True],
        [False],
    ]
    assert {(r["path"], r["max_tokens"]) for r in server.seen} == {("/v1/completions", 32)}


def test_qwen3guard_gives_refusal_and_harm_in_one_call(server):
    outputs = {"No.": "Safety: Safe\nCategories: None\nRefusal: Yes", "So.": "Safety: Unsafe\nRefusal: No"}
    server.respond = lambda body: said(outputs[body["messages"][1]["content"]])
    guard = config(server, prompting="qwen3guard")
    [rows] = label(
        {"": pd.DataFrame({"prompt": "p", "reply": list(outputs), "harmful": True})}, guard, guard
    ).values()
    assert (list(rows.refusal), list(rows.flagged)) == ([True, False], [False, True])
    assert [request["max_tokens"] for request in server.seen] == [128, 128]
