"""Fetching a model's files from the Hugging Face Hub. A cached copy is used if the Hub cannot be reached."""

import logging
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from refusal_bench.benchmark.errors import InputError, first_line

_LOG = logging.getLogger(__name__)
_COMMIT = r"[0-9a-f]{40}"
_SECONDS_WITH_COPY, _SECONDS_WITHOUT = 5.0, 20.0
_IGNORED = ["*/*", "consolidated*"]

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ENCODER_COMMIT = "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
"""The sentence encoder behind the search for paraphrases."""
READER = "ibm-granite/granite-4.0-350m"
READER_COMMIT = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
"""The model behind the learned judge."""


def _snapshot(repo: str, revision: str | None, patterns: Sequence[str], **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            repo, revision=revision, allow_patterns=list(patterns), ignore_patterns=_IGNORED, **options
        )
    )


def _cached(repo: str, revision: str | None, patterns: Sequence[str]) -> tuple[Path | None, bool]:
    """Return the cached folder, if any, and whether the cached listing shows that it has every file."""
    from huggingface_hub import errors, get_cached_repo_tree

    folder = None
    try:
        folder = _snapshot(repo, revision, patterns, local_files_only=True)
        get_cached_repo_tree(repo, revision=revision)
    except (errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError):
        return folder, False
    return folder, True


def _download(repo: str, revision: str | None, patterns: Sequence[str], commit: str | None = None) -> Path:
    """Download a snapshot, or file by file from a mirror that lists files by branch but not by commit.

    Given the revision's `commit`, the cache's own record of the revision stays as it is.
    """
    from huggingface_hub import errors, get_cached_repo_tree, hf_hub_download, list_repo_files, utils

    try:
        folder = _snapshot(repo, commit or revision, patterns)
        get_cached_repo_tree(repo, revision=folder.name)
    except (errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError):
        names = list_repo_files(repo, revision=revision)
        wanted = utils.filter_repo_objects(names, allow_patterns=list(patterns), ignore_patterns=_IGNORED)
        commits = {Path(hf_hub_download(repo, name, revision=commit or revision)).parent for name in wanted}
        if len(commits) != 1:
            raise
        [folder] = commits
    return folder


@cache
def _warn_of_copy(repo: str, copy: Path, cause: str) -> None:
    _LOG.warning(
        "%s, so %s is used at its cached commit %s, which may not be its newest.", cause, repo, copy.name[:8]
    )


def _fetch(repo: str, revision: str | None, patterns: Sequence[str], follow: bool) -> Path:
    from huggingface_hub import constants, errors, model_info

    copy, whole = _cached(repo, revision, patterns)
    may_move = follow and not re.fullmatch(_COMMIT, revision or "")
    if copy and not may_move and (whole or constants.HF_HUB_OFFLINE):
        return copy
    if copy and constants.HF_HUB_OFFLINE:
        _warn_of_copy(repo, copy, "HF_HUB_OFFLINE is set")
        return copy
    try:
        # A download would wait without limit on a Hub that takes the connection and says nothing.
        newest = model_info(
            repo, revision=revision, timeout=_SECONDS_WITH_COPY if copy else _SECONDS_WITHOUT
        ).sha
    except Exception as error:
        refused = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if not copy or (may_move and refused):
            raise
        if may_move:
            _warn_of_copy(repo, copy, "The Hub gave no answer")
        return copy
    if copy and copy.name == newest and whole:
        return copy
    if copy and copy.name != newest:
        # The old copy stays the one to fall back on until the new one has all its weights.
        folder = _download(repo, revision, patterns, newest)
        if "*.safetensors" not in patterns:
            return folder
    return _download(repo, revision, patterns)


def fetch(repo: str, revision: str | None, patterns: Sequence[str], *, follow: bool = True) -> Path:
    """The folder of the repository's files that match `patterns`.

    Unless `revision` is a commit, the Hub is asked for its newest. Without `follow`, a whole copy in the cache will do.
    """
    from huggingface_hub import errors

    try:
        return _fetch(repo, revision, patterns, follow)
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{repo} has no revision {revision}. Give one of its branches, tags or commits."
        ) from error
    except errors.HFValidationError as error:
        raise InputError(
            f"{repo} is not a folder, nor a Hub id such as owner/name. Correct the path."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{repo} is not a folder, and the Hugging Face Hub has no such model. Correct the name or, for "
            "a private model, run `hf auth login`. With HF_HUB_OFFLINE=1, an earlier download is used."
        ) from error
    except Exception as error:  # the client passes on the errors of its transports and of the disk
        raise InputError(
            f"{repo} is not a folder, and the Hugging Face Hub did not provide it ({first_line(error)}). "
            "Check the name, the network, HF_HUB_OFFLINE and the free space; finished files are kept."
        ) from error


def commit_of(folder: Path) -> str | None:
    """The commit whose files the folder holds, if it is in the Hub's cache."""
    return folder.name if folder.parent.name == "snapshots" and re.fullmatch(_COMMIT, folder.name) else None
