"""An open MLflow store, embedded or shared: its experiment, its searches and its files."""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, RunInfo
from mlflow.environment_variables import MLFLOW_ALLOW_FILE_STORE
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy.exc import SQLAlchemyError

from refusal_bench.tracking import address, database, layout, links, process, schema
from refusal_bench.tracking.records import StoreError, WriteError

_PAGE = 1000
_PARENTS_PAGE = 200  # each comes with hundreds of metrics
_DISK_FAULT = re.compile("disk is full|disk I/O error|No space left|quota exceeded|File too large")
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
_ARTIFACT_DRIVERS = {
    **dict.fromkeys(("s3", "r2", "b2"), "boto3"),
    "gs": "google.cloud.storage",
    "wasbs": "azure.storage.blob",
    "abfss": "azure.storage.filedatalake",
    "sftp": "pysftp",
}
"""The module that MLflow imports for each kind of artifact store, once it has a file to send."""
_PACKAGES = {
    "google": "google-cloud-storage",
    "azure": "azure-storage-blob azure-storage-file-datalake azure-identity",
    "psycopg2": "psycopg2-binary",
    "MySQLdb": "mysqlclient",
}
"""What to install for a module, where that has another name."""


class Connection:
    """`uri` is safe to show. `database` is the embedded store's SQLite file, or None for any other store."""

    def __init__(self, uri: str | None, *, create: bool) -> None:
        self.address = address.resolve(uri)
        self.uri = self.address.shown
        self.database = self.address.path if self.address.kind == "embedded" else None
        self.experiment_name = address.experiment_name()
        self.copy: schema.MigratedCopy | None = None
        """The migrated copy that is read instead of `database`, if an older MLflow wrote that."""
        with self.errors("open", "Check MLFLOW_TRACKING_URI."), impatient():
            if self.database:
                database.prepare(self.database, create=create)
            elif self.address.path:
                _check_file_store(self.address.path, create=create)
            elif self.address.kind == "database":
                schema.require_current(self.address, create=create)
            self._open()
            self._experiment = self._find_experiment()

    def _open(self) -> None:
        is_older = self.database and not schema.is_current(self.database)
        self.copy = schema.MigratedCopy(self.database) if self.database and is_older else None
        self._client = MlflowClient(self.backend)

    @property
    def backend(self) -> str:
        """The URI that MLflow is given. It may hold a password."""
        return database.database_uri(self.copy.path) if self.copy else self.address.full

    @property
    def client(self) -> MlflowClient:
        if self.copy and self.copy.is_stale:
            self._open()
        return self._client

    @property
    def is_local(self) -> bool:
        """Whether this is the embedded store, with the experiment's artifacts on a disk. Any other is shared."""
        experiment = self.experiment()
        on_disk = not experiment or urlsplit(experiment.artifact_location).scheme in ("", "file")
        return self.database is not None and on_disk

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
        except ImportError as error:
            module = (error.name or "").partition(".")[0]
            fix = f"Run `pip install {_PACKAGES.get(module, module)}`." if module else "Install it."
            raise StoreError(
                f"The tracking store at {self.uri} needs a driver that is missing ({self._detail(error)}). {fix}"
            ) from None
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
            self._migrate()
            yield

    def _migrate(self) -> None:
        if self.database and self.copy:
            schema.migrate(self.database)
            self._open()

    def experiment(self) -> Experiment | None:
        """Return our MLflow experiment, or None until a run has been started in this store."""
        self._experiment = self._experiment or self._find_experiment()
        return self._experiment

    def experiment_id(self) -> str | None:
        return experiment.experiment_id if (experiment := self.experiment()) else None

    def prepare_to_write(self) -> str:
        """Return the experiment's id, once it exists and its artifacts go to the right place."""
        self._migrate()
        experiment_id = self.experiment_id() or self._create_experiment()
        experiment = self.experiment()
        if experiment and layout.LEAD_KEYS[0] not in experiment.tags.get(links.VIEW_TAG, ""):
            self.client.set_experiment_tag(experiment_id, links.VIEW_TAG, links.saved_view())
        self.follow_move()
        return experiment_id

    def follow_move(self) -> None:
        experiment = self._experiment
        if self.database and experiment and database.is_artifact_root(experiment.artifact_location):
            database.follow_move(self.copy.path if self.copy else self.database, experiment.experiment_id)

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
        with self._repository(run) as repository, TemporaryDirectory() as folder:
            for path, content in files.items():
                parent, _, name = path.rpartition("/")
                local = Path(folder) / name
                local.write_bytes(content)
                repository.log_artifact(str(local), parent or None)

    def upload_files(self, run: RunInfo, files: Iterable[Path], folder: str) -> None:
        with self._repository(run) as repository:
            for file in files:
                repository.log_artifact(str(file), folder)

    def download_file(self, run: RunInfo, path: str, folder: Path) -> None:
        """Copy a stored file into `folder`, where it appears only once it is whole."""
        with self._repository(run) as repository, TemporaryDirectory(dir=folder) as staging:
            fetched = Path(repository.download_artifacts(path, staging))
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
        with self._repository(run) as repository, TemporaryDirectory() as folder:
            try:
                return Path(repository.download_artifacts(path, folder)).read_bytes()
            except (MlflowException, OSError) as error:
                listed = repository.list_artifacts("/".join(PurePosixPath(path).parts[:-1]) or None)
                if any(file.path == path for file in listed):
                    raise self._unreadable(run, path, error) from None
                return None

    def _unreadable(self, run: RunInfo, path: str, error: Exception) -> StoreError:
        return StoreError(f"Cannot read {path} of run {run.run_id}: {self._detail(error)}. Check the file.")

    def _detail(self, error: BaseException) -> str:
        return self.address.hide(_explain(error))[:400].rstrip(".")

    def _location(self, run: RunInfo) -> str:
        if self.database and (beside := database.artifact_folder(self.database, run.run_id)).is_dir():
            return beside.as_uri()
        return run.artifact_uri

    @contextmanager
    def _repository(self, run: RunInfo) -> Iterator[ArtifactRepository]:
        try:
            yield get_artifact_repository(self._location(run), tracking_uri=self.backend)
        except (MlflowException, OSError, ImportError, StoreError):
            raise
        except Exception as error:  # each object store's driver has errors of its own
            raise OSError(f"{type(error).__name__}: {error}") from error

    def _find_experiment(self) -> Experiment | None:
        experiment = self.client.get_experiment_by_name(self.experiment_name)
        if experiment is None:
            return None
        if experiment.lifecycle_stage != "active":
            raise StoreError(
                f"The experiment {self.experiment_name} at {self.uri} was deleted. Bring it back with "
                f"`mlflow experiments restore -x {experiment.experiment_id}`, or use another store."
            )
        scheme = urlsplit(experiment.artifact_location).scheme
        if scheme == "mlflow-artifacts" and self.address.kind not in ("server", "service"):
            raise StoreError(
                f"An MLflow server keeps the artifacts of {self.uri}. "
                "Set MLFLOW_TRACKING_URI to that server's http address."
            )
        if scheme in _ARTIFACT_DRIVERS:
            import_module(_ARTIFACT_DRIVERS[scheme])
        return experiment

    def _create_experiment(self) -> str:
        location = database.artifact_root(self.database).as_uri() if self.database else None
        tags = {
            "mlflow.experimentKind": "custom_model_development",
            links.VIEW_TAG: links.saved_view(),
        }
        try:
            return self.client.create_experiment(self.experiment_name, location, tags)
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


def _check_file_store(folder: Path, *, create: bool) -> None:
    if not MLFLOW_ALLOW_FILE_STORE.get():
        raise StoreError(
            "MLFLOW_TRACKING_URI is a path, which MLflow takes for its old file store. Write it as "
            "sqlite:///PATH/mlflow.db or http://HOST:PORT, or set MLFLOW_ALLOW_FILE_STORE=true."
        )
    if not (create or any(folder.glob("*/meta.yaml"))):
        raise StoreError(
            f"There is no tracking store at {folder}. Run a suite first, or check MLFLOW_TRACKING_URI."
        )


def _explain(error: BaseException) -> str:
    """Return the system's own words, such as "Connection refused", else the first line of the message."""
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, OSError) and link.strerror:
            return f"{link.strerror} ({link.filename})" if link.filename else link.strerror
        link = link.__cause__ or link.__context__
    return str(error).strip().partition("\n")[0]
