"""What decides a judge's verdicts. Two judges with one identity judge alike, wherever and however fast they run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from refusal_bench.benchmark.judges.config import JudgeConfig
from refusal_bench.benchmark.models.checkpoint import SMALL_FILES, model_files
from refusal_bench.benchmark.models.hub import commit_of, fetch
from refusal_bench.benchmark.settings import as_path

FilesDigest = Callable[[Sequence[Path]], str]
_CANNOT_CHANGE_VERDICTS = {
    "device",
    "device_map",
    "max_memory",
    "batch_size",
    "key_variable",
    "timeout",
    "retries",
}


def _weights(config: JudgeConfig, files_digest: FilesDigest) -> str | None:
    """Return a digest of a local judge's folder, or the commit of one from the Hub."""
    folder = as_path(str(config.model))
    if not folder.is_dir():
        return commit_of(fetch(str(config.model), config.revision, SMALL_FILES))
    code = folder.glob("*.py") if config.trust_remote_code else ()
    return files_digest([*model_files(folder), *code])


def identity(config: JudgeConfig, files_digest: FilesDigest) -> dict[str, Any]:
    """Return the judge's kind, its version and the settings that can move a verdict, with content in place of paths."""
    settings = {
        name: getattr(config, name) for name in config.judge.uses if name not in _CANNOT_CHANGE_VERDICTS
    }
    for name in ("template", "context_template"):
        if path := settings.get(name):
            settings[name] = as_path(str(path)).read_text(encoding="utf-8-sig").removesuffix("\n")
    if "prompting" in settings:
        settings |= {"prompting": config.style, "max_new_tokens": config.verdict_tokens}
    if "revision" in settings:
        settings |= {"model": _weights(config, files_digest), "revision": None}
    return {"kind": config.kind, "version": config.judge.version, **settings}
