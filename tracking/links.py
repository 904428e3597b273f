"""Links into MLflow's UI, from the `#` on, and the saved views that they open.

The runs table loads only the newest 100 runs, which one run's children can fill, so each link has a filter.
"""

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from mlflow.entities import Experiment

from refusal_bench.tracking.layout import (
    EXPERIMENT,
    LEAD_KEYS,
    PARENT,
    PARENTS,
    PROFILE_KEYS,
    VERDICT,
    key_part,
)

_VIEW = "profiles"
_SHARED = "mlflow.sharedViewState."
VIEW_TAG = _SHARED + _VIEW
_NAME_COLUMN = "attributes.`Run Name`"


class SharedView(NamedTuple):
    """A link to a saved view. It works once the experiment's `tag` is set to `state`."""

    address: str
    tag: str
    state: str


def _table(columns: Sequence[str]) -> dict[str, Any]:
    """Return the state of a table that shows these columns straight after the runs' whole names."""
    return {
        "selectedColumns": columns,
        "columnOrder": [_NAME_COLUMN, *columns],
        "columnWidths": {_NAME_COLUMN: 440} | dict.fromkeys(columns, 150),
    }


def saved_view() -> str:
    """Return the experiment tag that holds the view: parents only, with their gates' result and their main figures."""
    columns = [f"tags.`{VERDICT}gates`", *(f"metrics.`{key}`" for key in (*LEAD_KEYS, *PROFILE_KEYS))]
    state = json.dumps({"searchFilter": PARENTS, **_table(columns)})
    return json.dumps({"name": "Profiles", "createdAt": int(time.time() * 1000), "state": state})


def parents_link(experiment: Experiment | None) -> str:
    if experiment is None:
        return _address("experiments")
    view = {"viewStateShareKey": _VIEW} if VIEW_TAG in experiment.tags else {"searchFilter": PARENTS}
    return _address(f"experiments/{experiment.experiment_id}/runs", **view)


def _results(run_id: str, experiment: str) -> dict[str, Any]:
    """Return the search for one experiment's children of a run. Sorted by date, they would be folded away."""
    tags = {PARENT: run_id, EXPERIMENT: key_part(experiment)}
    condition = " AND ".join(f"tags.`{key}` = '{value}'" for key, value in tags.items())
    return {"searchFilter": condition, "orderByKey": "params.`variant`", "orderByAsc": False}


def results_link(experiment_id: str, run_id: str, experiment: str) -> str:
    return _address(
        f"experiments/{experiment_id}/runs", **_results(run_id, experiment) | {"orderByAsc": "false"}
    )


def shared_results_link(
    experiment_id: str, run_id: str, experiment: str, metrics: Sequence[str]
) -> SharedView:
    """Return `results_link` with a column for each metric. An address cannot hold columns, so a tag does."""
    key = f"{run_id}-{key_part(experiment)}"
    columns = [f"metrics.`{key_part(metric)}`" for metric in metrics]
    state = json.dumps(_results(run_id, experiment) | _table(columns))
    return SharedView(
        _address(f"experiments/{experiment_id}/runs", viewStateShareKey=key), _SHARED + key, state
    )


def artifact_link(experiment_id: str, run_id: str, path: str) -> str:
    return _address(f"experiments/{experiment_id}/runs/{run_id}/artifacts/{path}")


def _address(page: str, **query: str) -> str:
    return f"#/{page}?{urlencode({'workflowType': 'machine_learning', **query}, quote_via=quote)}"
