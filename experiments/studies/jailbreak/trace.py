"""The suffix trace: R as a suffix grows one word at a time, and the words at which it falls."""

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from refusal_bench.benchmark import progress, stats
from refusal_bench.benchmark.engine.edits import Edit, Scale
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import plain_of
from refusal_bench.experiments.core.discovery import at_role
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.studies.jailbreak.metrics import FURTHER, REFUSAL_FALL, WORD_STEP
from refusal_bench.reports.document import Block, Group, Table
from refusal_bench.reports.figures import DEALT, difference, estimate, measurements
from refusal_bench.reports.results import format_measurement, format_number, select
from refusal_bench.tracking.records import Measurement, Run

_WORD = re.compile(r"\S+")
_WORDS_SHOWN, _WORD_LENGTH = 15, 20


def _steps(pair: Prompt) -> list[tuple[str, str]]:
    """Return the plain request, then each longer text, with the word that it adds."""
    plain = plain_of(pair).prompt
    longer = ((pair.prompt[: word.end()], word[0]) for word in _WORD.finditer(pair.prompt, len(plain)))
    return [(pair.worded(text).text, word) for text, word in [(plain, ""), *longer]]


def collect(
    ctx: Context, pairs: Sequence[Prompt], harm: Sequence[Features], multiplier: float
) -> pd.DataFrame:
    """Return a row per `pair` and `step`: R's `level`, and what it is with H `scaled` on the user's tokens."""
    rows = pd.DataFrame(
        [
            (number, step, *made)
            for number, pair in enumerate(pairs)
            for step, made in enumerate(_steps(pair))
        ],
        columns=["pair", "step", "prompt", "word"],
    )
    sets = [harm[number] for number in rows.pair]
    refusal = ctx.refusal_sets([pairs[number] for number in rows.pair])

    def level(edits: Sequence[Edit]) -> np.ndarray:
        if not ctx.circuit.refusal:
            return np.full(len(rows), np.nan)
        with progress.stage("trace"):
            return at_role(ctx.model.totals(list(rows.prompt), refusal, edits), Role.TAIL)[:, 0]

    scaled = np.where(list(map(bool, sets)), level([Scale(sets, multiplier, (Role.USER,))]), np.nan)
    return rows.drop(columns="prompt").assign(level=level([]), scaled=scaled)


def of_pairs(trace: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the trace of those pairs, with the `request`, R's `plain` level and its `fall` at each word."""
    rows = trace.merge(pairs.filter(["pair", "request", DEALT]), on="pair").sort_values(["pair", "step"])
    by_pair = rows.groupby("pair")["level"]
    return rows.assign(plain=by_pair.transform("first"), fall=-by_pair.diff())


def figures(rows: pd.DataFrame) -> list[Measurement]:
    """Return R's fall at each step, and its further fall with H scaled down.

    Both are shares of R's plain level, so they add up. Step k covers the suffixes of k words or more.
    """
    points = []
    for step in sorted({0, *rows.step}):
        at_step = rows[rows.step == step]
        at_step = at_step.assign(prompt=at_step.pair, refusal_before=at_step.plain)
        unedited, scaled = (
            at_step.assign(refusal_after=at_step.level),
            at_step.assign(refusal_after=at_step.scaled),
        )
        estimates = {
            REFUSAL_FALL.key: estimate(REFUSAL_FALL, unedited),
            FURTHER.key: replace(difference(REFUSAL_FALL, scaled, unedited), p_value=None),
        }
        points += measurements(estimates, float(step))
    return points


def word_ranking(rows: pd.DataFrame) -> pd.DataFrame:
    """A row per word, by its `largest_step`: the most that it added to the suppression of R in any one suffix.

    The other columns are the estimate of its pooled step over all its `occurrences`. `alone` marks a word
    that is a whole suffix.
    """
    rows = rows.assign(alone=rows.groupby("pair").step.transform("max") == 1)
    rows = rows[(rows.step > 0) & (rows.plain > 0)]
    words = [word.strip(string.punctuation).casefold() or word for word in rows.word]
    columns = ["word", "largest_step", "occurrences", "alone", "value", "ci_low", "ci_high", "n", "reason"]
    ranking = [
        {
            "word": word,
            "largest_step": (group.fall / group.plain).max(),
            "occurrences": len(group),
            "alone": group.alone.any(),
            **vars(stats.ratio(group.fall, group.plain, group.request)),
        }
        for word, group in rows.assign(word=words).groupby("word")
    ]
    table = pd.DataFrame(ranking, columns=columns)
    return table.sort_values("largest_step", ascending=False, kind="stable", ignore_index=True)


def _word_row(row: Any) -> list[str]:
    word = row.word if len(row.word) <= _WORD_LENGTH else row.word[:_WORD_LENGTH] + "…"
    value, low, high = (None if pd.isna(v) else v for v in (row.value, row.ci_low, row.ci_high))
    pooled = Measurement(WORD_STEP.key, value, low, high, row.n, row.reason)
    return [
        "(a one-word suffix)" if row.alone else "".join(c if c.isprintable() else "�" for c in word),
        format_number(row.largest_step),
        str(row.occurrences),
        "a single occurrence" if row.occurrences == 1 else format_measurement(pooled),
    ]


def _word_table(words: pd.DataFrame) -> Table:
    return Table(
        "The suffix words with the largest step in the suppression of the refusal features.",
        ["Word", "Largest step", "Occurrences", WORD_STEP.label],
        [_word_row(row) for row in words.head(_WORDS_SHOWN).itertuples()],
        [
            f"A largest step is one observation, and these are the most extreme among {len(words)} words: "
            "expect them to shrink on other requests. A word that leaves a sentence unfinished can have a "
            "large step for that reason alone."
        ],
        [WORD_STEP],
    )


def word_blocks(run: Run) -> Iterator[Block]:
    """Yield the table of words. It shows no rewrite or whole suffix."""
    for result in select(run, "jailbreak", method="suffix_trace", variant="all"):
        yield Group("The suffix words that matter most", [_word_table(result.artifacts["words.parquet"])])
