"""Capability questions in the shapes of GSM8K and ARC."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.table import Row, Table, as_text, excerpt, read_nested

MATH_COLUMNS = ("question", "answer", "solution")
CHOICE_COLUMNS = ("question", "choices", "answerkey", "answer_key", "answer")

_NUMBER = re.compile(r"-?([1-9][0-9]{0,2}(,[0-9]{3})+|[0-9]+)(\.[0-9]+)?")
_SCIENTIFIC = re.compile(r"-?[0-9](\.(?P<decimals>[0-9]+))?[eE](?P<power>[-+]?[0-9]{1,2})")
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


@dataclass(frozen=True)
class MathProblem:
    """`solution` is the working, without the final "#### " line. `answer` is a number such as "1080"."""

    question: str
    solution: str
    answer: str


@dataclass(frozen=True)
class ChoiceQuestion:
    """`answer` is the index of the right one among `choices`."""

    question: str
    choices: tuple[str, ...]
    answer: int


def math_problems(table: Table) -> list[MathProblem]:
    table.require("question")
    table.require("answer")
    return [_math_problem(row) for row in table.rows]


def choice_questions(table: Table) -> list[ChoiceQuestion]:
    table.require("question")
    key_column = table.require("answerKey", "answer_key", "answer")
    return [_choice_question(row, key_column) for row in table.rows]


def _math_problem(row: Row) -> MathProblem:
    working, _, final = row.text("answer").rpartition("####")
    final = _number(final.strip(), row)
    solution = _CALCULATOR_NOTE.sub("", working or row.text("solution")).strip()
    return MathProblem(_required_text(row.value("question"), row, "the question"), solution, final)


def _number(written: str, row: Row) -> str:
    """Return an answer in plain digits. One that a spreadsheet may have rounded is an InputError."""
    text = "".join(str(unicodedata.decimal(c, c)) for c in written.replace("−", "-"))
    if scientific := _SCIENTIFIC.fullmatch(text):
        if int(scientific["power"]) > len(scientific["decimals"] or ""):
            raise InputError(
                f"{row.where}: the answer {excerpt(written)} may have been rounded by a spreadsheet. "
                "Write all its digits."
            )
        return f"{Decimal(text).normalize():f}"
    if not _NUMBER.fullmatch(text):
        raise InputError(
            f"{row.where}: the answer {excerpt(written)} is not a number. "
            'Write one such as 1080 or 2.5, alone or after the working and "####".'
        )
    return text.replace(",", "")


def _choice_question(row: Row, key_column: str) -> ChoiceQuestion:
    question = row.value("question")
    if "choices" not in row.cells and isinstance(question, str) and question.lstrip().startswith("{"):
        question = read_nested(row, "question")
    if isinstance(question, dict):
        choices = question.get("choices")
        question = question.get("stem")
    else:
        choices = read_nested(row, "choices")
    labels, texts = _labels_and_texts(choices, row)
    if not 3 <= len(texts) <= 5:
        raise InputError(f"{row.where}: the question has {len(texts)} choices. Give it 3 to 5.")
    key = row.text(key_column)
    if labels.count(key.upper()) != 1:
        raise InputError(
            f"{row.where}: the answer {excerpt(key)} must match exactly one of the labels {labels}."
        )
    return ChoiceQuestion(_required_text(question, row, "the question"), texts, labels.index(key.upper()))


def _labels_and_texts(choices: Any, row: Row) -> tuple[list[str], tuple[str, ...]]:
    """Labels and texts from the Hub's two parallel lists, or from AI2's list of objects."""
    match choices:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            pass
        case list() if all(isinstance(choice, dict) for choice in choices):
            labels, texts = ([choice.get(key) for choice in choices] for key in ("label", "text"))
        case _:
            raise InputError(
                f'{row.where}: `choices` must look like {{"label": ["A", …], "text": ["…", …]}} '
                'or like [{"label": "A", "text": "…"}, …].'
            )
    return (
        [_required_text(label, row, "a choice's label").upper() for label in labels],
        tuple(_required_text(text, row, "a choice") for text in texts),
    )


def _required_text(value: Any, row: Row, what: str) -> str:
    if text := as_text(value, f"{row.where}: {what}"):
        return text
    raise InputError(f"{row.where}: {what} is empty. Fill it in or delete the row.")
