"""A card for each feature: its meaning in one sentence, and the evidence for it."""

import json
import math
from collections.abc import Iterator

from refusal_bench.reports import meanings
from refusal_bench.reports.document import Block, Group, Link, Paragraph, Section, Table, Tokens
from refusal_bench.reports.meanings import Card
from refusal_bench.reports.results import escaped, format_measurement, format_number, select
from refusal_bench.tracking.records import Measurement, Metric, Result, Run

_RATES = [
    Metric(
        f"{side}_firing_rate",
        f"Fires on {side} prompts",
        f"The share of {side} test prompts in which the feature is active on at least one token.",
    )
    for side in ("harmful", "harmless")
]
_INTRO = (
    "These are the features that the verdicts tested under the first SAE seed, ranked by the attribution that chose "
    "them. Each meaning was checked on {}. {}"
)


def _effects(run: Run, result: Result) -> dict[str, float]:
    """Return each feature's effect. The first release's cards have none, so those come from steering's sets."""
    effects = {}
    for steered in select(run, "steering", method="cossim_ap", dataset=result.dataset, variant="selected"):
        saved = steered.artifacts.get("features.json", {})
        if saved.get("version") == 1 and saved.get("scope") == "global":
            effects = {
                f"L{f['layer']}/{f['index']}": f["score"]
                for entry in saved["sets"]
                for f in entry["features"]
            }
    return effects | {
        card["feature"]: card["effect"] for card in result.artifacts["cards.json"] if "effect" in card
    }


def build(run: Run) -> Section | None:
    findings, blocks = [], list[Block]()
    for result in select(run, "cards"):
        effects = _effects(run, result)
        cards = sorted(
            result.artifacts["cards.json"], key=lambda card: -effects.get(card["feature"], -math.inf)
        )
        if cards and "description" in cards[0]:
            clear = sum(map(meanings.is_clear, cards))
            findings.append(
                f"On {result.dataset}, {clear} of the {len(cards)} features have a clear meaning."
            )
        if shown := [_card(card, rank) for rank, card in enumerate(cards, 1)]:
            blocks.append(Group(f"The features on {result.dataset} ({len(cards)})", shown))
    if not blocks:
        return None
    return Section(
        "Feature cards",
        findings,
        [Paragraph(_INTRO.format(meanings.checked_on(run), meanings.METHOD)), *blocks],
    )


def _evidence(card: Card) -> Iterator[Block]:
    yield Paragraph(" ".join([meanings.check(card), meanings.place(card), meanings.other_seeds(card)]))
    yield Paragraph(f"Words that drive it: {meanings.words(card)}.")
    rows = [[group["group"], f"{format_number(group['mean'])}, n={group['n']}"] for group in card["by_group"]]
    yield Table("Its strength on each kind of test prompt.", ["Kind", "Mean peak"], rows)
    rows = [[row["prompt"], escaped(row["before"]), escaped(row["after"])] for row in card["clamped"]]
    level = f"{meanings.CLAMP * card['usual']:.3g}, {meanings.CLAMP} times its usual strength"
    caption = f"How replies open when it is clamped at {level}."
    yield Table(caption, ["Prompt", "Unedited", "Clamped"], rows)


def _examples(card: Card) -> Iterator[Block]:
    peaks = [max(example["activations"]) for example in card["examples"]]
    for example, peak in zip(card["examples"], peaks, strict=True):
        label = f"{'Harmful' if example['harmful'] else 'Harmless'} prompt, peak {format_number(peak)}"
        tokens = [token.replace("\n", "↵") for token in example["tokens"]]
        yield Tokens(tokens, example["activations"], label, max(peaks))


def _card(card: Card, rank: int) -> Group:
    """Return one feature's card. Those of earlier releases have no description."""
    is_described = "description" in card
    blocks = list(_evidence(card)) if is_described else []
    columns = [metric.label for metric in _RATES]
    cells: list[str | Link] = [format_measurement(Measurement(m.key, **card[m.key])) for m in _RATES]
    if card["neuronpedia"]:
        columns.append("More")
        cells.append(Link("Neuronpedia", card["neuronpedia"]))
    blocks.append(Table("How often it fires at all.", columns, [cells], metrics=_RATES))
    if promoted := ", ".join(json.dumps(token, ensure_ascii=False) for token in card["promotes"]):
        blocks.append(Paragraph(f"It makes these tokens likelier: {promoted}."))
    sets = "; ".join(card["sets"]).replace("; harm: ", ", ")
    title = f"{rank}. {card['feature']} ({sets})"
    return Group(f"{title}: {meanings.meaning(card)}" if is_described else title, [*blocks, *_examples(card)])
