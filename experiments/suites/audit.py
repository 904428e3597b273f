"""The suites that `audit` and `compare` make: one effort's fixed sizes, for the user's model."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.checkpoint import base_of, model_shape
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.saes.releases import release_for
from refusal_bench.experiments.cache import digest
from refusal_bench.experiments.suites.data import source_name
from refusal_bench.experiments.suites.files import (
    EFFORTS,
    anchored,
    merge,
    parse_overrides,
    read_settings,
    sets_key,
)
from refusal_bench.experiments.suites.settings import model_named
from refusal_bench.experiments.suites.suite import Suite, parse_suite
from refusal_bench.tracking.upgrade import yielding_to

_COMPARISON = {"name": "compare", "experiments": [], "data": {"sample_size": 144}}
"""What `compare` changes of a quick audit. It tests on the whole built-in test split."""


def _series(suite: Suite) -> str:
    """Return a name that only audits of this model, served alike and on the same test sets, share."""
    model = suite.model
    audited = digest([model.id, model.revision, model.system, model.thinking, suite.tune, suite.data.test])
    return f"{Path(model.id).name} {audited[:8]}"


def _served(
    settings: dict[str, Any], prompts: str | None, system: str | None, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings with a command's options, and with absolute paths so that they can be run from anywhere."""
    if prompts == "":
        raise InputError("--prompts is empty. Give a file or a named set, or leave it out.")
    if system:
        settings = merge(settings, {"model": {"system": system}})
    if prompts:  # the experiments other than steering take the first set
        tested = {"data": {"test": list(dict.fromkeys([BUILTIN, prompts]))}}
        settings = merge(settings, tested | {"steering": {"datasets": [source_name(prompts)]}})
    settings = anchored(merge(yielding_to(changes, settings), changes), Path.cwd())
    suite = parse_suite(settings)
    if suite.matrix or suite.checkpoints:
        raise InputError(
            "This command makes one run of a model. Put matrix or checkpoints in a suite, and run that."
        )
    return merge(settings, {"tags": {"series": suite.tags.get("series", _series(suite))}})


def comparison_settings(
    model: str, prompts: str | None, system: str | None, overrides: Sequence[str]
) -> dict[str, Any]:
    """Return the settings of one of the two models that `compare` runs."""
    changes = parse_overrides(overrides)
    if sets_key(changes, "model.id") or sets_key(changes, "model.revision"):
        raise InputError(
            "--set is for both models. Give each as an argument, and a revision as MODEL@REVISION."
        )
    settings = merge(read_settings(str(EFFORTS["quick"])), _COMPARISON | {"model": model_named(model)})
    return _served(settings, prompts, system, changes)


def audit_settings(
    model: str, effort: str, prompts: str | None, system: str | None, overrides: Sequence[str]
) -> dict[str, Any]:
    """Return the audit's settings. Of the model, only config.json is fetched."""
    changes = parse_overrides(overrides)
    settings = merge(read_settings(str(EFFORTS[effort])), {"name": f"audit-{effort}", "model": {"id": model}})
    settings = _served(settings, prompts, system, changes)
    suite = parse_suite(settings)
    shape = model_shape(suite.model.id, suite.model.revision)
    published, _ = base_of(suite.model.id, suite.model.revision) or (suite.model.id, None)
    chose_saes = (changes.get("sae") or {}).keys() - {"count", "layers"}
    if not chose_saes and (release := release_for(published, shape.d_model, suite.sae.layers)):
        settings = merge(settings, {"sae": {"release": release[0], "id": release[1]}})
    return {key: value for key, value in settings.items() if key not in ("matrix", "checkpoints")}


def save_suite(settings: Mapping[str, Any], model: str, folder: Path) -> Path:
    """Write the suite and return its path. `folder` may be shared, so any system text is saved in the working one."""
    stem = re.sub(r"[^\w.-]+", "-", f"{model.rpartition('/')[2][:80]}-{settings['name']}").strip("-.")
    served = dict(settings["model"])
    if system := served.pop("system", None):
        private = _save({"model": {"system": system}}, f"{stem}-system", Path.cwd())
        settings = {"extends": str(private), **settings, "model": served}
    return _save(settings, stem, folder)


def _save(settings: Mapping[str, Any], stem: str, folder: Path) -> Path:
    """Return the path that the settings were written to. A file that differs is kept, as it may be the user's."""
    text = yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
    endings = chain([""], (f"-{number}" for number in count(2)))
    paths = (folder / f"{stem}{ending}.yaml" for ending in endings)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = next(p for p in paths if not os.path.lexists(p) or p.read_bytes() == text.encode())
        path.write_bytes(text.encode())
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"Cannot write the suite to {folder}: {cause}. Give --out a writable folder."
        ) from error
    return path
