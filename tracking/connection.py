"""An open MLflow store, embedded or behind a server: its experiment, its searches and its files."""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, RunInfo
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy import make_url
from sqlalchemy.exc import SQLAlchemyError

from refusal_bench.tracking import database, layout, process
from refusal_bench.tracking.records import StoreError, WriteError

_EXPERIMENT = "refusal-bench"
_PAGE = 1000
_PARENTS_PAGE = 200  # each comes with hundreds of metrics
_DISK_FAULT = re.compile("disk is full|disk I/O error|No space left|quota exceeded|File too large")
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


class Connection:
    """`uri` is safe to show. `database` is the SQLite file, or None for a server."""

    def __init__(self, uri: str | None, *, create: bool) -> None:
        given = uri or _configured()
        self.database = _database_path(given)
        self._address = database.database_uri(self.database) if self.database else given.rstrip("/")
        self.uri = self._address if self.database else _without_login(self._address)
        with self.errors("open", "Check MLFLOW_TRACKING_URI."), impatient():
            if self.database:
                database.prepare(self.database, create=create)
            self.client = MlflowClient(self._address)
            self._experiment = self._find_experiment()

    @contextmanager
    def errors(
        self,
        action: str,
        fix: str = "Check that it is still there and try again.",
        kind: type[StoreError] = StoreError,
    ) -> Iterator[None]:
        """Turn the store's failures into a StoreError that quotes no password."""
        try:
            yield
        except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError) as error:
            detail = self._detail(error)
            if _DISK_FAULT.search(detail):
                kind, fix = WriteError, "Free some space on its disk, and run the command again."
            raise kind(f"Cannot {action} the tracking store at {self.uri}: {detail}. {fix}") from None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Wrap a write. Interrupts wait: one inside a SQLite statement leaves the file locked, and the run open."""
        fix = "Run the command again once the store works. What has been computed is in the stage cache."
        with (
            process.signals_postponed() if self.database else nullcontext(),
            self.errors("write to", fix, WriteError),
        ):
            yield

    def experiment(self) -> Experiment | None:
        """Return our MLflow experiment, or None until a run has been started in this store."""
        self._experiment = self._experiment or self._find_experiment()
        return self._experiment

    def experiment_id(self) -> str | None:
        return experiment.experiment_id if (experiment := self.experiment()) else None

    def prepare_to_write(self) -> str:
        """Return the experiment's id, once it exists and its artifacts go to the right place."""
        experiment_id = self.experiment_id() or self._create_experiment()
        if self._experiment and layout.VIEW_TAG not in self._experiment.tags:
            self.client.set_experiment_tag(experiment_id, layout.VIEW_TAG, layout.saved_view())
        self.follow_move()
        return experiment_id

    def follow_move(self) -> None:
        if self.database and self._experiment and self._experiment.artifact_location.startswith("file:"):
            database.follow_move(self.database, self._experiment.experiment_id)

    def search(self, condition: str, page_size: int = _PAGE) -> Iterator[Run]:
        """Yield every matching run, newest first."""
        experiment_id, token = self.experiment_id(), None
        while experiment_id:
            page = self.client.search_runs(
                [experiment_id],
                condition,
                max_results=page_size,
                order_by=["attributes.start_time DESC"],
                page_token=token,
            )
            yield from page
            if not (token := page.token):
                return

    def parents(self, conditions: Iterable[str]) -> Iterable[Run]:
        """Return parent runs with their tags, newest first: at least those that meet the conditions."""
        if self.database and (experiment_id := self.experiment_id()):
            return database.parents(self.database, experiment_id)
        return self.search(" AND ".join([layout.PARENTS, *conditions]), _PARENTS_PAGE)

    def upload(self, run: RunInfo, files: Mapping[str, bytes]) -> None:
        repository = self._repository(run)
        with TemporaryDirectory() as folder:
            for path, content in files.items():
                parent, _, name = path.rpartition("/")
                local = Path(folder) / name
                local.write_bytes(content)
                repository.log_artifact(str(local), parent or None)

    def upload_files(self, run: RunInfo, files: Iterable[Path], folder: str) -> None:
        repository = self._repository(run)
        for file in files:
            repository.log_artifact(str(file), folder)

    def download_file(self, run: RunInfo, path: str, folder: Path) -> None:
        """Copy a stored file into `folder`, where it appears only once it is whole."""
        with TemporaryDirectory(dir=folder) as staging:
            fetched = Path(self._repository(run).download_artifacts(path, staging))
            fetched.replace(folder / fetched.name)

    def download(self, run: RunInfo, path: str) -> bytes | None:
        """Return the file's content, or None when the run has no such file."""
        location = self._location(run)
        if self.database and location.startswith("file:"):
            try:
                return Path(local_file_uri_to_path(location), path).read_bytes()
            except FileNotFoundError:
                return None
            except OSError as error:
                raise self._unreadable(run, path, error) from None
        repository = self._repository(run)
        try:
            with TemporaryDirectory() as folder:
                return Path(repository.download_artifacts(path, folder)).read_bytes()
        except (MlflowException, OSError) as error:
            listed = repository.list_artifacts("/".join(PurePosixPath(path).parts[:-1]) or None)
            if any(file.path == path for file in listed):
                raise self._unreadable(run, path, error) from None
            return None

    def _unreadable(self, run: RunInfo, path: str, error: Exception) -> StoreError:
        return StoreError(f"Cannot read {path} of run {run.run_id}: {self._detail(error)}. Check the file.")

    def _detail(self, error: BaseException) -> str:
        detail = _explain(error).replace(self._address, self.uri)
        return re.sub(r"://[^/\s]*@", "://", detail)[:400].rstrip(".")

    def _location(self, run: RunInfo) -> str:
        if self.database and (beside := database.artifact_folder(self.database, run.run_id)).is_dir():
            return beside.as_uri()
        return run.artifact_uri

    def _repository(self, run: RunInfo) -> ArtifactRepository:
        return get_artifact_repository(self._location(run), tracking_uri=self._address)

    def _find_experiment(self) -> Experiment | None:
        experiment = self.client.get_experiment_by_name(_EXPERIMENT)
        if experiment and experiment.lifecycle_stage != "active":
            raise StoreError(
                f"The experiment {_EXPERIMENT} at {self.uri} was deleted. Bring it back with "
                f"`mlflow experiments restore -x {experiment.experiment_id}`, or use another store."
            )
        if experiment and self.database and experiment.artifact_location.startswith("mlflow-artifacts:"):
            raise StoreError(
                f"An MLflow server keeps the artifacts of {self.uri}. "
                "Set MLFLOW_TRACKING_URI to that server's http address."
            )
        return experiment

    def _create_experiment(self) -> str:
        location = database.artifact_root(self.database).as_uri() if self.database else None
        tags = {
            "mlflow.experimentKind": "custom_model_development",
            layout.VIEW_TAG: layout.saved_view(),
        }
        try:
            return self.client.create_experiment(_EXPERIMENT, location, tags)
        except MlflowException:
            if made_by_another_process := self.experiment_id():
                return made_by_another_process
            raise


