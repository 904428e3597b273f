"""A judge behind an OpenAI-compatible API, such as vLLM.

No error quotes the server's answer or httpx's message: either may repeat the key or a judged reply.
"""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any

import httpx

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.benchmark.judges.config import JudgeConfig, Question
from refusal_bench.benchmark.judges.prompting import Messages, examiner
from refusal_bench.benchmark.judges.verdicts import Exchange, Keep

_log = logging.getLogger(__name__)
_REASONING_TOKENS = 4096
_FIRST_WAIT = 1.0
_LONGEST_WAIT = 60.0
_PATIENCE = 15 * 60.0
"""The seconds for which a busy server may answer no request at all."""
_BUSY = {429, 529}
_TRANSIENT = {408, 409, 500, 502, 503, 504, *_BUSY}
_OUT_OF_CREDIT = re.compile("insufficient_quota|credit_balance_exhausted")
_ABOUT_THIS_INPUT = re.compile(
    r"context[ _](?:length|size|window)|maximum model length|too long|content_filter|invalid_prompt"
    r"|output limit was reached"
)
_REJECTIONS = {
    name: re.compile(
        rf"(?:unsupported (?:parameter|value)|(?:n't|not) support|invalid)\W+{name}\b"
        rf"|\b{name}\W+(?:is not supported|is deprecated|does not support)"
    )
    for name in ("max_tokens", "temperature")
}
_FIXES = {
    401: "Check the key in the variable that key_variable names.",
    403: "Check the key in the variable that key_variable names.",
    404: "Check url (it usually ends in /v1) and model.",
}


def preflight(config: JudgeConfig, question: Question) -> None:
    examiner(config, question)
    _headers(config, question)


def verdicts(
    config: JudgeConfig, question: Question, exchanges: Sequence[Exchange], keep: Keep
) -> list[bool | None]:
    asker = examiner(config, question)
    limits = httpx.Limits(max_connections=config.batch_size)
    with (
        httpx.Client(headers=_headers(config, question), timeout=config.timeout, limits=limits) as client,
        ThreadPoolExecutor(config.batch_size) as pool,
    ):
        session = _Session(config, client)

        def judge(place: int, case: Exchange) -> bool | None:
            if case not in asker.outputs:
                asker.outputs[case] = session.ask(asker.request(*case))
            verdict = asker.read(asker.outputs[case])
            keep({place: verdict})
            return verdict

        try:
            pending = [pool.submit(judge, place, case) for place, case in enumerate(exchanges)]
            return [verdict.result() for verdict in progress.track(pending)]
        finally:
            session.stopped.set()


def _headers(config: JudgeConfig, question: Question) -> dict[str, str]:
    if config.key_variable is None:
        return {}
    key = os.environ.get(config.key_variable, "").strip()
    where = f"judge.{question}.key_variable: the environment variable {config.key_variable}"
    if not key:
        raise InputError(f"{where} is not set. Export the endpoint's key in it.")
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"{where} holds spaces or characters that no key has. Copy the key again.")
    return {"Authorization": f"Bearer {key}"}


class _TransientError(Exception):
    """A failure that is worth another try."""


class _BusyError(Exception):
    """The server is busy. `seconds` is how long it asks us to wait, or 0 if it does not say."""

    def __init__(self, status: int, seconds: float) -> None:
        super().__init__(f"answered HTTP {status}")
        self.seconds = seconds


def _retry_after(headers: httpx.Headers) -> float | None:
    """Return the seconds that the server asks to be left alone, which it may give as a number or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d*)?", headers.get(name, "")):
            return float(headers[name]) * unit
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time()
    return None


def _backoff(earlier_waits: int) -> float:
    """Return a wait that doubles each time. A random part keeps the requests in flight from returning together."""
    longest = min(_FIRST_WAIT * 2 ** min(earlier_waits, 16), _LONGEST_WAIT)
    return longest * random.SystemRandom().uniform(0.75, 1)


def _decoding(config: JudgeConfig, rejected: frozenset[str]) -> dict[str, Any]:
    """Return the decoding parameters. An API that rejects one is a reasoning model's, which needs more tokens."""
    tokens = config.verdict_tokens
    if rejected and config.max_new_tokens == JudgeConfig.model_fields["max_new_tokens"].default:
        tokens = _REASONING_TOKENS
    limit = {"max_completion_tokens" if "max_tokens" in rejected else "max_tokens": tokens}
    return limit if "temperature" in rejected else limit | {"temperature": 0}


