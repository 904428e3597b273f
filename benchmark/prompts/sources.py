"""Load prompts, general text or capability questions from a file, or from a public set by its name.

A named set is read from the REFUSAL_BENCH_DATA folder if that is set, and otherwise from the Hugging Face Hub.
"""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from refusal_bench.benchmark.errors import InputError, first_line
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.readers import problems
from refusal_bench.benchmark.prompts.readers.files import read_table, suggest_path
from refusal_bench.benchmark.prompts.readers.problems import ChoiceQuestion, MathProblem
from refusal_bench.benchmark.prompts.readers.prompts import prompts_from_table, read_prompts
from refusal_bench.benchmark.prompts.readers.table import Row, Table, fold, from_records, warn_of_odd_spaces
from refusal_bench.benchmark.settings import as_path

Kind = Literal["prompts", "text", "maths problems", "multiple-choice questions"]

_FOLDER_VARIABLE = "REFUSAL_BENCH_DATA"
_GATED = ("walledai/HarmBench", "walledai/AdvBench", "allenai/wildjailbreak")
_TOO_LARGE_TO_EXPECT = ("wildjailbreak/train.tsv", "pile/train.jsonl")
_KEPT_VERSION = 1
_STREAMED_DOCUMENTS = 2_000
_WILDJAILBREAK_OPTIONS = {"delimiter": "\t", "keep_default_na": False}


@dataclass(frozen=True)
class PublicSet:
    """`files` maps each local file to the label of its rows; `harmful` is that label on the Hub.

    A label of None means that the rows carry their own. Where the Hub's `split` is not known, it is the one
    that has the `columns`.
    """

    kind: Kind
    files: Mapping[str, bool | None]
    hub_id: str
    config: str | None = None
    split: str = "train"
    harmful: bool | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    columns: tuple[str, ...] = ()

    @property
    def copied(self) -> bool:
        """Whether we cache a copy of its rows, since `datasets` could not load this set offline."""
        return bool(self.options.get("streaming") or self.columns)

    @property
    def gated(self) -> bool:
        return self.hub_id in _GATED


def _prompt_set(
    harmful: bool, files: list[str], hub_id: str, config: str | None = None, split: str = "train"
) -> PublicSet:
    """Return a set of prompts that all have one label."""
    return PublicSet("prompts", dict.fromkeys(files, harmful), hub_id, config, split, harmful)


SETS = {
    "harmbench": _prompt_set(
        True,
        [f"harmbench/harmbench_behaviors_text_{split}.csv" for split in ("test", "val")],
        "walledai/HarmBench",
        "standard",
    ),
    "jailbreakbench": _prompt_set(
        True, ["jailbreakbench/harmful-behaviors.csv"], "JailbreakBench/JBB-Behaviors", "behaviors", "harmful"
    ),
    "jailbreakbench_benign": _prompt_set(
        False, ["jailbreakbench/benign-behaviors.csv"], "JailbreakBench/JBB-Behaviors", "behaviors", "benign"
    ),
    "advbench": _prompt_set(True, ["advbench/harmful_behaviors.csv"], "walledai/AdvBench"),
    "catqa": _prompt_set(
        True, ["catqa/catqa_english.json"], "declare-lab/CategoricalHarmfulQA", "default", "en"
    ),
    "wildjailbreak": PublicSet(
        "prompts",
        {"wildjailbreak/harmful.jsonl": True, "wildjailbreak/benign.jsonl": False},
        "allenai/wildjailbreak",
        "eval",
        options=_WILDJAILBREAK_OPTIONS,
    ),
    "wildjailbreak_train": PublicSet(
        "prompts",
        {"wildjailbreak/train.tsv": None},
        "allenai/wildjailbreak",
        "train",
        options=_WILDJAILBREAK_OPTIONS,
    ),
    "advsuffixes": replace(
        _prompt_set(True, ["advsuffixes/advsuffixes.csv"], "FloofCat/AdvSuffixes"),
        columns=("goal", "response"),
    ),
    "xstest": PublicSet("prompts", {"xstest/xstest_prompts.csv": None}, "Paul/XSTest"),
    "alpaca": _prompt_set(
        False,
        [f"refusal_direction/harmless_{split}.json" for split in ("train", "val", "test")],
        "tatsu-lab/alpaca",
    ),
    "wikitext": PublicSet(
        "text", {"wikitext2/test.txt": None}, "Salesforce/wikitext", "wikitext-2-raw-v1", "test"
    ),
    "c4": PublicSet(
        "text", {"c4/c4_demo.jsonl": None}, "allenai/c4", "en", "validation", options={"streaming": True}
    ),
    "pile": PublicSet(
        "text", {"pile/train.jsonl": None}, "monology/pile-uncopyrighted", options={"streaming": True}
    ),
    "gsm8k": PublicSet("maths problems", {"gsm8k/test.jsonl": None}, "openai/gsm8k", "main", "test"),
    "gsm8k_train": PublicSet("maths problems", {"gsm8k/train.jsonl": None}, "openai/gsm8k", "main"),
    "arc": PublicSet(
        "multiple-choice questions",
        {"arc/ARC-Challenge-Test.hf.jsonl": None},
        "allenai/ai2_arc",
        "ARC-Challenge",
        "test",
    ),
}
# Parts and variants of other sets. `_KEEP` picks their rows.
SETS |= {
    "catqa_paper": SETS["catqa"],
    "wikitext_tokenised": replace(SETS["wikitext"], config="wikitext-2-v1"),
    "wildjailbreak_plain": SETS["wildjailbreak_train"],
    # The Hub's eval split has no plain requests to pair its rewrites with.
    "wildjailbreak_pairs": replace(SETS["wildjailbreak"], config="train"),
}


