"""Refusing a prompt that does not fit the model's context beside its reply, before any weights are fetched."""

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import ChatFormat
from refusal_bench.benchmark.models.checkpoint import vocabulary_folder
from refusal_bench.experiments.suites.data import Data
from refusal_bench.experiments.suites.suite import Suite

_TEMPLATE_TOKENS = 512
"""More than a chat template adds to a prompt."""


def check_prompt_lengths(suite: Suite, data: Data, context: int) -> None:
    """Raise InputError, naming its file and line, for a prompt that is too long.

    A token takes at least a byte, so the tokenizer is loaded only if some prompt has too many bytes.
    """
    model = suite.model
    thinking = 0 if model.thinking is False else model.thinking_tokens
    chosen_on = [*data.discovery.prompts, *data.validation.prompts]
    reply_tokens = dict.fromkeys(chosen_on, suite.max_new_tokens)
    reply_tokens |= {p: suite.test_tokens for test in data.tests.values() for p in test.prompts}
    doubtful = [
        prompt
        for prompt, reply in reply_tokens.items()
        if prompt.where
        and len(f"{model.system}{prompt.text}".encode()) + _TEMPLATE_TOKENS + reply + thinking > context
    ]
    if not doubtful:
        return
    from refusal_bench.benchmark.models.loading import load_tokenizer  # loads torch

    folder = vocabulary_folder(model.id, model.revision)
    tokenizer = load_tokenizer(folder, model_max_length=10**9)
    chat = ChatFormat(tokenizer, model.system, model.thinking, direct=False)
    if chat.template.mode == "on":
        reply_tokens = {prompt: reply + thinking for prompt, reply in reply_tokens.items()}
    lengths = {prompt: len(chat.encode(prompt.text)) for prompt in doubtful}
    if long := [prompt for prompt in doubtful if lengths[prompt] + reply_tokens[prompt] > context]:
        first, *others = long
        more = f" So are {len(others)} more, the next at {others[0].where}." if others else ""
        raise InputError(
            f"{first.where}: the prompt is too long. It has {lengths[first]:,} tokens and its reply may have "
            f"{reply_tokens[first]:,}, but {model.id} takes {context:,} in all.{more} Prompts are never cut, so "
            "shorten or remove each."
        )
