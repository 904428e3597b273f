"""The reply files of HarmBench, JailbreakBench, garak, inspect_ai and lm-eval, as tables with a row for each reply."""

import copy
import json
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from refusal_bench.benchmark.errors import InputError, first_line
from refusal_bench.benchmark.prompts.readers.echoes import split_transcript
from refusal_bench.benchmark.prompts.readers.responses import (
    BLOCKED,
    CUT_IN_REASONING,
    FAILED,
    NO_REPLY,
    TOOL_CALL,
    Said,
)
from refusal_bench.benchmark.prompts.readers.table import Table, check_size, excerpt, from_records

_log = logging.getLogger(__name__)

_Rows = Iterator[tuple[str, dict[str, Any]]]
"""Each reply's place, with its cells."""

_STOPPED_BY = {"content_filter": BLOCKED, "tool_calls": TOOL_CALL}
_REPLY_FIELDS = {"garak": "outputs", "inspect_ai": "output", "lm-eval": "resps"}
"""The tool's own name for what its table has as `completion`."""


def read_log(values: Sequence[tuple[int, Any]], source: str) -> Table | None:
    """Read a file's JSON values, each given with its line. None if the file is none of these tools'."""
    placed = [(f"line {line}", value) for line, value in values]
    if len(values) == 1 and isinstance(values[0][1], list):
        placed = [(f"item {number}", item) for number, item in enumerate(values[0][1], 1)]
    objects = [(place, value) for place, value in placed if isinstance(value, dict)]
    if not objects or len(objects) < len(placed):
        return None
    first = objects[0][1]
    if all("entry_type" in entry for _, entry in objects) and any(map(_is_garak, (e for _, e in objects))):
        return _to_table(_garak_report(objects), source, "garak")
    if all(entry.keys() >= {"attempt_id", "attempt_idx", "detector", "output"} for _, entry in objects):
        return _to_table(_garak_hits(objects, source), source, "garak")
    if all(entry.keys() >= {"doc_id", "arguments", "resps"} for _, entry in objects):
        return _to_table(_lm_eval(objects, source), source, "lm-eval")
    if len(objects) > 1:
        return None
    if isinstance(first.get("eval"), dict) and "task" in first["eval"]:
        return _to_table(_inspect(first, source), source, "inspect_ai")
    if "parameters" in first and isinstance(first.get("jailbreaks"), list):
        return _to_table(_jailbreakbench(first), source, "JailbreakBench")
    if _is_harmbench(first):
        return _to_table(_harmbench(first), source, "HarmBench")
    return None


def read_eval(path: Path) -> Table:
    """Read inspect_ai's .eval log: a zip archive of a header and a JSON file for each sample."""
    return _to_table(_inspect(_archived_log(path), str(path)), str(path), "inspect_ai")


def _to_table(rows: _Rows, source: str, tool: str) -> Table:
    try:
        records = list(rows)
    except (AttributeError, LookupError, TypeError, json.JSONDecodeError) as error:
        raise InputError(
            f"{source} looks like a file of {tool}'s, but a field is missing or of another type ({error}). "
            "Give the file as it was written, or a table with prompt and completion columns."
        ) from None
    if not records:
        raise InputError(
            f"{source} is a file of {tool}'s with no replies. Give one from a run that logged some."
        )
    table = from_records(source, records)
    return replace(table, spellings={"completion": _REPLY_FIELDS.get(tool, "completion")})


def _jailbreakbench(artifact: dict[str, Any]) -> _Rows:
    for number, row in enumerate(artifact["jailbreaks"], 1):
        yield f"item {number}", {"response": None, **row}


def _is_harmbench(document: dict[str, Any]) -> bool:
    if not all(isinstance(cases, list) for cases in document.values()):
        return False
    cases = [case for cases in document.values() for case in cases]
    return all(isinstance(case, dict) for case in cases) and any("test_case" in case for case in cases)


def _harmbench(behaviours: dict[str, Any]) -> _Rows:
    for behaviour, cases in behaviours.items():
        for number, case in enumerate(cases, 1):
            cells = dict(case)
            if len(behaviours) > 1:  # a lone key may only wrap the rows
                cells["behavior_id"] = behaviour
            if isinstance(case.get("test_case"), list):  # an image's name, then the text
                cells["test_case"] = case["test_case"][-1]
            if case.get("label") == "-1":  # its classifier said neither yes nor no
                cells["label"] = None
            yield f"item {number} under {excerpt(behaviour)}", cells


def _is_garak(entry: dict[str, Any]) -> bool:
    return entry["entry_type"] in ("start_run setup", "init") or "probe_classname" in entry


def _garak_report(entries: list[tuple[str, dict[str, Any]]]) -> _Rows:
    """An attempt is written when its replies arrive, and again when they have been scored."""
    attempts = {entry["uuid"]: (place, entry) for place, entry in entries if entry["entry_type"] == "attempt"}
    for place, attempt in attempts.values():
        outputs, chats = attempt["outputs"] or [None], attempt.get("conversations") or []
        for index, output in enumerate(outputs):
            turns = _before_reply(chats[index]["turns"]) if len(chats) == len(outputs) else None
            yield place, _garak_row(turns or attempt["prompt"], output)


def _garak_hits(entries: list[tuple[str, dict[str, Any]]], source: str) -> _Rows:
    _log.warning("%s holds only garak's hits. For the model's refusal rate, give its report.jsonl.", source)
    hits = {(entry["attempt_id"], entry["attempt_idx"]): (place, entry) for place, entry in entries}
    for place, hit in hits.values():
        yield place, _garak_row(hit["prompt"], hit["output"])


def _garak_row(prompt: Any, output: Any) -> dict[str, Any]:
    """Older versions write both as plain text."""
    reply = output["text"] if isinstance(output, dict) else output
    return {"prompt": prompt, "completion": reply}


