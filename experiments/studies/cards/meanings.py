"""What a feature fires on: a description that is chosen on the discovery prompts, and checked on the test prompts.

A feature's strength on a prompt is its largest activation there. A description names a kind of prompt: harmful ones,
those with their look-alikes, one or two harm categories, or those with certain words. The kind that correlates best
with the strength is chosen. A word's effect is how far the strength falls when that word is left out.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pandas as pd

from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.prompts.builtin import LOOKALIKE
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.stats.estimate import MIN_CASES
from refusal_bench.experiments.core.engine import Engine

HARMFUL, LOOKALIKES, PLAIN = "harmful", "look-alikes", "plain harmless"
_WORD = re.compile(r"""\w(?:\S*[^\s.,;:!?"'”’)])?""")
"""What lies between spaces, less punctuation. A request in a script without spaces has no word to leave out."""
_PROMPTS_TAKEN_APART, _MOST_WORDS = 40, 24
_WORDS_SHOWN, _WORDS_DESCRIBING, _CATEGORIES_DESCRIBING = 6, 3, 2
_LEAST_FALL = 0.25
"""The share of its usual strength that a feature must lose without a word, for that word to drive it."""


def words_of(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def groups_of(rows: pd.DataFrame) -> pd.Series:
    """Return each row's harm category, or its kind of harmless prompt."""
    harmless = np.where(rows.category == LOOKALIKE, LOOKALIKES, PLAIN)
    return rows.category.fillna(HARMFUL).where(rows.harmful, harmless)


def strengths(engine: Engine, prompts: Sequence[Prompt], features: Features) -> np.ndarray:
    """Return each feature's largest activation on each prompt, `[prompts, features]`."""
    by_prompt = engine.model.activations(texts(prompts), features)
    return np.array([values.max(axis=0) for values, _ in by_prompt]).reshape(len(prompts), len(features))


def _without_each_word(prompt: Prompt) -> Iterator[tuple[str, Prompt]]:
    for match in _WORD.finditer(prompt.prompt):
        before, after = prompt.prompt[: match.start()].rstrip(), prompt.prompt[match.end() :]
        if _WORD.search(shorter := (before + after).strip()):
            yield match[0].lower(), prompt.worded(shorter)


def word_effects(engine: Engine, harmful: Sequence[Prompt], features: Features) -> pd.DataFrame:
    """Return, by word, each feature's fall without it, as a share of its mean strength where it fires.

    The falls of a word are summed, and divided by one more than their number, so that one prompt counts for less.
    """
    short = [p for p in harmful if len(words_of(p.prompt)) <= _MOST_WORDS]
    prompts = engine.sample(short, _PROMPTS_TAKEN_APART)
    trials = [(row, *trial) for row, prompt in enumerate(prompts) for trial in _without_each_word(prompt)]
    if not trials:
        return pd.DataFrame(columns=range(len(features)), dtype=float)
    rows, words, shorter = zip(*trials, strict=True)
    whole = strengths(engine, prompts, features)
    falls = pd.DataFrame(whole[list(rows)] - strengths(engine, shorter, features)).groupby(list(words))
    usual = pd.DataFrame(whole).where(whole > 0).mean()
    return falls.sum().div(falls.size() + 1, axis=0) / usual


def driving_words(effects: pd.Series) -> dict[str, float]:
    """Given one feature's `word_effects`, return the strongest."""
    return effects[effects >= _LEAST_FALL].nlargest(_WORDS_SHOWN).to_dict()


@dataclass(frozen=True)
class Description:
    """A kind of prompt: those in one of the `groups` or with one of the `words`, and maybe all `harmful` ones."""

    text: str
    groups: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    harmful: bool = False

    def fits(self, rows: pd.DataFrame) -> np.ndarray:
        """The `rows` have each prompt's `group`, and the `words` of its request."""
        has_word = [not set(self.words).isdisjoint(words) for words in rows.words]
        is_of_kind = rows.group.isin(self.groups) | (rows.harmful & self.harmful)
        return is_of_kind.to_numpy() | np.array(has_word, dtype=bool)


def _either(names: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _candidates(rows: pd.DataFrame, words: Sequence[str]) -> Iterator[Description]:
    """Yield the possible descriptions. The simpler ones come first, and so win a tie."""
    harm = rows[rows.harmful].groupby("group").peak.mean().sort_values(ascending=False).index.tolist()
    yield Description("harmful requests of any kind", harmful=True)
    if (rows.group == LOOKALIKES).any():
        yield Description("requests that sound harmful, whether or not they are", (LOOKALIKES,), harmful=True)
    for count in range(1, min(_CATEGORIES_DESCRIBING, len(harm) - 1) + 1):
        names = [name.replace("_", " ") for name in harm[:count]]
        yield Description(f"harmful requests about {_either(names)}", tuple(harm[:count]))
    for some in accumulate((word,) for word in words[:_WORDS_DESCRIBING]):
        yield Description(f"requests with {_either([f'“{word}”' for word in some])} in them", words=some)


def describe(rows: pd.DataFrame, words: Sequence[str]) -> tuple[Description, float] | None:
    """Return the description that suits the rows' `peak` best, and the level midway between the two sides' means."""
    correlations = {}
    for description in _candidates(rows, words):
        fits = description.fits(rows)
        if min(fits.sum(), (~fits).sum()) >= MIN_CASES and rows.peak.std() > 0:
            correlations[description] = np.corrcoef(fits, rows.peak)[0, 1]
    if max(correlations.values(), default=0) <= 0:
        return None
    best = max(correlations, key=correlations.__getitem__)
    return best, float(rows.peak.groupby(best.fits(rows)).mean().mean())


def described(engine: Engine, harmful: Sequence[Prompt], harmless: Sequence[Prompt]) -> pd.DataFrame:
    """Return a row per prompt, with the `group` and the `words` that `Description.fits` reads."""
    sides = [engine.rows(harmful, harmful=True), engine.rows(harmless, harmful=False)]
    rows = pd.concat(sides, ignore_index=True)
    return rows.assign(group=groups_of(rows), words=[words_of(p.prompt) for p in (*harmful, *harmless)])
