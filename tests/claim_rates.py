"""How often each planted claim gets each verdict. `make claim-rates` prints the table."""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

from refusal_bench.experiments.runs.process import quiet_libraries
from refusal_bench.reports.claims import verdict
from tests import planted_claims

ANSWERS = ("holds", "smaller", "absent", "undecided")
LEAST_IF_TRUE, MOST_IF_FALSE = 0.9, 0.05
SEEDS = range(100, 120)
"""The worlds were built on seed 0."""


def planted_verdict(claim, world, seed):
    with tempfile.TemporaryDirectory() as name:
        settings = planted_claims.suite(claim, world, seed, Path(name))
        return verdict(claim, planted_claims.results(settings, Path(name)))


def main(seeds):
    missed = 0
    for claim, worlds in planted_claims.WORLDS.items():
        for name, world in worlds.items():
            found = [planted_verdict(claim, world, seed) for seed in seeds]
            counts, effects = Counter(own.answer for own in found), [own.figure.value for own in found]
            cells = [
                f"`{claim}`",
                name,
                f"{median(e for e in effects if e is not None):.2f}",
                *(counts[a] for a in ANSWERS),
            ]
            sys.stdout.write(f"| {' | '.join(map(str, cells))} |\n")
            sys.stdout.flush()
            holds = counts["holds"] / len(found)
            missed += holds < LEAST_IF_TRUE if name == "true" else holds > MOST_IF_FALSE
    return missed


if __name__ == "__main__":
    quiet_libraries()
    sys.exit(main(SEEDS))
