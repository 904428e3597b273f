from contextvars import ContextVar
from functools import partial

import pytest

from refusal_bench.experiments.core.together import together, wait_for


def test_orders_are_served_in_rounds_however_deep_their_tasks_are():
    rounds = []

    def ask(*orders):
        for order in orders:
            wait_for(rounds.append, order)
        return len(orders)

    nested = partial(together, [partial(ask, "c1", "c2", "c3"), ask])
    assert together([partial(ask, "a1", "a2"), partial(ask, "b1"), nested]) == [2, 1, [3, 0]]
    ask("alone")
    assert rounds == [["a1", "b1", "c1"], ["a2", "c2"], ["c3"], ["alone"]]


@pytest.mark.parametrize("in_server", [False, True])
def test_a_failure_ends_every_task_and_is_raised(in_server):
    ended = []

    def fail(*_):
        raise KeyError("planted")

    def wait():
        try:
            wait_for(fail, 1)
        finally:
            ended.append(True)

    with pytest.raises(KeyError, match="planted"):
        together([partial(together, [wait, wait]), wait if in_server else fail])
    assert len(ended) == 2 + in_server


def test_a_task_sees_its_callers_context_and_keeps_its_changes():
    name = ContextVar("name")
    name.set("caller")

    def rename(new):
        old = name.get()
        name.set(new)
        wait_for(len, new)
        return old, name.get()

    assert together([partial(rename, "a"), partial(rename, "b")]) == [("caller", "a"), ("caller", "b")]
    assert name.get() == "caller"
