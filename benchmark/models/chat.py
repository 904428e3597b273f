"""Turning a conversation into tokens, each with its role, and a reply's tokens back into text.

The *prefix* is every token before the user's first text, a system turn included. The *tail* is every token after the
user's last text, a prefill included. Earlier replies lie between the two, and count as the user's.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any

from refusal_bench.benchmark.models.template import (
    EXAMPLE,
    Mode,
    Template,
    apply_template,
    common_start,
)
from refusal_bench.benchmark.prompts.reasoning import CHANNEL_TOKENS, CLOSES, OPENS, answer

__all__ = ["ChatFormat", "Mode", "Role", "Tokens", "common_start"]

_PROMPTS_KEPT = 4096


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
