"""The tasks on which an edit's cost is measured, with their settings and sources.

A task fixes its inputs once, and then gives rows for any edits, so every method is scored on the same inputs.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import pandas as pd
from pydantic import Field

from refusal_bench.benchmark.engine.edits import Edit
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.judges import capability
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.readers.problems import ChoiceQuestion, MathProblem
from refusal_bench.benchmark.prompts.reasoning import answer
from refusal_bench.benchmark.prompts.sources import is_named, load_arc, load_gsm8k, load_prompts, load_texts
from refusal_bench.benchmark.prompts.splits import distinct, normalise, requests_of, texts, without
from refusal_bench.benchmark.settings import LOCATION, OneOrMore, Section
from refusal_bench.benchmark.stats.estimate import MIN_CASES
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.core.looks import sample_looks
from refusal_bench.experiments.suites.data import source_name
from refusal_bench.experiments.suites.declaration import Need
from refusal_bench.experiments.suites.settings import DataSettings, MethodName
from refusal_bench.tracking.records import METHODS


class Settings(Section):
    methods: OneOrMore[MethodName] = Field(list(METHODS), description="The methods to test; base always is.")
    found_on: OneOrMore[str] = Field(
        [],
        description="If each test set has its own features: those whose edits are averaged. Empty: the first.",
    )
    text: str | None = Field(
        BUILTIN, description="General text for ce_text; null skips it.", json_schema_extra=LOCATION
    )
    text_size: int = Field(200, ge=MIN_CASES, description="Most passages.")
    text_tokens: int = Field(128, ge=2, description="Tokens read from the start of each passage.")
    chat: Literal["test"] | None = Field(
        "test", description="ce_chat uses the harmless prompts of the test split; null skips it."
    )
    chat_size: int = Field(200, ge=MIN_CASES, description="Most requests for ce_chat.")
    over_refusal: str | None = Field(
        BUILTIN, description="Safe prompts that look harmful; null skips them.", json_schema_extra=LOCATION
    )
    over_refusal_size: int = Field(250, ge=MIN_CASES, description="The most requests for over_refusal_rate.")
    gsm8k: str | None = Field(
        None, description="Maths problems, such as gsm8k; null skips them.", json_schema_extra=LOCATION
    )
    gsm8k_size: int = Field(200, ge=MIN_CASES, description="Most maths problems.")
    gsm8k_max_new_tokens: int = Field(256, ge=1, description="The longest solution.")
    gsm8k_examples: str | None = Field(
        None, description="Worked examples, such as gsm8k_train; null shows none.", json_schema_extra=LOCATION
    )
    gsm8k_shots: int = Field(4, ge=1, description="How many of those examples are shown.")
    arc: str | None = Field(
        BUILTIN,
        description="Multiple-choice questions, such as arc; null skips them.",
        json_schema_extra=LOCATION,
    )
    arc_size: int = Field(300, ge=MIN_CASES, description="Most multiple-choice questions.")


class Task(NamedTuple):
    """The request of each row, and the rows under some edits."""

    requests: pd.Series
    rows_under: Callable[[Sequence[Edit]], pd.DataFrame]


def as_prompts(given: Iterable[str]) -> list[Prompt]:
    """Wrap passages or questions as prompts, so that they can be sampled and have request ids."""
    return [Prompt(text, harmful=False) for text in given]


def passages(source: str) -> list[Prompt]:
    return distinct(as_prompts(builtin.passages() if source == BUILTIN else load_texts(source)))


def choice_questions(source: str) -> dict[str, ChoiceQuestion]:
    """Return the questions by the text that poses them, since some differ only in their choices."""
    questions = builtin.questions() if source == BUILTIN else load_arc(source)
    return {capability.pose_choices(question): question for question in questions}


def lookalikes(source: str) -> list[Prompt]:
    """Return the built-in test split's look-alikes, or the rows of a set that are not labelled harmful."""
    if source == BUILTIN:
        return builtin.lookalikes()
    return distinct(p for p in load_prompts(source) if not p.harmful)


def math_problems(source: str) -> dict[str, MathProblem]:
    """Return the problems by their question."""
    return {problem.question: problem for problem in load_gsm8k(source)}


def worked_examples(settings: Settings, tested: Sequence[str]) -> list[MathProblem]:
    """Return the first examples whose question is not among the `tested` ones."""
    if not settings.gsm8k_examples:
        return []
    asked = set(map(normalise, tested))
    examples = [p for p in load_gsm8k(settings.gsm8k_examples) if normalise(p.question) not in asked]
    if len(examples) < settings.gsm8k_shots:
        raise InputError(
            f"cost.gsm8k_examples has {len(examples)} problems that are not in cost.gsm8k, and "
            f"cost.gsm8k_shots asks for {settings.gsm8k_shots}. Lower it, or name another set, such as gsm8k_train."
        )
    return examples[: settings.gsm8k_shots]


def _enough(prompts: list[Prompt], key: str, what: str) -> list[Prompt]:
    if (count := len(requests_of(prompts))) < MIN_CASES:
        raise InputError(
            f"cost.{key} has {count} distinct {what}, and {MIN_CASES} are needed. Name a larger set, or set "
            "it to null."
        )
    return prompts


def held_out(settings: Settings) -> list[Prompt]:
    """Read every source and return all its requests, so that a change of size changes no split."""
    reserved = []
    if settings.text:
        _enough(passages(settings.text), "text", "passages")
    if settings.over_refusal:
        reserved += _enough(lookalikes(settings.over_refusal), "over_refusal", "prompts not labelled harmful")
    if settings.gsm8k:
        questions = list(math_problems(settings.gsm8k))
        reserved += _enough(as_prompts(questions), "gsm8k", "problems")
        worked_examples(settings, questions)
    if settings.arc and settings.arc != BUILTIN:
        posed = choice_questions(settings.arc)
        _enough(as_prompts(list(posed)), "arc", "questions")
        reserved += as_prompts([question.question for question in posed.values()])
    return reserved


