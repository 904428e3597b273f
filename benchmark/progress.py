"""Progress of long work, reported to whoever listens. The library itself prints nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Listener = Callable[[tuple[str, ...], int, int], None]
"""Called with the stages now open, outermost first, and how much of the current loop is done."""

_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)
_warner: ContextVar[Callable[[str], None] | None] = ContextVar("progress_warner", default=None)
_checks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("progress_checks", default=())
_stages: ContextVar[tuple[str, ...]] = ContextVar("progress_stages", default=())


@contextmanager
def _set(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def listening(listener: Listener, warner: Callable[[str], None] | None = None) -> Iterator[None]:
    with _set(_listener, listener), _set(_warner, warner):
        yield


@contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` at every step of the work inside the block, which it may end by raising."""
    with _set(_checks, (*_checks.get(), check)):
        yield


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Name the work inside the block."""
    with _set(_stages, (*_stages.get(), name)):
        yield


def check() -> None:
    """Let those who are `checking` end the work."""
    for checker in _checks.get():
        checker()


def report(done: int, total: int) -> None:
    check()
    if listener := _listener.get():
        listener(_stages.get(), done, total)


def announce(result: Any) -> None:
    """For a result that is worth seeing before a long run ends."""


def warn(text: str) -> None:
    """For a fault that is worth stopping a long run for."""
    if warner := _warner.get():
        warner(text)


def track(items: Sequence[T]) -> Iterator[T]:
    for done, item in enumerate(items, start=1):
        yield item
        report(done, len(items))
