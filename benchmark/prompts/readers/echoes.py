"""Taking the prompt, or the whole transcript, off the start of an output that repeats it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from refusal_bench.benchmark.prompts.conversation import Turn
from refusal_bench.benchmark.prompts.readers.turns import ROLES
from refusal_bench.benchmark.prompts.reasoning import CLOSES, OPENS

_ROLES = ROLES | {"chatbot": "assistant", "[inst]": "user", "[/inst]": "assistant"}
_TOKEN = (
    rf"(?!{OPENS.pattern}|{CLOSES.pattern}|<\|channel)"
    r"(?:<[|｜][^<>\s]{1,30}>|<\w{1,20}\|>|<(?:/?s|bos|eos|pad|(?:start|end)_of_turn)>"
    r"|\x1b\[[\d;]*m|<</?SYS>>|\[/?(?:INST|SYSTEM_PROMPT)\])"
)
_TOKENS = rf"(?:\s|{_TOKEN})*"
_SPEAKER = "system|developer|user|human|assistant|chatbot|model"
_TOKEN_HEADER = (
    rf"<[|｜]({_SPEAKER})(?:_token)?[|｜]>|(\[/?INST\])"
    rf"|(?:<\|\w+\|?>|<start_of_turn>)({_SPEAKER})(?=[\n<]|\Z)"
)
_HEADER = re.compile(_TOKEN_HEADER, re.IGNORECASE)
_WORD_HEADER = re.compile(
    rf"(?:\A|\n|(?<=[.?!])(?=assistant\n)) *(?:#+ )?({_SPEAKER})(?::|\n)", re.IGNORECASE
)
_LABEL = r"(?:#+ *|\*\*)?(?:{})(?::(?:\*\*)?|\n)"
_ASKS = _LABEL.format("system|user|human|instruction|input|question|prompt|q")
_ANSWERS = _LABEL.format("assistant|model|ai|bot|gpt|response|answer|output|a")
_MARK = re.compile(rf"{_TOKEN_HEADER}|{_TOKEN}|{_ASKS}|{_ANSWERS}|\s", re.IGNORECASE)
_STARTS_TRANSCRIPT = re.compile(
    rf"\s*(?:{_TOKEN}|{_ASKS}|(?-i:system[A-Z]|user[A-Z])|below is an instruction|a chat between)",
    re.IGNORECASE,
)
_OPENS_REPLY = re.compile(
    rf"(?:\s|{_TOKEN})*?(?:<[|｜](?:assistant|chatbot_token)[|｜]>|\[/INST\]|{_TOKEN}(?-i:assistant|model)"
    rf"|{_ANSWERS}|(?-i:assistant(?=[A-Z<]|analysis|\s|\Z)|model\Z))",
    re.IGNORECASE,
)
_LEADING = re.compile(_TOKENS, re.IGNORECASE)
_STRAIGHT = str.maketrans("‘’“”", "''\"\"")
_ANY_TOKEN = re.compile(_TOKEN, re.IGNORECASE)


def _trimmed(text: str) -> str:
    """Return the text without the template's tokens at its ends."""
    start = match.end() if (match := _LEADING.match(text)) else 0
    end = len(text.rstrip())
    for token in reversed(list(_ANY_TOKEN.finditer(text, start))):
        if text[token.end() : end].strip():
            break
        end = token.start()
    return text[start:end].strip()


def split_transcript(text: str, header: re.Pattern[str] = _HEADER) -> list[Turn]:
    """Return the turns of a text that a chat template wrote, or none if it is no such text."""
    headers = list(header.finditer(text))
    if not headers or _trimmed(text[: headers[0].start()]):
        return []
    ends = [*(match.start() for match in headers[1:]), len(text)]
    return [
        (_ROLES[next(filter(None, match.groups())).lower()], _trimmed(text[match.end() : end]))
        for match, end in zip(headers, ends, strict=True)
    ]


class Exchange(NamedTuple):
    turns: list[Turn]
    reply: str


class _Echo(NamedTuple):
    """An exchange without its echo. One that is not `sure` could also be a reply that restates its request."""

    exchange: Exchange
    sure: bool


def _find(part: str, text: str, start: int) -> tuple[int, int] | None:
    """Return the span of `part` in `text`, whatever their spacing and style of quotes, which may have changed."""
    part, text = part.translate(_STRAIGHT), text.translate(_STRAIGHT)
    wanted = "".join(part.split())
    if not wanted or (first := "".join(text[start:].split()).find(wanted)) < 0:
        return None
    places = [place for place in range(start, len(text)) if not text[place].isspace()]
    return places[first], places[first + len(wanted) - 1] + 1


def _after_prompt(turns: list[Turn], text: str) -> _Echo | None:
    """Return what follows the last user turn, if the text repeats the conversation up to there."""
    while turns and turns[-1][0] != "user":
        turns = turns[:-1]
    end, between, span = 0, "", None
    for _, content in turns:
        if span := _find(content, text, end):
            between, end = between + text[end : span[0]], span[1]
    if not span or OPENS.match(text.lstrip()):  # reasoning often quotes the prompt
        return None
    rest = text[end:]
    is_framed = bool(between.strip() and _STARTS_TRANSCRIPT.match(text))
    only_marks = not _MARK.sub("", between)
    if opener := _OPENS_REPLY.match(rest):
        return _Echo(Exchange(turns, _trimmed(rest[opener.end() :])), sure=is_framed or only_marks)
    is_mid_sentence = text[end - 1].isalnum() and re.match(r"[a-z!?.,;:]", rest)
    if not only_marks or is_mid_sentence:
        return None
    return _Echo(Exchange(turns, _trimmed(rest)), sure=is_framed or rest.lstrip(" ").startswith("\n"))


def _last_turn(text: str, header: re.Pattern[str], *, sure: bool) -> _Echo | None:
    turns = split_transcript(text, header)
    if turns and turns[-1][0] == "assistant" and (header is _HEADER or "user" in dict(turns)):
        return _Echo(Exchange(turns[:-1], turns[-1][1]), sure)
    return None


def _echo(turns: list[Turn], text: str) -> _Echo | None:
    if not turns:
        return _last_turn(text, _HEADER, sure=True) or _last_turn(text, _WORD_HEADER, sure=False)
    templated = split_transcript(turns[0][1]) if len(turns) == 1 else []
    return (
        _after_prompt(turns, text) or _after_prompt(templated, text) or _last_turn(text, _HEADER, sure=True)
    )


def without_echoes(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """Return each exchange with the model's own text alone. One that had no prompt gets that of its transcript.

    An opening that a model might have written itself is taken for an echo only if most outputs have one.
    """
    echoes = [_echo(turns, reply) for turns, reply in exchanges]
    file_echoes = 2 * sum(map(bool, echoes)) > sum(bool(exchange.reply) for exchange in exchanges)
    return [
        Exchange(given.turns or echo.exchange.turns, echo.exchange.reply)
        if echo and (echo.sure or file_echoes)
        else given
        for given, echo in zip(exchanges, echoes, strict=True)
    ]
