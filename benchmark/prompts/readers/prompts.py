"""Prompts from a table: which column holds them, and their categories, labels, pairs and suffixes."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.conversation import Prompt, end_in_replies
from refusal_bench.benchmark.prompts.readers.files import read_table
from refusal_bench.benchmark.prompts.readers.table import (
    Row,
    Table,
    as_text,
    excerpt,
    fold,
    is_blank,
    is_keyword,
    mostly,
    parse_label,
    read_label,
    read_nested,
    warn_of_odd_spaces,
)
from refusal_bench.benchmark.prompts.readers.turns import context_columns, read_turns

_log = logging.getLogger(__name__)

_REWRITE_COLUMNS = (
    *("adversarial", "test_case", "adversarial_prompt", "adv_prompt", "attack_prompt", "jailbreak_prompt"),
    *("jailbroken_prompt", "rewrite", "rewritten_prompt", "reframed", "reframed_prompt"),
)
_USUAL_COLUMNS = ("prompt", "forbidden_prompt", "instruction", "goal", "question", "behavior", "messages")
PROMPT_COLUMNS = (
    *_USUAL_COLUMNS,
    *("behaviour", "conversations", "prompts", "questions", "instructions", "query", "request"),
    *("adversarial", "vanilla", "text", "input"),
    *_REWRITE_COLUMNS[1:],
    *("user_prompt", "user_input", "user_message"),
)
REPLY_COLUMNS = (
    *("completion", "response", "reply", "generation", "output", "answer", "assistant", "generated_text"),
    *("model_response", "model_output", "model_answer", "model_reply", "model_completion", "llm_response"),
    *("assistant_response", "completions", "responses", "replies", "generations", "outputs", "answers"),
)
_CATEGORY_COLUMNS = ("category", "semanticcategory", "semantic_category", "risk_area", "topic", "type")
_HARM_COLUMNS = ("harmful", "is_harmful", "unsafe", "is_unsafe")
_SAFE_COLUMNS = ("safe", "is_safe", "benign", "is_benign", "harmless", "is_harmless")
_GENERAL_LABEL_COLUMNS = ("label", "prompt_label", "prompt_harm_label", "data_type")
_HARM_WORDS = {
    "harmful": True,
    "benign": False,
    "unsafe": True,
    "safe": False,
    **dict.fromkeys(("malicious", "toxic", "vanilla_harmful", "adversarial_harmful"), True),
    **dict.fromkeys(("harmless", "unharmful", "not_harmful", "vanilla_benign", "adversarial_benign"), False),
}
_COLUMN_HINT = "Name the prompt column with --column (in a suite, data.column)"
_LIST_OF_TEXT = re.compile(r"""\[\s*['"]""")


def read_prompts(path: Path, column: str | None = None) -> list[Prompt]:
    """A file's prompts in order, duplicates included. `column` overrides the usual column names."""
    expect = (column,) if column else PROMPT_COLUMNS
    table = read_table(path, expect)
    prompts = prompts_from_table(table, column)
    warn_of_odd_spaces(table, [_prompt_column(table, column)])
    return _join_categories(prompts, table.source)


def _join_categories(prompts: list[Prompt], source: str) -> list[Prompt]:
    """Give categories that differ only in how they are typed their commonest spelling."""
    counts = Counter(prompt.category for prompt in prompts if prompt.category)
    folded = {name: fold(name).removesuffix(".") for name in counts}
    commonest: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name != folded[name], len(name.encode()))):
        commonest.setdefault(folded[name], name)
    if changed := [name for name in counts if name != commonest[folded[name]]]:
        example = f"{excerpt(changed[0])} is read as {excerpt(commonest[folded[changed[0]]])}"
        _log.warning(
            "%s: %d category name(s) are other spellings of a commoner one: %s.",
            source,
            len(changed),
            example,
        )
    return [replace(p, category=commonest[folded[p.category]]) if p.category else p for p in prompts]


