"""Checking a suite as far as this machine allows, without fetching weights or data sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.sources import is_fetched, is_named, load_prompts
from refusal_bench.experiments.preflight.cells import describe, naming, plan_cells, variants
from refusal_bench.experiments.preflight.downloads import hub_sets, look_up, sources
from refusal_bench.experiments.preflight.planning import check_model, check_settings, read_section
from refusal_bench.experiments.preflight.run_summary import RunSummary
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.reports.warnings import words


@dataclass(frozen=True)
class DryRun:
    """Each of the `cells` is a name with a summary, or with the reason why that cell will fail."""

    cells: Sequence[tuple[str, RunSummary | str]]
    notes: Sequence[str]
    single: bool


def _unfetched(suite: Suite, only: Sequence[str]) -> set[str]:
    return {name for name in hub_sets(suite, suite.to_run(only)) if not is_fetched(name)}


def _read_what_is_here(suite: Suite, only: Sequence[str]) -> None:
    unfetched = _unfetched(suite, only)
    for source in sources(suite.data):
        if source not in (BUILTIN, *unfetched):
            load_prompts(source, None if is_named(source) else suite.data.column)
    chosen = suite.to_run(only)
    for name in suite.reserving(chosen):
        if unfetched.isdisjoint(sources(suite.section(name))):
            read_section(suite, name, chosen)


def dry_run(settings: Mapping[str, Any], only: Sequence[str] = ()) -> DryRun:
    found, model_of = variants(settings), cache(look_up)
    cells: list[tuple[str, RunSummary | str]] = []
    if not any(_unfetched(variant.suite, only) for variant in found):
        planned = plan_cells(settings, only, lambda model: model_of(model).shape)
        for cell in planned.ready:
            plan = cell.plan
            summary = plan and RunSummary(plan.suite, plan.experiments, model_of(plan.suite.model), plan)
            cells.append((cell.name, summary or cell.problem))
        notes = [words(note) for cell in planned.ready if cell.plan for note in cell.plan.warnings]
        return DryRun(cells, [*notes, *planned.waiting], planned.single)
    for variant in found:
        suite, experiments = variant.suite, variant.suite.to_run(only)
        with naming(variant.values):
            _read_what_is_here(suite, only)
            check_settings(suite, experiments)
            if model := None if suite.checkpoints else model_of(suite.model):
                check_model(suite, experiments, model.shape)
        cells.append((describe(variant.values), RunSummary(suite, experiments, model, None)))
    return DryRun(cells, [], len(found) == 1)
