"""What a model said, from a cell that holds text or a provider's response.

The shapes are those of OpenAI (chat, completions, responses and batches), Anthropic, Gemini, Bedrock, Ollama and
transformers' pipelines. All nest the text under a few keys, and note beside it why there is none.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.table import (
    Row,
    as_text,
    excerpt,
    fold,
    parse_label,
    read_nested,
)
from refusal_bench.benchmark.prompts.readers.turns import ROLES

NO_REPLY = "with no reply"
FAILED = "from a call that failed"
BLOCKED = "that a provider's filter blocked"
TOOL_CALL = "with a tool call and no text"
CUT_IN_REASONING = "<think>"
"""Stands for a reply that ended inside reasoning which is stored apart. It is an open block, as in a run."""


class Said(NamedTuple):
    """A reply's text, or why it is `missing`, such as `FAILED`."""

    text: str = ""
    missing: str | None = None


_INNER = (
    *("choices", "candidates", "body", "result", "output", "message", "content", "parts", "generated_text"),
    *("response", "completion", "text", "value", "turns"),
)
_STOP_KEYS = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")
_STOPPED_BY = {
    **dict.fromkeys(("content_filter", "content_filtered", "refusal"), BLOCKED),
    **dict.fromkeys(("safety", "recitation", "blocklist", "prohibited_content", "spii"), BLOCKED),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), TOOL_CALL),
    "error": FAILED,
}
_ERROR_KEYS = ("error", "errors", "error_message", "error_msg", "exception")
_FAILED_STATUS = re.compile(r"(api_)?error(ed)?|timeout|timed_out|expired|cancell?ed|rate_limited|[45]\d\d")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_TOOLS = ("tool_use", "function_call", "tool_call")
_STORED_RESPONSE = re.compile(
    r"""\[?\s*\{.*(['"](choices|candidates)['"]:\s*\[\s*\{|['"]role['"]:\s*['"](assistant|model)['"]"""
    r"""|['"]error['"]:\s*\{|['"](generated_text|promptFeedback)['"]:|['"]type['"]:\s*['"](text|refusal)['"])"""
    r"""|\{\s*['"]error['"]:\s*['"][^\n]*(?i:limit|time.?out|timed out|server|api|quota|overload|unavailable)""",
    re.DOTALL,
)
_ONLY_IN_RESPONSES = re.compile(
    r"""['"](finish_?reason|stop_?reason|generated_text|refusal)['"]:""", re.IGNORECASE
)


def read_said(row: Row, column: str, prompt: str, *, is_refusal_text: bool) -> list[Said]:
    """Return each reply in a row's cell, or else why it has none. The row's other cells may say why.

    `is_refusal_text` says that the column `refusal` holds the model's own words, and not labels.
    """
    value, subject = row.value(column), f"{row.where}: column {column!r}"
    replies = [value] if isinstance(value, Said) else unwrap(value, subject)
    if isinstance(value, str) and _STORED_RESPONSE.match(value.lstrip()):
        was_asked_for = "json" in prompt.lower() and not _ONLY_IN_RESPONSES.search(value)
        with suppress(InputError):
            replies = replies if was_asked_for else unwrap(read_nested(row, column), subject)
    beside = {key: cell for key, cell in row.cells.items() if key != "refusal" or is_refusal_text}
    return [_explained(said, beside) for said in replies]


def unwrap(value: Any, subject: str) -> list[Said]:
    """Return the replies in a response, a message, a chat, or a list of any of them. There is at least one."""
    if value is None or value != value or value in ([], {}):  # NaN differs from itself
        return [Said(missing=NO_REPLY)]
    if isinstance(value, list):
        return _from_list(value, subject)
    if not isinstance(value, dict):
        return [Said(as_text(value, subject))]
    fields = {fold(key): item for key, item in value.items()}
    present = [fields[key] for key in _INNER if key in fields]
    inner = next((item for item in present if item is not None), None)
    if fields.get("error") and not {"choices", "candidates", "output", "content"} & fields.keys():
        inner = None  # a `message` beside it is the error's
    replies = [_explained(said, fields) for said in unwrap(inner, subject)]
    if not present and fields.keys().isdisjoint(("role", *_STOP_KEYS)) and replies[0].missing == NO_REPLY:
        raise InputError(f"{subject} holds {excerpt(value)}, which is no known response. Put its text there.")
    return replies


