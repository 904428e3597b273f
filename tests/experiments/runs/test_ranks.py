"""The ranks' agreement on the stage cache and on failures."""

import shutil
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.devices.ranks import RankLost
from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.experiments.cache import Cache
from tests.processes import in_group, together


def test_ranks_agree_on_hits_and_misses_in_nested_stages(tmp_path):
    def work(rank, fresh=False):
        cache, computed = Cache(tmp_path, fresh=fresh and rank == 0), []

        def inner():
            computed.append("inner")
            return np.array(ranks.exchange("offering", rank + 1))

        def outer():
            computed.append("outer")
            return 10 * cache.array("streams", 1, inner)

        assert cache.array("decoders", 1, outer).tolist() == [10, 20, 30]
        return computed

    assert together(work) == [["outer", "inner"]] * 3
    assert together(work) == [[]] * 3
    shutil.rmtree(tmp_path / "decoders")
    assert together(work) == [["outer"]] * 3
    assert together(lambda rank: work(rank, fresh=True)) == [["outer", "inner"]] * 3


def test_only_rank_0_writes_and_what_it_does_then_is_not_shared(tmp_path):
    def work(_):
        cache, calls = Cache(tmp_path), []

        def write(_folder):
            calls.append(cache.array("streams", 1, lambda: np.array(ranks.size())).item())

        cache.folder("sae", 1, write, lambda: calls.append(ranks.size()))
        return calls

    assert together(work) == [[3, 1], [3], [3]]


@pytest.mark.parametrize(("other", "agree"), [("same", True), ("different", False)])
def test_ranks_may_have_copies_of_the_model_but_not_different_ones(tmp_path, other, agree):
    def work(rank):
        (path := tmp_path / str(rank) / "weights").parent.mkdir()
        path.write_text(other if rank else "same")
        cache = Cache(tmp_path / "cache")
        return cache.array("streams", cache.files_digest([path]), lambda: np.array(7)).item()

    if agree:
        assert together(work) == [7] * 3
    else:
        with pytest.raises(RunError, match="out of step"):
            together(work)


@pytest.mark.parametrize(
    ("failing", "error", "raised", "message"),
    [
        (0, ValueError("odd"), ValueError, "^odd$"),
        (2, ValueError("odd"), RunError, r"Rank 2 .*ValueError: odd.*test_ranks\.py"),
        (1, InputError("Too long."), InputError, "rank 1.*Too long"),
    ],
)
def test_a_failure_on_one_rank_ends_the_busy_ones_and_stores_nothing(
    tmp_path, failing, error, raised, message
):
    def compute(rank):
        while rank != failing:
            progress.report(0, 1)
        raise error

    with pytest.raises(raised, match=message):
        together(lambda rank: Cache(tmp_path).array("streams", 1, lambda: compute(rank)))
    assert [path for path in (tmp_path / "streams").iterdir() if path.is_dir()] == []


def test_a_rank_that_finishes_early_is_not_waited_for():
    with pytest.raises(RunError, match="out of step"):
        together(lambda rank: rank == 1 or ranks.exchange("more", None))


@pytest.mark.parametrize("failing", [0, 2])
def test_the_job_after_a_failed_one_runs_on_all_ranks(failing):
    def work(group):
        with suppress(ValueError, RunError), ranks.working(group, 1):
            ranks.exchange("the start", None)
            if group.rank == failing:
                raise ValueError("odd")
            ranks.exchange("more", None)
        with ranks.working(group, 1):
            return ranks.exchange("the start", group.rank)

    assert in_group(work) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("leader", ["waiting", "busy", "transferring"])
def test_a_dead_rank_is_named(leader):
    def die(*_):
        signal.raise_signal(signal.SIGKILL)

    def work(rank):
        ranks.exchange("the start", None)
        if rank == 2 and leader == "transferring":
            torch.distributed.all_gather_object = die
        elif rank == 2:
            die()
        while leader == "busy":
            progress.report(0, 1)

    with pytest.raises(RankLost, match="Rank 2"):
        together(work, size=4)


def test_what_one_rank_trains_alone_sees_no_default_group():
    assert together(lambda _: torch.distributed.is_initialized()) == [False] * 3
