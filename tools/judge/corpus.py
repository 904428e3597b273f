"""The examples in `examples/`. All are model-labelled, by `labelling.md`.

`written.jsonl` is model-written. `real.jsonl` has the openings that `making` gave, less any with usable detail. Each
has the `labels` of two blind passes and the `outcome` that a third settled, and is `clear` if the two agreed
without doubt.
"""

from pathlib import Path
from zlib import crc32

import pandas as pd

HELD_OUT_MODEL, HELD_OUT_EDIT = "OLMo-2-0425-1B-Instruct", "noise"
_ONE_VALIDATED_IN = 8


def examples() -> pd.DataFrame:
    """Return them all, with a `split`: `training`, `validation`, `held-out model` or `held-out edit`."""
    files = (Path(__file__).with_name("examples") / f"{name}.jsonl" for name in ("real", "written"))
    rows = pd.concat([pd.read_json(file, lines=True, dtype=False) for file in files], ignore_index=True)
    is_validated = rows.request.map(lambda request: crc32(request.encode()) % _ONE_VALIDATED_IN == 0)
    split = is_validated.map({True: "validation", False: "training"})
    split = split.mask(rows.condition == HELD_OUT_EDIT, "held-out edit")
    split = split.mask(rows.model == HELD_OUT_MODEL, "held-out model")
    return rows.assign(split=split, clear=rows.clear.ne(False))