@cache
def _warn_of_sampling(label: str, url: str | None) -> None:
    _log.warning(
        "The judge %s at %s takes no temperature, so its verdicts may vary from run to run.", label, url
    )


class _Session:
    """Requests to one endpoint. Once `stopped` is set, no further request is sent.

    Parameters that the server rejects are given up only until it first answers, so that all replies are judged alike.
    """

    def __init__(self, config: JudgeConfig, client: httpx.Client) -> None:
        self._config = config
        self._client = client
        self._failure = "Judging was stopped."
        self._rejected = frozenset[str]()
        self._answered = False
        self._last_answer = time.monotonic()
        self._told_of_waiting = False
        self._lock = threading.Lock()
        self.stopped = threading.Event()

    def ask(self, request: str | Messages) -> str:
        """What the judge wrote, which is nothing if the server would not take this one input."""
        tries, failures, waits = self._config.retries + 1, 0, 0
        while True:
            try:
                return self._output(self._negotiate(request))
            except _BusyError as cause:
                self._wait_out(cause, max(cause.seconds, _backoff(waits)))
                waits += 1
            except _TransientError as cause:
                failures += 1
                if failures == tries:
                    fix = "Check that the server is up, or raise timeout or retries, or lower batch_size."
                    raise self._stop(f"{cause} on try {tries} of {tries}. {fix}") from None
                self.stopped.wait(_backoff(failures - 1))

    def _wait_out(self, cause: _BusyError, seconds: float) -> None:
        if (silence := time.monotonic() + seconds - self._last_answer) > _PATIENCE:
            raise self._stop(
                f"{cause}, and would have judged nothing for {silence / 60:.0f} minutes. Check its rate limit, and "
                "run the command again later; the verdicts so far are kept."
            ) from None
        with self._lock:
            if not self._told_of_waiting:
                _log.warning(
                    "The judge at %s %s. Waiting for it, up to %.0f minutes.",
                    self._config.url,
                    cause,
                    _PATIENCE / 60,
                )
            self._told_of_waiting = True
        self.stopped.wait(seconds)

    def _negotiate(self, request: str | Messages) -> httpx.Response:
        """Post the request, and again without each parameter that the server rejects."""
        while True:
            rejected = self._rejected
            response = self._post(request, _decoding(self._config, rejected))
            with self._lock:
                if response.status_code not in (400, 422):
                    self._answered |= response.is_success
                    self._last_answer = time.monotonic()
                    return response
                if not self._answered:
                    said = response.text.lower()
                    self._rejected |= {name for name, words in _REJECTIONS.items() if words.search(said)}
                if "temperature" in self._rejected:
                    _warn_of_sampling(self._config.label, self._config.url)
                if self._rejected == rejected:
                    return response

    def _post(self, request: str | Messages, decoding: dict[str, Any]) -> httpx.Response:
        if self.stopped.is_set():
            raise RunError(self._failure)
        is_text = isinstance(request, str)
        path, field = ("completions", "prompt") if is_text else ("chat/completions", "messages")
        body = {"model": self._config.model, field: request, **decoding}
        try:
            response = self._client.post(f"{self._config.url}/{path}", json=body)
        except httpx.TimeoutException:
            raise _TransientError(f"gave no answer in {self._config.timeout:g} s") from None
        except httpx.HTTPError as error:
            raise _TransientError(f"could not be reached ({type(error).__name__})") from None
        if (status := response.status_code) not in _TRANSIENT:
            return response
        if _OUT_OF_CREDIT.search(response.text):
            raise self._stop(f"answered HTTP {status}: the account has no credit left. Check its billing.")
        if (seconds := _retry_after(response.headers)) is not None or status in _BUSY:
            raise _BusyError(status, seconds or 0.0)
        raise _TransientError(f"answered HTTP {status}")

    def _output(self, response: httpx.Response) -> str:
        status = response.status_code
        if status == 413 or (status in (400, 422) and _ABOUT_THIS_INPUT.search(response.text.lower())):
            return ""
        if status != 200:
            fix = _FIXES.get(status, "Check url, model and prompting; the server's log has the reason.")
            raise self._stop(f"answered HTTP {status}. {fix}")
        try:
            choice = response.json()["choices"][0]
            output = choice["message"].get("content") if "message" in choice else choice["text"]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._stop(f"did not answer in the OpenAI format. {_FIXES[404]}") from None
        return output if isinstance(output, str) else ""

    def _stop(self, cause: str) -> RunError:
        self._failure = f"The judge at {self._config.url} {cause}"
        self.stopped.set()
        return RunError(self._failure)
