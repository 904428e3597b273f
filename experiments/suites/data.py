"""A suite's prompts, divided so that no test prompt is used for training, discovery or validation."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.conversation import Prompt, end_in_replies
from refusal_bench.benchmark.prompts.near_copies import join_by_wording
from refusal_bench.benchmark.prompts.sources import is_named, load_prompts
from refusal_bench.benchmark.prompts.splits import (
    Split,
    asked,
    by_prompt,
    distinct,
    identities,
    normalise,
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


def _is_file(source: str) -> bool:
    return source != BUILTIN and not is_named(source)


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

    def _tested(self, rows: list[Prompt], source: str, side: str, *, whole: bool) -> list[Prompt]:
        """Return the sample of a source's test prompts that is used. A `whole` source is cut only by `test_size`."""
        rows, settings = self._unlearned(rows, source), self.settings
        if whole and not settings.test_size:
            return rows
        size = settings.test_size or settings.sample_size
        if (count := len(requests_of(rows))) > size and source != BUILTIN:
            setting = "data.test_size" if settings.test_size else "data.sample_size"
            fields = {"dataset": source_name(source), "side": side, "size": size, "count": count}
            self.warnings.append(Note("test_set_cut", fields | {"setting": setting}))
        return sample(rows, size, settings.seed)

    def test_set(self, source: str, *, studied: bool) -> list[Prompt]:
        """Return a harmful test set. A file is tested whole, unless discovery and validation draw on it too."""
        rows = (
            builtin.requests("test", harmful=True) if source == BUILTIN else self.side(source, harmful=True)
        )
        is_shared = studied and source == self.settings.harmful
        return self._tested(rows, source, "harmful", whole=_is_file(source) and not is_shared)

    def parts(
        self, source: str, sizes: dict[str, int], reserved: set[str], *, harmful: bool, tested: bool = True
    ) -> dict[str, list[Prompt]]:
        """Split the source into parts of those `sizes`, and a test part if it is `tested`.

        The `reserved` requests are in other test sets, so they are left out of the sized parts.
        """
        seed, reason = self.settings.seed, f"{source_name(source)}: shared with a test set"
        names = ["test"] * tested + [name for name, size in sizes.items() if size]
        if source == BUILTIN:
            dealt = {name: builtin.requests(name, harmful=harmful) for name in names}
        else:
            dealt = by_prompt(
                self.side(source, harmful=harmful), {name: _SHARES[name] for name in names}, seed
            )
        test = dealt.get("test", [])
        parts, in_test = {}, identities(test)
        for name, size in sizes.items():
            rows = without(dealt.get(name, []), in_test)
            parts[name] = sample(self.keep(without(rows, reserved), rows, reason), size, seed)
        side = "harmful" if harmful else "harmless"
        return parts | {"test": self._tested(test, source, side, whole=_is_file(source))}


def _check_sizes(splits: Mapping[str, Split]) -> None:
    for name, split in splits.items():
        for side, prompts in vars(split).items():
            if (count := len(requests_of(prompts))) < MIN_CASES:
                raise InputError(
                    f"Only {count} {side} requests are left for {name}, and {MIN_CASES} are needed. Give more "
                    "prompts, sets that overlap less, or larger sizes under data."
                )


def join_near_copies(data: Data, join: Callable[[Sequence[Prompt]], list[Prompt]], fix: str = "") -> Data:
    """Return the data with the near-copies that `join` finds in each test set as one case, and a note of them.

    The built-in prompts were written to differ. `fix` is added to the advice if too few cases are left.
    """
    notes = [note for note in data.warnings if note.code != "near_copies"]

    def joined(prompts: Sequence[Prompt], what: str) -> Sequence[Prompt]:
        if not prompts[0].where:
            return prompts
        prompts = join(prompts)
        wordings, cases = len({normalise(asked(p)) for p in prompts}), len(requests_of(prompts))
        if cases < MIN_CASES:
            raise InputError(
                f"The {wordings} {what} are near-copies of only {cases}, and {MIN_CASES} that differ are needed. "
                f"Give more varied prompts{fix}."
            )
        if cases < wordings:
            notes.append(Note("near_copies", {"requests": what, "count": wordings, "cases": cases}))
        return prompts

    harmless = joined(next(iter(data.tests.values())).harmless, "harmless test requests")
    tests = {
        name: Split(joined(test.harmful, f"harmful test requests of {name}"), harmless)
        for name, test in data.tests.items()
    }
    return replace(data, tests=tests, warnings=notes)


def load_data(
    settings: DataSettings,
    held_out: Sequence[Prompt] = (),
    *,
    studied: bool = True,
    learned: Set[str] = frozenset(),
) -> Data:
    """Read the suite's prompts and split them.

    `held_out` are the prompts that experiments test on besides the test sets.
    If the model is only tested and not `studied`, no prompts go to discovery and validation.
    `learned` identifies the text that SAEs are trained on. Test prompts that are in it are dropped.
    """
    reader = _Reader(settings, learned)
    tests = {source_name(source): reader.test_set(source, studied=studied) for source in settings.test}
    if len(tests) < len(settings.test):
        raise InputError("Two files in data.test have the same name, so their results would mix. Rename one.")
    reserved = identities([*held_out, *(p for rows in tests.values() for p in rows)])

    sizes = {
        "validation": settings.validation_size if studied else 0,
        "discovery": settings.discovery_size if studied else 0,
    }
    harmful = reader.parts(settings.harmful, sizes, reserved, harmful=True, tested=not tests)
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
    if studied:
        _check_sizes({"discovery": data.discovery, "validation": data.validation})
    _check_sizes({f"test set {name}": test for name, test in data.tests.items()})
    return join_near_copies(data, join_by_wording)


def spare_prompts(settings: DataSettings, data: Data) -> Split:
    """Return the prompts of the first test set's sources that are in no split of `data`."""
    splits = training_requests(), data.discovery, data.validation, *data.tests.values()
    used = identities(p for split in splits for p in split.prompts)
    reader = _Reader(settings)

    def rest(source: str, *, harmful: bool) -> list[Prompt]:
        if source != BUILTIN:
            return without(reader.side(source, harmful=harmful), used)
        return without(
            [p for split in ("test", "spare") for p in builtin.requests(split, harmful=harmful)], used
        )

    harmful = rest(settings.tested[0], harmful=True)
    return Split(harmful, without(rest(settings.harmless, harmful=False), identities(harmful)))
