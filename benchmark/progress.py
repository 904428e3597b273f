"""Progress of long work, reported to whoever listens. The library itself prints nothing."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Listener = Callable[[tuple[str, ...], float, float], None]
"""Called with the open stages (outermost first), the work done and the total: the `Meter`'s, or else the loop's."""

WRITTEN_COST = 3
"""A token that is written and judged takes about as long as this many that are read."""
_LEAST_LEFT = 0.05
"""A part that has outgrown its estimate is taken to have this share of it left."""


class Meter:
    """The work of a run, in tokens that the model reads. It is done in parts, of which only an estimate is known."""

    def __init__(self, expected: float) -> None:
        self.done = 0.0
        self._later, self._part, self._part_start = expected, 0.0, 0.0
        self._started: float | None = None

    def begin_part(self, expected: float) -> None:
        """Start a part of that estimated size. Whatever was left of the previous part's estimate is dropped."""
        self._later, self._part, self._part_start = self._later - expected, expected, self.done

    def add(self, tokens: float) -> None:
        self._started = self._started or time.monotonic()
        self.done += tokens

    @property
    def left(self) -> float:
        return max(0.0, self._later) + max(
            self._part - (self.done - self._part_start), _LEAST_LEFT * self._part
        )

    @property
    def seconds_left(self) -> float | None:
        """The time left at the pace so far, or None until about 2% of the work is done."""
        if self._started is None or 50 * self.done <= self.left:
            return None
        return (time.monotonic() - self._started) * self.left / self.done


_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)
_warner: ContextVar[Callable[[str], None] | None] = ContextVar("progress_warner", default=None)
_announcer: ContextVar[Callable[[Any], None] | None] = ContextVar("progress_announcer", default=None)
_checks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("progress_checks", default=())
_stages: ContextVar[tuple[str, ...]] = ContextVar("progress_stages", default=())
_meter: ContextVar[Meter | None] = ContextVar("progress_meter", default=None)


@contextmanager
def _set(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def listening(
    listener: Listener,
    warner: Callable[[str], None] | None = None,
    announcer: Callable[[Any], None] | None = None,
) -> Iterator[None]:
    with _set(_listener, listener), _set(_warner, warner), _set(_announcer, announcer):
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


@contextmanager
def metered(meter: Meter) -> Iterator[None]:
    with _set(_meter, meter):
        yield


def seconds_left() -> float | None:
    return meter.seconds_left if (meter := _meter.get()) else None


def _check() -> None:
    for check in _checks.get():
        check()


def report(done: float, total: float) -> None:
    """Say how much of the current loop is done."""
    _check()
    if (meter := _meter.get()) and meter.left:
        done, total = meter.done, meter.done + meter.left
    if listener := _listener.get():
        listener(_stages.get(), done, total)


def worked(tokens: float) -> None:
    """Say that so many tokens have gone through the model, or that work worth as much is done."""
    if (meter := _meter.get()) and meter.left:
        meter.add(tokens)
        report(0, 1)
    else:
        _check()


def announce(result: Any) -> None:
    """Show a result now, without waiting for the run to end."""
    if announcer := _announcer.get():
        announcer(result)


def warn(text: str) -> None:
    """Show a warning now, so that the user can stop a long run."""
    if warner := _warner.get():
        warner(text)


def track(items: Sequence[T]) -> Iterator[T]:
    for done, item in enumerate(items, start=1):
        yield item
        report(done, len(items))
