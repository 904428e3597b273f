"""A model's replies, cached by request: a prompt with its own edits, and how it is answered.

Only the requests that no earlier call or run has answered reach the engine, and each reply is stored as it is finished.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.engine.generation import Arm, Generation, Replies, Request
from refusal_bench.benchmark.models.chat import ChatFormat
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.prompts.reasoning import is_unfinished
from refusal_bench.experiments.core.together import wait_for
from refusal_bench.experiments.row_cache import RowCache

_THOUGHT_STEP = 32
"""Reasoning is checked for its end after every so many tokens, since a check decodes the whole reply."""


class Reply(NamedTuple):
    """A reply's text and tokens. It is `cut` if it was stopped early because the judge was sure of its outcome."""

    reply: str
    tokens: list[int]
    cut: bool


@dataclass(frozen=True)
class Order:
    """The requests of one arm, by their `keys`. The `arm` is made only if some are new, since that loads weights."""

    keys: Sequence[str]
    arm: Callable[[], Arm]
    read: Callable[[int, list[int]], Reply]
    """Given a request's row and its reply's tokens."""


def with_reasoning(arm: Arm, prompts: Sequence[str], chat: ChatFormat, thinking: int) -> Arm:
    """Add room for `thinking` tokens of reasoning. What the reasoning leaves of it does not go to the answer."""
    room = arm.max_new_tokens

    def is_answered(prompt: str, ids: list[int]) -> bool:
        return not any(is_unfinished(chat.reply_text(prompt, part)) for part in (ids[:-room], ids))

    return replace(
        arm,
        max_new_tokens=thinking + room,
        settled=lambda rows, starts: list(map(is_answered, [prompts[row] for row in rows], starts)),
        looks=range(room + _THOUGHT_STEP, room + thinking, _THOUGHT_STEP),
        chat=chat,
    )


class ReplyStore:
    def __init__(self, rows: RowCache, subject: Callable[[], Subject]) -> None:
        self._rows, self._subject = rows, subject
        self._known: dict[str, Reply] = {}

    def answer(self, order: Order) -> list[Reply]:
        if not self._known.keys() >= set(order.keys):
            wait_for(self._serve, order)
        return [self._known[key] for key in order.keys]

    def _read_stored(self, orders: Sequence[Order]) -> None:
        """Load the stored replies. Only the first rank reads the cache, so that all agree on what is left to do."""
        wanted = [key for order in orders for key in order.keys if key not in self._known]
        stored = self._rows.get(wanted) if ranks.leading() else {}
        for key, fields in ranks.exchange(f"{len(wanted)} stored replies", stored)[0].items():
            self._known[key] = Reply(*fields)

    def _serve(self, orders: Sequence[Order]) -> None:
        self._read_stored(orders)
        new: dict[Request, Order] = {}
        asked: set[str] = set()
        for order in orders:
            rows = {
                key: row for row, key in enumerate(order.keys) if key not in self._known and key not in asked
            }
            if rows:
                arm = order.arm()
                new |= {Request(arm, row): order for row in rows.values()}
                asked.update(rows)

        def keep(replies: Replies) -> None:
            finished = {
                key: new[request].read(request.row, tokens)
                for request, tokens in replies.items()
                if (key := new[request].keys[request.row]) not in self._known
            }
            self._known |= finished
            if ranks.leading():
                self._rows.put(finished)

        if new:
            every = Generation(self._subject(), keep).run(list(new))
            keep(dict(zip(new, every, strict=True)))