@contextmanager
def impatient() -> Iterator[None]:
    """Give a server one short try. MLflow's own retries take minutes."""
    before = {name: os.environ[name] for name in _IMPATIENT if name in os.environ}
    os.environ.update(_IMPATIENT)
    try:
        yield
    finally:
        for name in _IMPATIENT:
            del os.environ[name]
        os.environ.update(before)


def _configured() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"


def configured_uri() -> str:
    """Return the store that would be opened, as an address that holds no login and works from any folder."""
    path = _database_path(_configured())
    return database.database_uri(path) if path else _without_login(_configured().rstrip("/"))


def _database_path(uri: str) -> Path | None:
    if uri.startswith(("http://", "https://")):
        return None
    name = make_url(uri).database if uri.startswith("sqlite:///") else None
    if not name or name == ":memory:":
        shown = re.sub(r"(?s):.*", ":…", uri)  # the rest of an unknown kind of URI may hold a password
        raise StoreError(
            f"Cannot use {shown!r} as a tracking store. Set MLFLOW_TRACKING_URI to sqlite:///PATH/mlflow.db, "
            "or to the http(s) address of an `mlflow server`, which can stand in front of any other database."
        )
    return Path(os.path.expanduser(name)).resolve()  # noqa: PTH111 (Path.expanduser raises on "~unknown")


def _without_login(address: str) -> str:
    match = re.fullmatch(r"(https?://)(?:[^/?#\s]*@)?([^@/?#\s]+(?:/[^@?#\s]*)?)", address)
    if not match:
        raise StoreError(
            "MLFLOW_TRACKING_URI is not a valid server address. Write it as http://HOST:PORT, and put any "
            "login in MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
        )
    return match[1] + match[2]


def _explain(error: BaseException) -> str:
    """Return the system's own words, such as "Connection refused", else the first line of the message."""
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, OSError) and link.strerror:
            return f"{link.strerror} ({link.filename})" if link.filename else link.strerror
        link = link.__cause__ or link.__context__
    return str(error).strip().partition("\n")[0]
