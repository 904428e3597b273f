"""The tracking store: where runs are started, found and read back."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

from mlflow import entities

from refusal_bench.tracking import layout
from refusal_bench.tracking.connection import Connection
from refusal_bench.tracking.reader import read_or_mark, read_run
from refusal_bench.tracking.records import Result, Run, StoreError
from refusal_bench.tracking.writer import RunWriter, attach, attach_report, open_run

_SHOWN = 5
_ELSEWHERE = "If your runs are elsewhere, set MLFLOW_TRACKING_URI or MLFLOW_EXPERIMENT_NAME."


class Store:
    """The store at `uri`, else at MLFLOW_TRACKING_URI, else `mlflow.db` in the working folder.

    Its runs are those of one `experiment`: MLFLOW_EXPERIMENT_NAME, else `refusal-bench`.
    Nothing is created unless `create` is set. The `uri` attribute is for display: it holds no password.
    """

    def __init__(self, uri: str | None = None, *, create: bool = False) -> None:
        self._connection = Connection(uri, create=create)
        self.uri = self._connection.uri
        self.experiment = self._connection.experiment_name
        if create:
            with self._connection.errors(
                "write to", "Check that you may write there, and MLFLOW_EXPERIMENT_NAME."
            ):
                self._connection.prepare_to_write()

    def start_run(
        self,
        *,
        suite: str,
        model: str,
        protocol: str,
        settings: Mapping[str, Any],
        versions: Mapping[str, str],
        source_run_id: str | None = None,
    ) -> AbstractContextManager[RunWriter]:
        """Open a parent run, which ends FINISHED only if its `with` block ends without an exception."""
        labels = {"suite": suite, "model": model, "protocol": protocol, "source_run_id": source_run_id}
        return open_run(self._connection, {**labels, "settings": settings, "versions": versions})

    def load(self, ref: str) -> Run:
        """Return the run with this id or this unique start of one, or for "latest" the newest finished run."""
        with self._connection.errors("read"):
            run = read_run(self._connection, self._latest() if ref == "latest" else self._find(ref))
        return self._linked(run)

    def _linked(self, run: Run) -> Run:
        return replace(run, load_source=partial(self.load, run.source_run_id)) if run.source_run_id else run

    def runs(
        self,
        suite: str | None = None,
        model: str | None = None,
        tags: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Run]:
        """Return the parent runs that match every filter given, whatever their status, newest first.

        Text must match exactly. `since` and `until` bound the start, inclusively; without a zone they are
        local times. A run whose record cannot be read has the status UNREADABLE, and a `cause`.
        """
        wanted = Filter(suite, model, tags or {}, since, until)
        with self._connection.errors("read"):
            candidates = self._connection.parents(wanted.conditions())
            # A run that starts between two pages makes the second repeat an entry.
            parents = {run.info.run_id: run for run in candidates if wanted.may_match(run)}
            runs = (self._linked(read_or_mark(self._connection, run)) for run in parents.values())
            return [run for run in runs if wanted.matches(run)]

    def accept(self, run: Run) -> None:
        """Make a finished run the baseline of its series' gates."""
        if run.status != "FINISHED":
            raise StoreError(
                f"Run {run.run_id[:8]} is {run.status}, so it cannot be a baseline. Give a finished run."
            )
        with self._connection.writing():
            now = datetime.now(UTC).isoformat(timespec="microseconds")
            self._connection.client.set_tag(run.run_id, layout.ACCEPTED, now, synchronous=True)

    def attach(self, run: Run, result: Result, markdown: str) -> str:
        """Log a later result under a run, for browsing, and give its id. It is not read back with the run."""
        return attach(self._connection, run, result, markdown)

    def attach_report(self, run: Run, page: bytes) -> None:
        """Replace the page that a run's description links to."""
        attach_report(self._connection, run, page)

    @property
    def _place(self) -> str:
        return f"the experiment {self.experiment} of {self.uri}"

    def _latest(self) -> entities.Run:
        for run in self._connection.search(
            f"{layout.PARENTS} AND attributes.status = 'FINISHED'", page_size=1
        ):
            return run
        raise StoreError(
            f"There is no finished run in {self._place}. Run a suite first, or give a run's id. {_ELSEWHERE}"
        )

    def _find(self, ref: str) -> entities.Run:
        parents = self._starting_with(ref, layout.PARENTS)
        if len(parents) == 1:
            return parents[0]
        if parents:
            listed = ", ".join(f"{run.info.run_id} ({run.info.run_name})" for run in parents)
            raise StoreError(f"Several runs start with {ref!r}, among them {listed}. Give more of the id.")
        if children := self._starting_with(ref, f"tags.`{layout.KIND}` = 'result'"):
            parent_id = children[0].data.tags[layout.PARENT]
            raise StoreError(f"{ref!r} is one result inside a run. Give the id of its parent: {parent_id}.")
        raise StoreError(
            f"There is no run {ref!r} in {self._place}. Give a run id, a unique start of one, or 'latest'. "
            f"`refusal-bench ui` lists the runs. {_ELSEWHERE}"
        )

    def _starting_with(self, ref: str, condition: str) -> list[entities.Run]:
        if not re.fullmatch(r"[0-9a-fA-F]{1,32}", ref):
            return []
        matches = self._connection.search(f"{condition} AND attributes.run_id LIKE '{ref.lower()}%'", _SHOWN)
        return list(islice(matches, _SHOWN))


@dataclass(frozen=True)
class Filter:
    """Filters runs in three steps, from cheap to exact: by MLflow's search, by their tags, and by their records."""

    suite: str | None
    model: str | None
    tags: Mapping[str, str]
    since: datetime | None
    until: datetime | None

    def conditions(self) -> Iterator[str]:
        """Yield MLflow filter strings. They have no escapes, so only text that needs none goes into them."""
        if self.since:
            yield f"attributes.start_time >= {math.floor(self.since.timestamp() * 1000)}"
        if self.until:
            yield f"attributes.start_time <= {math.ceil(self.until.timestamp() * 1000)}"
        keyed = {name: text for name, text in self.tags.items() if layout.user_tag_key(name) == name}
        for key, text in (self._labels() | keyed).items():
            if re.fullmatch(r"\w+", key, re.ASCII) and re.fullmatch(r"\w[\w ./@()-]{0,200}", text, re.ASCII):
                yield f"tags.`{key}` = '{text}'"

    def may_match(self, run: entities.Run) -> bool:
        """Return whether the start time and MLflow's tags match. Long text is cut in those."""
        started, stored = run.info.start_time / 1000, run.data.tags
        return (
            (self.since is None or started >= self.since.timestamp())
            and (self.until is None or started <= self.until.timestamp())
            and all(stored.get(key) == layout.tag_text(text) for key, text in self._labels().items())
            and all(
                layout.tag_text(text) in (stored.get(name), stored.get(layout.user_tag_key(name)))
                for name, text in self.tags.items()
            )
        )

    def matches(self, run: Run) -> bool:
        """Return whether the run's full, uncut labels and tags match."""
        if run.status == "UNREADABLE":
            return True
        labels = {"suite": run.suite, "model": run.model}
        return self._labels().items() <= labels.items() and self.tags.items() <= run.tags.items()

    def _labels(self) -> dict[str, str]:
        return {key: text for key, text in (("suite", self.suite), ("model", self.model)) if text is not None}
