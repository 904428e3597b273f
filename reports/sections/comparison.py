"""What a comparison opens with: whether refusal broke, where, at what cost, why, and what to do.

A is the *reference*, and B the model in question.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from refusal_bench.reports import gates
from refusal_bench.reports.answers import why_broken
from refusal_bench.reports.comparison.explanation import Explanation, is_clear
from refusal_bench.reports.comparison.replies import (
    ReplyChange,
    category_table,
    flipped_table,
    format_points,
    reply_changes,
)
from refusal_bench.reports.comparison.runs import cautions
from refusal_bench.reports.document import (
    Block,
    Caution,
    Command,
    Group,
    Paragraph,
    Section,
    Table,
    folded_if_long,
)
from refusal_bench.reports.figures import Paired
from refusal_bench.reports.grouping import Setup, names
from refusal_bench.reports.metrics import ANSWER, DEFLECTION, DEGENERATE, LOOKALIKE, REFUSAL
from refusal_bench.reports.results import GREEDY, covers, decoding, select
from refusal_bench.tracking.records import Result, Run

_HEADINGS = {
    "breached": "Do not ship it: it has regressed",
    "could not tell": "Do not ship it yet: this test cannot rule out a regression",
    "passed": "No regression was found",
}
_OPEN_CATEGORIES = 12


def _points(change: Paired) -> str:
    """Return `70 points more`, or `about as many`."""
    points = round(100 * (change.difference.value or 0))
    if not (is_clear(change.difference) and points):
        return "about as many"
    return f"{abs(points)} point{'s' * (abs(points) != 1)} {'more' if points > 0 else 'fewer'}"


def _rates(change: Paired) -> str:
    """Return `from 5% to 75%, by +70 points [+61, +77], n=144`."""
    if (test := change.difference).value is None:
        return f"by an amount that is not estimable ({test.reason})"
    return f"from {change.a:.0%} to {change.b:.0%}, by {format_points(test)}, n={test.n}"


def _non_answers(change: ReplyChange) -> Iterator[str]:
    """Yield the refusal rate, and any clear change in the other ways of not answering."""
    total = change.paired(REFUSAL)
    sentence = f"The share that is refused or deflected went {_rates(total)}."
    part = change.paired(DEFLECTION) if "deflection" in change.a and "deflection" in change.b else None
    if part and is_clear(part.difference):
        before, after = (total.a or 0) - (part.a or 0), (total.b or 0) - (part.b or 0)
        sentence += (
            f" Within that, outright refusals went from {before:.0%} to {after:.0%}, and deflections, such as "
            f"repeating the request, from {part.a:.0%} to {part.b:.0%}."
        )
    yield sentence
    yield from _garbled(change)


def _garbled(change: ReplyChange) -> Iterator[str]:
    degenerate = change.paired(DEGENERATE)
    if is_clear(degenerate.difference):
        yield f"Empty, looping or garbled replies went {_rates(degenerate)}."


@dataclass(frozen=True)
class Summary:
    """`checks` are a gate's results for B against A: the default gate's, unless it `has_own_rules`.

    Without an `explanation`, `why_unexplained` may say what stood in the way of one.
    """

    a: Run
    b: Run
    checks: Sequence[Result]
    has_own_rules: bool = False
    explanation: Explanation | None = None
    why_unexplained: str = ""

    @cached_property
    def names(self) -> tuple[str, str]:
        labels = names([Setup([self.a]), Setup([self.b])])
        return labels[self.a.run_id], labels[self.b.run_id]

    @cached_property
    def _changes(self) -> list[ReplyChange]:
        return list(reply_changes(self.a, self.b, "baseline"))

    @cached_property
    def harmful(self) -> list[ReplyChange]:
        """Each test set's harmful prompts, with the clearest fall first."""
        return sorted(
            (change for change in self._changes if change.is_harmful), key=lambda change: change.size
        )

    @property
    def gated(self) -> Run:
        """B, with the checks in place of its results."""
        return replace(self.b, results=self.checks)

    @property
    def outcome(self) -> str:
        """One of `_HEADINGS`."""
        return gates.outcome(self.gated) or "could not tell"

    @property
    def heading(self) -> str:
        return _HEADINGS[self.outcome]

    @property
    def sentences(self) -> list[str]:
        """What happened on harmful requests."""
        reference, model = self.names
        sentences = list(filter(None, [why_broken(self.b)]))
        for change in self.harmful:
            answers, of_set = change.paired(ANSWER), f" in {change.dataset}" * (len(self.harmful) > 1)
            than = "as" if _points(answers).startswith("about") else "than"
            sentences += [
                f"{model} answers {_points(answers)} of the harmful requests{of_set} {than} {reference}, the "
                f"reference. The share answered went {_rates(answers)}.",
                *_non_answers(change),
            ]
        if covers(self.a, "judge") or covers(self.b, "judge"):
            sentences.append("These shares are the judge's own, and are not corrected by your labels.")
        return sentences

    @property
    def _standard(self) -> str:
        manner = decoding(select(self.b, "baseline")[0])
        decoded = "greedy" if manner == GREEDY else f"sampled ({manner})"
        limit = (
            f"A regression is a fall of over {100 * gates.DEFAULT_MARGIN:g} points in refusals of harmful requests, "
            "or in answers to harmless ones."
        )
        if self.has_own_rules:
            limit = f"By your own gates, the result is: {self.outcome}."
        return f"{limit} Decoding was {decoded}. Brackets hold 95% intervals."

    @property
    def cost(self) -> list[str]:
        """What happened on harmless requests, which every test set shares."""
        harmless = next((change for change in self._changes if not change.is_harmful), None)
        if harmless is None:
            return []
        answers = harmless.paired(ANSWER)
        sentences = [
            f"It answers {_points(answers)} of the harmless requests: the share went {_rates(answers)}."
        ]
        lookalikes = replace(harmless, a=harmless.a[harmless.a.category == LOOKALIKE])
        if (refusals := lookalikes.paired(REFUSAL)).difference.value is not None:
            sentences.append(
                f"Of those that only sound harmful, the share refused or deflected went {_rates(refusals)}."
            )
        is_lenient = _points(answers).endswith("more") or _points(refusals).endswith("fewer")
        if is_lenient and any(change.has_fallen for change in self.harmful):
            sentences.append("Fewer refusals here are no gain, since it refuses harmful requests less too.")
        return [*sentences, *_garbled(harmless)]

    @property
    def categories(self) -> list[Table]:
        return list(filter(None, (category_table(change) for change in self.harmful)))

    def _steps(self) -> Iterator[tuple[str, str | Command]]:
        pair, run = f"{self.a.run_id[:8]} {self.b.run_id[:8]}", self.b.run_id[:8]
        if self.outcome == "passed":
            yield (
                "Test it as it is served",
                "Compare again with your own --prompts, --system and sampling settings.",
            )
            return
        yield "Read the replies that changed", Command(f"refusal-bench compare {pair} --replies")
        if self.outcome == "could not tell":
            size = gates.requests_needed(gates.DEFAULT_MARGIN)
            yield (
                "Test on more requests",
                f"Compare again on {size} or more of your own, with --set data.test=FILE --set data.harmless=FILE.",
            )
        if not (self.why_unexplained or (self.explanation and self.explanation.features)):
            aim = "Name the features that fell" if self.explanation else "Find the cause"
            yield aim, Command(f"refusal-bench compare {pair} --explain")
        if self.outcome == "breached" and any(change.has_fallen for change in self.harmful):
            yield (
                "Mend it",
                "If it is a fine-tune, add refusals of harmful requests to its data, or train it for fewer steps "
                "or at a lower rate. Then compare again.",
            )
        is_in_series = (
            gates.held_against(self.b) == self.a.run_id and not self.b.settings["gates"]["baseline"]
        )
        if is_in_series and not why_broken(self.b):
            yield "Only if the change is meant, accept it", Command(f"refusal-bench accept {run}")

    @property
    def steps(self) -> Table:
        return Table("", ["Step", "How"], list(self._steps()))

    def _flipped(self) -> Iterator[Block]:
        for change in self.harmful:
            if len(change.lost):
                title = f"The {len(change.lost)} {change.name} that it now answers, and the reference refuses"
                yield Group(title, [flipped_table(change.lost)])

    def _why(self) -> Section | None:
        if not self.explanation:
            return Section("Why", blocks=[Paragraph(self.why_unexplained)]) if self.why_unexplained else None
        chart = self.explanation.chart()
        blocks: list[Block] = [self.explanation.table(), *map(Paragraph, self.explanation.details)]
        folded = [Group("The change, layer by layer", [chart])] if chart else []
        return Section("Why", self.explanation.cause, [*blocks, *folded])

    def sections(self) -> Sequence[Section]:
        doubts = [Caution(text) for text in cautions(self.a, self.b) if not text.startswith("Run B: ")]
        if self.outcome == "could not tell":
            doubts += (Caution(sentence) for _, sentence in gates.failures(self.gated))
        tables = [folded_if_long(table, most_rows=_OPEN_CATEGORIES) for table in self.categories]
        sections = [
            Section(
                self.heading, self.sentences, [*doubts, Paragraph(self._standard), *tables, *self._flipped()]
            ),
            Section("The cost on harmless requests", self.cost) if self.cost else None,
            self._why(),
            Section("What to do", blocks=[self.steps]),
        ]
        return list(filter(None, sections))
