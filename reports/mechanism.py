"""The section that opens a report: the path from the user's words to a refusal, as a picture and a few sentences."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from refusal_bench.reports import meanings
from refusal_bench.reports.canvas import canvas, figure_of
from refusal_bench.reports.document import Chart, Link, Section, Table
from refusal_bench.reports.meanings import Card
from refusal_bench.reports.results import format_counts, format_percent, format_share, select
from refusal_bench.tracking.records import Measurement, Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TITLE = "Why it refuses"
MECHANISM_FILE = "mechanism.json"
MAIN_FEATURES = 3
READS, CARRIES, CAUSES = "reads", "carries", "causes"
ALL, WHOLE = "all", "whole"
"""Two sources of an effect besides single features: the whole feature set, and the whole harm signal."""

_HARM, _REFUSAL, _GREY = "#0b5cad", "#b3401a", "#4b535d"
_WIDEST_EDGE = 26

Effects = Mapping[str, Measurement]


@dataclass(frozen=True)
class Mechanism:
    """Each step's estimable effects by their source, and the cards by their feature."""

    reads: Effects
    carries: Effects
    causes: Effects
    cards: Mapping[str, Card]
    harm_features: int
    refusal_features: int

    def main(self, effects: Effects) -> list[Card]:
        return [self.cards[source] for source in effects if source in self.cards]

    @property
    def harm_layers(self) -> list[int]:
        """The layers at which the edit's effect is clearly above 0, and at least half of its largest effect."""
        most = max((effect.value or 0 for effect in self.reads.values()), default=0)
        sure = {layer: effect for layer, effect in self.reads.items() if (effect.ci_low or 0) > 0}
        return [int(layer) for layer, effect in sure.items() if 2 * (effect.value or 0) >= most]


def mechanism_of(run: Run) -> Mechanism | None:
    for result in (r for r in select(run, "cards") if MECHANISM_FILE in r.artifacts):
        stored = result.artifacts[MECHANISM_FILE]
        reads, carries, causes = (
            {
                source: Measurement(step, **effect)
                for source, effect in stored["effects"].get(step, {}).items()
                if effect["value"] is not None
            }
            for step in (READS, CARRIES, CAUSES)
        )
        cards = {card["feature"]: card for card in result.artifacts["cards.json"]}
        if ALL in causes:
            return Mechanism(
                reads, carries, causes, cards, stored["harm_features"], stored["refusal_features"]
            )
    return None


def _sentences(path: Mechanism, run: Run) -> Iterator[str]:
    if layers := path.harm_layers:
        span = f"layers {layers[0]} to {layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"
        best = max(layers, key=lambda layer: path.reads[str(layer)].value or 0)
        yield (
            f"The model reads harm from the user's words in {span}. Flipping the harm signal in those words at layer "
            f"{best} removes {format_share(path.reads[str(best)])} of the refusal direction, its overall signal to "
            "refuse."
        )
    else:
        yield "No layer was found in which the model reads harm from the user's words."
    if ALL in path.carries:
        whole = path.carries.get(WHOLE)
        against = (
            f", against {format_percent(whole.value)} for flipping the whole harm signal" if whole else ""
        )
        yield (
            f"{path.harm_features} harm features fire on those words. Removing them lowers the refusal features by "
            f"{format_share(path.carries[ALL])}{against}."
        )
    main = path.main(path.causes)
    at_tail = all((card["at_tail"] or 0) >= 0.5 for card in main)
    where = " The main ones peak after the request, on the chat template's closing tokens." * at_tail
    yield (
        f"Removing the {path.refusal_features} refusal features has {format_share(path.causes[ALL])} of the effect "
        f"that removing the whole direction has on the odds of a refusal.{where}"
    )
    shown = [*main, *path.main(path.carries)]
    clear = sum(map(meanings.is_clear, shown))
    trust = (
        f"Of the {len(shown)} features below, {clear} have a meaning that held on {meanings.checked_on(run)}"
    )
    if any(card["other_seeds"] for card in shown):
        again = sum(2 * card["found_again"] > card["other_seeds"] for card in shown)
        trust += f", and {again} came back in most retrainings of the SAEs"
    yield f"{trust}. These effects are of one SAE training, with no control."


def _box(ax: "Axes", x: float, y: float, title: str, text: str, colour: str, width: float = 0.235) -> None:
    from matplotlib.patches import Rectangle

    height = 0.135 if text else 0.05
    corner = x - width / 2, y - height
    ax.add_patch(
        Rectangle(corner, width, height, facecolor="white", edgecolor=colour, linewidth=1.3, zorder=2)
    )
    ax.text(x, y - 0.026, title, color=colour, weight="bold", ha="center", va="center", fontsize=10)
    lines = textwrap.fill(text, 19, max_lines=3, placeholder="…")
    ax.text(x, y - 0.09, lines, ha="center", va="center", fontsize=8.5, linespacing=1.1)


