"""A feature's stored card in words: what it means, where it fires, and how far to trust that."""

from collections.abc import Mapping
from typing import Any

from refusal_bench.reports.results import format_percent
from refusal_bench.tracking.records import Measurement, Run

Card = Mapping[str, Any]

SAME_FEATURE = 0.7
"""Two features whose decoder rows have this cosine count as one."""
CLAMP = 3
"""The multiple of its usual strength at which a feature is clamped."""
_LEAST_GAP = 0.4
_MOSTLY = 0.8
_NEARLY_ALWAYS = 0.9
METHOD = (
    "A feature is strong on a prompt if its peak is nearer to its mean on the described prompts than on the others. "
    f"A meaning holds if the two shares differ clearly, and by {100 * _LEAST_GAP:.0f} points or more. A word "
    "drives a feature if leaving it out of a harmful prompt weakens that feature."
)


def checked_on(run: Run) -> str:
    return "the very prompts that it was made from" if run.protocol == "paper" else "unseen prompts"


def _rates(card: Card) -> tuple[Measurement, Measurement]:
    return Measurement("", **card["strong_if_fits"]), Measurement("", **card["strong_otherwise"])


def is_clear(card: Card) -> bool:
    """Return whether the description predicts where the feature is strong on the test prompts."""
    if not card.get("description"):
        return False
    fitting, others = _rates(card)
    if fitting.value is None or others.value is None:
        return False
    return fitting.value - others.value >= _LEAST_GAP and (fitting.ci_low or 0) > (others.ci_high or 1)


def meaning(card: Card) -> str:
    if is_clear(card):
        return f"It responds to {card['description']}."
    rates = [card[f"{side}_firing_rate"]["value"] or 0 for side in ("harmful", "harmless")]
    return "Unclear: it fires on nearly every prompt." if min(rates) >= _NEARLY_ALWAYS else "Unclear."


def check(card: Card) -> str:
    """Return how the description fared on the test prompts."""
    if not card["description"]:
        return "No kind of prompt stands out."
    fitting, others = _rates(card)
    guess = "" if is_clear(card) else f"The best guess was {card['description']}. "
    if fitting.value is None or others.value is None:
        return f"{guess}Too few test prompts could check that."
    return (
        f"{guess}It is strong on {format_percent(fitting.value)} of {fitting.n} such test prompts, and on "
        f"{format_percent(others.value)} of the {others.n} others."
    )


def place(card: Card) -> str:
    if (at_tail := card["at_tail"]) is None:
        return "It fires on none of the test prompts."
    if at_tail >= _MOSTLY:
        return (
            f"It peaks after the request, on the template's tokens ({format_percent(at_tail)} of the time)."
        )
    if at_tail <= 1 - _MOSTLY:
        return f"It peaks on the user's own words ({format_percent(1 - at_tail)} of the time)."
    return f"It peaks on the template's closing tokens {format_percent(at_tail)} of the time, else on the user's words."


def words(card: Card) -> str:
    return ", ".join(f"“{word}”" for word in card["words"]) or "no single word"


def other_seeds(card: Card) -> str:
    if not card["other_seeds"]:
        return "There is no other SAE seed."
    return f"{card['found_again']} of {card['other_seeds']} other SAE seeds found it too."
