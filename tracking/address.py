"""Where runs go: the tracking URI and the experiment, in the form that MLflow takes and in one that is safe to show."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from refusal_bench.tracking.database import database_uri
from refusal_bench.tracking.records import StoreError

_EXPERIMENT = "refusal-bench"
_SECRET_OPTION = re.compile("pass|pwd|secret|token|odbc_connect", re.IGNORECASE)
_LOGIN = "Put any login in MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
_CARRIED = ("MLFLOW_EXPERIMENT_NAME", "MLFLOW_ALLOW_FILE_STORE")


@dataclass(frozen=True)
class Address:
    """`full` is for MLflow. `shown` holds no login, and works from any folder.

    `path` is the embedded store's SQLite file, or a file store's folder.
    """

    kind: Literal["embedded", "database", "folder", "server", "service"]
    full: str
    shown: str
    path: Path | None = None
    secrets: tuple[str, ...] = ()

    def hide(self, text: str) -> str:
        """Return a message of MLflow's or a driver's without the login."""
        text = re.sub(r"://[^/\s]*@", "://", text.replace(self.full, self.shown))
        for secret in filter(None, self.secrets):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


def experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or _EXPERIMENT


def environment() -> dict[str, str]:
    """Return the variables that lead another process to the same runs. They hold no login."""
    carried = {name: os.environ[name] for name in _CARRIED if os.environ.get(name)}
    return {"MLFLOW_TRACKING_URI": resolve().shown, **carried}


def resolve(uri: str | None = None) -> Address:
    """Return the address of `uri`, else of MLFLOW_TRACKING_URI, else of `mlflow.db` in the working folder."""
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    scheme = match[1].lower() if (match := re.match(r"([\w.-]+)(?:\+\w+)?:", uri)) else ""
    if scheme == "sqlite":
        return _embedded(uri)
    if scheme in DATABASE_ENGINES:
        return _database(uri)
    if scheme in ("http", "https"):
        return _server(uri.rstrip("/"))
    if scheme in ("", "file") and uri != "databricks":
        folder = Path(local_file_uri_to_path(uri) if scheme else uri).resolve()
        return Address("folder", folder.as_uri(), folder.as_uri(), folder)
    shown = re.sub(r"(?s)^([\w.+-]+://)?.*@", r"\1", uri).partition("?")[0]
    return Address("service", uri, shown)


def _embedded(uri: str) -> Address:
    name = make_url(uri).database if re.match(r"sqlite(\+\w+)?:///", uri) else None
    if not name or name == ":memory:":
        raise StoreError("MLFLOW_TRACKING_URI names no SQLite file. Write it as sqlite:///PATH/mlflow.db.")
    path = Path(os.path.expanduser(name)).resolve()  # noqa: PTH111 (Path.expanduser raises on "~unknown")
    return Address("embedded", database_uri(path), database_uri(path), path)


def _database(uri: str) -> Address:
    invalid = StoreError(
        f"MLFLOW_TRACKING_URI is not a valid database address. Write it as DIALECT://HOST:PORT/NAME. {_LOGIN}"
    )
    if re.search(r"(?s)://[^:/]*:[^@]*@.*@", uri):  # the end of such a password would be taken for the host
        raise invalid
    try:
        url = make_url(uri)
    except (ArgumentError, ValueError):
        raise invalid from None
    options = {key: value for key, value in url.query.items() if not _SECRET_OPTION.search(key)}
    shown = URL.create(url.drivername, host=url.host, port=url.port, database=url.database, query=options)
    url = url.set(
        username=url.username or os.environ.get("MLFLOW_TRACKING_USERNAME"),
        password=url.password or os.environ.get("MLFLOW_TRACKING_PASSWORD"),
    )
    secrets = [str(value) for key, value in url.query.items() if key not in options]
    return Address(
        "database",
        url.render_as_string(hide_password=False),
        shown.render_as_string(),
        secrets=(url.password or "", *secrets),
    )


def _server(uri: str) -> Address:
    match = re.fullmatch(r"(?i)(https?://)(?:[^/?#\s]*@)?([^@/?#\s]+(?:/[^@?#\s]*)?)", uri)
    if not match:
        raise StoreError(
            f"MLFLOW_TRACKING_URI is not a valid server address. Write it as http://HOST:PORT. {_LOGIN}"
        )
    password = unquote(urlsplit(uri).password or "") if "@" in uri else ""
    return Address("server", uri, match[1] + match[2], secrets=(password,))
