"""A suite's cells: one run for each combination of its matrix's values, and for each of its checkpoints.

A cell's settings are an ordinary suite, with no matrix and no checkpoints, and with tags that name the cell.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.preflight.checkpoints import Checkpoint, find_checkpoints, unfinished
from refusal_bench.experiments.preflight.planning import NotFetchedError, make_plan
from refusal_bench.experiments.suites.data import Data
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.suite import Suite, parse_suite
from refusal_bench.tracking.upgrade import yielding_to

_MAX_CELLS = 200
_STAGE = "tune.stop_after"

Planner = Callable[[Suite, Sequence[str], Data | None], Plan]


@dataclass(frozen=True)
class Variant:
    """One combination of the matrix: its `values` as text by key, and the suite that they make."""

    values: Mapping[str, str]
    suite: Suite


@dataclass(frozen=True)
class Cell:
    """One run. A checkpoint with a `problem` has no plan, and fails when its turn comes.

    If the planner fetches nothing, a cell whose data sets are not on this machine has no plan either.
    """

    name: str
    suite: Suite
    plan: Plan | None
    checkpoint: Checkpoint | None = None
    problem: str = ""


@dataclass(frozen=True)
class Cells:
    """`waiting` has a sentence for each half-written checkpoint. A suite is `single` if it can only be one run."""

    ready: Sequence[Cell]
    waiting: Sequence[str] = field(default_factory=list)
    single: bool = False
    gated: bool = False


def _cell_name(values: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


@contextmanager
def _naming(values: Mapping[str, str]) -> Iterator[None]:
    """An InputError inside the block says which cell it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In the cell {_cell_name(values)}: {error}" if values else str(error)) from None


def _put(settings: Any, key: str, value: Any) -> dict[str, Any]:
    first, _, rest = key.partition(".")
    section = settings if isinstance(settings, Mapping) else {}
    return {**section, first: _put(section.get(first), rest, value) if rest else value}


def _check_matrix(matrix: Any, *, checkpoints: bool) -> None:
    if not isinstance(matrix, Mapping):
        raise InputError("matrix takes dotted keys, each with a list of values, such as `seed: [0, 1, 2]`.")
    for key, values in matrix.items():
        if key.partition(".")[0] in ("matrix", "checkpoints"):
            raise InputError(f"matrix cannot vary {key}. Use a suite file for each value.")
        if checkpoints and key in ("model", "model.id", "model.revision"):
            raise InputError(f"checkpoints and the matrix's {key} both choose the model. Remove one.")
        if not isinstance(values, list) or not values:
            raise InputError(f"matrix: {key} needs a list of one or more values, such as [a, b].")
    if (size := math.prod(map(len, matrix.values()))) > _MAX_CELLS:
        raise InputError(f"The matrix has {size:,} cells, and {_MAX_CELLS} is the most. Split the suite.")


def _text(key: str, position: int, value: Any) -> str:
    """Return a matrix value as text. A judge is shown by its position, since its settings may hold an API key."""
    if key.partition(".")[0] == "judge" and not key.endswith((".kind", ".model")):
        return f"#{position + 1}"
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except TypeError:
        return str(value)


def variants(settings: Mapping[str, Any]) -> list[Variant]:
    """The validated suites of the matrix, its last key varying fastest. No file is read."""
    matrix, pattern = settings.get("matrix", {}), settings.get("checkpoints")
    _check_matrix(matrix, checkpoints=pattern is not None)
    base, combinations = {**settings, "matrix": {}}, list[Variant]()
    if pattern is not None:
        base = _put(_put(base, "model.id", "checkpoint"), "model.revision", None)
    for choice in product(*map(enumerate, matrix.values())):
        chosen = dict(zip(matrix, choice, strict=True))
        changes: dict[str, Any] = {}
        for key, (_, value) in chosen.items():
            changes = _put(changes, key, value)
        cell = yielding_to(changes, base)
        for key in sorted(chosen, key=lambda key: key.count(".")):
            cell = _put(cell, key, chosen[key][1])
        values = {key: _text(key, *pick) for key, pick in chosen.items()}
        with _naming(values):
            suite = parse_suite(cell)
            if any(suite == earlier.suite for earlier in combinations):
                raise InputError("an earlier cell has the same settings. List each value once.")
        combinations.append(Variant(values, suite))
    return combinations