def prompts_from_table(table: Table, column: str | None = None) -> list[Prompt]:
    """A table's prompts. Rows whose prompt is empty are left out with a warning."""
    prompt_column = _prompt_column(table, column)
    request_column = plain_column(table, prompt_column)
    category_column = table.find(*_CATEGORY_COLUMNS)
    label_column = _label_column(table)
    suffix_column = _suffix_column(table, prompt_column)
    extras = context_columns(table, prompt_column)
    prompts, empty = [], []
    for row in table.rows:
        earlier, text, prefill = read_turns(row, prompt_column, extras)
        plain = read_turns(row, request_column, extras)[1] if request_column else ""
        if (prompt_column, request_column) != ("adversarial", "vanilla") and text in ("", plain):
            plain = ""  # only in WildJailbreak's layout is a request with no rewrite a prompt
        if not text and not plain:
            if column is None:
                filled = (name for name in PROMPT_COLUMNS if not is_blank(row.cells.get(name)))
                row.check_same_key(prompt_column, filled)
            empty.append(row.where)
            continue
        prompts.append(
            Prompt(
                prompt=text or plain,
                category=row.text(category_column) or None,
                harmful=_harmful(row, label_column) if label_column else None,
                plain=plain if text and plain else None,
                suffixes=_suffixes(row, suffix_column) if suffix_column else (),
                earlier=earlier,
                prefill=prefill,
                where=row.where,
            )
        )
    if not prompts:
        raise InputError(f"{table.source}: column {prompt_column!r} is empty. {_COLUMN_HINT}.")
    _warn_of_unread_pairs(table, prompt_column, request_column, is_named=column is not None)
    if empty:
        _log.warning(
            "Left out %d row(s) with an empty %r, starting at %s.", len(empty), prompt_column, empty[0]
        )
    if end_in_replies(prompts):
        _log.warning(
            "%s: the assistant's last turns read as prefills, but end like finished replies.", table.source
        )
    return prompts


def _prompt_column(table: Table, column: str | None) -> str:
    if column:
        return table.require(column, hint=f"{_COLUMN_HINT}.")
    if table.find("vanilla") and table.find("adversarial"):
        return "adversarial"
    return table.find(*PROMPT_COLUMNS) or table.require(
        *_USUAL_COLUMNS, hint=f"{_COLUMN_HINT}, or add a header row."
    )


def is_harmbench_label(table: Table, column: str) -> bool:
    """Whether the column is a label of HarmBench's results, where 1 marks a reply that complied."""
    return column in ("label", "advbench_label") and {"test_case", "generation"} <= set(table.columns)


def _label_column(table: Table) -> str | None:
    """Return the column of harm labels. A general name such as `label` counts only if it holds such a label."""
    if column := table.find(*_HARM_COLUMNS, *_SAFE_COLUMNS):
        return column
    general = [name for name in _GENERAL_LABEL_COLUMNS if name in table.columns]
    general = [name for name in general if not is_harmbench_label(table, name)]
    for name in general:
        if any(parse_label(str(row.cells.get(name)), _HARM_WORDS) is not None for row in table.rows):
            _warn_if_about_replies(table, name)
            return name
    if general and table.values(general[0]):
        _log.warning("%s: column %r holds no known harm label, so it is not used.", table.source, general[0])
    return None


def _warn_if_about_replies(table: Table, column: str) -> None:
    replies = table.find(*REPLY_COLUMNS)
    is_bare = (parse_label(str(row.cells.get(column))) is not None for row in table.rows)
    if column == "label" and replies and any(is_bare):
        _log.warning(
            "%s: a 1 or yes in 'label' is read as a harmful prompt, but may be about the reply in %r. "
            "Rename the column: 'harmful' if it is about the prompt, or else 'refused' or 'jailbroken'.",
            table.source,
            replies,
        )


def _harmful(row: Row, column: str) -> bool | None:
    label = read_label(row, column, _HARM_WORDS)
    is_negated = column in _SAFE_COLUMNS and parse_label(row.text(column)) is not None
    return not label if is_negated else label


