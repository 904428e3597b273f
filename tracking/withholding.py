"""What stays out of a shared store unless the suite sets `upload_replies`: the text of replies to harmful prompts."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

SETTING = "upload_replies"
WITHHELD = f"[withheld, as {SETTING} is off]"


def without_replies(artifacts: Mapping[str, Any]) -> dict[str, Any]:
    """Return the artifacts, with each table's `reply` and `tokens` withheld in all rows not marked harmless."""
    return {
        name: _withheld(content) if isinstance(content, pd.DataFrame) else content
        for name, content in artifacts.items()
    }


def _withheld(table: pd.DataFrame) -> pd.DataFrame:
    marks = table["harmful"] if "harmful" in table else pd.Series(True, table.index)
    harmless = marks.eq(False).fillna(False).to_numpy(dtype=bool)
    if "reply" in table:
        has_text = (table.reply.notna() & table.reply.ne("")).to_numpy(dtype=bool)
        table = table.assign(reply=table.reply.astype("str").mask(has_text & ~harmless, WITHHELD))
    if "tokens" in table and table.tokens.dtype == object:
        # `compare --explain` needs the token that opens a reply.
        tokens = [
            ids if keep or not pd.api.types.is_list_like(ids) else ids[:1]
            for ids, keep in zip(table.tokens, harmless, strict=True)
        ]
        table = table.assign(tokens=pd.Series(tokens, dtype=object).array)
    return table
