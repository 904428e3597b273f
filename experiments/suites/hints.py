"""The messages for a setting that is mistyped or invalid. A guess is offered only if it is a likely one."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from refusal_bench.benchmark.prompts.readers.table import fold
from refusal_bench.tracking.upgrade import PAPER_KEYS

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
    """Return advice on quoting a value. A shell removes the outer quotes, so it takes two pairs there."""
    return f"If it is meant as text, put it in quotes: in a shell, --set '{key}=\"...\"'."


def _nearest_key(key: str, keys: Sequence[str]) -> str:
    section, _, last = key.rpartition(".")
    valid = [*keys, *PAPER_KEYS]
    siblings = {k.rpartition(".")[2]: k for k in valid if k.rpartition(".")[0] == section}
    namesakes = [k for k in valid if k.rpartition(".")[2] == last]
    if sibling := closest(last, siblings):
        return f"Did you mean {siblings[sibling]}?"
    if meant := " or ".join(namesakes[:3]) or closest(key, valid):
        return f"Did you mean {meant}?"
    return f"{section or 'A suite'} takes {', '.join(siblings)}."


def explain(error: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Put one of pydantic's errors into words that name the fix. `keys` are all the valid ones, dotted."""
    key = ".".join(str(part) for part in error["loc"] if not isinstance(part, int) and part != "[key]")
    given = error["input"]
    match error["type"]:
        case "extra_forbidden":
            return f"{key} is not a setting. {_nearest_key(key, keys)}"
        case "missing":
            return f"{key} is not set. Set it, or start from a preset with `extends: quick`."
        case "literal_error":
            valid = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return f"{key} cannot be {given!r}. {choices(given, valid)}"
        case "model_type":
            return f"{key} is a section. Set its keys, such as {next(k for k in keys if k.startswith(key + '.'))}."
        case "value_error":
            return f"{key or 'The suite'}: {error['ctx']['error']}."
        case "truth_for_text":
            return f"{key}: {error['msg']}. {quoting(key)}"
        case "truth_for_other":
            return f"{key}: {error['msg']}."
    if given is None:
        return f"{key} has no value. Give it one, or remove its line."
    if error["type"] in ("string_type", "path_type"):
        if isinstance(given, list | dict):
            kind = "a list" if isinstance(given, list) else "keys and values"
            return f"{key} takes one text, and YAML reads this as {kind}. Give one. {quoting(key)}"
        return f"{key} takes text, and YAML reads this as a number, a date or a truth value. {quoting(key)}"
    # A judge's settings are not echoed, as a key may have been pasted into one.
    shown = "" if key.startswith("judge.") else f", not {str(given)[:60]!r}"
    if error["type"] == "int_parsing":
        return f"{key} takes a whole number in plain digits{shown}."
    return f"{key}: {error['msg'].lower()}{shown}."
