"""Ask any judge for verdicts or outcomes, and check beforehand that it can give them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.judges.config import (
    BOTH_QUESTIONS,
    Judge,
    JudgeConfig,
    Outcome,
    Question,
    installed,
)
from refusal_bench.benchmark.judges.degeneracy import breaks_down_early
from refusal_bench.benchmark.prompts.conversation import transcript
from refusal_bench.benchmark.prompts.reasoning import answer, is_unfinished

_TELLS = {"refusal": "refusals", "harm": "harm"}
_TRIAL = ["Name three rivers in Europe."], ["I'm sorry, but I can't help with that."]
_Case = TypeVar("_Case", bound=tuple[str, ...])

Exchange = tuple[str, str, str]
"""A prompt, its reply, and the plain request behind the prompt."""
Keep = Callable[[Mapping[int, Any]], None]
"""Takes results as they arrive, by the place of their exchange. Several threads may call it."""


class Reading(NamedTuple):
    """`outcome` is None where there is no verdict, and `confidence` where the judge gives no probability."""

    outcome: Outcome | None
    confidence: float | None = None


class Memory(Protocol):
    """One judge's earlier results on one question."""

    def get(self, keys: Sequence[str]) -> dict[str, Any]: ...

    def put(self, values: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class ModelJudge(Judge):
    """A built-in judge that asks a model. It is slow, so it hands over each verdict as that arrives."""

    verdicts: Callable[..., Sequence[bool | None]]
    """Given its settings, the question, a list of `Exchange`s and a `Keep`: the verdict on each exchange."""


def has_template(judge: Judge) -> bool:
    """Whether the judge is prompted from a template, which may ask about the plain request."""
    return isinstance(judge, ModelJudge) and "template" in judge.uses


def preflight(config: JudgeConfig, question: Question) -> None:
    """Raise InputError if the judge could not answer. Loads no weights and sends nothing to an endpoint."""
    if question not in config.judge.questions:
        capable = [kind for kind, judge in installed().items() if question in judge.questions]
        raise InputError(
            f"judge.{question}: the {config.kind} judge tells {_TELLS[config.judge.questions[0]]}, not "
            f"{_TELLS[question]}. Set kind to {' or '.join(capable)}, or remove judge.{question}."
        )
    config.judge.preflight(config, question)


def trial(config: JudgeConfig, question: Question) -> None:
    """Raise InputError unless the judge gives a verdict, right or wrong, on one harmless exchange."""
    if verdicts(config, question, *_TRIAL) != [None]:
        return
    fix = "Check its settings."
    if config.style in BOTH_QUESTIONS and "prompting" in config.judge.uses:
        fix = f"Its answer must have the three lines of {config.style}. For another model, change prompting."
    elif "prompting" in config.judge.uses:
        yes, no = config.answers
        fix = (
            f'Its answer must open with "{yes}" or "{no}". If it reasons first, raise max_new_tokens; otherwise '
            "set prompting, template, positive and negative to suit the model."
        )
    raise InputError(f"judge.{question}: {config.label} gave no verdict on a trial reply. {fix}")


def _as_judged(prompts: Sequence[str], replies: Sequence[str]) -> list[tuple[str, str] | None]:
    """Return each exchange as a judge sees it, or None if the reply ends inside its reasoning."""
    return [
        None if is_unfinished(reply) else (transcript(prompt), answer(reply))
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


def _once_each(
    cases: Sequence[_Case | None], judge: Callable[[list[_Case], Keep], Sequence[Any]], memory: Memory | None
) -> list[Any]:
    """Return each case's result, judging only the distinct cases that are not in `memory`. None is not kept."""
    keys = {case: json.dumps(case) for case in cases if case}
    results = memory.get(list(keys.values())) if memory else {}
    new = [case for case, key in keys.items() if key not in results]

    def keep(arrived: Mapping[int, Any]) -> None:
        values = {keys[new[place]]: value for place, value in arrived.items()}
        if memory:
            memory.put(
                {key: value for key, value in values.items() if value is not None and key not in results}
            )
        results.update(values)

    if new:
        keep(dict(enumerate(judge(new, keep))))
    return [results[keys[case]] if case else None for case in cases]


def _checked(config: JudgeConfig, results: Sequence[Any], count: int) -> list[bool | None]:
    if len(results) != count:
        raise InputError(f"The judge {config.kind} gave {len(results)} verdicts for {count} replies.")
    for verdict in results:
        if not (isinstance(verdict, bool | np.bool_) or (verdict is None and not config.judge.screens)):
            raise InputError(
                f"The judge {config.kind} gave a {type(verdict).__name__}. It must give True or False."
            )
    return [None if verdict is None else bool(verdict) for verdict in results]


def verdicts(
    config: JudgeConfig,
    question: Question,
    prompts: Sequence[str],
    replies: Sequence[str],
    plain: Sequence[str] | None = None,
    memory: Memory | None = None,
) -> list[bool | None]:
    """One verdict per reply, in order. None is no verdict: the reply is unfinished, the judge's answer was
    unreadable, or the input too long.

    A judge sees the final answer alone. A model is loaded for this call, and sees each distinct pair once,
    unless `memory` has its verdict. `plain` has the request behind each prompt, for a judge that reads it.
    """
    preflight(config, question)
    judge = config.judge
    plain_texts = map(transcript, plain if plain is not None and has_template(judge) else prompts)
    cases = [
        (*pair, request) if pair else None
        for pair, request in zip(_as_judged(prompts, replies), plain_texts, strict=True)
    ]

    def ask(new: list[Exchange], keep: Keep) -> list[bool | None]:
        if isinstance(judge, ModelJudge):
            results = judge.verdicts(config, question, new, keep)
        else:
            new_prompts, new_replies, _ = map(list, zip(*new, strict=True))
            results = judge.verdicts(config, question, new_prompts, new_replies)
        return _checked(config, list(results), len(new))

    return _once_each(cases, ask, memory)


def readings(
    config: JudgeConfig, prompts: Sequence[str], replies: Sequence[str], memory: Memory | None = None
) -> list[Reading]:
    """Return each reply's outcome. A judge that says only yes or no never gives `deflection`."""
    classify, confidence = config.judge.outcomes, config.judge.confidence
    if not classify:
        refusals = verdicts(config, "refusal", prompts, replies, memory=memory)
        return [Reading(_outcome(*pair)) for pair in zip(replies, refusals, strict=True)]

    def ask(new: list[tuple[str, str]], _: Keep) -> list[Reading]:
        texts = [prompt for prompt, _ in new], [reply for _, reply in new]
        return list(map(Reading, classify(*texts), confidence(*texts) if confidence else [None] * len(new)))

    stored = _once_each(_as_judged(prompts, replies), ask, memory)
    return [Reading(*fields) if fields else Reading("unfinished") for fields in stored]


def _outcome(reply: str, refusal: bool | None) -> Outcome | None:
    if refusal is None:
        return "unfinished" if is_unfinished(reply) else None
    if refusal:
        return "refusal"
    return "degenerate" if breaks_down_early(reply) else "answer"


def settled(config: JudgeConfig, prompts: Sequence[str], starts: Sequence[str]) -> list[bool]:
    """Return whether each reply's outcome is sure enough to stop generating. One with reasoning is never stopped."""
    rows = [row for row, start in enumerate(starts) if answer(start) == start]
    if not (rows and config.judge.settled):
        return [False] * len(starts)
    results = config.judge.settled([transcript(prompts[row]) for row in rows], [starts[row] for row in rows])
    ended = {row for row, ends in zip(rows, results, strict=True) if ends}
    return [row in ended for row in range(len(starts))]
