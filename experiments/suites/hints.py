"""Advice for a setting that is mistyped. A guess is offered only if it is a likely one."""

import difflib
from collections.abc import Iterable, Sequence

from refusal_bench.benchmark.prompts.readers.table import fold

_LIKENESS = 0.7
_LISTED = 12
_OTHER_NAMES = {
    "gpu": "cuda",
    "rocm": "cuda",
    "metal": "mps",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "balanced": "auto",
}


def closest(word: object, valid: Iterable[str]) -> str | None:
    folded, given = {fold(name): name for name in valid}, fold(word)
    if (other := _OTHER_NAMES.get(given.partition(":")[0], "")) in folded:
        return folded[other]
    return next((folded[name] for name in difflib.get_close_matches(given, folded, 1, _LIKENESS)), None)


def nearest(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the closest of `valid`, or lists them if none is close."""
    names = list(valid)
    if meant := closest(word, names):
        return f"Did you mean {meant}?"
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return f"Choose among {', '.join(names[:_LISTED])}{more}."


def choices(word: object, valid: Sequence[str]) -> str:
    """Sentences that offer the closest of `valid` if one is close, and list them all."""
    meant = closest(word, valid)
    if meant == word:
        return "Write it without quotes."
    sentences = [f"Did you mean {meant}?"] if meant else []
    sentences.append(f"It takes {', '.join(valid)}.")
    if meant == "cuda" and ":" in str(word):
        sentences.append("CUDA_VISIBLE_DEVICES chooses the GPU.")
    return " ".join(sentences)


def quoting(key: str) -> str:
    """A shell removes the outer quotes, so one pair is not enough there."""
    return f"If it is meant as text, put it in quotes: in a shell, --set '{key}=\"...\"'."
