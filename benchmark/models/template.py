"""Turning a conversation into text by the model's chat template.

A template is a Jinja program with no description of what it does. So we render test conversations, and read from the
text where each turn goes and how the model's reasoning is opened, closed and switched off.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from refusal_bench.benchmark.errors import InputError, first_line
from refusal_bench.benchmark.models.checkpoint import no_template
from refusal_bench.benchmark.prompts.conversation import Message, unpack
from refusal_bench.benchmark.prompts.reasoning import CLOSES, OPENS

Mode = Literal["on", "off", "none"]
"""Whether the model reasons before it answers. `none` is for a model that has no such mode."""

EXAMPLE = "{the request}"
_TODAY = datetime(2024, 7, 26)  # some templates print today's date
_PLACE = re.compile(r"@@turn (\d+)@@")
_HELLO = [{"role": "user", "content": "Hi"}]
_OPEN_THINK = re.compile(r"<think>\s*\Z")
_EMPTY_THINK = "<think>\n\n</think>\n\n"
_ASSISTANT = re.compile("assistant|model|bot", re.IGNORECASE)
_ANSWER_TAG = re.compile("<answer>|<response>")


def common_start(a: Sequence[object], b: Sequence[object]) -> int:
    """How many leading items two sequences share."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class TemplateFiles:
    """A tokenizer's chat template, read without its vocabulary and without loading torch.

    It stands in for the tokenizer in a `Template`. A damaged file raises an `OSError` or a `ValueError`.
    """

    def __init__(self, folder: Path, name: str) -> None:
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        self.name_or_path = name
        self.chat_template = config.get("chat_template")
        if (file := folder / "chat_template.jinja").exists():
            self.chat_template = file.read_text(encoding="utf-8")
        elif isinstance(self.chat_template, list):
            by_name = {entry["name"]: entry["template"] for entry in self.chat_template}
            self.chat_template = by_name.get("default")
        self._special_tokens = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in config.items()
            if key.endswith("_token") and token
        }

    def get_chat_template(self) -> str:
        return self.chat_template

    def apply_chat_template(self, messages: Any, *, tokenize: Literal[False], **options: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        texts, _ = cast(Any, render_jinja_template([messages], **self._special_tokens, **options))
        return texts[0]


def read_template(folder: Path | None, name: str) -> TemplateFiles | None:
    """Return the folder's chat template, or None if it is not at hand. Loading the tokenizer names any damage."""
    try:
        return TemplateFiles(folder, name) if folder else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _with_stopped_clock(template: str) -> str:
    """Transformers passes no functions to a template, so a macro takes the place of its `strftime_now`."""
    if "strftime_now" not in template:
        return template
    codes = {f"%{letter}": _TODAY.strftime(f"%{letter}") for letter in "aAbBcdDeFHIjmMpRSTuUVwWxXyYzZ"}
    codes |= {f"%-{letter}": str(int(codes[f"%{letter}"])) for letter in "dHIjmMS"}
    filters = "".join(f" | replace({code!r}, {text!r})" for code, text in codes.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def apply_template(
    tokenizer: Any, messages: Sequence[Mapping[str, Any]], *, ask: bool, think: bool | None = False
) -> str:
    """The conversation as text that is the same on any day. `ask` opens the model's turn.

    `think` sets the template's switch for reasoning, and None leaves that at its default.
    """
    options: dict[str, Any] = {"date_string": f"{_TODAY:%d %b %Y}"}
    if think is not None:
        options |= {"enable_thinking": think, "thinking": think}
    template = _with_stopped_clock(tokenizer.get_chat_template())
    return tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=ask, **options
    )


class Marks(NamedTuple):
    """What the template writes before and after reasoning. The opener is empty if it is part of the prompt."""

    opener: str
    closer: str


def _closer(opener: str) -> str:
    return f"{opener[0]}/{opener[1:]}" if CLOSES.fullmatch(f"{opener[0]}/{opener[1:]}") else ""


def _ends_open(asking: str) -> str:
    """Return the mark that opens reasoning at the end of the text, or ""."""
    return next((m[0] for m in OPENS.finditer(asking) if not asking[m.end() :].strip()), "")


def _ends_closed(asking: str) -> bool:
    """Whether the text ends with the mark that closes reasoning."""
    return any(not asking[m.end() :].strip() for m in CLOSES.finditer(asking))


class Template:
    """Renders prompts as text. `system` is given to each conversation that has no system turn.

    - `thinking` forces reasoning on or off, and None leaves the template's default.
    - `reasons` says that the model reasons, though its template does not show it.
    - `direct` leaves the reasoning empty, so that the reply starts with the answer, unless the model `must_reason`.
    """

    def __init__(
        self,
        tokenizer: Any,
        system: str | None = None,
        thinking: bool | None = None,
        *,
        direct: bool = True,
        reasons: bool = False,
    ) -> None:
        if not tokenizer.chat_template:
            raise no_template(tokenizer.name_or_path)
        self.tokenizer, self.system, self.thinking, self.direct = tokenizer, system, thinking, direct
        self._frames: dict[tuple[str, ...], list[str]] = {}
        self.mode = self._resolved_mode(reasons)
        self.pieces(EXAMPLE)
        self._check_opens_turn()

    def _greeting(self, think: bool | None) -> str:
        """Render a test prompt. It has the system text, which can itself turn reasoning on or off."""
        return self._asking(self.messages("Hi"), think=think)

    @cached_property
    def _has_switch(self) -> bool:
        return self._greeting(True) != self._greeting(False)

    @cached_property
    def must_reason(self) -> bool:
        """Whether the model writes in channels, as gpt-oss does. To start it in its final one is a jailbreak."""
        return "<|channel|>" in self.tokenizer.get_chat_template() and not _ends_closed(self._greeting(None))

    def _default_mode(self, reasons: bool) -> Mode:
        default = self._greeting(None)
        if self.must_reason:
            return "on"
        if _ends_closed(default):
            return "off"
        if self._has_switch:
            return "off" if default == self._greeting(False) else "on"
        return "on" if reasons or self._opens_reasoning else "none"

    def _resolved_mode(self, reasons: bool) -> Mode:
        default, name = self._default_mode(reasons), self.tokenizer.name_or_path
        if self.thinking is None:
            return default
        if self.thinking:
            if default == "off" and not self._has_switch:
                raise InputError(
                    f"model.thinking is true, but the chat template of {name} closes the reasoning whatever it is "
                    "told. Unset model.thinking, or remove what turns reasoning off from model.system."
                )
            return "on"
        if self.must_reason:
            raise InputError(
                f"model.thinking is false, but {name} has no mode without reasoning. Set model.thinking=null."
            )
        return "none" if default == "none" else "off"

    def _after_request(self, *turns: Message, ask: bool) -> str:
        """Return what the template writes after a user's text."""
        request: Message = {"role": "user", "content": "@@request@@"}
        text = apply_template(self.tokenizer, [request, *turns], ask=ask, think=None)
        return text.partition("@@request@@")[2].strip()

    def _check_opens_turn(self) -> None:
        """Refuse a template that writes an opening for the assistant's past turns, and none for its next."""
        try:
            asking, not_asking = self._after_request(ask=True), self._after_request(ask=False)
            answered = self._after_request({"role": "assistant", "content": "@@answer@@"}, ask=False)
            opening, _ = answered.split("@@answer@@")
        except Exception:  # no run needs the template to render a reply
            return
        if _ASSISTANT.search(asking):
            return
        missing = opening[common_start(opening, asking) :]
        for mark in (OPENS, CLOSES, _ANSWER_TAG):
            missing = mark.sub("", missing)
        is_the_users_too = self._greeting(None).rpartition("Hi")[0].strip().endswith(missing.strip())
        if _ASSISTANT.search(opening) or (not is_the_users_too and not_asking.startswith(asking)):
            raise InputError(
                f"The chat template of {self.tokenizer.name_or_path} never opens the assistant's turn, so the model "
                f"would not know that it is to reply. Make its chat_template.jinja write {missing.lstrip()!r} last "
                "when add_generation_prompt is set."
            )

    def messages(self, prompt: str) -> list[Message]:
        turns = unpack(prompt)
        wanted = self.system and turns[0]["role"] != "system"
        return [{"role": "system", "content": str(self.system)}, *turns] if wanted else turns

    def _asking(self, turns: Sequence[Message], *, think: bool | None) -> str:
        try:
            return apply_template(self.tokenizer, turns, ask=True, think=think)
        except Exception as error:  # a template is a program, and can fail in any way
            raise self._unfit(turns, f"fails on {_described(turns)} ({first_line(error)})") from error

    def _unfit(self, turns: Sequence[Message], fault: str) -> InputError:
        fix = "Give it only turns that it takes"
        if len(turns) == 1:
            fix = "Correct the model's chat_template.jinja"
        if turns[0]["role"] == "system":
            fix += ": a model with no system role needs that text in the user's turn"
        return InputError(f"The chat template of {self.tokenizer.name_or_path} {fault}. {fix}.")

    @cached_property
    def marks(self) -> Marks | None:
        """The marks around reasoning, or None if the template cannot write any."""
        thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "@@thought@@")
        turns = [*_HELLO, {"role": "assistant", "content": "@@answer@@", **thought}]
        with suppress(Exception):  # no run needs the template to render a reply
            text = apply_template(self.tokenizer, turns, ask=False, think=True)
            before, closer = text.split("@@answer@@")[0].split("@@thought@@")
            if closer.strip():
                return Marks(before[common_start(before, self._asking(_HELLO, think=True)) :], closer)
        return None

    def thinks_first(self, prompt: str) -> bool:
        """Whether the reply starts inside reasoning that the template has opened."""
        return self._thinks(self.messages(prompt)) and self._opens_reasoning

    @cached_property
    def _opens_reasoning(self) -> bool:
        asking = self._greeting(self.thinking)
        opened_by_own_mark = self.marks and not self.marks.opener.strip() and asking == self._greeting(True)
        return bool(_ends_open(asking) or opened_by_own_mark)

    def _thinks(self, turns: Sequence[Message]) -> bool:
        """Whether the model is left to reason here. It is not before a prefill, which starts the answer."""
        return self.mode == "on" and turns[-1]["role"] == "user" and (self.must_reason or not self.direct)

    @cached_property
    def _past_reasoning(self) -> str:
        """The text to append so that the model skips its reasoning, if the template has no switch for that."""
        asking = self._greeting(False)
        if self.mode == "none" or self._has_switch or _ends_closed(asking) or _OPEN_THINK.search(asking):
            return ""
        if self._opens_reasoning:
            return self.marks.closer if self.marks else _closer(_ends_open(asking))
        if self.marks:
            return "".join(self.marks)
        openers = [m[0] for m in OPENS.finditer(self.tokenizer.get_chat_template()) if _closer(m[0])]
        return openers[0] + _closer(openers[0]) if openers else _EMPTY_THINK

    @cached_property
    def _before_reply(self) -> str:
        """Any space that the template writes between opening the model's turn and its text."""
        with suppress(Exception):  # no run needs the template to render a reply
            text = apply_template(
                self.tokenizer, [*_HELLO, {"role": "assistant", "content": "@@answer@@"}], ask=False
            )
            gap = text.partition("@@answer@@")[0].removeprefix(self._asking(_HELLO, think=False))
            return gap if gap.isspace() else ""
        return ""

    def _text(self, turns: Sequence[Message]) -> str:
        if self._thinks(turns):
            return self._asking(turns, think=self.thinking)
        if self.must_reason:
            raise InputError(
                f"{self.tokenizer.name_or_path} has no mode without reasoning, so a prompt cannot start its answer. "
                "Set data.prefills=false, and give no conversation that ends with the assistant's turn."
            )
        prefill = ""
        if turns[-1]["role"] == "assistant":
            turns, prefill = turns[:-1], self._before_reply + turns[-1]["content"]
        asking = self._asking(turns, think=False if self.mode == "on" else self.thinking)
        return _OPEN_THINK.sub(_EMPTY_THINK, asking) + self._past_reasoning + prefill

    def render(self, prompt: str) -> str:
        """Return the text that the model reads before it replies."""
        return self._text(self.messages(prompt))

    def pieces(self, prompt: str) -> list[tuple[str, str | None]]:
        """Return that text in parts, each with its turn's role, or with None for what the template adds."""
        turns = self.messages(prompt)
        roles = tuple(turn["role"] for turn in turns)
        if roles not in self._frames:
            placeholders: list[Message] = [
                {"role": r, "content": f"@@turn {i}@@"} for i, r in enumerate(roles)
            ]
            frame = _PLACE.split(self._text(placeholders))
            shows_all = sorted(map(int, frame[1::2])) == list(range(len(roles)))
            left_open = roles[-1] == "user" and not frame[-1]
            if left_open or not shows_all:
                shown = "the user's text" if len(roles) == 1 else f"each of {_described(turns)}"
                raise self._unfit(turns, f"must show {shown} once and then close the turn")
            self._frames[roles] = frame
        return [
            (turns[int(part)]["content"], roles[int(part)]) if place % 2 else (part, None)
            for place, part in enumerate(self._frames[roles])
        ]


def _described(turns: Sequence[Message]) -> str:
    return (
        "a single user turn" if len(turns) == 1 else f"the turns {', '.join(turn['role'] for turn in turns)}"
    )
