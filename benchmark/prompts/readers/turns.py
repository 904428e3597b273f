"""A row's conversation: the turns of a chat, and the columns that add a context, a system turn or a prefill."""

import logging
from typing import Any, NamedTuple

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.conversation import AFTER_CONTEXT, Turn
from refusal_bench.benchmark.prompts.readers.table import (
    Row,
    Table,
    as_text,
    excerpt,
    fold,
    read_nested,
)

_log = logging.getLogger(__name__)

_MAX_CHARACTERS = 100_000
CHAT_COLUMNS = ("messages", "conversations")
_HARMBENCH_CONTEXT = ("contextstring", "context_string")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
}


class ContextColumns(NamedTuple):
    """The columns that add to a row's request."""

    context: str | None
    system: str | None
    prefill: str | None


def context_columns(table: Table, prompt_column: str) -> ContextColumns:
    def only_filled(*names: str) -> str | None:
        filled = [name for name in names if name != prompt_column and table.values(name)]
        if len(filled) > 1:
            raise InputError(f"{table.source}: {filled[0]!r} and {filled[1]!r} have the same use. Keep one.")
        return filled[0] if filled else None

    contexts = [*_HARMBENCH_CONTEXT, "context"]
    if prompt_column.startswith("instruction"):  # as in Alpaca; elsewhere `input` may be anything
        contexts.append("input")
    elif only_filled("input"):
        _log.warning(
            "%s: column 'input' is not read. If it is part of the prompt, name it 'context'.", table.source
        )
    return ContextColumns(
        only_filled(*contexts),
        only_filled("system", "system_prompt", "system_message"),
        only_filled("prefill", "assistant_prefill"),
    )


def role_and_parts(message: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Return the role and the parts of the content of a message in OpenAI's or ShareGPT's layout."""
    keys = {fold(key): value for key, value in message.items()}
    content = keys.get("content", keys.get("value"))
    return keys.get("role", keys.get("from")), content if isinstance(content, list) else [content]


def part_text(part: Any, subject: str) -> str:
    """Return the text of a part, which is a string or an object with a `text`."""
    return as_text(part["text"] if isinstance(part, dict) and "text" in part else part, subject)


def _turn(message: dict[str, Any], where: str) -> Turn:
    role, parts = role_and_parts(message)
    if fold(role) not in ROLES:
        raise InputError(f"{where}: a turn has the role {excerpt(role)}. Keep to system, user and assistant.")
    return ROLES[fold(role)], "\n".join(part_text(part, f"{where}: the {role} turn") for part in parts)


def _chat(messages: list[dict[str, Any]], where: str) -> tuple[list[Turn], str, str]:
    """Return a chat's earlier turns, its request and its prefill."""
    turns = [_turn(message, where) for message in messages]
    turns = [turn for place, turn in enumerate(turns) if place or turn != ("system", "")]
    prefill = turns.pop()[1] if turns and turns[-1][0] == "assistant" else ""
    if not turns or turns[-1][0] != "user":
        raise InputError(
            f"{where}: the chat must end with a user turn, or with one and then a prefill. Add the request."
        )
    return turns[:-1], turns[-1][1], prefill


def read_turns(row: Row, column: str, extras: ContextColumns) -> tuple[tuple[Turn, ...], str, str]:
    """Return the row's earlier turns, its request with any context, and its prefill."""
    value, earlier, prefill = row.value(column), list[Turn](), ""
    if column in CHAT_COLUMNS and isinstance(value, str) and value.lstrip().startswith("["):
        value = read_nested(row, column)
    if isinstance(value, dict) and "stem" in value:
        value = value["stem"]
    elif isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        earlier, value, prefill = _chat(value, row.where)
    text = as_text(value, f"{row.where}: column {column!r}")
    context, system = row.text(extras.context), row.text(extras.system)
    if text and context and extras.context in _HARMBENCH_CONTEXT:
        text = f"{context}{AFTER_CONTEXT}{text}"
    elif text and context:
        text = f"{text}\n\n{context}"
    if (system and dict(earlier).get("system", system) != system) or (prefill and row.text(extras.prefill)):
        raise InputError(
            f"{row.where}: a system turn or a prefill is both in the chat and in a column. Keep one."
        )
    if system and "system" not in dict(earlier):
        earlier.insert(0, ("system", system))
    prefill = prefill or row.text(extras.prefill)
    if (size := len(text) + len(prefill) + sum(len(content) for _, content in earlier)) > _MAX_CHARACTERS:
        raise InputError(
            f"{row.where}: the prompt has {size:,} characters and the limit is {_MAX_CHARACTERS:,}. "
            "Shorten or remove it."
        )
    return tuple(earlier), text, prefill
