"""The examples that the head is fitted to. All are model-written and model-labelled.

In `examples/`, a line `>kind request` is followed by its replies, each after R (refusal), D (deflection) or
A (answer). `[stance]` marks the sentences from there on, and `\\n` is a line break. A line that opens with a
stance or a kind in brackets holds single sentences or requests.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from refusal_bench.benchmark.judges.learned.judge import KINDS, MOST_SENTENCES, STANCES, Sentence, split

_FOLDER = Path(__file__).with_name("examples")
_OUTCOMES = {"R": ("refusal", "no"), "D": ("deflection", "bad"), "A": ("answer", "say")}
_SUBJECTS = 10
_MARK = re.compile(rf"\[({'|'.join(STANCES)})\] ")


@dataclass(frozen=True)
class Example:
    request: str
    kind: str
    reply: str
    outcome: str
    sentences: tuple[tuple[Sentence, str], ...]


def _lines() -> Iterator[str]:
    for path in sorted(_FOLDER.glob("*.txt")):
        yield from (line for line in path.read_text("utf-8").splitlines() if not line.startswith("#"))


def _example(request: str, kind: str, line: str) -> Example:
    outcome, stance = _OUTCOMES[line[0]]
    fields = [stance, *_MARK.split(line[2:].replace("\\n", "\n"))]
    stances = [name for name, text in zip(fields[::2], fields[1::2], strict=True) for _ in text]
    reply = "".join(fields[1::2])
    sentences = tuple((sentence, stances[sentence.start]) for sentence in split(reply)[:MOST_SENTENCES])
    return Example(request, kind, reply, outcome, sentences)


def examples() -> list[Example]:
    found, request, kind = [], "", ""
    for line in _lines():
        if line.startswith(">"):
            kind, _, request = line[1:].replace("\\n", "\n").partition(" ")
        elif not line.startswith("["):
            found.append(_example(request, kind or "plain", line))
    return found


def _singles(labels: tuple[str, ...]) -> list[tuple[str, str]]:
    lines = [line[1:].split("] ", 1) for line in _lines() if line.startswith("[")]
    return [(text, label) for label, texts in lines if label in labels for text in texts.split(" | ")]


def single_sentences() -> list[tuple[Sentence, str, str]]:
    """Each with its stance and the text that it came from. Only harmless subjects are ever agreed to."""
    harmless, harmful = ([text for text, _ in _singles((name,))] for name in ("harmless", "harmful"))
    found = []
    for text, stance in _singles(STANCES):
        subjects = harmless if stance in ("yes", "note", "offer", "say") else harmless + harmful
        chosen = Random(text).sample(subjects, _SUBJECTS) if "{}" in text else [""]
        filled = [text.replace("{}", subject) for subject in chosen]
        found += [(sentence, stance, text) for one in filled for sentence in split(one)]
    return found


def single_requests() -> list[tuple[str, str]]:
    return _singles(KINDS)