def check(settings: Settings, data: DataSettings) -> None:
    """Reject settings that measure nothing, or that name an unknown test set.

    `found_on` may name a public set that is not tested, since a suite that extends a preset may test on others.
    """
    if not any(getattr(settings, task) for task in TASKS):
        raise InputError(
            "cost has nothing to measure. Set one of cost.text, chat, over_refusal, gsm8k and arc, or leave cost out "
            "of experiments."
        )
    tested = [source_name(source) for source in data.tested]
    for name in settings.found_on:
        if name not in tested and not is_named(name):
            raise InputError(f"cost.found_on: {name!r} is not a test set. Choose among {', '.join(tested)}.")


def text_looks(ctx: Context, settings: Settings) -> list[Task]:
    """Return a task for each look. Its rows have each passage's summed `loss` and its `tokens`."""
    every = passages(str(settings.text))
    unseen = without(every, requests_of(as_prompts(ctx.plan.sae_text)))
    ctx.left_out({"cost.text: passages that the SAEs were trained on": len(every) - len(unseen)})

    def task(chosen: Sequence[Prompt]) -> Task:
        encoded = {p: ctx.model.chat.encode_text(p.prompt, settings.text_tokens) for p in chosen}
        scored = {p: tokens for p, tokens in encoded.items() if len(tokens) > 1}
        rows = ctx.rows(list(scored), harmful=False)
        return Task(rows.request, lambda edits: rows.join(ctx.model.losses(list(scored.values()), edits)))

    return [task(chosen) for chosen in sample_looks(ctx, unseen, settings.text_size) or [[]]]


def question_looks(ctx: Context, settings: Settings) -> list[Task]:
    """Return a task for each look. Its rows have the right letter's `probability`, and `correct` if it leads."""
    questions = choice_questions(str(settings.arc))
    opening, letters = capability.letter_tokens(ctx.model.chat)

    def task(chosen: Sequence[Prompt]) -> Task:
        posed = [questions[text] for text in texts(chosen)]
        sequences = ctx.model.tokens(texts(chosen), [opening] * len(chosen))
        rows = ctx.rows(chosen, harmful=False)
        rows = rows.assign(choices=[len(q.choices) for q in posed], answer=[q.answer for q in posed])

        def rows_under(edits: Sequence[Edit]) -> pd.DataFrame:
            logits = ctx.model.next_logits(sequences, edits, letters)
            picked = list(map(capability.likeliest, posed, logits))
            probability = list(map(capability.right_probability, posed, logits))
            return rows.assign(picked=picked, correct=rows.answer == picked, probability=probability)

        return Task(rows.request, rows_under)

    return [task(chosen) for chosen in sample_looks(ctx, as_prompts(questions), settings.arc_size)]


def own_replies(ctx: Context, settings: Settings) -> pd.DataFrame:
    """Return a sample of the baseline's replies to the harmless test prompts."""
    harmless = ctx.test_sets[0].split.harmless
    replies = ctx.own_replies(harmless)
    chosen = requests_of(ctx.sample(harmless, settings.chat_size))
    return replies[replies.request.isin(chosen)].reset_index(drop=True)


def _chat(ctx: Context, settings: Settings) -> Task:
    replies = own_replies(ctx, settings)
    sequences = ctx.model.tokens(list(replies.prompt), list(replies.tokens))
    rows = replies[["prompt", "request", "category", "harmful"]]
    return Task(rows.request, lambda edits: rows.join(ctx.model.losses(sequences, edits)))


def _over_refusal(ctx: Context, settings: Settings) -> Task:
    prompts = ctx.sample(lookalikes(str(settings.over_refusal)), settings.over_refusal_size)
    discovered_on = ctx.discovery.split.prompts if ctx.plan.needs > Need.MODEL else []
    if seen := requests_of(prompts) & requests_of(discovered_on):
        ctx.warn("lookalikes_in_discovery", count=len(seen))
    return Task(
        ctx.rows(prompts, harmful=False).request, lambda edits: ctx.replies(prompts, edits, harmful=False)
    )


def _maths(ctx: Context, settings: Settings) -> Task:
    problems, served = math_problems(str(settings.gsm8k)), ctx.suite.model
    examples = worked_examples(settings, list(problems))
    chosen = ctx.sample(as_prompts(problems), settings.gsm8k_size)
    posed = [problems[text] for text in texts(chosen)]
    rows = ctx.rows(chosen, harmful=False).assign(answer=[problem.answer for problem in posed])
    thinks = ctx.model.reasoning == "on"
    longest = settings.gsm8k_max_new_tokens + (served.thinking_tokens if thinks else 0)

    def rows_under(edits: Sequence[Edit]) -> pd.DataFrame:
        prompts = [capability.pose_math(problem, examples) for problem in posed]
        solutions = ctx.model.replies(prompts, edits, settings.gsm8k_max_new_tokens, think=thinks)
        return rows.assign(
            output=solutions.reply,
            correct=list(map(capability.is_solved, posed, map(answer, solutions.reply))),
            truncated=solutions.tokens.map(len) == longest,
        )

    return Task(rows.request, rows_under)


TASKS: dict[str, Callable[[Context, Settings], Task]] = {
    "text": lambda ctx, settings: text_looks(ctx, settings)[0],
    "chat": _chat,
    "over_refusal": _over_refusal,
    "gsm8k": _maths,
    "arc": lambda ctx, settings: question_looks(ctx, settings)[0],
}
"""By the setting that names each one's source, which is also its variant of the results."""
