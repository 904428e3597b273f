import signal
import sys

import pytest

from refusal_bench.benchmark import progress
from refusal_bench.experiments.runs.process import stopping_at_signals


class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_that_a_finalizer_swallows_ends_the_work_at_its_next_step_in_silence(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (shown := []).append)
    done = []
    with pytest.raises(SystemExit) as ending, stopping_at_signals():
        for step in progress.track(range(3)):
            Finalized()
            done.append(step)
    assert (ending.value.code, done, shown) == (143, [0], [])
