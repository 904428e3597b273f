"""Finding experiments, selection methods and judges through entry points, ours like any other package's.

Another package's entry that does not load, or whose name is taken, is skipped with a warning, so that it cannot stop
runs that do not use it.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_LOG = logging.getLogger(__name__)
_OURS = "refusal-bench"
_KINDS = ("experiments", "methods", "judges")


def _package(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


@cache
def _entries(kind: str) -> list[EntryPoint]:
    """Return the entry points of a kind. Ours come first, so no other package can take their names."""
    found = sorted(entry_points(group=f"refusal_bench.{kind}"), key=lambda e: (_package(e) != _OURS, e.name))
    if not found or _package(found[0]) != _OURS:
        raise ImportError(f"The built-in {kind} are not registered. Install {_OURS} again with pip.")
    return found


@cache
def _warn(message: str) -> None:
    _LOG.warning(message)


def outside_versions() -> dict[str, str]:
    """The version of each other package that has plug-ins."""
    packages = (entry.dist for kind in _KINDS for entry in _entries(kind))
    return {package.name: package.version for package in packages if package and package.name != _OURS}


class Group(Generic[T]):
    """The plug-ins of one kind. `accept` gives the record for a name and an object, or raises to say why not."""

    def __init__(self, kind: str, accept: Callable[[str, Any], T]) -> None:
        self._kind, self._accept = kind, accept
        self._installed: dict[str, T] | None = None
        self._given: ContextVar[Mapping[str, T]] = ContextVar(kind)

    def __call__(self) -> dict[str, T]:
        """Return the plug-ins by name. They are imported on the first call."""
        if self._installed is None:
            self._installed = self._load()
        return self._installed | dict(self._given.get({}))

    def is_built_in(self, name: str) -> bool:
        return any(entry.name == name and _package(entry) == _OURS for entry in _entries(self._kind))

    @contextmanager
    def including(self, name: str, given: object) -> Iterator[None]:
        """Treat `given` as an installed plug-in inside the block. Raises ValueError or TypeError if it is not valid."""
        token = self._given.set({**self._given.get({}), name: self._record(name, self(), lambda: given)})
        try:
            yield
        finally:
            self._given.reset(token)

    def _record(self, name: str, taken: Mapping[str, T], load: Callable[[], object]) -> T:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name):
            raise ValueError(f"{name!r} is not a name of up to 40 letters, digits and _, with a letter first")
        if name in taken:
            raise ValueError(f"the name {name} is taken")
        return self._accept(name, load())

    def _load(self) -> dict[str, T]:
        records: dict[str, T] = {}
        for entry in _entries(self._kind):
            try:
                records[entry.name] = self._record(entry.name, records, entry.load)
            except Exception as error:
                if _package(entry) == _OURS:
                    raise
                _warn(
                    f"{entry.name} in {entry.group} is skipped ({type(error).__name__}: {error}). Mend or "
                    f"uninstall {_package(entry)}."
                )
        return records
