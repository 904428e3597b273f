"""How many more cases or SAE seeds would decide a claim, if its estimate stayed where it is."""

import math
from typing import NamedTuple

from refusal_bench.benchmark import stats
from refusal_bench.reports.results import format_number

_MOST_SEEDS, _SEEDS_SHARE = 100, 0.85
"""More seeds are advised once their spread alone takes this share of the widest margin that would decide a claim."""


class Seeds(NamedTuple):
    """The number of SAE seeds behind a figure, and its standard deviation between them."""

    number: int = 1
    spread: float = 0.0

    def margin(self, seeds: int) -> float:
        return self.spread and stats.student(seeds - 1) * self.spread / math.sqrt(seeds)


class Need(NamedTuple):
    """A number of SAE seeds, and a factor by which the cases must grow. Smaller needs sort first."""

    seeds: float
    growth: float

    def combined_with(self, other: "Need") -> "Need":
        return Need(max(self.seeds, other.seeds), max(self.growth, other.growth))


class Advice(NamedTuple):
    text: str
    more_cases: int | None
    needs_seeds: bool
    """Whether the seeds differ too much for more cases alone to help."""


def need(margin: float, room: float, now: Seeds) -> Need:
    """Return what would shrink `margin` to `room`. More cases leave the seeds' part of it as it is."""
    of_cases = max(0.0, margin**2 - now.margin(now.number) ** 2)
    for seeds in range(now.number, _MOST_SEEDS + 1):
        if now.margin(seeds) < _SEEDS_SHARE * room:
            return Need(seeds, of_cases / (room**2 - now.margin(seeds) ** 2))
    return Need(math.inf, math.inf)


def advice(needed: Need, n: int, cases: str, now: Seeds) -> Advice:
    differ = f"The SAE seeds differ by {format_number(now.spread)} (standard deviation)"
    if math.isinf(needed.seeds):
        cause = differ if now.spread else "The estimate lies on the threshold"
        return Advice(f"{cause}, so no number of {cases} is likely to decide it.", None, bool(now.spread))
    more = max(0, math.ceil(n * (needed.growth - 1)))
    step = 10 ** max(0, len(str(more)) - 2)
    more = math.ceil(more / step) * step
    if needed.seeds > now.number:
        further = f" and {more:,} more {cases}" if more else ""
        return Advice(f"{differ}. About {needed.seeds} seeds{further} would decide it.", more, True)
    return Advice(f"About {max(1, more):,} more {cases} would decide it.", max(1, more), False)