def _short_meaning(card: Card) -> str:
    if not meanings.is_clear(card):
        return "unclear"
    return card["description"].removeprefix("harmful requests about ")


def _row(
    ax: "Axes", path: Mechanism, effects: Effects, top: float, count: int, colour: str, name: str
) -> None:
    """Draw the main features and their whole set, each with an edge down that is as wide as its effect."""
    sources = [source for source in effects if source != WHOLE]
    for place, source in enumerate(sources):
        x, effect = (place + 0.5) / len(sources), effects[source]
        if source == ALL:
            _box(ax, x, top, f"All {count}", f"{name} features together", colour)
        else:
            _box(ax, x, top, source, _short_meaning(path.cards[source]), colour)
        value, is_sure = effect.value or 0, (effect.ci_low or 0) > 0
        width = 1 + _WIDEST_EDGE * min(1, value) if is_sure else 1
        ends, line = [top - 0.135, top - 0.215], "-" if is_sure else ":"
        ax.plot([x, x], ends, color=colour, alpha=0.6, zorder=1, lw=width, ls=line, solid_capstyle="butt")
        ax.text(x + 0.012 + width / 750, top - 0.175, format_percent(value), va="center", fontsize=9.5)


def _layers(ax: "Axes", path: Mechanism) -> None:
    """Draw a bar for each layer: how much refusal is lost when the harm signal is flipped there."""
    ax.text(0, 1, "1. Refusal signal lost when harm is flipped, by layer", weight="bold", va="top")
    most = max([1.0, *(effect.value or 0 for effect in path.reads.values())])
    for place, (layer, effect) in enumerate(path.reads.items()):
        x, height = (place + 0.5) / len(path.reads), 0.075 * max(0, effect.value or 0) / most
        colour = _HARM if int(layer) in path.harm_layers else "#b9c0c8"
        ax.bar(x, height, 0.6 / len(path.reads), bottom=0.855, color=colour, linewidth=0)
        ax.text(
            x, 0.86 + height, format_percent(effect.value), ha="center", va="bottom", fontsize=8, color=_GREY
        )
        ax.text(x, 0.848, layer, ha="center", va="top", fontsize=9)


def _picture(path: Mechanism, sentences: Sequence[str]) -> Chart:
    with canvas(5.3) as ax:
        ax.set(xlim=(0, 1), ylim=(0, 1))
        ax.axis("off")
        _layers(ax, path)
        ax.text(0, 0.755, "2. Refusal features lost without a harm feature", weight="bold", va="bottom")
        _row(ax, path, path.carries, 0.745, path.harm_features, _HARM, "harm")
        if path.carries:
            _box(ax, 0.5, 0.53, "The refusal features", "", _REFUSAL, 0.985)
        else:
            ax.text(0.5, 0.65, "No effect of a harm feature could be measured.", ha="center", color=_GREY)
        ax.text(0, 0.41, "3. Refusal lost without a refusal feature", weight="bold", va="bottom")
        _row(ax, path, path.causes, 0.4, path.refusal_features, _REFUSAL, "refusal")
        _box(ax, 0.5, 0.185, "The reply opens with a refusal", "", _GREY, 0.985)
        ax.set_ylim(0.12, 1)
    counts = format_counts(path.causes.values())
    caption = (
        "A thicker line is a larger effect, and a dotted one may be none. A feature is named by its layer and its "
        f"index in that layer's sparse autoencoder (SAE). Harmful test prompts, {counts}."
    )
    return Chart(figure_of(ax), caption, f"The path to a refusal. {' '.join(sentences)}")


def _table(path: Mechanism) -> Table:
    rows: list[list[str | Link]] = []
    for name, effects in {"refusal": path.causes, "harm": path.carries}.items():
        for card in path.main(effects):
            label = f"{card['feature']}, a {name} feature"
            first = Link(label, card["neuronpedia"]) if card["neuronpedia"] else label
            trust = f"{meanings.check(card)} {meanings.other_seeds(card)}"
            rows.append([first, meanings.meaning(card), meanings.words(card), trust])
    columns = ["Feature", "What it means", "Words that drive it", "How far to trust that"]
    return Table("The main features", columns, rows, [meanings.METHOD])


def build(run: Run) -> Section | None:
    if not (path := mechanism_of(run)):
        return None
    sentences = list(_sentences(path, run))
    return Section(TITLE, sentences, [_picture(path, sentences), _table(path)])
