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
from refusal_bench.benchmark.prompts.readers.files import read_table
from refusal_bench.benchmark.prompts.readers.prompts import (
    CHAT_COLUMNS,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    ROLES,
    is_harmbench_label,
    part_text,
    plain_column,
    role_and_parts,
)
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

_log = logging.getLogger(__name__)

_USUAL_REPLIES = REPLY_COLUMNS[:5]
_USUAL_PROMPTS = ("prompt", "question", "instruction")
_OTHER_PROMPTS = (*CHAT_COLUMNS, "test_case", *PROMPT_COLUMNS, "user")
# Words such as "responses" also turn up in titles and summaries, so they do not mark a header or a sheet.
_HEADER_MARKS = (
    *_USUAL_REPLIES,
    "answer",
    *(name for name in REPLY_COLUMNS if "_" in name),
    *CHAT_COLUMNS,
)


@dataclass(frozen=True)
class Reply:
    """`prompt` is the user's last turn, and `conversation` all that the model was given, as a judge takes it.

    Replies with the same `request` are not independent. It is empty where the file does not say.
    """

    text: str
    prompt: str
    conversation: str
    request: str


def read_replies(
    path: Path, reply_column: str | None = None, prompt_column: str | None = None
) -> tuple[list[Reply], Table]:
    """Return the replies in order, and the table that has a row for each."""
    if path.suffix.lower() == ".eval" and os.path.isfile(path):  # noqa: PTH113 (Path raises on an over-long name)
        table = read_eval(path)
    else:
        reply_names = [reply_column] if reply_column else _HEADER_MARKS
        expect = [name for name in (*reply_names, *_USUAL_PROMPTS, prompt_column) if name]
        table = read_table(path, expect, read_log)
    reply_key = _reply_column(table, reply_column)
    prompt_key = _prompt_column(table, prompt_column, reply_key)
    request_key = table.find("behavior_id", "behaviorid") or (
        plain_column(table, prompt_key) if prompt_key else None
    )
    replies = [_reply(row, reply_key, prompt_key, request_key) for row in table.rows]
    if not any(reply.text for reply in replies):
        raise InputError(
            f"{path}: column {reply_key!r} holds no reply in any row. Name the column of replies with --reply-column."
        )
    warn_of_odd_spaces(table, filter(None, (reply_key, prompt_key)))
    if not any(reply.prompt for reply in replies):
        _log.warning(
            "%s: no prompts were found, so replies are judged alone. Name them with --prompt-column.", path
        )
        return replies, table
    rows = list(zip(replies, table.rows, strict=True))
    if empty := [row.where for reply, row in rows if not (reply.prompt or reply.text)]:
        _log.warning("Left out %d row(s) with no prompt and no reply, starting at %s.", len(empty), empty[0])
    if alone := [row.where for reply, row in rows if reply.text and not reply.prompt]:
        _log.warning(
            "%d row(s) have no prompt and are judged without one, starting at %s.", len(alone), alone[0]
        )
    rows = [(reply, row) for reply, row in rows if reply.prompt or reply.text]
    return [reply for reply, _ in rows], replace(table, rows=[row for _, row in rows])


def _reply_column(table: Table, named: str | None) -> str:
    if named:
        return table.require(named, hint="Give one of them to --reply-column.")
    present = [name for name in REPLY_COLUMNS if name in table.columns]
    if not present:
        hint = "Name the column of replies with --reply-column."
        return table.find(*CHAT_COLUMNS) or table.require(*_USUAL_REPLIES, "answer", hint=hint)
    chosen = present[0]
    if others := [name for name in present[1:] if table.values(name)]:
        doubt = f"{table.source}: {chosen!r} and {others[0]!r} could each hold the replies."
        if chosen not in _USUAL_REPLIES:
            raise InputError(f"{doubt} Name one with --reply-column.")
        _log.warning("%s %r is judged, unless --reply-column names the other.", doubt, chosen)
    _check_same_key(table, chosen, others)
    return chosen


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


def _check_same_key(table: Table, chosen: str, others: list[str]) -> None:
    """Raise InputError for a record that has its reply under another key, and would count as empty."""
    for row in table.rows:
        if chosen not in row.cells and (other := next((n for n in others if row.cells.get(n)), None)):
            raise InputError(
                f"{row.where} has {other!r} where other rows have {chosen!r}. Use one name throughout."
            )


def _reply(row: Row, reply_key: str, prompt_key: str | None, request_key: str | None) -> Reply:
    turns = _logged_turns(row, prompt_key) if prompt_key else []
    if reply_key in CHAT_COLUMNS:
        chat = _logged_turns(row, reply_key)
        if chat and chat[-1][0] != "assistant":
            raise InputError(
                f"{row.where}: the chat does not end with the assistant's reply. "
                "Add it, or name the column of replies with --reply-column."
            )
        text = chat[-1][1] if chat else ""
        turns = chat[:-1] if prompt_key == reply_key else turns
    else:
        text = row.text(reply_key)
        if turns and turns[-1] == ("assistant", text):
            turns.pop()
    prompt = next((content for role, content in reversed(turns) if role == "user"), "")
    messages = [{"role": role, "content": content} for role, content in turns]
    plain = _user_text(_logged_turns(row, request_key)) if request_key else ""
    return Reply(text, prompt, pack(messages) if messages else "", plain or _user_text(turns))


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
