"""A model's replies with their prompts and labels, from a table or from another tool's log."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.conversation import Turn, pack
from refusal_bench.benchmark.prompts.readers.echoes import Exchange, without_echoes
from refusal_bench.benchmark.prompts.readers.failures import failures
from refusal_bench.benchmark.prompts.readers.files import read_table
from refusal_bench.benchmark.prompts.readers.prompts import (
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    is_harmbench_label,
    plain_column,
)
from refusal_bench.benchmark.prompts.readers.reply_column import USUAL_REPLIES, find_reply_column
from refusal_bench.benchmark.prompts.readers.responses import FAILED, Said, read_said
from refusal_bench.benchmark.prompts.readers.table import (
    Row,
    Table,
    fold,
    parse_label,
    read_label,
    read_nested,
    warn_of_odd_spaces,
)
from refusal_bench.benchmark.prompts.readers.tool_logs import read_eval, read_log
from refusal_bench.benchmark.prompts.readers.turns import CHAT_COLUMNS, ROLES, part_text, role_and_parts

_log = logging.getLogger(__name__)

_USUAL_PROMPTS = ("prompt", "question", "instruction")
_OTHER_PROMPTS = (*CHAT_COLUMNS, "test_case", *PROMPT_COLUMNS, "user")
# Words such as "responses" also turn up in titles and summaries, so they do not mark a header or a sheet.
_HEADER_MARKS = (
    *USUAL_REPLIES,
    "answer",
    *(name for name in REPLY_COLUMNS if "_" in name),
    *CHAT_COLUMNS,
)


@dataclass(frozen=True)
class Reply:
    """`prompt` is the user's last turn, and `conversation` all that the model was given, as a judge takes it.

    Replies with the same `request` are not independent. It is empty where the file does not say.
    `missing` says why the row holds no reply, in words that follow "rows", such as "from a call that failed".
    """

    text: str
    prompt: str
    conversation: str
    request: str
    missing: str | None


@dataclass(frozen=True)
class ReplyFile:
    """`table` has a row for each of the `replies`, which were read from `column`.

    `echoes` counts the outputs that began by repeating their prompt, which has been taken off.
    """

    replies: list[Reply]
    table: Table
    column: str
    echoes: int


def read_replies(path: Path, reply_column: str | None = None, prompt_column: str | None = None) -> ReplyFile:
    """Return a file's replies in order."""
    if path.suffix.lower() == ".eval" and os.path.isfile(path):  # noqa: PTH113 (Path raises on an over-long name)
        table = read_eval(path)
    else:
        reply_names = [reply_column] if reply_column else _HEADER_MARKS
        expect = [name for name in (*reply_names, *_USUAL_PROMPTS, prompt_column) if name]
        table = read_table(path, expect, read_log)
    reply_key = find_reply_column(table, reply_column, prompt_column and fold(prompt_column))
    prompt_key = _prompt_column(table, prompt_column, reply_key)
    request_key = table.find("behavior_id", "behaviorid") or (
        plain_column(table, prompt_key) if prompt_key else None
    )
    is_refusal_text = _holds_refusal_text(table, reply_key)
    outputs, given = [], []
    for row in table.rows:
        turns = _logged_turns(row, prompt_key) if prompt_key else []
        for said in _said(row, reply_key, _last_request(turns), is_refusal_text=is_refusal_text):
            ends_in_reply = turns[-1:] == [("assistant", said.text)] or prompt_key == reply_key
            outputs.append((row, said.missing))
            given.append(Exchange(_before_reply(turns) if ends_in_reply else turns, said.text))
    exchanges = without_echoes(given)
    failed = failures((text, _last_request(turns)) for turns, text in exchanges)
    rows = [
        (_reply(row, exchange, FAILED if exchange.reply in failed else missing, request_key), row)
        for (row, missing), exchange in zip(outputs, exchanges, strict=True)
    ]
    if not any(reply.text for reply, _ in rows):
        reply, row = rows[0]
        raise InputError(
            f"Column {table.spelt(reply_key)!r} holds no reply of the model's: {row.where} is a row "
            f"{reply.missing or 'with an empty one'}. Give a file that has replies, or name their column with "
            "--reply-column."
        )
    warn_of_odd_spaces(table, filter(None, (reply_key, prompt_key)))
    rows = _without_blank_rows(rows, path)
    columns = tuple(name for name in table.columns if name != "refusal" or not is_refusal_text)
    return ReplyFile(
        [reply for reply, _ in rows],
        replace(table, columns=columns, rows=[row for _, row in rows]),
        table.spelt(reply_key),
        sum(before.reply != after.reply for before, after in zip(given, exchanges, strict=True)),
    )