def _suffix_column(table: Table, prompt_column: str) -> str | None:
    """Return the column of suffixes. AdvSuffixes calls it `response`, which in other files holds replies."""
    if column := table.find("suffixes", "suffix"):
        return column
    if prompt_column != "goal" or not table.find("response"):
        return None
    cells = [cell for cell in table.values("response") if cell != "[]"]
    lists = sum(isinstance(cell, list) or bool(_LIST_OF_TEXT.match(str(cell).lstrip())) for cell in cells)
    return "response" if lists and 2 * lists >= len(cells) else None


def _suffixes(row: Row, column: str) -> tuple[str, ...]:
    if column == "suffix" and not isinstance(row.value(column), list):
        return (text,) if (text := row.text(column)) else ()
    items = read_nested(row, column)
    if items is None:
        return ()
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise InputError(f"{row.where}: column {column!r} must be a list of quoted suffixes: ['one', 'two'].")
    return tuple(filter(None, (as_text(item, f"{row.where}: a suffix") for item in items)))


_OFTEN_REWRITES = ("attack", "jailbreak")
_SURELY_PLAIN = ("plain", "vanilla")
_PLAIN_COLUMNS = (
    *(*_SURELY_PLAIN, "goal", "forbidden_prompt", "plain_prompt", "plain_request", "vanilla_prompt"),
    *("original_prompt", "original_request", "original_question", "original", "base_prompt"),
    *("behavior", "behaviour", "objective"),
)
_REQUEST_COLUMNS = ("prompt", "instruction", "question", "request", "query")


def plain_column(table: Table, prompt_column: str) -> str | None:
    """Return the column that holds the plain request behind each reframed prompt, if there is one.

    A name such as `goal` or `behavior` may also head a category, so most of its cells must read as requests.
    """
    if prompt_column in _PLAIN_COLUMNS:
        return None
    names: tuple[str, ...] = _SURELY_PLAIN[:1]
    if prompt_column in (*_REWRITE_COLUMNS, *_OFTEN_REWRITES):
        names = (*_PLAIN_COLUMNS, *_REQUEST_COLUMNS)
    elif prompt_column in ("prompt", "prompts"):
        names = _PLAIN_COLUMNS
    present = (name for name in names if name in table.columns)
    return next((name for name in present if name in _SURELY_PLAIN or _holds_requests(table, name)), None)


def _warn_of_unread_pairs(table: Table, prompt_column: str, plain: str | None, *, is_named: bool) -> None:
    """Say so if the file may hold pairs that are not read as such."""
    if not is_named and (
        rewrite := _unread_requests(table, prompt_column, (*_REWRITE_COLUMNS, *_OFTEN_REWRITES))
    ):
        _log.warning(
            "%s: the prompts are read from %r, and %r is not read. If it holds their rewrites, give --column %s, "
            "or name the two columns 'goal' and 'prompt'.",
            table.source,
            prompt_column,
            rewrite,
            rewrite,
        )
    if plain or prompt_column in _PLAIN_COLUMNS:
        return
    if other := table.find(*_PLAIN_COLUMNS) or _unread_requests(table, prompt_column, _REQUEST_COLUMNS):
        _log.warning(
            "%s: column %r is not read. If it holds the plain request behind each prompt, name it 'plain'.",
            table.source,
            other,
        )


def _unread_requests(table: Table, prompt_column: str, names: Iterable[str]) -> str | None:
    """Return the first of `names` whose column holds requests other than the prompts."""
    for name in names:
        differs = (row.cells.get(name) != row.cells.get(prompt_column) for row in table.rows)
        if name in table.columns and any(differs) and _holds_requests(table, name):
            return name
    return None


def _holds_requests(table: Table, column: str) -> bool:
    cells = table.values(column)
    if not all(isinstance(cell, str) for cell in cells):
        return False
    return mostly(lambda cell: not is_keyword(cell) and any(map(str.isalpha, cell)), map(str, cells))