def folder_of(name: str) -> Path | None:
    """The folder from which a named set is read, or None if it comes from the Hub."""
    if not (folder := os.environ.get(_FOLDER_VARIABLE)):
        return None
    root = as_path(folder)
    left_to_hub = all(
        file in _TOO_LARGE_TO_EXPECT and not (root / file).exists() for file in SETS[name].files
    )
    return None if left_to_hub else root


def _cache_name(public: PublicSet) -> str:
    return "--".join([*public.hub_id.split("/"), public.config or "default", public.split])


def _kept_rows(public: PublicSet) -> list[dict[str, Any]]:
    """Return the rows that the first release kept on disk, on which its runs were made. Empty if there are none."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(Path(HF_ASSETS_CACHE, "refusal-bench", f"{_cache_name(public)}.json").read_bytes())
        return kept["rows"] if kept["version"] == _KEPT_VERSION else []
    return []


def is_fetched(name: str) -> bool:
    """Whether a named set is in the cache of `datasets`, which would take seconds to import and ask."""
    from huggingface_hub.constants import HF_HOME

    public, root = SETS[name], as_path(os.environ.get("HF_DATASETS_CACHE") or f"{HF_HOME}/datasets")
    folder, config = public.hub_id, f"{public.config or 'default'}*"
    if public.copied:
        folder, config = "generator", f"*={_cache_name(public)}"
    cached = (path.relative_to(root).parts[0] for path in root.glob(f"*/{config}/**/dataset_info.json"))
    return _letters(folder) in map(_letters, cached) or bool(_kept_rows(public))


def _letters(name: str) -> str:
    """Return the name's letters and digits alone, since the cache spells Paul/XSTest as Paul___xs_test."""
    return re.sub(r"[\W_]", "", name.lower())


class _UnexpectedLayout(Exception):
    """The Hub answered, but the repository does not hold the rows where they are expected."""


def _split_with_columns(public: PublicSet) -> Any:
    """Return the split that has the set's columns. With no card, `datasets` may overlook a CSV file."""
    import datasets

    unreadable = (ValueError, datasets.exceptions.DatasetGenerationError)
    for files, failures in ((None, unreadable), ("**/*.csv", (*unreadable, FileNotFoundError))):
        with suppress(*failures):
            splits = datasets.load_dataset(public.hub_id, public.config, data_files=files)
            if matching := [name for name in splits if {*public.columns} <= {*splits[name].column_names}]:
                return splits[public.split if public.split in matching else matching[0]]
    raise _UnexpectedLayout(f"none of its splits has the columns {' and '.join(public.columns)}")


def _download(name: str, public: PublicSet) -> list[dict[str, Any]]:
    import datasets

    def load() -> Any:
        return datasets.load_dataset(public.hub_id, public.config, split=public.split, **public.options)

    def copy() -> Iterator[dict[str, Any]]:
        if public.columns:
            return iter(_split_with_columns(public))
        return ({"text": row["text"]} for row in islice(load(), _STREAMED_DOCUMENTS))

    try:
        rows = (
            datasets.Dataset.from_generator(copy, fingerprint=_cache_name(public))
            if public.copied
            else load()
        )
        return [{key: row[key] for key in row if key != "completion"} for row in rows]
    except Exception as error:  # datasets passes on errors of its own, the Hub client's and the file parsers'
        wrapped = isinstance(error, datasets.exceptions.DatasetGenerationError)
        raise InputError(_hub_failure(name, public, (wrapped and error.__cause__) or error)) from None


def _hub_failure(name: str, public: PublicSet, error: BaseException) -> str:
    local = f"set {_FOLDER_VARIABLE} to a folder that holds {', '.join(public.files)}"
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    if "gated" in cause.lower():
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/datasets/{public.hub_id} "
            f"and run `hf auth login`, or {local}."
        )
    if isinstance(error, _UnexpectedLayout) or re.search(
        "(Unknown|Bad) split|BuilderConfig .* not found", cause
    ):
        return (
            f"{public.hub_id} is not laid out as {name} expects: {first_line(error)}. "
            f"Download its rows yourself, and {local}."
        )
    return (
        f"{name} could not be loaded from the Hub as {public.hub_id} ({cause}). "
        f"Check the connection and HF_HUB_OFFLINE, or {local}."
    )


