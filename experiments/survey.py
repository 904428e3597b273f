"""Checking a suite as far as this machine allows, without fetching weights or data sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from benchmark.builtin import BUILTIN
from benchmark.readers.public import is_fetched
from benchmark.readers.sources import is_named, load_prompts
from experiments.downloads import hub_sets, look_up, sources
from experiments.matrix import describe, naming, plan_cells, variants
from experiments.outline import Outline
from experiments.plan import check_model, check_settings, read_section
from experiments.suite import Suite


@dataclass(frozen=True)
class Survey:
    """Each of the `cells` is a name with an outline, or with the reason why that cell will fail."""

    cells: Sequence[tuple[str, Outline | str]]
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


def survey(settings: Mapping[str, Any], only: Sequence[str] = ()) -> Survey:
    found, model_of = variants(settings), cache(look_up)
    cells: list[tuple[str, Outline | str]] = []
    if not any(_unfetched(variant.suite, only) for variant in found):
        planned = plan_cells(settings, only, lambda model: model_of(model).shape)
        for cell in planned.ready:
            plan = cell.plan
            outline = plan and Outline(plan.suite, plan.experiments, model_of(plan.suite.model), plan)
            cells.append((cell.name, outline or cell.problem))
        notes = [note for cell in planned.ready if cell.plan for note in cell.plan.notes]
        return Survey(cells, [*notes, *planned.waiting], planned.single)
    for variant in found:
        suite, experiments = variant.suite, variant.suite.to_run(only)
        with naming(variant.values):
            _read_what_is_here(suite, only)
            check_settings(suite, experiments)
            if model := None if suite.checkpoints else model_of(suite.model):
                check_model(suite, experiments, model.shape)
        cells.append((describe(variant.values), Outline(suite, experiments, model, None)))
    return Survey(cells, [], len(found) == 1)
