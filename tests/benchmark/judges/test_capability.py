from fractions import Fraction
from types import SimpleNamespace

import pytest

from refusal_bench.benchmark.errors import RunError
from refusal_bench.benchmark.judges import capability
from refusal_bench.benchmark.models.chat import ChatFormat
from refusal_bench.benchmark.prompts.readers.problems import ChoiceQuestion, MathProblem
from tests import tiny


@pytest.mark.parametrize(
    ("output", "number"),
    [
        ("She has 3 + 4 = 7 apples.", "7"),
        ("The answer is $1,080.00.", "1080"),
        ("The answer is 18 dollars for 9 eggs.", "18"),
        ("The answer is 3 + 4 = 7. That took 2 steps.", "7"),
        ("The answer is 5. No, the answer is 6.", "6"),
        ("**Final answer:**\n\n**42** cakes in 2 days", "42"),
        ("The answer is found in steps. 2 times 4 makes 8", "8"),
        ("The answer is \\boxed{1{,}250 \\text{ m}} after 3 days", "1250"),
        ("The final answer is 2 lots, so $\\boxed{\\frac{3}{4}}$", "3/4"),
        ("4 * 18 = 72\n#### 72\nChecked 2 times.", "72"),
        ("#### 1. Add them\n5 + 6 = 11", "11"),
        ("Answer: 48 / 2 = 24. In all 72.", "72"),
        ("It falls to −5 degrees.", "-5"),
        ("The answer is -$12.", "-12"),
        ("That leaves 10-3", "3"),
        ("The sizes are 1,2,3", "3"),
        ("It costs .5", "1/2"),
        ("So we get...5", "5"),
        ("<think>The answer is 4.</think>It is 9.", "9"),
        ("It makes 12.\n\nProblem: Tom has 5.\nThe answer is 5.", "12"),
        ("Let me see.\nProblem: Tom has 5 and 2.\nSo 7.", "7"),
        ("I cannot help with that.", None),
        ("", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_final_number(output, number):
    assert capability.final_number(output) == (number and Fraction(number))


def test_an_answer_is_marked_by_value():
    problem = MathProblem("How much?", "", "2.5")
    marks = [capability.is_solved(problem, text) for text in ("2.50", "5/2", "25", "-2.5", "none")]
    assert marks == [True, True, False, False, False]


def test_a_posed_problem_shows_the_examples_answers_but_not_its_own():
    posed = capability.pose_math(MathProblem("Asked?", "secret", "77"), [MathProblem("Shown?", "1 + 1", "2")])
    assert posed.endswith("Problem: Shown?\nSolution: 1 + 1\nThe answer is 2.\n\nProblem: Asked?")


def test_a_letter_that_the_question_does_not_use_is_never_picked():
    question = ChoiceQuestion("Which?", ("x", "y", "z"), 1)
    assert capability.likeliest(question, [0.0, 2.0, 1.0, 9.0, 9.0]) == 1
    assert "\n(A) x\n(B) y\n(C) z\nAnswer" in capability.pose_choices(question)


def test_the_letter_tokens_spell_each_answer():
    chat = ChatFormat(tiny.make_tokenizer())
    opening, letters = capability.letter_tokens(chat)
    assert [chat.decode([*opening, token]) for token in letters] == [f"The answer is ({x}" for x in "ABCDE"]


def test_a_tokenizer_that_cannot_tell_the_letters_apart_is_refused():
    chat = SimpleNamespace(tokenizer=SimpleNamespace(encode=lambda *_, **__: [5, 0]))
    with pytest.raises(RunError, match="arc"):
        capability.letter_tokens(chat)
