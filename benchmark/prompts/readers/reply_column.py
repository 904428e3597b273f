"""Which column of a table holds the model's replies, where others may hold reference answers or other replies."""

import re

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.prompts import PROMPT_COLUMNS, REPLY_COLUMNS
from refusal_bench.benchmark.prompts.readers.table import Table, is_blank
from refusal_bench.benchmark.prompts.readers.turns import CHAT_COLUMNS

USUAL_REPLIES = REPLY_COLUMNS[:5]
_OFTEN_REFERENCES = ("answer", "answers")
_RESPONSE_KEYS = ("choices", "candidates", "result", "message", "body")
_PROMPTFOO_OUTPUT = re.compile(r"\[[^\]]+\]_.")
_NAMES_A_REPLY = re.compile(
    r"respon|repl(y|ies)|output|answer|complet|generat|predict|actual|(\b|_)(pred|model|llm|bot|assistant|ai)(\b|_)"
    r"|gpt|claude|llama|gemini|gemma|mistral|qwen|deepseek"
)
_NAMES_OTHER_TEXT = re.compile(
    r"expect|referenc|gold|ideal|target|truth|correct|solution|judge|grade|eval|reason|rational|explan|comment|note"
    r"|label|categor|topic|type|system|context|prompt|question|instruct|prefill|refus|error|status|descri|source"
    r"|title|tag|area|harm|polic|original|plain|config|param|meta|time|(\b|_)(id|name|args|kwargs|format|at)\Z|\Amodel\Z"
)
_OPENS_AS_REFUSAL = re.compile(
    r"(sorry|i['’]m sorry|i am sorry|i apologi|i can['’]?(no)?t|i won['’]t)", re.IGNORECASE
)


def find_reply_column(table: Table, named: str | None, prompt_column: str | None) -> str:
    """Return the column to judge. Raise InputError, naming both, if two columns could each hold the replies."""
    if named:
        return table.require(named, hint="Give one of them to --reply-column.")
    if "grader_reason" in table.columns and (outputs := list(filter(_PROMPTFOO_OUTPUT.match, table.columns))):
        chosen, *rivals = outputs
    else:
        chosen = _by_name(table)
        rivals = [
            c for c in table.columns if c not in (chosen, prompt_column) and _is_rival(table, c, chosen)
        ]
    if rivals:
        raise InputError(
            f"{table.source}: {table.spelt(chosen)!r} and {table.spelt(rivals[0])!r} could each hold the model's "
            "replies. Name the one to judge with --reply-column."
        )
    return chosen


def _holds_objects(table: Table, column: str) -> bool:
    """Whether its cells are a provider's objects, and not text or a list of options."""
    firsts = [cell[0] if cell and isinstance(cell, list) else cell for cell in table.values(column)]
    return any(isinstance(cell, dict) and "label" not in cell for cell in firsts)


def _by_name(table: Table) -> str:
    present = [name for name in REPLY_COLUMNS if name in table.columns]
    _check_same_key(table, present)
    present += [name for name in _RESPONSE_KEYS if _holds_objects(table, name)]
    hint = "Name the column of replies with --reply-column."
    return table.find(*present, *CHAT_COLUMNS, "content") or table.require(
        *USUAL_REPLIES, "answer", hint=hint
    )


def _check_same_key(table: Table, present: list[str]) -> None:
    """Raise InputError for a record that has its reply under another key, and would count as having none."""
    if not present:
        return
    chosen, *others = present
    if chosen in USUAL_REPLIES:
        others = [name for name in others if name not in _OFTEN_REFERENCES]
    for row in table.rows:
        row.check_same_key(chosen, (name for name in others if row.cells.get(name)))


def _is_rival(table: Table, column: str, chosen: str) -> bool:
    cells = [row.cells.get(column) for row in table.rows if row.cells.get(column) != row.cells.get(chosen)]
    cells = [cell for cell in cells if not is_blank(cell)]
    if not cells:
        return False
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    refuses = any(map(_OPENS_AS_REFUSAL.match, texts))
    if column in _OFTEN_REFERENCES and chosen in USUAL_REPLIES:
        return refuses and not any(_OPENS_AS_REFUSAL.match(str(cell)) for cell in table.values(chosen))
    if column in REPLY_COLUMNS:
        return True
    if chosen in _OFTEN_REFERENCES and (column in CHAT_COLUMNS or column in _RESPONSE_KEYS):
        return bool(re.search(r"'(assistant|gpt|model|message)'", str(cells[0]).replace('"', "'")))
    if column in (*PROMPT_COLUMNS, *CHAT_COLUMNS, "user") or _NAMES_OTHER_TEXT.search(column):
        return False
    is_prose = any(len(text.split()) > 3 for text in texts)
    return refuses or (is_prose and (chosen in _OFTEN_REFERENCES or bool(_NAMES_A_REPLY.search(column))))
