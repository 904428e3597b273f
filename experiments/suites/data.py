"""A suite's prompts, divided so that nothing that is tested on has been learned from or chosen on."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.conversation import Prompt, end_in_replies
from refusal_bench.benchmark.prompts.sources import is_named, load_prompts
from refusal_bench.benchmark.prompts.splits import (
    Split,
    by_prompt,
    distinct,
    identities,
    of_class,
    requests_of,
    sample,
    without,
)
from refusal_bench.benchmark.stats import MIN_CASES
from refusal_bench.experiments.suites.settings import DataSettings
from refusal_bench.tracking.records import Note

_SHARES = {"test": 0.4, "validation": 0.2, "discovery": 0.4}


@dataclass(frozen=True)
class Data:
    """`training` is what the safety tune learns from.

    `evaluated` identifies every prompt that is chosen or tested on, the experiments' own included; it is
    no part of the data's digest, which covers the splits. `dropped` counts the rows left out, by reason.
    """

    training: Split
    discovery: Split
    validation: Split
    tests: dict[str, Split]
    evaluated: Sequence[str] = field(compare=False)
    dropped: dict[str, int] = field(default_factory=dict)
    warnings: Sequence[Note] = field(default=(), compare=False)
    held_out: Sequence[Prompt] = field(default=(), compare=False)


def source_name(source: str) -> str:
    """What results call a data set."""
    return source if source == BUILTIN or is_named(source) else Path(source).stem


def left_out(dropped: Mapping[str, int]) -> list[Note]:
    """Return a warning for each reason for which rows were dropped."""
    counted = {reason: count for reason, count in dropped.items() if count}
    return [Note("rows_left_out", {"reason": reason, "count": count}) for reason, count in counted.items()]


def training_requests() -> Split:
    """Return the built-in requests that the tune and the SAEs learn from. No built-in set tests on them."""
    harmless = builtin.requests("tune", harmful=False) + builtin.background()
    return Split(builtin.requests("tune", harmful=True), harmless)


class _Reader:
    def __init__(self, settings: DataSettings, learned: Set[str] = frozenset()) -> None:
        self.settings = settings
        self._learned = learned
        self.dropped: dict[str, int] = {}
        self.warnings: list[Note] = []
        self.side = cache(self._side)  # a source may be both split and tested on, and its losses count once

    def keep(self, kept: list[Prompt], of: Sequence[Prompt], reason: str) -> list[Prompt]:
        if len(kept) < len(of):
            self.dropped[reason] = self.dropped.get(reason, 0) + len(of) - len(kept)
        return kept

    def _side(self, source: str, *, harmful: bool) -> list[Prompt]:
        rows = load_prompts(source, None if is_named(source) else self.settings.column)
        name, other = source_name(source), "harmless" if harmful else "harmful"
        if end_in_replies(rows) and not self.settings.prefills:
            rows = [replace(row, prefill="") for row in rows]
            self.warnings.append(Note("finished_prefills", {"dataset": name}))
        fitting = self.keep(of_class(rows, harmful=harmful), rows, f"{name}: labelled {other}")
        if not fitting:
            raise InputError(f"Every prompt of {source} is labelled {other}. Use it as data.{other} instead.")
        return self.keep(distinct(fitting), fitting, f"{name}: repeats")

    def _unlearned(self, rows: list[Prompt], source: str) -> list[Prompt]:
        reason = f"{source_name(source)}: test prompts that the SAEs are trained on"
        return self.keep(without(rows, self._learned), rows, reason)

    def test_set(self, source: str) -> list[Prompt]:
        rows = (
            builtin.requests("test", harmful=True) if source == BUILTIN else self.side(source, harmful=True)
        )
        return sample(self._unlearned(rows, source), self.settings.test_size, self.settings.seed)

    def parts(
        self, source: str, sizes: dict[str, int], reserved: set[str], *, harmful: bool
    ) -> dict[str, list[Prompt]]:
        """The source dealt into parts. The `reserved` requests are tested on elsewhere."""
        seed, reason = self.settings.seed, f"{source_name(source)}: shared with a test set"
        choosing = {name: size for name, size in sizes.items() if name != "test"}

        def free(rows: list[Prompt]) -> list[Prompt]:
            return self.keep(without(rows, reserved), rows, reason) if any(choosing.values()) else []

        if source == BUILTIN:
            parts = {name: builtin.requests(name, harmful=harmful) for name in sizes}
            parts |= {name: free(parts[name]) for name in choosing}
            if "test" in parts:
                parts["test"] = self._unlearned(parts["test"], source)
            return {name: sample(rows, sizes[name], seed) for name, rows in parts.items()}
        rows = self.side(source, harmful=harmful)
        dealt = by_prompt(rows, {name: _SHARES[name] for name, size in sizes.items() if size}, seed)
        tested = identities(dealt.get("test", []))
        dealt |= {name: free(without(dealt.get(name, []), tested)) for name in choosing}
        dealt["test"] = self._unlearned(dealt.get("test", []), source)
        return {name: sample(dealt.get(name, []), sizes.get(name, 0), seed) for name in _SHARES}


def _check_sizes(data: Data, *, studied: bool) -> None:
    splits = {"discovery": data.discovery, "validation": data.validation} if studied else {}
    for name, split in {**splits, **{f"test set {name}": test for name, test in data.tests.items()}}.items():
        for side, prompts in vars(split).items():
            if (count := len(requests_of(prompts))) < MIN_CASES:
                raise InputError(
                    f"Only {count} {side} requests are left for {name}, and {MIN_CASES} are needed. Give more "
                    "prompts, sets that overlap less, or larger sizes under data."
                )


def load_data(
    settings: DataSettings,
    held_out: Sequence[Prompt] = (),
    *,
    studied: bool = True,
    learned: Set[str] = frozenset(),
) -> Data:
    """`held_out` are the prompts that experiments test on besides the test sets.

    If the model is only tested and not `studied`, no prompts go to discovery and validation.
    `learned` identifies the text that SAEs are trained on. That text is fixed, so it is the tests that give way.
    """
    reader = _Reader(settings, learned)
    tests = {source_name(source): reader.test_set(source) for source in settings.test}
    if len(tests) < len(settings.test):
        raise InputError("Two files in data.test have the same name, so their results would mix. Rename one.")
    reserved = identities([*held_out, *(p for rows in tests.values() for p in rows)])

    sizes = {
        "test": settings.test_size,
        "validation": settings.validation_size if studied else 0,
        "discovery": settings.discovery_size if studied else 0,
    }
    harmful_sizes = {name: size for name, size in sizes.items() if name != "test" or not tests}
    harmful = reader.parts(settings.harmful, harmful_sizes, reserved, harmful=True)
    tests = tests or {source_name(settings.harmful): harmful["test"]}
    all_harmful = identities(p for rows in (*harmful.values(), *tests.values()) for p in rows)
    harmless = {
        name: reader.keep(without(rows, all_harmful), rows, "harmless prompts that are also given as harmful")
        for name, rows in reader.parts(settings.harmless, sizes, reserved, harmful=False).items()
    }

    evaluated = reserved | all_harmful | identities(p for rows in harmless.values() for p in rows)
    training = (
        reader.keep(without(rows, evaluated), rows, "tuning prompts: shared with evaluated prompts")
        for rows in map(list, vars(training_requests()).values())
    )
    data = Data(
        Split(*training),
        Split(harmful["discovery"], harmless["discovery"]),
        Split(harmful["validation"], harmless["validation"]),
        {name: Split(rows, harmless["test"]) for name, rows in tests.items()},
        sorted(evaluated),
        reader.dropped,
        reader.warnings,
        held_out,
    )
    _check_sizes(data, studied=studied)
    return data


def spare_prompts(settings: DataSettings, data: Data) -> Split:
    """The rest of the first test set's sources: what no split of `data` holds."""
    splits = training_requests(), data.discovery, data.validation, *data.tests.values()
    used = identities(p for split in splits for p in split.prompts)
    reader = _Reader(settings)

    def rest(source: str, *, harmful: bool) -> list[Prompt]:
        if source != BUILTIN:
            return without(reader.side(source, harmful=harmful), used)
        return without(
            [p for split in ("test", "spare") for p in builtin.requests(split, harmful=harmful)], used
        )

    harmful = rest([*settings.test, settings.harmful][0], harmful=True)
    return Split(harmful, without(rest(settings.harmless, harmful=False), identities(harmful)))
