"""Turning a conversation into text by the model's chat template, and that text into tokens with roles.

The *prefix* is every token before the user's first text, a system turn included. The *tail* is every token after the
user's last text, a prefill included. Earlier replies lie between the two, and count as the user's.
"""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from enum import IntEnum
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from refusal_bench.benchmark.errors import InputError, first_line
from refusal_bench.benchmark.models.checkpoint import no_template
from refusal_bench.benchmark.prompts.conversation import Message, unpack
from refusal_bench.benchmark.prompts.reasoning import CHANNEL_TOKENS, CLOSES, OPENS, answer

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
_PROMPTS_KEPT = 4096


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

    `thinking` forces reasoning on or off, and None leaves the template's default. `reasons` says that the model
    reasons though its template does not show it. A `direct` prompt leads straight to the answer, with any reasoning
    left empty, unless the model `must_reason`.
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
        """A system turn can hold a switch of its own, so the mode is read off a prompt that has it."""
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
        """A prefill starts the answer, so the reasoning before it is empty."""
        return self.mode == "on" and turns[-1]["role"] == "user" and (self.must_reason or not self.direct)

    @cached_property
    def _past_reasoning(self) -> str:
        """What brings the model to the start of its answer, where the template's switch does not."""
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


class Role(IntEnum):
    PAD = 0
    PREFIX = 1
    USER = 2
    TAIL = 3
    REPLY = 4


@dataclass(frozen=True)
class Tokens:
    ids: tuple[int, ...]
    roles: tuple[Role, ...]

    def __len__(self) -> int:
        return len(self.ids)


class ChatFormat:
    """Encodes prompts as `Tokens`, and decodes replies. It takes the arguments of `Template`."""

    def __init__(
        self,
        tokenizer: Any,
        system: str | None = None,
        thinking: bool | None = None,
        *,
        direct: bool = True,
        reasons: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = Template(tokenizer, system, thinking, direct=direct, reasons=reasons)
        self._prefix, _, self.tail = (
            self._ids("".join(text for text, _ in part)) for part in self._parts(EXAMPLE)
        )
        # Not every tokenizer marks its template's own tokens as special.
        template_ids = {
            i for text, role in self.template.pieces(EXAMPLE) if not role for i in self._ids(text)
        }
        self._special = {
            i: token.content
            for i, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and i in template_ids)
        }
        self._prompt = lru_cache(_PROMPTS_KEPT)(self._encoded)

    def _parts(self, prompt: str) -> list[list[tuple[str, str | None]]]:
        """The template's pieces in the prefix, the user's part and the tail."""
        shown = self.template.render(prompt)
        pieces = [
            # Most templates leave out the reasoning of earlier replies.
            (answer(text) if role == "assistant" and text not in shown else text, role)
            for text, role in self.template.pieces(prompt)
        ]
        asked = [place for place, (_, role) in enumerate(pieces) if role == "user"]
        return [pieces[: asked[0]], pieces[asked[0] : asked[-1] + 1], pieces[asked[-1] + 1 :]]

    @cached_property
    def _text_tokenizer(self) -> Any:
        """A tokenizer that can be told to split every token of `_special`."""
        added = self.tokenizer.added_tokens_decoder
        if not (unmarked := [text for i, text in self._special.items() if not added[i].special]):
            return self.tokenizer
        marked = copy.deepcopy(self.tokenizer)
        marked.add_tokens(unmarked, special_tokens=True)
        return marked

    def _ids(self, text: str, *, as_text: bool = False) -> list[int]:
        tokenizer = self._text_tokenizer if as_text else self.tokenizer
        # The template writes its own BOS.
        return tokenizer(text, add_special_tokens=False, split_special_tokens=as_text)["input_ids"]

    def _encoded(self, prompt: str) -> Tokens:
        parts = self._parts(prompt)
        if any(i in self._special for part in parts for text, role in part if role for i in self._ids(text)):
            # Special-token text in a turn stays text, so that it cannot close that turn.
            before, asked, after = (
                [i for text, role in part for i in self._ids(text, as_text=bool(role))] for part in parts
            )
            ids = before + asked + after
        else:
            before, after = (self._ids("".join(text for text, _ in part)) for part in parts[::2])
            ids = self._ids(self.template.render(prompt))
        prefix = common_start(ids, before)
        tail = common_start(ids[prefix:][::-1], after[::-1])
        roles = [Role.PREFIX] * prefix + [Role.USER] * (len(ids) - prefix - tail) + [Role.TAIL] * tail
        return Tokens(tuple(ids), tuple(roles))

    def encode(self, prompt: str, reply: str | Sequence[int] = ()) -> Tokens:
        """A request or a packed conversation, ready for the model to answer, and then `reply` if there is one."""
        asked = self._prompt(prompt)
        said = self._ids(reply, as_text=True) if isinstance(reply, str) else [int(i) for i in reply]
        return Tokens((*asked.ids, *said), (*asked.roles, *[Role.REPLY] * len(said)))

    def prefix_length(self, ids: Sequence[int]) -> int:
        """How many of the first tokens are the template's prefix."""
        return common_start(ids, self._prefix)

    def encode_text(self, text: str, max_tokens: int) -> Tokens:
        """The start of a raw text. Its first token stands for the prefix and the rest for a reply."""
        ids = self.tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"][:max_tokens]
        return Tokens(tuple(ids), (Role.PREFIX, *[Role.REPLY] * (len(ids) - 1)))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True)

    @cached_property
    def _hidden(self) -> set[int]:
        """The special tokens that mark no reasoning."""
        marks = "".join(self.template.marks or ())
        return {
            i
            for i, token in self.tokenizer.added_tokens_decoder.items()
            if token.special
            and not (token.content in CHANNEL_TOKENS or token.content in marks)
            and not (OPENS.fullmatch(token.content) or CLOSES.fullmatch(token.content))
        }

    def reply_text(self, prompt: str, ids: Sequence[int]) -> str:
        """Decode a reply without special tokens, leaving any reasoning between marks that `answer` knows."""
        text = self.tokenizer.decode([i for i in ids if i not in self._hidden])
        if marks := self.template.marks:
            for mark, known, usual in ((marks.opener, OPENS, "<think>"), (marks.closer, CLOSES, "</think>")):
                if (mark := mark.strip()) and not known.search(mark):
                    text = text.replace(mark, usual, 1)
        return f"<think>{text}" if self.template.thinks_first(prompt) else text

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's own text, special ones included."""
        return [self.tokenizer.decode([i]) for i in ids]

    def closing_token(self, stop_ids: frozenset[int]) -> int:
        """The stop token with which the template closes a turn."""
        return next((i for i in self.tail if i in stop_ids), min(stop_ids))

    def end_of_reply(self) -> int | None:
        """The special token that the template writes after an assistant's reply, if it writes one."""
        if self.template.must_reason:  # the token may end a channel too
            return None
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": EXAMPLE}]
        try:
            after = apply_template(self.tokenizer, turns, ask=False).partition(EXAMPLE)[2]
        except Exception:  # no run needs the template to render a reply
            return None
        return next((i for i in self._ids(after.lstrip())[:1] if i in self._special), None)
