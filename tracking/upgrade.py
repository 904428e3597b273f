"""Bringing what an earlier release stored into today's shape: a suite's settings, and a run's warnings.

This is the only module that knows the old keys. It also expands `protocol: paper`, which is short for a few
ordinary settings.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

from refusal_bench.tracking.records import Note

SUITE_VERSION = 3

PAPER_PROTOCOL = {
    "data.discover_on": "test",
    "data.max_similarity": 1,
    "edit_prefix": True,
    "direction.refusal_token": "I",
    "selection.scope": "local",
    "selection.estimator": "paper",
    "selection.live_only": False,
    "selection.roles": "intersection",
    "judge.refusal": {"kind": "keyword"},
    "induction.absolute": True,
    "circuit.multiplier": -3,
    "circuit.positions": "all",
    "jailbreak.harm_features": "local",
}
"""What `protocol: paper` sets, wherever the suite does not."""

_PAPER_SHORTHANDS = {
    "paper.direction_layer": "direction.layers",
    "paper.multiplier": "multipliers",
    "induction.paper_values": "induction.strengths",
}
"""Under `protocol: paper` each replaces an ordinary setting, so that one file can serve both protocols."""
PAPER_KEYS = ("protocol", "paper", *_PAPER_SHORTHANDS)
_PAPER_CLAMPS = [1.0, 3.0, 10.0, 30.0]
_MOVED_FROM_CLAIMS = {
    "text": ["cost"],
    "text_size": ["cost"],
    "arc": ["cost"],
    "arc_size": ["cost"],
    "pairs": ["jailbreak", "probes"],
    "max_characters": ["jailbreak", "probes"],
}
_ONCE_NULLABLE = (
    "test_new_tokens",
    "data.max_similarity",
    "selection.scope",
    "selection.estimator",
    "judge.refusal",
    "jailbreak.harm_features",
    "jailbreak.max_characters",
)
"""For these, null stands for the default."""
_POOR_SAE = re.compile(r"(With SAE seed \d+: )?The SAE at layer \d+ (is unfit|may be unfit|misses much)")
_MISSING = object()


def _section_of(settings: dict[str, Any], key: str, *, create: bool = False) -> tuple[dict[str, Any], str]:
    """The section that holds a dotted key, and the key's last part.

    If the section is not a mapping, a detached empty one is returned, and validation later refuses the original.
    """
    name, _, last = key.rpartition(".")
    if not name:
        return settings, last
    section = settings.setdefault(name, {}) if create else settings.get(name)
    return (section if isinstance(section, dict) else {}), last


def _pop(settings: dict[str, Any], key: str, default: Any = None) -> Any:
    section, last = _section_of(settings, key)
    return section.pop(last, default)


def _set(settings: dict[str, Any], key: str, value: Any) -> None:
    section, last = _section_of(settings, key, create=True)
    section[last] = value


def _set_default(settings: dict[str, Any], key: str, value: Any) -> None:
    section, last = _section_of(settings, key, create=True)
    section.setdefault(last, copy.deepcopy(value))


def _get(settings: Mapping[str, Any], key: str) -> Any:
    section, last = _section_of(dict(settings), key)
    return section.get(last)


def _expand_protocol(settings: dict[str, Any]) -> None:
    protocol = settings.pop("protocol", "holdout")
    paper = settings.pop("paper", None)
    clamps = _pop(settings, "induction.paper_values", _PAPER_CLAMPS)
    if protocol not in ("holdout", "paper"):
        raise ValueError(f"protocol cannot be {protocol!r}. It takes holdout or paper")
    paper = {} if paper is None else paper
    if not isinstance(paper, dict) or not paper.keys() <= {"direction_layer", "multiplier"}:
        raise ValueError("paper takes paper.direction_layer and paper.multiplier, and nothing else")
    if protocol == "holdout":
        return
    for name, key in (("direction_layer", "direction.layers"), ("multiplier", "multipliers")):
        if paper.get(name) is not None:
            _set(settings, key, [paper[name]])
        elif _get(settings, key) in (None, []):
            raise ValueError(f"protocol paper needs paper.{name}, or {key}")
    if clamps is not None:
        _set(settings, "induction.strengths", clamps)
        _set(settings, "induction.search", False)
    for key, value in PAPER_PROTOCOL.items():
        _set_default(settings, key, value)


def yielding_to(changes: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with each shorthand of `protocol: paper` unset where `changes` gives what it stands for."""
    yielded = copy.deepcopy(dict(base))
    if changes.get("protocol", base.get("protocol")) == "paper":
        for shorthand, key in _PAPER_SHORTHANDS.items():
            if _get(changes, key) not in (None, []):
                _set(yielded, shorthand, None)
    return yielded


def rename_claim_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with the sources and sizes of `claims` under the studies that now have them.

    Where a study has a value of its own, that of `claims` wins only if these settings run the claims.
    """
    renamed = copy.deepcopy(dict(settings))
    chosen = settings.get("experiments")
    runs_claims = chosen == "claims" or (isinstance(chosen, list) and "claims" in chosen)
    move = _set if runs_claims else _set_default
    for key, studies in _MOVED_FROM_CLAIMS.items():
        value = _pop(renamed, f"claims.{key}", _MISSING)
        if value is not _MISSING:
            for study in studies:
                move(renamed, f"{study}.{key}", value)
    return renamed


def upgrade(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a suite's settings under today's keys. What it leaves unset gets today's defaults.

    Raises a `ValueError` that names the setting if `protocol` or `paper` is wrong.
    """
    upgraded = rename_claim_keys(settings)
    upgraded.pop("reserve", None)
    for key in _ONCE_NULLABLE:
        section, last = _section_of(upgraded, key)
        if section.get(last, _MISSING) is None:
            del section[last]
    _expand_protocol(upgraded)
    if upgraded.get("version") in (1, 2) and upgraded["version"] is not True:
        upgraded["version"] = SUITE_VERSION
    return upgraded


def upgrade_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored run's settings under today's keys, with the defaults of its own version written out."""
    if isinstance(model := settings.get("model"), Mapping):
        # A run that stored no such setting had reasoning turned off, where an unset one now follows the template.
        settings = {**settings, "model": {**model, "thinking": model.get("thinking", False)}}
    version = settings.get("version")
    if version not in (1, 2) or "protocol" not in settings:
        return dict(settings)
    upgraded = upgrade(settings)
    reply_tokens = settings.get("max_new_tokens", 32)
    if version == 2 and settings["protocol"] == "holdout":
        judge, test_tokens, similarity = "learned", max(reply_tokens, 128), 0.85
    else:
        judge, test_tokens, similarity = "rules", reply_tokens, 1
    _set_default(upgraded, "judge.refusal", {"kind": judge})
    _set_default(upgraded, "test_new_tokens", test_tokens)
    _set_default(upgraded, "data.max_similarity", similarity)
    for section in (upgraded.get("cost", {}), upgraded.get("sae", {}).get("train", {})):
        if section.get("text") == "wikitext":
            section["text"] = "wikitext_tokenised"
    return upgraded | {"version": version}


def warnings_of(sentences: Sequence[str]) -> list[Note]:
    """Return the warnings of a run that stored them as sentences alone."""

    def code(sentence: str) -> str:
        if _POOR_SAE.match(sentence):
            return "sae_poor"
        return "rows_left_out" if sentence.startswith("Rows left out") else "text"

    return [Note(code(sentence), {"text": sentence}) for sentence in sentences]
