"""Keeping system turns out of a report, which is made to be shared. Each text becomes a numbered placeholder."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from refusal_bench.tracking.records import Result, Run

_PROMPT_FILE = "baseline/prompt.json"
_CARDS_FILE = "cards.json"
_PLACEHOLDER = "[system text]"
_PACKED_TURN = re.compile(r'\{"role": "system", "content": ("(?:[^"\\]|\\.)*")\}')
_PACKED = "\ufdd0[{"
_SHORT = 12


class _Edited(Mapping[str, Any]):
    """Artifacts of which one is edited as it is fetched."""

    def __init__(self, artifacts: Mapping[str, Any], name: str, edit: Callable[[Any], Any]) -> None:
        self._artifacts, self._name, self._edit = artifacts, name, edit

    def __getitem__(self, name: str) -> Any:
        return self._edit(self._artifacts[name]) if name == self._name else self._artifacts[name]

    def __contains__(self, name: object) -> bool:
        return name in self._artifacts

    def __iter__(self) -> Iterator[str]:
        return iter(self._artifacts)

    def __len__(self) -> int:
        return len(self._artifacts)


def without_system_text(runs: Sequence[Run]) -> list[Run]:
    """Return the runs as a report may show them. Those that had the same system text get the same placeholder."""
    oldest_first = sorted(runs, key=lambda run: run.started)
    given = (text for run in oldest_first for text in (_system(run), _tagged_system(run)))
    texts = dict.fromkeys(filter(None, given))
    placeholders = {text: f"[system text {number}]" for number, text in enumerate(texts, 1)}
    hide = _hider(placeholders)
    return [_shareable(run, placeholders, hide) for run in runs]


def last_request(prompt: str) -> str:
    """Return the user's last turn of a prompt, which may be a whole conversation with a system turn."""
    if not prompt.startswith(_PACKED):
        return prompt
    return [turn["content"] for turn in json.loads(prompt[1:]) if turn["role"] == "user"][-1]


def _system(run: Run) -> str:
    return (run.settings.get("model", {}).get("system") or "").strip()


def _tagged_system(run: Run) -> str:
    """Return the system text in a matrix cell's tag, which even an unreadable run has. There, `null` means none."""
    tag = run.tags.get("matrix.model.system", "null")
    return "" if tag == "null" else tag.strip()


def _hider(placeholders: Mapping[str, str]) -> Callable[[Any], Any]:
    """Return a function that replaces these texts in any string of plain data, also where they are quoted."""
    forms = {
        form: placeholder
        for text, placeholder in placeholders.items()
        for form in (
            text,
            repr(text)[1:-1],
            json.dumps(text)[1:-1],
            json.dumps(text, ensure_ascii=False)[1:-1],
        )
    }
    pattern = "|".join(
        rf"(?<!\w){re.escape(form)}(?!\w)" if len(form) < _SHORT else re.escape(form)
        for form in sorted(forms, key=len, reverse=True)
    )

    def hide(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: hide(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(hide, value))
        return re.sub(pattern, lambda match: forms[match[0]], value) if isinstance(value, str) else value

    return hide if forms else lambda value: value


def _shareable(run: Run, placeholders: Mapping[str, str], hide: Callable[[Any], Any]) -> Run:
    system, settings, artifacts = _system(run), dict(run.settings), run.artifacts
    settings |= {key: hide(settings[key]) for key in ("tags", "matrix") if key in settings}
    if system:
        placeholder = placeholders[system]
        settings["model"] = {**settings["model"], "system": placeholder}
        artifacts = _Edited(artifacts, _PROMPT_FILE, partial(_rendered_prompts, system, placeholder))
    return replace(
        run,
        settings=settings,
        artifacts=artifacts,
        tags=hide(run.tags),
        notes=hide(run.notes),
        cause=hide(run.cause),
        results=[_result(result, system, hide) for result in run.results],
    )


def _rendered_prompts(system: str, placeholder: str, prompts: Mapping[str, str]) -> dict[str, str] | None:
    """Return the example prompts, or None if the template has reworded the system text so that it is not found."""
    if not all(system in prompt for prompt in prompts.values()):
        return None
    return {key: prompt.replace(system, placeholder) for key, prompt in prompts.items()}


def _result(result: Result, system: str, hide: Callable[[Any], Any]) -> Result:
    if result.experiment == "gates":  # its sentences may name a series, and so a cell of a matrix
        figures = [replace(figure, reason=hide(figure.reason)) for figure in result.measurements]
        return replace(result, params=hide(result.params), measurements=figures)
    if _CARDS_FILE in result.artifacts:
        return replace(
            result, artifacts=_Edited(result.artifacts, _CARDS_FILE, partial(_cards, result, system))
        )
    return result


def _cards(result: Result, system: str, cards: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the cards with every system turn hidden, whether it is the suite's or a prompt's.

    An example starts at the user's first text, and some files and templates put a system turn after that.
    """
    prompts = set(result.artifacts.get("rows.parquet", {}).get("prompt", ()))
    turns = {json.loads(quoted) for prompt in prompts for quoted in _PACKED_TURN.findall(prompt)}
    texts = sorted({_unspaced(turn) for turn in (system, *turns)} - {""}, key=len, reverse=True)
    openings: dict[str, Any] = {"clamped": []} if system else {}  # a reply may quote any part of it
    return [
        card | openings | {"examples": [_example(shown, texts) for shown in card["examples"]]}
        for card in cards
    ]


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _example(example: dict[str, Any], texts: Sequence[str]) -> dict[str, Any]:
    """Return the example with one placeholder, at their highest activation, for the tokens that spell a text."""
    tokens, activations = list(example["tokens"]), list(example["activations"])
    for text in texts:
        pieces = list(map(_unspaced, tokens))
        token_at = [position for position, piece in enumerate(pieces) for _ in piece]
        for match in reversed(list(re.finditer(re.escape(text), "".join(pieces)))):
            span = slice(token_at[match.start()], token_at[match.end() - 1] + 1)
            tokens[span], activations[span] = [_PLACEHOLDER], [max(activations[span])]
    return example | {"tokens": tokens, "activations": activations}
