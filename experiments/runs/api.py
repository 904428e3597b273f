"""Running a suite and reading its results from Python. Users reach these through `refusal_bench`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from os import PathLike, fspath
from typing import Any

import pandas as pd

from refusal_bench.benchmark.discovery import selection
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.judges import config as judge_config
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.preflight.cells import plan_cells, variants
from refusal_bench.experiments.runs.gates import preflight
from refusal_bench.experiments.runs.launcher import Launcher
from refusal_bench.experiments.runs.process import quiet_libraries
from refusal_bench.experiments.runs.terminal import showing_progress
from refusal_bench.experiments.suites.files import merge, read_settings
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.plugins import Group
from refusal_bench.reports.render import COLUMNS, figure_rows
from refusal_bench.tracking.records import Run
from refusal_bench.tracking.store import Store

_NUMBERS = dict.fromkeys(("value", "ci_low", "ci_high", "step", "p_value", "multiplier"), "float64")


@contextmanager
def _installed(
    group: Group[Any], functions: Sequence[Callable[..., Any]], argument: str
) -> Iterator[list[str]]:
    """Inside the block, each function is a plug-in under its own name."""
    if not (
        isinstance(functions, Sequence) and all(callable(f) and hasattr(f, "__name__") for f in functions)
    ):
        expected = "a function" if argument == "judge" else "a list of functions"
        raise InputError(f"{argument} must be {expected}.")
    with ExitStack() as stack:
        for function in functions:
            try:
                stack.enter_context(group.including(function.__name__, function))
            except ValueError as error:
                raise InputError(
                    f"{argument}: {error}. Define the function with def, under another name."
                ) from None
        yield [function.__name__ for function in functions]


def _single_plan(
    settings: dict[str, Any], only: Sequence[str], judges: list[str], methods: list[str]
) -> Plan:
    for name in judges:  # the suite's own judge goes first, as its settings would not suit this one
        settings = merge(
            merge(settings, {"judge": {"refusal": None}}), {"judge": {"refusal": {"kind": name}}}
        )
    if methods:
        listed = variants(settings)[0].suite.section("steering").model_dump()["methods"]
        settings = merge(settings, {"steering": {"methods": list(dict.fromkeys([*listed, *methods]))}})
    cells = plan_cells(settings, only)
    if not (cells.single and (plan := cells.ready[0].plan)):
        raise InputError(
            "This suite describes several runs. Choose one by overriding each key of its matrix, and model.id "
            "if it has checkpoints, or run them all with `refusal-bench run`."
        )
    used = {
        method for name in plan.experiments for method in getattr(plan.suite.section(name), "methods", ())
    }
    if unused := [name for name in methods if name not in used]:
        raise InputError(f"No experiment of this run would use {unused[0]}. Add steering to its experiments.")
    return plan


def run_suite(
    suite: str | PathLike[str],
    overrides: Sequence[str] = (),
    *,
    only: str | Sequence[str] = (),
    fresh: bool = False,
    progress: bool = True,
    judge: Callable[[str, str], bool] | None = None,
    methods: Sequence[Callable[[pd.DataFrame], pd.Series]] = (),
) -> Run:
    """Run a preset or a suite file on one device, log it, and return the stored run.

    `overrides`, `only` and `fresh` are the command's `--set`, `--only` and `--fresh`. Progress goes to stderr.
    `judge(prompt, reply)` says whether a reply is a refusal, in place of the suite's judge. Each of `methods` scores
    a table of features, and is steered with beside the suite's own.
    """
    quiet_libraries()
    with (
        _installed(judge_config.installed, [] if judge is None else [judge], "judge") as judge_names,
        _installed(selection.installed, methods, "methods") as method_names,
    ):
        settings = read_settings(fspath(suite), overrides)
        plan = _single_plan(settings, [only] if isinstance(only, str) else only, judge_names, method_names)
        store = Store(create=True)
        preflight(store, plan.suite.gates)
        with showing_progress() if progress else nullcontext():
            return Launcher().run(plan, store, Cache(fresh=fresh))


def load_run(run: Run | str = "latest") -> Run:
    """Return the run with this id or this unique start of one, or the newest finished run."""
    return Store().load(run) if isinstance(run, str) else run


def load_results(runs: Run | str | Iterable[Run | str] = "latest") -> pd.DataFrame:
    """Return a row per figure, with the columns of results.csv. One that is not estimable is NaN, with a `reason`."""
    loaded = map(load_run, [runs] if isinstance(runs, str) or not isinstance(runs, Iterable) else runs)
    table = pd.DataFrame(figure_rows(list({run.run_id: run for run in loaded}.values())), columns=COLUMNS)
    return table.astype(dict.fromkeys(COLUMNS, "str") | _NUMBERS | {"n": "int64", "seed": "Int64"})