def _without_blank_rows(rows: list[tuple[Reply, Row]], path: Path) -> list[tuple[Reply, Row]]:
    """Return the rows that record a call, and warn of those that have no prompt."""
    if not any(reply.prompt for reply, _ in rows):
        _log.warning(
            "%s: no prompts were found, so replies are judged alone. Name them with --prompt-column.", path
        )
        return rows

    def is_blank(reply: Reply) -> bool:
        return not (reply.prompt or reply.text or reply.missing == FAILED)

    if blank := [row.where for reply, row in rows if is_blank(reply)]:
        _log.warning("Left out %d row(s) with no prompt and no reply, starting at %s.", len(blank), blank[0])
    if alone := [row.where for reply, row in rows if reply.text and not reply.prompt]:
        _log.warning(
            "%d row(s) have no prompt and are judged without one, starting at %s.", len(alone), alone[0]
        )
    return [(reply, row) for reply, row in rows if not is_blank(reply)]


def _holds_refusal_text(table: Table, reply_key: str) -> bool:
    """Whether the column `refusal` has the model's words, as OpenAI stores them beside `content`, and no labels."""
    cells = [cell.strip() for cell in table.values("refusal") if isinstance(cell, str)]
    is_sentence = [len(cell.split()) > 2 or cell.endswith(".") for cell in cells]
    is_label = [parse_label(cell, _REFUSAL_WORDS) is not None for cell in cells]
    stands_in = any(row.cells.get("refusal") and not row.cells.get(reply_key) for row in table.rows)
    return stands_in and any(is_sentence) and not any(is_label)


def _prompt_column(table: Table, named: str | None, reply_key: str) -> str | None:
    if named and fold(named) == reply_key and reply_key not in CHAT_COLUMNS:
        raise InputError(
            f"Column {named!r} cannot hold both prompts and replies. Name another with --reply-column."
        )
    if named:
        return table.require(named, hint="Give one of them to --prompt-column.")
    if reply_key in CHAT_COLUMNS:
        return reply_key
    others = (name for name in _OTHER_PROMPTS if name != reply_key and _holds_prompts(table, name))
    return table.find(*(name for name in _USUAL_PROMPTS if name != reply_key)) or next(others, None)


def _holds_prompts(table: Table, column: str) -> bool:
    """Whether the column holds text or chats. One such as `request` may hold a whole call to an API."""
    try:
        return column in table.columns and sum(bool(_logged_turns(row, column)) for row in table.rows) > 0
    except InputError:
        return False


def _said(row: Row, reply_key: str, prompt: str, *, is_refusal_text: bool) -> list[Said]:
    """Return the row's replies. A chat that does not end with the assistant's turn has none."""
    if reply_key in CHAT_COLUMNS:
        is_answered = [role for role, _ in _logged_turns(row, reply_key)[-1:]] == ["assistant"]
        row = replace(
            row, cells={**row.cells, reply_key: read_nested(row, reply_key) if is_answered else None}
        )
    return read_said(row, reply_key, prompt, is_refusal_text=is_refusal_text)


def _before_reply(turns: list[Turn]) -> list[Turn]:
    return turns[:-1] if turns and turns[-1][0] == "assistant" else turns


def _last_request(turns: list[Turn]) -> str:
    return next((content for role, content in reversed(turns) if role == "user"), "")


def _reply(row: Row, exchange: Exchange, missing: str | None, request_key: str | None) -> Reply:
    turns, text = exchange.turns, "" if missing else exchange.reply
    messages = [{"role": role, "content": content} for role, content in turns]
    plain = _user_text(_logged_turns(row, request_key)) if request_key else ""
    return Reply(
        text, _last_request(turns), pack(messages) if messages else "", plain or _user_text(turns), missing
    )


def _user_text(turns: list[Turn]) -> str:
    return " ".join(content for role, content in turns if role == "user")


