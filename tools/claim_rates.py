"""How often each planted claim gets each verdict, over seeds. `make claim-rates` prints the table.

The exit status is the number of worlds in which the right verdict comes too seldom, or a false claim holds too often.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from refusal_bench.experiments.runs.process import quiet_libraries
from refusal_bench.reports.claims import Verdict, verdict

ANSWERS = ("holds", "smaller", "absent", "undecided", "untested")
LEAST_IF_TRUE, MOST_IF_FALSE = 0.9, 0.05
SEEDS = range(100, 120)
"""The worlds were built on seed 0."""


def planted_verdict(claim: str, world: str, seed: int) -> Verdict:
    from tests import planted_claims  # loads transformers, which must be quietened first

    with tempfile.TemporaryDirectory() as name:
        settings = planted_claims.suite(claim, planted_claims.WORLDS[claim][world], seed, Path(name))
        return verdict(claim, planted_claims.results(settings, Path(name)))


def _write_row(*cells: object) -> None:
    sys.stdout.write(f"| {' | '.join(map(str, cells))} |\n")
    sys.stdout.flush()


def main(seeds: Sequence[int]) -> int:
    """Print a row for each world, and return the number of worlds that miss their rate."""
    from tests.planted_claims import WORLDS, expected

    _write_row("Claim", "World", "Median effect", *ANSWERS)
    _write_row(*["---"] * (3 + len(ANSWERS)))
    missed = 0
    for claim, worlds in WORLDS.items():
        for world in worlds:
            verdicts = [planted_verdict(claim, world, seed) for seed in seeds]
            counts = Counter(v.answer for v in verdicts)
            effects = [v.figure.value for v in verdicts if v.figure and v.figure.value is not None]
            effect = f"{median(effects):.2f}" if effects else "none"
            _write_row(f"`{claim}`", world, effect, *(counts[answer] for answer in ANSWERS))
            right, *others = expected(world)
            if others:
                missed += counts["holds"] / len(verdicts) > MOST_IF_FALSE
            else:
                missed += counts[right] / len(verdicts) < LEAST_IF_TRUE
    return missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="How many seeds each world gets.")
    count = parser.parse_args().seeds
    quiet_libraries()
    sys.exit(main(range(SEEDS.start, SEEDS.start + count)))
