"""Writing one run, and ending it with a truthful status."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, entities
from mlflow.entities import Param, RunInfo, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking.context.registry import resolve_tags

from refusal_bench.tracking import encoding, layout, links, process, withholding
from refusal_bench.tracking.connection import Connection, impatient
from refusal_bench.tracking.encoding import stored_path, to_files
from refusal_bench.tracking.records import (
    SCHEMA_VERSION,
    Dataset,
    Measurement,
    Metric,
    Note,
    Result,
    Run,
    StoreError,
)

_SUITE_FILE = "suite.json"
_FIGURES = "figures"
_FOLDERS = "stored-folders"
_CLAIMS_FILE = "claims.json"
_REPORT = "report.html"
_RESERVED = (encoding.DOCUMENT, _SUITE_FILE, _CLAIMS_FILE, _FIGURES, _FOLDERS)
_COLUMNS = 6
_RUNNING = "attributes.status = 'RUNNING'"


class RunWriter:
    """An open parent run. What a call logs can be read back at once, but the headline metrics wait for the end."""

    def __init__(self, connection: Connection, info: RunInfo, header: Mapping[str, Any]) -> None:
        self.run_id: str = info.run_id
        self._connection = connection
        self._info = info
        self._header = header
        self._withholds = not (connection.is_local or header["settings"].get(withholding.SETTING))
        self._digests: dict[str, str] = {}
        self._notes: list[str] = []
        self._warnings: list[dict[str, Any]] = []
        self._folders: dict[str, list[str]] = {}
        self._paths: dict[str, str] = {}
        self._metrics: dict[str, Any] = {}
        self._headlined = defaultdict[str, Counter[str]](Counter)
        self._headline: list[tuple[str, float, int]] = []
        self._results: dict[tuple[str, ...], Any] = {}

    def log_digests(self, digests: Mapping[str, str]) -> None:
        self._digests.update(encoding.plain(digests))
        with self._connection.writing():
            self._log(self.run_id, tags=layout.prefixed_tags("digest", digests))
            self._save()

    def log_datasets(self, datasets: Sequence[Dataset]) -> None:
        with self._connection.writing():
            _log_inputs(self._connection.client, self.run_id, [_as_input(dataset) for dataset in datasets])

    def log_figures(self, images: Mapping[str, bytes]) -> None:
        """Store image files for the UI. They are not among the artifacts that are read back."""
        files = to_files({f"{_FIGURES}/{name}": image for name, image in images.items()})
        with self._connection.writing():
            self._connection.upload(self._info, files)

    def log_verdicts(self, verdicts: Mapping[str, str], records: str | None) -> None:
        """Store a tag for each verdict, and the claims' `records`, for the UI. They are not read back."""
        with self._connection.writing():
            self._log(self.run_id, tags={layout.VERDICT + name: answer for name, answer in verdicts.items()})
            self._connection.upload(self._info, {_CLAIMS_FILE: records.encode()} if records else {})

    def log_summary(self, figures: Mapping[str, Measurement], page: bytes) -> None:
        """Store the figures that a run's page opens with, and the report that its description links to."""
        summary = layout.summary_figures(figures)
        with self._connection.writing():
            self._log(self.run_id, metrics=summary.metrics, tags=summary.tags)
            self._connection.upload(self._info, {_REPORT: page})

    def log_warnings(self, warnings: Sequence[Note], sentences: Sequence[str]) -> None:
        """Add warnings to the run, both as data and in the words that users read."""
        if not (warnings or sentences):
            return
        self._warnings += [encoding.plain(vars(note)) for note in warnings]
        self._notes += sentences
        with self._connection.writing():
            self._log(self.run_id, tags={"notes": layout.tag_text("\n".join(self._notes))})
            self._save()

    def log_folder(self, name: str, folder: Path) -> None:
        """Store a flat folder's files byte for byte, without reading any whole. They come back as `Run.folders`."""
        files = sorted(folder.iterdir())
        if not all(file.is_file() for file in files):
            raise StoreError(f"Cannot store {folder} as {name!r}: it must hold only files.")
        path = stored_path(f"{_FOLDERS}/{name}")
        with self._connection.writing():
            self._connection.upload_files(self._info, files, path)
            self._folders[name] = [f"{path}/{file.name}" for file in files]
            self._save()

    def log_artifacts(self, artifacts: Mapping[str, Any]) -> None:
        """Store files on the parent, by the suffix rules of `Result.artifacts`."""
        for name in artifacts:
            if name.partition("/")[0].lower() in _RESERVED:
                raise StoreError(f"The artifact name {name!r} is reserved. Choose another.")
        files = to_files(self._storable(artifacts))
        with self._connection.writing():
            self._connection.upload(self._info, files)
            self._paths.update({name: stored_path(name) for name in artifacts})
            self._save()

    def log_metrics(self, experiment: str, metrics: Sequence[Metric]) -> None:
        """Keep the records of an experiment's metrics. They are stored along with its first result."""
        self._metrics[experiment] = encoding.wrap([encoding.plain(vars(metric)) for metric in metrics])

    def log_result(self, result: Result, headline: Sequence[str] = ()) -> None:
        """Store one child run. Those of the `headline` metrics that it has go on the parent when that ends."""
        key = result.key
        if key in self._results:
            raise StoreError(f"This run already has a result for {key}. Give each its own name.")
        if len({(m.metric, m.step) for m in result.measurements}) < len(result.measurements):
            raise StoreError(f"The result for {key} holds the same metric twice at one step.")
        result = replace(
            result, params=encoding.plain(result.params), artifacts=self._storable(result.artifacts)
        )
        entry, files = _entry(result), to_files(result.artifacts)
        with self._connection.writing():
            child_id = self._write_child(result, files)
            self._results[key] = encoding.wrap({"run_id": child_id, **entry})
            figures = layout.headline_figures(result, headline)
            self._headlined[result.experiment].update(filter(result.get, headline))
            self._headline += figures.metrics
            self._log(self.run_id, tags=figures.tags)
            self._save()

    def describe(self, markdown: str, lead: str = "") -> None:
        """Set the description that the UI shows. Before it come links to the report and the results, and the `lead`."""
        report = links.artifact_link(self._info.experiment_id, self.run_id, _REPORT) if lead else ""
        with self._connection.writing():
            pages = {name: self._link(name) for name in dict.fromkeys(key[0] for key in self._results)}
            self._log(
                self.run_id, tags={layout.DESCRIPTION: layout.description(markdown, pages, [lead], report)}
            )

    def _storable(self, artifacts: Mapping[str, Any]) -> Mapping[str, Any]:
        return withholding.without_replies(artifacts) if self._withholds else artifacts

    @cached_property
    def _child_tags(self) -> dict[str, str]:
        return _shared_tags(self._header)

    def _link(self, experiment: str) -> str:
        """Return the link to an experiment's results, with columns for the figures that most of them have."""
        place, counts = (self._info.experiment_id, self.run_id, experiment), self._headlined[experiment]
        if not counts:
            return links.results_link(*place)
        shared = links.shared_results_link(*place, [key for key, _ in counts.most_common(_COLUMNS)])
        self._connection.client.set_experiment_tag(place[0], shared.tag, shared.state)
        return shared.address

    def _log_headline(self) -> None:
        """Log the headline metrics. The UI lists metrics by age, so these wait for the summary's."""
        self._log(self.run_id, metrics=self._headline)
        self._headline = []

    def _begin(self) -> None:
        settings = self._header["settings"]
        with self._connection.writing():
            self._save()
            self._connection.upload(self._info, to_files({_SUITE_FILE: settings}))
            self._log(self.run_id, params=layout.flat_params(settings))
            if source_run_id := self._header["source_run_id"]:
                _copy_inputs(self._connection.client, source_run_id, self.run_id)

    def _write_child(self, result: Result, files: Mapping[str, bytes]) -> str:
        client, figures = self._connection.client, layout.child_figures(result)
        copies = encoding.browsable(result.artifacts)
        place = {
            layout.KIND: "result",
            layout.PARENT: self.run_id,
            layout.EXPERIMENT: layout.key_part(result.experiment),
        }
        child = client.create_run(
            self._info.experiment_id,
            run_name=layout.run_name(*result.key),
            tags=self._child_tags | place | encoding.table_tags(copies),
        ).info
        self._log(
            child.run_id, metrics=figures.metrics, params=layout.child_params(result), tags=figures.tags
        )
        if files:
            self._connection.upload(child, {**copies, **files})
        client.set_terminated(child.run_id, "FINISHED")
        return child.run_id

    def _log(
        self,
        run_id: str,
        *,
        metrics: Sequence[tuple[str, float, int]] = (),
        params: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        now = int(time.time() * 1000)
        if self._connection.address.kind == "folder":
            metrics = [(layout.file_key(key), value, step) for key, value, step in metrics]
            tags = {layout.file_key(key, folders=1): text for key, text in (tags or {}).items()}
        self._connection.client.log_batch(
            run_id,
            metrics=[entities.Metric(key, value, now, step) for key, value, step in metrics],
            params=[Param(*pair) for pair in (params or {}).items()],
            tags=[RunTag(*pair) for pair in (tags or {}).items()],
            synchronous=True,
        )

    def _save(self) -> None:
        state = {
            **self._header,
            "digests": self._digests,
            "notes": self._notes,
            "warnings": self._warnings,
            "artifacts": self._paths,
            "folders": self._folders,
            "replies_withheld": self._withholds,
        }
        content = encoding.dumps(
            {**encoding.wrap(state), "metrics": self._metrics, "results": list(self._results.values())}
        )
        self._connection.upload(self._info, {encoding.DOCUMENT: content})


def attach(connection: Connection, run: Run, result: Result, markdown: str) -> str:
    """Store a child under a run that has ended, and give its id. The run's own record stays as it is."""
    header = {"suite": run.suite, "model": run.model, "protocol": run.protocol, "settings": run.settings}
    with connection.writing():
        writer = RunWriter(connection, connection.client.get_run(run.run_id).info, header)
        result = replace(result, artifacts=writer._storable(result.artifacts))
        child_id = writer._write_child(result, to_files(result.artifacts))
        writer._log(child_id, tags={layout.DESCRIPTION: layout.description(markdown, {})})
    return child_id


def attach_report(connection: Connection, run: Run, page: bytes) -> None:
    with connection.writing():
        connection.upload(connection.client.get_run(run.run_id).info, {_REPORT: page})


@contextmanager
def open_run(connection: Connection, header: Mapping[str, Any]) -> Iterator[RunWriter]:
    """Open a parent run. `header` holds suite, model, protocol, settings, versions and source_run_id."""
    header = encoding.plain({"schema_version": SCHEMA_VERSION, **header})
    info = writer = None
    try:
        with connection.writing():
            info = _create_parent(connection, header)
        writer = RunWriter(connection, info, header)
        writer._begin()
        yield writer
        with connection.writing():
            writer._log_headline()
            _end_children(connection, info.run_id, "FAILED", "This result could not be stored.")
            connection.client.set_terminated(info.run_id, "FINISHED")
    except BaseException as error:
        if info is not None:
            _abort(connection, info.run_id, error, writer)
        raise


def _create_parent(connection: Connection, header: Mapping[str, Any]) -> RunInfo:
    experiment_id = connection.prepare_to_write()
    _end_abandoned(connection)
    name = layout.run_name(header["suite"], header["model"], time.strftime("%Y-%m-%d %H:%M:%S"))
    return connection.client.create_run(experiment_id, run_name=name, tags=_parent_tags(header)).info


def _abort(connection: Connection, run_id: str, error: BaseException, writer: RunWriter | None) -> None:
    """Record the end if the store allows. The caller must see its own error, not the store's."""
    status = "FAILED" if isinstance(error, Exception) else "KILLED"
    cause = _cause(error)
    # A run logs its model's digests before it asks for any reply.
    if writer and writer._withholds and writer._digests and status == "FAILED":
        cause = (
            f"{type(error).__name__}. Its message could quote a reply, so only the command's output has it."
        )
    with suppress(Exception), connection.writing(), impatient():
        _end(connection, run_id, status, cause)
        _end_children(connection, run_id, status, cause)
        if writer:
            writer._log_headline()


def _entry(result: Result) -> dict[str, Any]:
    return {
        **layout.identity(result),
        "params": result.params,
        "measurements": [encoding.plain(vars(m)) for m in result.measurements],
        "artifacts": {name: stored_path(name) for name in result.artifacts},
    }


def _shared_tags(header: Mapping[str, Any]) -> dict[str, str]:
    """Return the tags of a parent and its children, with MLflow's own for the user and the source."""
    labels = resolve_tags() | {name: layout.tag_text(header[name]) for name in layout.LABELS}
    given = header["settings"].get("tags") or {}
    labels |= {layout.user_tag_key(name): layout.tag_text(value) for name, value in given.items()}
    return labels | {layout.HOST: process.this_host(), layout.PROCESS: process.this_process()}


def _parent_tags(header: Mapping[str, Any]) -> dict[str, str]:
    tags = _shared_tags(header) | layout.prefixed_tags("version", header["versions"])
    if header["source_run_id"]:
        tags["source_run_id"] = header["source_run_id"]
    return tags | {layout.KIND: "suite", layout.SCHEMA: str(header["schema_version"])}


def _cause(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted: {error}" if str(error) else "Interrupted with Ctrl-C."
    if isinstance(error, SystemExit):
        return "The process was told to exit" + ("." if error.code is None else f" ({error.code}).")
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def _end(connection: Connection, run_id: str, status: str, cause: str) -> None:
    connection.client.set_tag(run_id, layout.CAUSE, layout.tag_text(cause), synchronous=True)
    connection.client.set_terminated(run_id, status)
    said = connection.client.get_run(run_id).data.tags.get(layout.DESCRIPTION, "")
    text = layout.description(said, {}, [f"**{status.title()}:** {layout.as_code(cause)}"])
    connection.client.set_tag(run_id, layout.DESCRIPTION, text, synchronous=True)


def _end_children(connection: Connection, run_id: str, status: str, cause: str) -> None:
    for child in list(connection.search(f"{_RUNNING} AND tags.`{layout.PARENT}` = '{run_id}'")):
        _end(connection, child.info.run_id, status, cause)


def _end_abandoned(connection: Connection) -> None:
    """Mark as KILLED the runs that dead processes on this host left open."""
    for run in list(connection.search(f"{_RUNNING} AND tags.`{layout.HOST}` = '{process.this_host()}'")):
        if process.is_alive(run.data.tags.get(layout.PROCESS, "")):
            continue
        # Its process may have finished the run, and then exited, since the search.
        if connection.client.get_run(run.info.run_id).info.status == "RUNNING":
            cause = "Its process died without ending the run, as after SIGKILL or running out of memory."
            _end(connection, run.info.run_id, "KILLED", cause)


def _as_input(dataset: Dataset) -> entities.DatasetInput:
    """Return an MLflow input. Its name has the split, since MLflow merges data sets of one name and digest."""
    described = entities.Dataset(
        name=layout.run_name(dataset.name, dataset.split),
        digest=dataset.digest,
        source_type="local",
        source=json.dumps({"uri": dataset.source}),
        schema=json.dumps({"mlflow_colspec": [{"type": "string", "name": "prompt"}]}),
        profile=json.dumps({"num_rows": dataset.rows}),
    )
    return entities.DatasetInput(described, [entities.InputTag("mlflow.data.context", dataset.split)])


def _log_inputs(client: MlflowClient, run_id: str, inputs: Sequence[entities.DatasetInput]) -> None:
    """Log the inputs. If two runs register a data set at once, MLflow fails one, so each is tried twice."""
    for dataset in inputs:
        with suppress(MlflowException), impatient():
            client.log_inputs(run_id, [dataset])
            continue
        client.log_inputs(run_id, [dataset])


def _copy_inputs(client: MlflowClient, source_run_id: str, run_id: str) -> None:
    if inputs := client.get_run(source_run_id).inputs:
        _log_inputs(client, run_id, inputs.dataset_inputs)
