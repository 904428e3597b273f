"""Running several parts of a study side by side, so that the engine gets all their requests at once.

`together` runs its tasks one at a time, each until it asks for replies. Once all are waiting, the engine answers them
in shared batches, and they go on. A search that needs each answer before its next question is still written as a plain
loop, and shares its batches with the other searches. The order is fixed, so every rank and every rerun does the same.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import copy_context
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

K = TypeVar("K")
T = TypeVar("T")
_Waiting = tuple[Callable[[list[Any]], None], Any]


class _Task(greenlet):
    """A function that can be left in the middle, and resumed."""


def _hand_over(waiting: Sequence[_Waiting]) -> None:
    current = getcurrent()
    if isinstance(current, _Task):
        assert current.parent is not None
        current.parent.switch(waiting)
        return
    orders = defaultdict(list)
    for serve, order in waiting:
        orders[serve].append(order)
    for serve, gathered in orders.items():
        serve(gathered)


def wait_for(serve: Callable[[list[T]], None], order: T) -> None:
    """Return once `serve` has been called with `order`, among those of any tasks that run beside this one."""
    _hand_over([(serve, order)])


def together(functions: Iterable[Callable[[], T]]) -> list[T]:
    """Return what each function returns. An exception in one ends them all."""
    tasks = [_Task(function) for function in functions]
    for task in tasks:
        task.gr_context = copy_context()
    results: dict[_Task, T] = {}
    try:
        while len(results) < len(tasks):
            waiting: list[_Waiting] = []
            for task in tasks:
                if task not in results:
                    handed = task.switch()
                    if task.dead:
                        results[task] = handed
                    else:
                        waiting += handed
            if waiting:
                _hand_over(waiting)
    finally:
        for task in filter(None, tasks):  # those that have started and not ended
            task.throw()
    return [results[task] for task in tasks]


def together_by_name(functions: Mapping[K, Callable[[], T]]) -> dict[K, T]:
    return dict(zip(functions, together(functions.values()), strict=True))