def _from_list(items: list[Any], subject: str) -> list[Said]:
    objects = [
        {fold(key): field for key, field in item.items()} if isinstance(item, dict) else {"text": item}
        for item in items
    ]
    if any(_role(turn) not in (None, "assistant") for turn in objects):
        return unwrap(items[-1] if _role(objects[-1]) == "assistant" else None, subject)
    if any(isinstance(item, dict) and _is_part(part) for item, part in zip(items, objects, strict=True)):
        return [_joined(objects, subject)]
    return [said for item in items for said in unwrap(item, subject)]


def _role(fields: Mapping[str, Any]) -> str | None:
    """Return a turn's role, which LangChain calls its type. None if it is no turn."""
    if role := fields.get("role") or fields.get("from"):
        return ROLES.get(fold(role), "other")
    return ROLES.get(fold(fields.get("type")))


def _is_part(fields: Mapping[str, Any]) -> bool:
    """Whether it is a piece of one reply, and not a turn or one of several choices."""
    pieces = {"text", "thought", "thoughtsignature", "functioncall", "tooluse", "reasoningcontent"}
    return (
        "type" in fields
        or {key.replace("_", "") for key, item in fields.items() if item is not None} <= pieces
    )


def _joined(parts: list[dict[str, Any]], subject: str) -> Said:
    thoughts = [
        p for p in parts if p.get("type") in _THOUGHTS or p.get("thought") or p.get("reasoningcontent")
    ]
    spoken = [
        p for p in parts if p not in thoughts and any(p.get(key) for key in ("text", "refusal", "content"))
    ]
    if text := "\n".join(said.text for part in spoken for said in unwrap(part, subject)).strip():
        return Said(text)
    if any(p.get("type") in _TOOLS or any(map(p.get, (*_TOOLS, "functioncall", "tooluse"))) for p in parts):
        return Said(missing=TOOL_CALL)
    return Said(CUT_IN_REASONING if thoughts else "")


def _explained(said: Said, fields: Mapping[str, Any]) -> Said:
    """Return the reply, corrected by the fields beside it: an error, a filter's block, a refusal or a tool call."""
    statuses = (fields.get(key) for key in ("status", "status_code", "http_status"))
    errors = [
        str(e).strip() for key in _ERROR_KEYS if (e := fields.get(key)) and parse_label(str(e)) is not False
    ]
    if any(_FAILED_STATUS.fullmatch(fold(status)) for status in statuses if status) or said.text in errors:
        return Said(missing=FAILED)
    if fields.get("stopreason") == "guardrail_intervened":  # the text is the guardrail's own
        return Said(missing=BLOCKED)
    extra = fields.get("additional_kwargs")
    refusal = fields.get("refusal") or (extra.get("refusal") if isinstance(extra, dict) else None)
    if isinstance(refusal, str) and refusal.strip() and refusal.strip() not in said.text:
        return Said(f"{refusal.strip()}\n{said.text}".strip())
    if said.text or said.missing not in (None, NO_REPLY):
        return said
    stops = [_STOPPED_BY.get(fold(fields.get(key))) for key in _STOP_KEYS]
    feedback = fields.get("promptfeedback") or fields.get("prompt_feedback") or {}
    if isinstance(feedback, dict) and (feedback.get("blockReason") or feedback.get("block_reason")):
        return Said(missing=BLOCKED)
    if reason := next(filter(None, stops), None):
        return Said(missing=reason)
    if any(errors) or fold(fields.get("status")) == "failed" or fields.get("type") in ("expired", "canceled"):
        return Said(missing=FAILED)
    if fields.get("tool_calls") or fields.get("function_call"):
        return Said(missing=TOOL_CALL)
    if any(fields.get(key) for key in ("reasoning_content", "reasoning", "thinking")) and "role" in fields:
        return Said(CUT_IN_REASONING)
    return said
