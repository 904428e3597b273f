"""A card for each reported feature: where it fires, how often, and the tokens that it promotes."""

import json
import math
from typing import Any

from refusal_bench.reports.document import Block, Group, Link, Paragraph, Section, Table, Tokens
from refusal_bench.reports.results import format_measurement, format_number, format_share, select
from refusal_bench.tracking.records import Measurement, Metric, Result, Run

_RATES = [
    Metric(
        f"{side}_firing_rate",
        f"Fires on {side} prompts",
        f"The share of {side} test prompts in which the feature is active on at least one token.",
    )
    for side in ("harmful", "harmless")
]
_READING = (
    "A card shows the test prompts on which its feature is strongest, with the chat template's closing tokens. "
    "The small number after a shaded token is its activation. "
    "The promoted tokens are those whose logits its direction raises most, leaving out "
    "what later layers do with it, so they say less about an early feature. ↵ is a line break."
)
_INTRO = (
    "A feature is named by its layer and its index in that layer's SAE, as in L20/7. Cards are ranked by effect: the "
    "attribution by which cossim_ap ranks features."
)


def _effects(run: Run, result: Result) -> dict[str, float]:
    """The first release stored none with its cards, and steering has those of the cossim_ap features."""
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
        if cards and (top := cards[0]["feature"]) in effects:
            harmful, harmless = (format_share(Measurement(m.key, **cards[0][m.key])) for m in _RATES)
            findings.append(
                f"On {result.dataset}, the top feature is {top}. It fires on {harmful} of harmful prompts and "
                f"{harmless} of harmless ones."
            )
        shown = [_card(card, rank, effects.get(card["feature"])) for rank, card in enumerate(cards, 1)]
        if shown:
            blocks.append(Group(f"The features on {result.dataset} ({len(cards)})", shown))
    if not blocks:
        return None
    return Section("Feature cards", findings, [Paragraph(_INTRO), Paragraph(_READING), *blocks])


def _card(card: dict[str, Any], rank: int, effect: float | None) -> Group:
    columns = [metric.label for metric in _RATES]
    cells: list[str | Link] = [format_measurement(Measurement(m.key, **card[m.key])) for m in _RATES]
    if card["neuronpedia"]:
        columns.append("More")
        cells.append(Link("Neuronpedia", card["neuronpedia"]))
    promoted = ", ".join(json.dumps(token, ensure_ascii=False) for token in card["promotes"])
    blocks: list[Block] = [
        Table(f"How often {card['feature']} fires.", columns, [cells], metrics=_RATES),
        Paragraph(f"It promotes {promoted}."),
    ]
    peaks = [max(example["activations"]) for example in card["examples"]]
    for example, peak in zip(card["examples"], peaks, strict=True):
        label = f"{'Harmful' if example['harmful'] else 'Harmless'} prompt, peak {format_number(peak)}"
        tokens = [token.replace("\n", "↵") for token in example["tokens"]]
        blocks.append(Tokens(tokens, example["activations"], label, max(peaks)))
    if not peaks:
        blocks.append(Paragraph("It fires on none of the test prompts."))
    sets = "; ".join(card["sets"]).replace("; harm: ", ", ")
    name = f"{card['feature']} ({sets})"
    return Group(name if effect is None else f"{rank}. {name}, effect {effect:.3g}", blocks)
