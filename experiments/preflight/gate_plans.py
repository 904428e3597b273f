"""What can be said of a suite's gates before it runs: whether they name real figures, and what they can detect."""

from collections.abc import Iterator

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.builtin import LOOKALIKE
from refusal_bench.benchmark.prompts.splits import requests_of
from refusal_bench.experiments.suites.data import source_name
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.gates import NoRegression
from refusal_bench.experiments.suites.hints import closest, nearest
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.reports import gates

_ON_TEST_SETS = ("baseline", "steering", "circuit")
_CATEGORY = "category: "


def check_names(plan: Plan) -> None:
    """Refuses a misspelt data set or category. One that is merely absent from a sample is noted by the run."""
    suite, data = plan.suite, plan.data
    found_on = [data.discovery] if suite.data.discover_on == "discovery" else data.tests.values()
    known = sorted({p.category for split in found_on for p in split.harmful if p.category})
    for name in suite.selection.categories if plan.needs == Need.FEATURES else ():
        if name not in known and (meant := closest(name, known)):
            raise InputError(
                f"selection.categories has {name!r}, which the prompts do not. Did you mean {meant}?"
            )
    tested = sorted({p.category for split in data.tests.values() for p in split.harmful if p.category})
    for rule in (*suite.gates.thresholds, *suite.gates.no_regression):
        sets = [*data.tests, *[source_name(suite.data.harmful)] * (rule.variant == "multiplier_sweep")]
        if rule.meant_experiment in _ON_TEST_SETS and rule.dataset not in (None, *sets):
            raise InputError(
                f"The gate on {rule.metric} names no test set: {rule.dataset!r}. {nearest(rule.dataset, sets)}"
            )
        variant = rule.variant or ""
        if variant.startswith(_CATEGORY) and (name := variant.removeprefix(_CATEGORY)) not in tested:
            hint = nearest(name, tested) if tested else "They have none."
            raise InputError(
                f"The gate on {rule.metric} names no category of the test prompts: {name!r}. {hint}"
            )


def _requests(rule: NoRegression, plan: Plan) -> int | None:
    """The fewest behind a figure that the rule names, where the test sets say."""
    if rule.meant_experiment not in ("baseline", "steering") or rule.meant_variant == "multiplier_sweep":
        return None
    tests = [split for name, split in plan.data.tests.items() if rule.dataset in (None, name)]
    if rule.meant_variant == LOOKALIKE:
        return len(requests_of(p for p in tests[0].harmless if p.category == LOOKALIKE))
    return min(len(requests_of(s.harmless if rule.meant_variant == "harmless" else s.harmful)) for s in tests)


def _sensitivity(rule: NoRegression, suite: Suite, plan: Plan | None) -> Iterator[str]:
    margin, requests = rule.margin or 0.1, plan and _requests(rule, plan)
    yield f"margin {margin:g}" if margin else "no margin, so all that is not significantly worse passes"
    if rule.record.unit != "share":
        return
    if requests:
        yield f"{requests} requests detect a change of {gates.fall_detected(requests, margin):g} nine times in ten"
    if margin:
        yield f"that margin needs about {gates.requests_needed(margin)} requests"
    if requests and requests < (gates.requests_needed(margin) if margin else requests + 1):
        often = "with fewer it will often fail to tell; " * bool(margin)
        yield f"{often}these are enough for a margin of {gates.margin_allowed(requests):g}"


def describe_gates(suite: Suite, plan: Plan | None) -> list[str]:
    """A line for the thresholds, and one for each no-regression rule."""
    bounded = ", ".join(dict.fromkeys(rule.metric for rule in suite.gates.thresholds))
    return [f"thresholds on {bounded}"] * bool(bounded) + [
        f"{rule.metric}{f' ({rule.variant})' * bool(rule.variant)}: {'; '.join(_sensitivity(rule, suite, plan))}"
        for rule in suite.gates.no_regression
    ]
