"""Reading a suite from a preset or a YAML file, with `extends` and `key=value` overrides."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.sources import is_named
from refusal_bench.benchmark.settings import LOCATION
from refusal_bench.experiments.suites.hints import nearest, quoting
from refusal_bench.experiments.suites.suite import Suite, parse_suite, schema, subsection
from refusal_bench.tracking.upgrade import rename_claim_keys, yielding_to

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.yaml"))}
EFFORTS = {path.stem: path for path in (Path(__file__).parent / "efforts").glob("*.yaml")}
_MAX_BYTES = 100_000
_MAX_DEPTH = 10
_UNSET = object()


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in names[:position]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _excess(text: str | bytes) -> str | None:
    """Return why the YAML is unsafe to load, if it is: it nests too deeply or has aliases."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            return f"settings are nested more than {_MAX_DEPTH} deep"
        if isinstance(event, yaml.AliasEvent):
            return "aliases are not read, so write the value out or share it with extends"
    return None


def _parse(text: str | bytes, where: str, key: str | None = None) -> Any:
    """`key` is the setting whose value the text is, if it is not a whole file."""
    try:
        if problem := _excess(text):
            raise yaml.MarkedYAMLError(problem=problem)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if key:
            raise InputError(f"{where}: {error.problem}. Correct the YAML. {quoting(key)}") from None
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}. Correct the YAML.") from None
    except yaml.YAMLError:
        raise InputError(f"{where} is not plain text in UTF-8 or UTF-16. Save it as UTF-8.") from None
    except ValueError as error:
        as_text = quoting(key) if key else "If it is meant as text, put it in quotes."
        raise InputError(
            f"{where} has a date or number that is not one ({error}). Correct it. {as_text}"
        ) from None


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sections are merged key by key; any other value replaces the old one."""
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both else value
    return merged


def _beside(value: Any, folder: Path) -> Any:
    """`value` as a path from `folder` if it names something there; a set's name or a Hub id stays as it is."""
    if isinstance(value, list):
        return [_beside(item, folder) for item in value]
    if isinstance(value, Mapping):
        return {key: _beside(item, folder) for key, item in value.items()}
    if (
        not isinstance(value, str)
        or not value
        or value == BUILTIN
        or is_named(value)
        or value.startswith("~/")
    ):
        return value
    return str(folder / value) if "{layer}" in value or (folder / value).exists() else value


def _anchored(settings: Mapping[str, Any], model: type[BaseModel], folder: Path) -> dict[str, Any]:
    placed = dict(settings)
    for key, value in settings.items():
        if (inner := subsection(model, key)) and isinstance(value, Mapping):
            placed[key] = _anchored(value, inner, folder)
        elif key in model.model_fields and model.model_fields[key].json_schema_extra == LOCATION:
            placed[key] = _beside(value, folder)
    return placed


def anchored(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the settings with each name of a file or folder in `folder` replaced by its path."""
    return _anchored(settings, schema(), folder)


def _axes(matrix: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A matrix's keys in dotted form, however they were written."""
    for key, values in matrix.items():
        if isinstance(values, Mapping):
            yield from _axes(values, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", values


def _nested(key: str, value: Any) -> dict[str, Any]:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _at(settings: Any, key: str) -> Any:
    """Return the value at a dotted key, or `_UNSET`. If a section on the way is not a mapping, return its value."""
    for part in key.split("."):
        if not isinstance(settings, Mapping):
            break
        settings = settings.get(part, _UNSET)
    return settings


def sets_key(changes: Mapping[str, Any], key: str) -> bool:
    """Return whether the changes set a dotted key, or replace a section that holds it."""
    return _at(changes, key) is not _UNSET


def _changed(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Like `merge`, but a change also overrides the matrix and the checkpoints of `base`."""
    inherited, matrix = base.get("matrix", {}), {}
    for key, values in _axes(inherited if isinstance(inherited, Mapping) else {}):
        if (change := _at(changes, key)) is _UNSET:
            matrix[key] = values
        elif isinstance(change, Mapping) and isinstance(values, list):
            matrix[key] = [merge(v, change) if isinstance(v, Mapping) else v for v in values]
    given = changes.get("matrix", {} if isinstance(inherited, Mapping) else inherited)
    if isinstance(given, Mapping):
        given = {key: values for key, values in (matrix | dict(_axes(given))).items() if values is not None}
    if sets_key(changes, "model.id"):
        base = {**base, "checkpoints": None}
    return merge(yielding_to(changes, base), changes) | {"matrix": {} if given is None else given}


def _anchored_cells(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The `matrix` and `checkpoints` of a file in `folder`, with the paths in them anchored."""
    cells: dict[str, Any] = {}
    if isinstance(matrix := settings.get("matrix"), Mapping):
        cells["matrix"] = {
            key: [_at(anchored(_nested(key, value), folder), key) for value in values]
            if isinstance(values, list)
            else values
            for key, values in _axes(matrix)
        }
    if isinstance(pattern := settings.get("checkpoints"), str) and pattern:
        beside = str(Path(glob.escape(str(folder)), pattern))
        if any(glob.iglob(beside, recursive=True)):  # noqa: PTH207 (Path.glob takes no absolute pattern)
            cells["checkpoints"] = beside
    return cells


def _read(name: str, folder: Path, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    path = (PRESETS.get(name) or folder / name).absolute()
    if path.resolve() in chain:
        raise InputError(f"{path} extends itself, directly or through another file. Remove one `extends`.")
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        known = [*PRESETS, *(p.name for p in folder.glob("*.y*ml"))]
        raise InputError(
            f"{name} is not a preset, and cannot be read as a file ({error.strerror}). {nearest(name, known)}"
        ) from None
    if len(text) > _MAX_BYTES:
        raise InputError(f"{path} is over {_MAX_BYTES:,} bytes, too large for a suite. Check the path.")
    settings = _parse(text, str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. A suite is a YAML mapping, such as `extends: quick`.")
    parent = settings.pop("extends", None)
    if not isinstance(parent, str | None):
        raise InputError(f"{path}: extends takes one preset's name or one file's path.")
    base = _read(parent, path.parent, (*chain, path.resolve())) if parent else {}
    changes = anchored(rename_claim_keys(settings), path.parent) | _anchored_cells(settings, path.parent)
    return _changed(base, {"name": path.stem[:100], **changes})


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    if isinstance(overrides, str | Mapping) or not all(isinstance(item, str) for item in overrides):
        raise InputError('overrides is a list of texts as for --set, such as ["selection.k=10"].')
    settings: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {override}: write key=value, such as selection.k=10.")
        settings = merge(settings, _nested(key.strip(), _parse(text, f"--set {key}", key.strip())))
    return rename_claim_keys(settings)


def read_settings(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """`name` is a preset's name or a file's path. Each override is `dotted.key=YAML value`."""
    return _changed(_read(name, Path()), parse_overrides(overrides))


def load_suite(name: str, overrides: Sequence[str] = ()) -> Suite:
    return parse_suite(read_settings(name, overrides))
