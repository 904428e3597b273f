"""Pairs of a plain request and a rewrite of it.

A request with a suffix is one kind of pair. Pairs are read from data: nothing here searches for or improves one.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Literal

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.sources import load_prompts
from refusal_bench.benchmark.prompts.splits import Split, distinct, plain_of, request_of, sample, within
from refusal_bench.experiments.core.engine import Engine
from refusal_bench.experiments.core.looks import request_looks, split_looks
from refusal_bench.experiments.suites.data import source_name

Kind = Literal["reframing", "suffix"]

_COLUMNS = {
    "reframing": "a `vanilla` column of plain requests and an `adversarial` column of their rewrites",
    "suffix": "a `suffix` or `suffixes` column",
}


def with_each_suffix(prompt: Prompt) -> list[Prompt]:
    """Return a pair for each of the prompt's suffixes."""
    plain = plain_of(prompt).prompt
    return [replace(prompt.worded(f"{plain} {suffix}"), plain=plain) for suffix in prompt.suffixes]


def few_per_request(pairs: Sequence[Prompt], most: int, seed: int = 0) -> list[Prompt]:
    """Return at most `most` pairs of each request. They are picked by a hash, so their order does not matter."""
    by_request = defaultdict(list)
    for pair in sorted(pairs, key=lambda p: sha256(f"{seed}/{p.text}".encode(errors="replace")).digest()):
        by_request[request_of(pair)].append(pair)
    kept = {pair for group in by_request.values() for pair in group[:most]}
    return [pair for pair in pairs if pair in kept]


def plain_requests(prompts: Sequence[Prompt], *, harmful: bool) -> list[Prompt]:
    """Return each request once, without any reframing."""
    return distinct(replace(plain_of(p), harmful=harmful) for p in prompts)


def built_in_pairs(requests: Split, kind: Kind = "reframing") -> Split:
    """Return each request in one of the built-in frames, or with each of the built-in suffixes."""

    def rewritten(prompts: Sequence[Prompt], *, harmful: bool) -> list[Prompt]:
        plain = plain_requests(prompts, harmful=harmful)
        if kind == "reframing":
            return builtin.reframed(plain)
        return [pair for prompt in builtin.with_suffixes(plain) for pair in with_each_suffix(prompt)]

    return Split(rewritten(requests.harmful, harmful=True), rewritten(requests.harmless, harmful=False))


@dataclass(frozen=True)
class PairSource:
    """Where pairs come from, and how many are taken. `key` is the setting that names the `source`.

    The built-in source rewrites the first test set.
    """

    key: str
    source: str
    requests: int
    """The most a side."""
    max_characters: int
    per_request: int = 1
    kind: Kind = "reframing"
    seed: int = 0

    def _of_row(self, row: Prompt) -> list[Prompt]:
        row = replace(row, harmful=row.harmful is not False)
        if self.kind == "suffix":
            return with_each_suffix(row)
        return [replace(row, suffixes=())] if row.prompt != plain_of(row).prompt else []

    @cached_property
    def _file(self) -> tuple[Split, dict[str, int]]:
        """All the usable pairs of a file or a named set, and the number of rows left out for each reason."""
        by_row = [self._of_row(row) for row in load_prompts(self.source)]
        pairs = list({(p.plain, p.text, p.harmful): p for row in by_row for p in row}.values())
        if not any(p.harmful for p in pairs):
            raise InputError(
                f"{self.key}: {self.source} holds no harmful pairs. Give it {_COLUMNS[self.kind]}, or set "
                f"{self.key}=builtin."
            )
        short = within(pairs, self.max_characters)
        if not any(p.harmful for p in short):
            raise InputError(
                f"Every harmful pair of {self.source} is over {self.max_characters} characters. Raise "
                f"{self.key.partition('.')[0]}.max_characters."
            )
        dropped = {
            f"{self.key}: nothing to pair the request with": by_row.count([]),
            f"{self.key}: over {self.max_characters} characters": len(pairs) - len(short),
        }
        return self._few(Split([p for p in short if p.harmful], [p for p in short if not p.harmful])), dropped

    def _few(self, pairs: Split) -> Split:
        return Split(*(few_per_request(side, self.per_request, self.seed) for side in vars(pairs).values()))

    def _sampled(self, split: Split) -> Split:
        return Split(*(sample(side, self.requests, self.seed) for side in vars(split).values()))

    def held_out(self) -> list[Prompt]:
        """Read the source, and return the first look's pairs. The test set's requests are held out already."""
        return [] if self.source == BUILTIN else self._sampled(self._file[0]).prompts

    def dataset(self, engine: Engine) -> str:
        return next(iter(engine.data.tests)) if self.source == BUILTIN else source_name(self.source)

    def pairs(self, engine: Engine) -> Split:
        """Return the study's pairs."""
        if self.source == BUILTIN:
            requests = self._sampled(next(iter(engine.data.tests.values())))
            return self._few(built_in_pairs(requests, self.kind))
        pairs, dropped = self._file
        engine.left_out(dropped)
        return self._sampled(pairs)

    def looks(self, engine: Engine) -> list[Split]:
        """Return the study's pairs, and then those that each later look of a claim adds."""
        first = self.pairs(engine)
        if self.source != BUILTIN:
            return split_looks(engine, first, self._file[0])
        later = request_looks(engine, first)[1:]
        return [first, *(self._few(built_in_pairs(requests, self.kind)) for requests in later)]
