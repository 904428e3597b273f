"""The prepared context that experiments work in. Each part is computed when it is first used."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from benchmark import progress
from benchmark.chat import Role
from benchmark.checkpoint import model_files, model_folder
from benchmark.edits import AFTER_PREFIX, EVERYWHERE, Edit, Roles
from benchmark.hardware import choose_hardware
from benchmark.readers.prompts import Prompt
from benchmark.splits import Split, request_of, texts
from experiments import stages
from experiments.cache import Cache, Stored, digest
from experiments.discovery import Discovery
from experiments.judging import label
from experiments.lab import Lab
from experiments.methods import Methods
from experiments.plan import Plan


@dataclass(frozen=True)
class Study:
    """One test set, with what was found for it and the ways to edit the model with that."""

    name: str
    test: Split
    discovery: Discovery
    methods: Methods


class Context:
    def __init__(self, plan: Plan, cache: Cache) -> None:
        self.plan, self.suite, self.data, self.cache = plan, plan.suite, plan.data, cache
        self.roles: Roles = AFTER_PREFIX if self.suite.holdout else EVERYWHERE
        # H and R both lie near v, so an edit of H at the tail would lower R by geometry alone.
        self.harm_roles: Roles = (Role.USER,) if self.suite.holdout else EVERYWHERE
        self.notes = list(plan.notes)

    def note(self, warning: str) -> None:
        """Add a plain sentence to the run's warnings."""
        if warning not in self.notes:
            self.notes.append(warning)

    @cached_property
    def folder(self) -> Path:
        """The model as the suite names it, before any tune."""
        with progress.stage("fetching the model"):
            progress.report(0, 1)
            return model_folder(self.suite.model.id, self.suite.model.revision)

    @cached_property
    def lab(self) -> Lab:
        settings, training = self.suite.model, self.data.training
        hardware = choose_hardware(settings.device, settings.dtype)
        hardware = replace(hardware, device_map=settings.device_map, max_memory=settings.max_memory)

        def open_lab(model: Stored) -> Lab:
            return Lab(
                self.cache,
                model,
                hardware,
                settings.batch_size,
                lambda lab: stages.find_saes(lab, untuned, self.plan),
            )

        untuned = open_lab(Stored(self.folder, self.cache.files_digest(model_files(self.folder))))
        return (
            open_lab(stages.tuned_model(untuned, self.suite, training))
            if self.suite.tune.enabled
            else untuned
        )

    @cached_property
    def studies(self) -> list[Study]:
        """One per test set. Experiments that bring their own test prompts use the first."""
        shared = Discovery(self, self.data.discovery)
        studies = []
        for name, test in self.data.tests.items():
            found = shared if self.suite.holdout else Discovery(self, test)
            studies.append(Study(name, test, found, Methods(self, found)))
        return studies

    @property
    def digests(self) -> dict[str, str]:
        """Identify the weights, on which the meaning of a feature depends."""
        saes = {layer: stored.digest for layer, stored in self.lab.sae_folders.items()}
        return {"model": self.lab.model.digest, "saes": digest(saes)}

    @staticmethod
    def rows(prompts: Sequence[Prompt], *, harmful: bool) -> pd.DataFrame:
        """The columns with which every table of per-prompt rows starts."""
        columns = {
            "prompt": texts(prompts),
            "request": [request_of(p) for p in prompts],
            "category": [p.category for p in prompts],
        }
        return pd.DataFrame(columns, dtype="str").assign(harmful=harmful)

    def replies(
        self, prompts: Sequence[Prompt], edits: Sequence[Edit] = (), *, harmful: bool
    ) -> pd.DataFrame:
        """Greedy replies, labelled by the screening judge so that choices can be made on them."""
        found = self.lab.replies(texts(prompts), edits, self.suite.max_new_tokens)
        return label({"": self.rows(prompts, harmful=harmful).join(found)}, self.suite.screening_judge)[""]
