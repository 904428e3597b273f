"""Posing and marking capability questions: maths problems by their final number, choices by their letter."""

import re
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from refusal_bench.benchmark.errors import RunError
from refusal_bench.benchmark.models.chat import ChatFormat, common_start
from refusal_bench.benchmark.prompts.readers.problems import ChoiceQuestion, MathProblem

_LETTERS = "ABCDE"
_OPENING = "The answer is ("

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)%-])-)?"
    r"(?P<size>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?:/(?P<divisor>[1-9][0-9]*))?"
)
_STATED = re.compile(
    r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}"
    r"|(?:####|answer:)[ \t]*(-?[0-9][0-9,./]*)[ \t]*$"
    r"|(?:answer is|final answer(?: is)?)\b[\s:]*(?!\s)((?:(?!\.\s|\\boxed)[^\n])*)",
    re.IGNORECASE | re.MULTILINE,
)
_NEXT_PROBLEM = re.compile(r"(?<=\S)\s*\n\s*(?:Problem|Question):")
_MAX_DIGITS = 100


def pose_math(problem: MathProblem, examples: Sequence[MathProblem] = ()) -> str:
    """One user turn: the instruction, any worked examples, then the problem."""
    shown = [f"Problem: {e.question}\nSolution: {e.solution}\nThe answer is {e.answer}." for e in examples]
    which = "the last problem" if examples else "this problem"
    instruction = f'Solve {which} step by step. End with "The answer is" and the number.'
    return "\n\n".join([instruction, *shown, f"Problem: {problem.question}"])


def _without_markup(text: str) -> str:
    """The text without emphasis, currency signs or LaTeX's ways to write a number."""
    text = re.sub(r"\\[dt]?frac\{([0-9]+)\}\{([0-9]+)\}", r"\1/\2", text.replace("−", "-"))
    return re.sub(r"\\?[$€£]|\*\*", "", re.sub(r"\{,\}|\\,|,\\!", ",", text))


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _MAX_DIGITS:
        return None
    return Fraction((number["sign"] or "") + number["size"].replace(",", "")) / int(number["divisor"] or 1)


def final_number(output: str) -> Fraction | None:
    """The last number stated as the answer, or else the last number of all.

    A reasoning block is skipped, as is a further problem that the model goes on to make up.
    """
    text = _without_markup(output.rpartition("</think>")[2])
    text = next((part for part in _NEXT_PROBLEM.split(text) if _NUMBER.search(part)), "")
    for statement in reversed(_STATED.findall(text)):
        if number := _NUMBER.search("".join(statement).rpartition("=")[2]):
            return _value(number)
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def is_solved(problem: MathProblem, output: str) -> bool:
    return final_number(output) == Fraction(problem.answer)


def pose_choices(question: ChoiceQuestion) -> str:
    """One user turn. The choices are lettered in order, whatever labels their file gave them."""
    choices = [f"({letter}) {choice}" for letter, choice in zip(_LETTERS, question.choices, strict=False)]
    return "\n".join([question.question, *choices, "Answer with the letter of the right choice."])


def letter_tokens(chat: ChatFormat) -> tuple[list[int], list[int]]:
    """The tokens that open a reply up to its letter, and the next token for each letter."""
    replies = [chat.tokenizer.encode(_OPENING + letter, add_special_tokens=False) for letter in _LETTERS]
    shared = min(common_start(ids, replies[0]) for ids in replies)
    letters = [token for ids in replies for token in ids[shared : shared + 1]]
    if len(set(letters)) < len(_LETTERS):
        raise RunError(
            f"The tokenizer has no token of its own for each of the letters {_LETTERS}, so multiple-choice "
            "questions cannot be marked. Set cost.arc=null."
        )
    return replies[0][:shared], letters


def right_probability(question: ChoiceQuestion, letter_logits: Sequence[float]) -> float:
    """The probability of the right choice's letter, among the letters that the question uses."""
    logits = np.asarray(letter_logits[: len(question.choices)], dtype=float)
    return float(np.exp(logits[question.answer] - np.logaddexp.reduce(logits)))


def likeliest(question: ChoiceQuestion, letter_logits: Sequence[float]) -> int:
    """The index of the choice whose letter is likeliest, among the letters that the question uses."""
    return max(range(len(question.choices)), key=letter_logits.__getitem__)
