"""Running a suite's cells one after another, so that one which fails does not stop the rest.

A checkpoint is run only if it is new: the store has no finished run of the suite with the same weights, settings
and prompts. While it runs, a lock in the stage cache tells other invocations to skip it.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from filelock import FileLock, Timeout

from refusal_bench.benchmark.devices.ranks import RankLost
from refusal_bench.benchmark.errors import InputError, RunError, first_line
from refusal_bench.benchmark.models.checkpoint import model_files
from refusal_bench.experiments.cache import Cache, digest, full_disk
from refusal_bench.experiments.preflight.cells import Cell
from refusal_bench.experiments.runs.judge_trials import UnusableJudge
from refusal_bench.experiments.runs.launcher import Launcher, free_memory
from refusal_bench.experiments.runs.runner import versions
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.suite import parse_suite
from refusal_bench.tracking.records import Run, StoreError
from refusal_bench.tracking.store import Store

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """A finished cell has its `run`. `detail` says why a cell failed, or names the run that it `repeats`."""

    cell: Cell
    status: Literal["finished", "failed", "done before", "running elsewhere"]
    run: Run | None = None
    detail: str = ""
    repeats: Run | None = None


def _settings_digest(settings: Mapping[str, Any]) -> str | None:
    """Return a digest of all settings but the tags and the model's place, or None if they no longer load."""
    with suppress(InputError):
        suite = parse_suite(settings).model_dump(mode="json", exclude={"tags": True, "model": {"id"}})
        return digest([settings.get("version"), suite])
    return None


class Batch:
    def __init__(self, store: Store, launcher: Launcher, *, fresh: bool) -> None:
        self._store, self._fresh, self._cache = store, fresh, Cache(fresh=fresh)
        self._launcher = launcher
        self._finished: dict[tuple[str | None, ...], list[Run]] = defaultdict(list)

    def run(self, cell: Cell) -> Outcome:
        try:
            with self._claim(cell) as skipped:
                return skipped or Outcome(cell, "finished", self._run(cell))
        except (RankLost, UnusableJudge):
            raise
        except (InputError, RunError, StoreError) as error:
            return Outcome(cell, "failed", None, str(error))
        except Exception as error:
            if message := full_disk(error):
                return Outcome(cell, "failed", None, message)
            _LOG.exception("Unexpected failure in %r", cell.name)
            return Outcome(cell, "failed", None, f"{type(error).__name__}: {first_line(error)}.")

    def _run(self, cell: Cell) -> Run:
        if cell.plan:
            free_memory()
            return self._launcher.run(cell.plan, self._store, self._cache)
        with self._store.start_run(
            suite=cell.suite.name,
            model=cell.checkpoint.name if cell.checkpoint else cell.name,
            protocol=cell.suite.protocol,
            settings=cell.suite.stored(),
            versions=versions(),
        ):
            raise InputError(cell.problem)

    @contextmanager
    def _claim(self, cell: Cell) -> Iterator[Outcome | None]:
        """Yield the outcome of a cell that is not to be run. Otherwise yield None, and hold the cell's lock."""
        weights = self._weights(cell)
        if not (weights and cell.plan):
            yield None
            return
        with ExitStack() as held:
            earlier = self._earlier(cell.plan, weights)
            if not earlier:
                if not self._lock(cell.plan, weights, held):
                    yield Outcome(cell, "running elsewhere")
                    return
                self._read_store(cell.suite.name)
                earlier = self._earlier(cell.plan, weights)
            if earlier:
                yield Outcome(
                    cell, "done before", None, f"run {earlier.run_id[:8]} of {earlier.model}", earlier
                )
            else:
                yield None

    def _weights(self, cell: Cell) -> str | None:
        """Return a checkpoint's digest. One that cannot be read has none, and its run records the failure."""
        if cell.checkpoint:
            with suppress(OSError, RunError):
                return self._cache.files_digest(model_files(cell.checkpoint.folder))
        return None

    def _lock(self, plan: Plan, weights: str, held: ExitStack) -> bool:
        name = digest([self._store.uri, self._store.experiment, weights, _settings_digest(plan.settings)])
        try:
            held.enter_context(FileLock(self._cache.root / "running" / f"{name}.lock", timeout=0))
        except Timeout:
            return False
        return True

    def _read_store(self, suite: str) -> None:
        self._finished.clear()
        for run in [] if self._fresh else self._store.runs(suite=suite):
            if run.status == "FINISHED" and not run.source_run_id:  # a rejudged run was never gated
                weights = run.digests.get("untuned") or run.digests.get("model")
                self._finished[weights, run.digests.get("evaluated"), run.digests.get("data")].append(run)

    def _earlier(self, plan: Plan, weights: str) -> Run | None:
        alike = self._finished[weights, digest(plan.data.evaluated), digest(plan.data)]
        wanted = _settings_digest(plan.settings)
        return next((run for run in alike if _settings_digest(run.settings) == wanted), None)