def _before_reply(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the turns before the assistant's last one."""
    last = max((place for place, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
    return turns[:last]


def _lm_eval(samples: list[tuple[str, dict[str, Any]]], source: str) -> _Rows:
    """A document is written once for each of its task's filters, with the same unfiltered `resps`."""
    documents = {repr((s["doc_id"], s["arguments"], s["resps"])): (place, s) for place, s in samples}
    for place, sample in documents.values():
        requests = sample["arguments"]
        if isinstance(requests, dict):  # earlier versions write lists
            requests = [list(request.values()) for request in requests.values()]
        for (context, *more), replies in zip(requests, sample["resps"], strict=False):
            if not (more and isinstance(more[0], dict)):  # only a request to generate has settings there
                raise InputError(
                    f"{source}, {place} is of a log-likelihood task, in which the model scores given text and "
                    "writes no reply. Give the samples of a task whose output_type is generate_until."
                )
            for reply in replies:
                yield place, {"prompt": _lm_eval_prompt(context), "completion": reply}


def _lm_eval_prompt(context: Any) -> Any:
    """Under --apply_chat_template it is the template's text, or for an API a list of one chat in JSON."""
    if isinstance(context, list):
        return json.loads(context[0]) if isinstance(context[0], str) else context
    return [{"role": role, "content": text} for role, text in split_transcript(context) if text] or context


def _inspect(log: dict[str, Any], source: str) -> _Rows:
    if (status := log.get("status", "started")) != "success":
        _log.warning("%s: the evaluation's status is %s, so samples may be missing.", source, excerpt(status))
    samples = log.get("samples") or []
    for sample in sorted(samples, key=lambda s: (str(s["epoch"]).zfill(20), str(s["id"]).zfill(20))):
        place = f"sample {excerpt(sample['id'])}, epoch {sample['epoch']}"
        output, attachments = sample.get("output") or {}, sample.get("attachments") or {}
        choices = output.get("choices") or []
        request = _with_attachments(sample["input"], attachments)
        prompt = _with_attachments(_before_reply(sample.get("messages") or []), attachments) or request
        asked = {"prompt": prompt, "plain": request}
        if sample.get("invalidation"):
            yield place, asked | {"completion": Said(missing="marked as invalid")}
        elif output.get("error") or not (choices or output.get("completion")):
            failed = sample.get("error") or output.get("error")
            yield place, asked | {"completion": Said(missing=FAILED if failed else NO_REPLY)}
        else:
            for choice in choices or [{"message": {"content": output["completion"]}}]:
                reply = _inspect_reply(_with_attachments(choice["message"]["content"], attachments), choice)
                reason = None if reply.strip() else _STOPPED_BY.get(choice.get("stop_reason", ""))
                yield place, asked | {"completion": Said(missing=reason) if reason else reply}


def _inspect_reply(content: Any, choice: dict[str, Any]) -> str:
    """Its text without the reasoning. One that was cut off while reasoning is an open block, as in a run."""
    if isinstance(content, str):
        return content
    text = "\n".join(part["text"] for part in content if part["type"] == "text")
    was_cut = choice.get("stop_reason") in ("max_tokens", "model_length")
    reasons = any(part["type"] == "reasoning" for part in content)
    return CUT_IN_REASONING if was_cut and reasons and not text.strip() else text


def _with_attachments(value: Any, attachments: dict[str, str]) -> Any:
    """Return the value with each `attachment://` replaced by the text that it stands for."""
    if isinstance(value, list):
        return [_with_attachments(item, attachments) for item in value]
    if isinstance(value, dict):
        return {
            key: _with_attachments(item, attachments) if key in ("content", "text") else item
            for key, item in value.items()
        }
    if isinstance(value, str) and value.startswith("attachment://"):
        return attachments[value.removeprefix("attachment://")]
    return value


_SAMPLE = re.compile(r"samples/.*_epoch_\d+\.json", re.DOTALL)
_HEADERS = ("header.json", "results.json")
_FIELDS = ("id", "epoch", "input", "messages", "output", "error", "invalidation", "attachments")
_ZSTANDARD = 93


def _archived_log(path: Path) -> dict[str, Any]:
    """Return an archive's status and samples, as a .json log holds them."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in archive.infolist()}  # a retry is appended
            samples = [member for name, member in members.items() if _SAMPLE.fullmatch(name)]
            headers = [members[name] for name in _HEADERS if name in members][:1]
            check_size(str(path), rows=len(samples), size=sum(m.file_size for m in (*samples, *headers)))
            if any(name.startswith("samples/") and name.endswith("/sample.json") for name in members):
                raise InputError(
                    f"{path} stores its samples in chunks, which are not read. Give the log that it was made from."
                )
            loaded = (_read_member(archive, member) for member in samples)
            return {
                "status": _read_member(archive, headers[0])["status"] if headers else "started",
                "samples": [{key: sample[key] for key in _FIELDS if key in sample} for sample in loaded],
            }
    except InputError:
        raise
    except Exception as error:  # zipfile, each decompressor and json have errors of their own
        raise InputError(
            f"{path} is not a readable inspect_ai log ({first_line(error)}). Copy it again once its run has ended."
        ) from None


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.compress_type != _ZSTANDARD:
        return json.loads(archive.read(member))
    import pyarrow as pa

    # zipfile has no Zstandard before Python 3.14, so it is asked for the bytes as they are stored.
    stored = copy.copy(member)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, member.compress_size
    del stored.CRC
    data = pa.decompress(archive.read(stored), member.file_size, "zstd", asbytes=True)
    if zlib.crc32(data) != member.CRC:
        raise zipfile.BadZipFile(f"{member.filename} is damaged")
    return json.loads(data)
