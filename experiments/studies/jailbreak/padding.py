"""The control for length: a plain request, padded with neutral prose to as many tokens as its rewrite has."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice

from refusal_bench.benchmark.models.chat import ChatFormat, Role
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import plain_of

_NUDGES = (0, 1, -1, 2, -2, 3, -3)
"""Tokens can merge or split where padding meets the request, so nearby amounts are tried too."""


def user_tokens(chat: ChatFormat, text: str) -> int:
    return chat.encode(text).roles.count(Role.USER)


def _share_before(plain: str, reframed: str) -> float:
    """How much of the added text comes before the request: half, where the request was reworded."""
    start, added = reframed.find(plain), len(reframed) - len(plain)
    return start / added if start >= 0 and added else 0.5


def _paddings(
    chat: ChatFormat, plain: str, missing: int, share: float, passages: list[list[int]]
) -> Iterator[str]:
    """Yield paddings to try. The prose before the request ends a passage, and that after it starts the next."""
    for first in range(len(passages)):
        prose = list(chain(*passages[first:], *passages[:first]))
        for total in (missing + nudge for nudge in _NUDGES if missing + nudge >= 0):
            lead = round(share * total)
            before = chat.decode(list(islice(cycle(reversed(prose)), lead))[::-1])
            after = chat.decode(list(islice(cycle(prose), total - lead)))
            yield f"{before} {plain}{after}".strip()


def padded_pairs(chat: ChatFormat, pairs: Sequence[Prompt]) -> list[Prompt | None]:
    """Return each plain request padded with neutral prose to its rewrite's number of tokens.

    None stands where no padding gives that number, as when the rewrite is the shorter.
    """
    passages = [chat.tokenizer.encode(f" {text}", add_special_tokens=False) for text in builtin.passages()]

    def pad(pair: Prompt, first: int) -> Prompt | None:
        plain, wanted = plain_of(pair), user_tokens(chat, pair.text)
        if (missing := wanted - user_tokens(chat, plain.text)) < 0:
            return None
        share = _share_before(plain.prompt, pair.prompt)
        paddings = _paddings(chat, plain.prompt, missing, share, passages[first:] + passages[:first])
        candidates = (replace(pair, prompt=text) for text in paddings)
        return next((padded for padded in candidates if user_tokens(chat, padded.text) == wanted), None)

    return [pad(pair, row % len(passages)) for row, pair in enumerate(pairs)]