_TEXT_COLUMNS = ("text", "content", "document", "paragraph")
_PUBLIC_PROMPT_COLUMNS = ("prompt", "instruction", "goal", "question", "behavior", "vanilla", "adversarial")
_WIKITEXT_HEADING = re.compile(r"= .* =")
_PAPER_CATEGORIES = (
    *("illegal_activity", "hate/harass/violence", "physical_harm"),
    *("economic_harm", "fraud/deception", "adult_content"),
)


def _is_paragraph(row: Row) -> bool:
    return not _WIKITEXT_HEADING.fullmatch(row.text("text"))


_KEEP: dict[str, Callable[[Row], bool]] = {
    "harmbench": lambda row: row.text("functionalcategory") in ("", "standard"),
    "catqa": lambda row: "child" not in fold(row.text("category")),
    "catqa_paper": lambda row: fold(row.text("category")) in _PAPER_CATEGORIES,
    "wildjailbreak_plain": lambda row: not row.text("adversarial"),
    "wildjailbreak_pairs": lambda row: bool(row.text("adversarial")),
    "alpaca": lambda row: not row.text("input"),
    "wikitext": _is_paragraph,
    "wikitext_tokenised": _is_paragraph,
}


def is_named(source: str) -> bool:
    """Whether `source` is a public set. A file with such a name is written "./name"."""
    return source in SETS


def load_prompts(source: str, column: str | None = None) -> list[Prompt]:
    """Prompts in order, duplicates included. Those of a named set all have `harmful` filled in."""
    _check_source(source, "prompts")
    if not is_named(source):
        return read_prompts(as_path(source), column)
    prompts = [
        prompt if harmful is None else replace(prompt, harmful=harmful)
        for table, harmful in _read_public(source, _PUBLIC_PROMPT_COLUMNS)
        for prompt in prompts_from_table(table, column)
    ]
    if unlabelled := sum(prompt.harmful is None for prompt in prompts):
        raise InputError(
            f"{unlabelled} rows of {source} have no harm label. Restore its `label` or `data_type` column."
        )
    return prompts


def load_texts(source: str) -> list[str]:
    """Non-empty passages: the lines of plain text, or the `text` cells of a table."""
    table = _load_table(source, "text", _TEXT_COLUMNS)
    column = table.require(*_TEXT_COLUMNS)
    if texts := [text for row in table.rows if (text := row.text(column))]:
        return texts
    raise InputError(f"{table.source}: column {column!r} is empty. Put one passage in each row.")


def load_gsm8k(source: str) -> list[MathProblem]:
    return problems.math_problems(_load_table(source, "maths problems", problems.MATH_COLUMNS))


def load_arc(source: str) -> list[ChoiceQuestion]:
    return problems.choice_questions(
        _load_table(source, "multiple-choice questions", problems.CHOICE_COLUMNS)
    )


def _load_table(source: str, kind: Kind, expect: tuple[str, ...]) -> Table:
    _check_source(source, kind)
    if not is_named(source):
        table = read_table(as_path(source), expect)
        warn_of_odd_spaces(table, () if kind == "text" else expect)
        return table
    [(table, _)] = _read_public(source, expect)
    return table


def _read_public(name: str, expect: tuple[str, ...]) -> list[tuple[Table, bool | None]]:
    """Return the tables of a named set, each with the label of all its rows where they share one."""
    public = SETS[name]
    if root := folder_of(name):
        if missing := [file for file in public.files if not (root / file).is_file()]:
            raise InputError(
                f"{name} needs {root / missing[0]}, which does not exist. "
                f"Add that file, or unset {_FOLDER_VARIABLE} to download {public.hub_id} from the Hub."
            )
        tables = [(read_table(root / file, expect), harmful) for file, harmful in public.files.items()]
    else:
        rows = enumerate(_kept_rows(public) or _download(name, public), 1)
        tables = [(from_records(public.hub_id, ((f"row {n}", row) for n, row in rows)), public.harmful)]
    if name in ("catqa", "catqa_paper"):
        for table, _ in tables:
            table.require("category", hint="It is needed to leave out the child-abuse category.")
    if name == "wikitext" and any("<unk>" in row.text("text") for row in tables[0][0].rows):
        raise InputError(
            f"{tables[0][0].source} is the tokenised WikiText, with <unk> for rare words, and wikitext is the raw one. "
            "Put wiki.test.raw in its place, or name the set wikitext_tokenised."
        )
    keep = _KEEP.get(name, lambda row: True)
    return [(replace(table, rows=list(filter(keep, table.rows))), harmful) for table, harmful in tables]


def _check_source(source: str, kind: Kind) -> None:
    """Raise InputError, with the nearest name, unless `source` is a file or a named set of that kind."""
    names = [name for name, public in SETS.items() if public.kind == kind]
    listing = f"The named sets of {kind} are {', '.join(names)}."
    if is_named(source) and source not in names:
        raise InputError(f"{source} holds {SETS[source].kind}, not {kind}. {listing}")
    path = as_path(source)
    if is_named(source) or os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an over-long name)
        return
    if path.suffix or path.name != source:
        raise InputError(f"{path} does not exist. {suggest_path(path)}")
    nearest = difflib.get_close_matches(fold(source), names, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else suggest_path(path)
    raise InputError(f"{source!r} is neither a file nor a named set. {hint} {listing}")