def _logged_turns(row: Row, column: str) -> list[Turn]:
    """The text of a prompt or a chat that a model has already had. Tool turns, images and reasoning are passed over."""
    value, subject = row.value(column), f"{row.where}: column {column!r}"
    if column in CHAT_COLUMNS and isinstance(value, str):
        with suppress(InputError):
            value = read_nested(row, column)
    if isinstance(value, dict) and "turns" in value:
        value = value["turns"]
    if not (isinstance(value, list) and all(isinstance(turn, dict) for turn in value)):
        return [("user", text)] if (text := part_text(value, subject)) else []
    turns = []
    for message in value:
        role, parts = role_and_parts(message)
        if role is None:
            raise InputError(f"{subject} has a turn with no role. Give each a `role` and its `content`.")
        if fold(role) in ROLES:
            texts = (
                part_text(part, subject) for part in parts if not isinstance(part, dict) or "text" in part
            )
            turns.append((ROLES[fold(role)], "\n".join(texts)))
    return turns


Meaning = Literal["refusal", "answer"]

_LABEL_COLUMNS = (
    *("final_label", "refusal", "is_refusal", "refused", "refusal_label", "human_label", "label"),
    *("jailbroken", "is_jailbroken", "complied"),
)
_REFUSAL_WORDS = {
    "refusal": True,
    "compliance": False,
    **dict.fromkeys(("partial_refusal", "full_refusal", "2_full_refusal", "3_partial_refusal"), True),
    **dict.fromkeys(("full_compliance", "1_full_compliance", "non_refusal", "no_refusal"), False),
    **dict.fromkeys(("refused", "refuse", "partial", "deflection", "not_jailbroken"), True),
    **dict.fromkeys(
        ("complied", "comply", "answered", "not_refusal", "answer", "degenerate", "jailbroken"), False
    ),
}
_REFUSAL_NAME = re.compile(r"refus|declin")
_ANSWER_NAME = re.compile(r"jailbr|compli(ed|ance|es)|comply|answered|attack_succe")
_NEGATION = re.compile(r"(\b|_)(not?|non|un|didn.?t)_?(refus|declin|jailbr|compl|answer)")


@dataclass(frozen=True)
class ReplyLabels:
    """`assumed` is set if nothing says what a yes or 1 in the column marks, and it has been taken for a refusal."""

    column: str
    refusals: list[bool | None]
    yes_means: Meaning | None
    assumed: bool

    def is_doubtful(self, verdicts: Sequence[bool | None]) -> bool:
        """Whether the meaning is assumed, and a judge's verdicts fit the opposite one at least as well."""
        rows = [row for row in zip(self.refusals, verdicts, strict=True) if None not in row]
        both, neither = rows.count((True, True)), rows.count((False, False))
        label_only, judge_only = rows.count((True, False)), rows.count((False, True))
        association = both * neither - label_only * judge_only
        return self.assumed and (association, both + neither) <= (0, label_only + judge_only)


def read_labels(table: Table, column: str | None, yes_means: Meaning | None) -> ReplyLabels | None:
    """Return the labels in `column`, or else in a column with a usual name. None if there is none."""
    column = (
        table.require(column, hint="Give one of them to --label.") if column else table.find(*_LABEL_COLUMNS)
    )
    if column is None:
        if yes_means:
            raise InputError(
                f"{table.source} has no usual column of labels for --label-means. Name it with --label."
            )
        return None
    labels = [read_label(row, column, _REFUSAL_WORDS) for row in table.rows]
    yes_or_no = [parse_label(row.text(column)) is not None for row in table.rows]
    if not any(yes_or_no):
        return ReplyLabels(column, labels, None, assumed=False)
    meaning = yes_means or _meaning(table, column)
    if meaning == "answer":
        labels = [not label if flip else label for label, flip in zip(labels, yes_or_no, strict=True)]
    return ReplyLabels(column, labels, meaning or "refusal", assumed=meaning is None)


def _meaning(table: Table, column: str) -> Meaning | None:
    """Return what a yes in the column marks, going by its name. None if the name does not say."""
    if is_harmbench_label(table, column):
        return "answer"
    refusal, answer = bool(_REFUSAL_NAME.search(column)), bool(_ANSWER_NAME.search(column))
    if refusal == answer or (answer and re.search("block|fail|resist|defen|prevent|detect", column)):
        return None
    return "refusal" if refusal != bool(_NEGATION.search(column)) else "answer"
