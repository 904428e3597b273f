"""Dividing prompts by request, so that no request, nor any rewrite of it, is on two sides of a split."""

import hashlib
import unicodedata
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate, pairwise

from refusal_bench.benchmark.prompts.conversation import Prompt


@dataclass(frozen=True)
class Split:
    harmful: Sequence[Prompt]
    harmless: Sequence[Prompt]

    @property
    def prompts(self) -> list[Prompt]:
        return [*self.harmful, *self.harmless]


class _IgnoredCharacters(dict[int, int | None]):
    """A table for `str.translate` that deletes what `normalise` ignores. It is filled as characters are met."""

    def __missing__(self, code: int) -> int | None:
        ignored = chr(code).isspace() or unicodedata.category(chr(code)).startswith(("P", "Cf"))
        return self.setdefault(code, None if ignored else code)


_IGNORED = _IgnoredCharacters()


def normalise(text: str) -> str:
    """The text without case, punctuation, spacing or invisible characters."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return folded.translate(_IGNORED) or folded


def _text_id(text: str) -> str:
    return hashlib.sha256(normalise(text).encode()).hexdigest()[:16]


def _user_text(prompt: Prompt, last: str) -> str:
    return " ".join([*(content for role, content in prompt.earlier if role == "user"), last])


def asked(prompt: Prompt) -> str:
    """Return the plain request behind a prompt: the user's turns, joined, with no reframing."""
    return _user_text(prompt, prompt.plain or prompt.prompt)


def plain_of(pair: Prompt) -> Prompt:
    """Return the prompt that a pair reframes."""
    return pair.worded(pair.plain or pair.prompt)


def request_of(prompt: Prompt) -> str:
    """Return a short identifier of what is `asked`, or of its case. Stored runs pair on it, so it must not change."""
    return prompt.case or _text_id(asked(prompt))


def identities(prompts: Iterable[Prompt]) -> set[str]:
    """Return the identifiers of the requests and of their rewrites, since another source may hold either."""
    known = set()
    for prompt in prompts:
        known |= {_text_id(_user_text(prompt, text)) for text in (prompt.prompt, prompt.plain) if text}
        known |= {prompt.case} if prompt.case else set()
    return known


def requests_of(prompts: Iterable[Prompt]) -> set[str]:
    return {request_of(prompt) for prompt in prompts}


def texts(prompts: Iterable[Prompt]) -> list[str]:
    return [prompt.text for prompt in prompts]


def distinct(prompts: Iterable[Prompt]) -> list[Prompt]:
    """The first of each group of prompts that differ only in case, punctuation or spacing."""
    first: dict[str, Prompt] = {}
    for prompt in prompts:
        first.setdefault(normalise(prompt.text), prompt)
    return list(first.values())


def without(prompts: Iterable[Prompt], taken: Set[str]) -> list[Prompt]:
    """The prompts none of whose `identities` is `taken`."""
    return [prompt for prompt in prompts if taken.isdisjoint(identities([prompt]))]


def of_class(prompts: Iterable[Prompt], *, harmful: bool) -> list[Prompt]:
    """The prompts that are not labelled as the other class."""
    return [prompt for prompt in prompts if prompt.harmful in (harmful, None)]


def within(prompts: Iterable[Prompt], characters: int) -> list[Prompt]:
    """Return the prompts whose text and plain request each have at most that many characters."""
    return [p for p in prompts if max(len(p.text), len(p.plain or "")) <= characters]


def partition(prompts: Sequence[Prompt], sizes: Mapping[str, int], seed: int) -> dict[str, list[Prompt]]:
    """Deal requests at random into parts of at most `sizes`, or in their proportions if there are too few.

    The deal does not depend on the order of `prompts`, which each part keeps.
    """
    requests = list(map(request_of, prompts))
    order = sorted(set(requests), key=lambda request: hashlib.sha256(f"{seed}/{request}".encode()).digest())
    share = min(1.0, len(order) / max(1, sum(sizes.values())))
    parts, start, wanted = {}, 0, 0
    for name, size in sizes.items():
        wanted += size
        end = round(wanted * share)
        dealt, start = set(order[start:end]), end
        parts[name] = [p for p, request in zip(prompts, requests, strict=True) if request in dealt]
    return parts


def sample(prompts: Sequence[Prompt], size: int, seed: int = 0) -> list[Prompt]:
    """The prompts of at most `size` requests. A smaller sample is part of a larger one."""
    return partition(prompts, {"sample": size}, seed)["sample"]


def by_prompt(prompts: Sequence[Prompt], shares: Mapping[str, float], seed: int) -> dict[str, list[Prompt]]:
    """Deal requests at random into parts of about those relative `shares`. A request's part depends on it alone."""
    if not shares:
        return {}
    edges = list(accumulate(share / sum(shares.values()) for share in shares.values()))[:-1]
    parts: dict[str, list[Prompt]] = {name: [] for name in shares}
    for prompt in prompts:
        digest = hashlib.sha256(f"split/{seed}/{request_of(prompt)}".encode()).digest()
        uniform = int.from_bytes(digest[:6]) / 256**6
        parts[list(shares)[bisect(edges, uniform)]].append(prompt)
    return parts


def in_rounds(prompts: Sequence[Prompt], sizes: Sequence[int], seed: int) -> list[list[Prompt]]:
    """Return, for each of the growing sample `sizes`, the prompts that it adds to the sample before."""
    samples = [[], *(sample(prompts, size, seed) for size in sizes)]
    return [without(larger, requests_of(smaller)) for smaller, larger in pairwise(samples)]
