"""`make coverage`: how often each kind of 95% interval holds the truth. It fails if any does under 92% of the time.

Words given as arguments choose the kinds whose names have them.
"""

import sys

from tools.coverage import classifiers, comparisons, means, rates
from tools.coverage.measuring import BAR, SIZES, Effort, measure

KINDS = rates.KINDS | means.KINDS | classifiers.KINDS | comparisons.KINDS
LIMITS = {
    "bootstrap, noise twice the signal": (10,),
    "mean, very heavy tail": SIZES,
    "across 5 draws, one in ten wild": (100,),
    "dealt seeds, a few of them wild": SIZES,
}
"""The sizes at which a kind is known to fall short. They are shown with a star, and not held to the bar."""


def _say(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)  # noqa: T201


def main(words: list[str], effort: Effort) -> list[str]:
    """Prints the worst coverage of each kind, and its mean width in brackets. Returns what fell short."""
    _say("Kind", *(f"n = {n}" for n in SIZES), "Not estimable")
    _say(*["---"] * (len(SIZES) + 2))
    short = []
    for kind, cases in KINDS.items():
        if words and not any(word in kind for word in words):
            continue
        rows = {n: measure(cases, n, effort) for n in SIZES}
        lost = ", ".join(
            f"{1 - row.estimable:.0%} at {n}" for n, row in rows.items() if row.estimable < 0.995
        )
        limits = LIMITS.get(kind, ())
        _say(
            kind,
            *(f"{r.worst.coverage:.1%}{'*' * (n in limits)} ({r.width:.2f})" for n, r in rows.items()),
            lost,
        )
        short += [
            f"{kind} covers {row.worst.coverage:.1%} at n = {n}: {row.worst.case}"
            for n, row in rows.items()
            if n not in limits and row.worst.coverage < BAR
        ]
    return short


if __name__ == "__main__":
    sys.exit("\n".join(main(sys.argv[1:], Effort())) or 0)