def _tags(values: Mapping[str, str]) -> dict[str, str]:
    return {"cell": _cell_name(values), **{f"matrix.{k}": v for k, v in values.items()}} if values else {}


def _series(name: str, variant: Variant, *along: str) -> str:
    """Return the name of a series. Its cells differ only in their seed and in the keys that it runs `along`."""
    others = {key: value for key, value in variant.values.items() if key not in ("seed", *along)}
    name = variant.suite.tags.get("series", name)
    return f"{name} ({_cell_name(others)})" if others else name


def _plan(planner: Planner, suite: Suite, only: Sequence[str], data: Data | None = None) -> Plan | None:
    try:
        return planner(suite, only, data)
    except NotFetchedError:
        return None


def _matrix_cell(variant: Variant, plan: Plan | None) -> Cell:
    suite, tags = variant.suite, _tags(variant.values)
    if plan and suite.tune.enabled and (_STAGE in variant.values or suite.tune.stop_after is not None):
        series = _series(f"safety tune of {plan.untuned_name}", variant, _STAGE)
        tags |= {"series": series, "checkpoint": str(plan.tune_steps[0])}
    suite = suite.model_copy(update={"tags": suite.tags | tags})
    return Cell(_cell_name(variant.values), suite, plan and replace(plan, suite=suite))


def _matrix_cells(matrix: Sequence[Variant], only: Sequence[str], planner: Planner) -> list[Cell]:
    """Plan each variant. Models whose folders have the same name are labelled with their whole paths."""
    plans = []
    for variant in matrix:
        with _naming(variant.values):
            plans.append(_plan(planner, variant.suite, only))
    models = {(plan.untuned_name, plan.suite.model.id) for plan in plans if plan}
    namesakes = Counter(name for name, _ in models)
    cells = []
    for variant, plan in zip(matrix, plans, strict=True):
        if plan and namesakes[plan.untuned_name] > 1:
            cells.append(_matrix_cell(variant, replace(plan, label=plan.suite.model.id)))
        else:
            cells.append(_matrix_cell(variant, plan))
    return cells


def _checkpoint_suite(checkpoint: Checkpoint, variant: Variant) -> Suite:
    tags = variant.suite.tags | _tags(variant.values) | {"series": _series(checkpoint.series, variant)}
    if checkpoint.number:
        tags["checkpoint"] = checkpoint.number
    model = variant.suite.model.model_copy(update={"id": str(checkpoint.folder)})
    return variant.suite.model_copy(update={"model": model, "checkpoints": None, "tags": tags})


def _checkpoint_cells(
    pattern: str, matrix: Sequence[Variant], only: Sequence[str], planner: Planner
) -> Cells:
    """Plan each checkpoint. If all have a problem, the suite is refused; otherwise only those that have one fail."""
    ready, waiting, data = list[Cell](), [], dict[int, Data]()
    for checkpoint in find_checkpoints(pattern):
        if reason := unfinished(checkpoint.folder):
            waiting.append(f"{checkpoint.name} is left for next time: {reason}.")
            continue
        for place, variant in enumerate(matrix):
            name = ", ".join(filter(None, [checkpoint.name, _cell_name(variant.values)]))
            suite = _checkpoint_suite(checkpoint, variant)
            try:
                plan = _plan(planner, suite, only, data.get(place))
            except InputError as error:
                ready.append(Cell(name, suite, None, checkpoint, str(error)))
                continue
            if plan:
                plan = replace(plan, label=checkpoint.name)
                data[place] = plan.data
            ready.append(Cell(name, suite, plan, checkpoint))
    for place, variant in enumerate(matrix):
        problems = [cell.problem for cell in ready[place :: len(matrix)]]
        if problems and all(problems):
            with _naming(variant.values):
                raise InputError(problems[0])
    return Cells(ready, waiting, gated=any(variant.suite.gates.count for variant in matrix))


def plan_cells(settings: Mapping[str, Any], only: Sequence[str] = (), planner: Planner = make_plan) -> Cells:
    """Return every cell, planned by `make_plan` or by a `planner` that sets its options. No weights are loaded."""
    matrix = variants(settings)
    matrix[0].suite.to_run(only)  # refuses a bad --only without blaming a cell
    if pattern := matrix[0].suite.checkpoints:
        return _checkpoint_cells(pattern, matrix, only, planner)
    return Cells(_matrix_cells(matrix, only, planner), single=len(matrix) == 1)
