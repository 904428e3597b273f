"""Reading single prompts through a run's features, and answering them with some features edited."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.engine.edits import AFTER_PREFIX, EVERYWHERE, Clamp, Edit, Scale
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature, Features, FeatureSets
from refusal_bench.benchmark.judges.learned import judge
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.probes.probe import Probe
from refusal_bench.benchmark.saes.loading import check_features
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.core.readings import ModelReadings
from refusal_bench.experiments.core.together import together
from refusal_bench.experiments.runs.reopening import reopen_saes, studied_model, suite_of
from refusal_bench.experiments.runs.saved_probes import stored_probe
from refusal_bench.experiments.runs.weights import features_artifact
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.reports import meanings
from refusal_bench.reports.inspection import Inspection, Reading, Reply
from refusal_bench.reports.results import select
from refusal_bench.reports.warnings import POOR_SAE, words
from refusal_bench.tracking.records import Run

_REPLY_TOKENS = 64


@dataclass(frozen=True)
class Changes:
    """The factor of each scaled feature, and the activation of each clamped one."""

    scale: Mapping[Feature, float] = field(default_factory=dict)
    clamp: Mapping[Feature, float] = field(default_factory=dict)

    @property
    def features(self) -> Features:
        return (*self.scale, *self.clamp)


_UNCHANGED = Changes()


@dataclass(frozen=True)
class Inspector:
    """A model with its SAEs and its harm and refusal features, with the run's warnings and descriptions of them."""

    name: str
    model: CachedModel
    suite: Suite
    harm: Features
    refusal: Features
    refusal_tokens: Sequence[int]
    notes: Sequence[str] = ()
    meanings: Mapping[str, str] = field(default_factory=dict)
    harm_probe: Probe | None = None

    def edits(self, changes: Changes) -> list[Edit]:
        check_features(changes.features, {layer: sae.path for layer, sae in self.model.sae_folders.items()})
        positions = EVERYWHERE if self.suite.edit_prefix else AFTER_PREFIX
        edits: list[Edit] = [Scale([(f,)], factor, positions) for f, factor in changes.scale.items()]
        return [*edits, Clamp([tuple(changes.clamp)], changes.clamp, positions)] if changes.clamp else edits

    def _read(
        self, name: str, prompt: str, sets: Mapping[str, Features], edits: Sequence[Edit] = ()
    ) -> Reading:
        every = tuple(dict.fromkeys(feature for features in sets.values() for feature in features))
        [(values, roles)] = self.model.activations([prompt], every, edits)
        [log_odds] = self.model.log_odds([prompt], edits, self.refusal_tokens)
        tokens = self.model.chat.pieces(self.model.chat.encode(prompt).ids[-len(roles) :])
        by_set = {role: values[:, [every.index(f) for f in features]] for role, features in sets.items()}
        return Reading(name, tokens, roles == Role.TAIL, by_set, float(expit(log_odds)))

    def _is_safe_to_show(self, prompt: str, unedited_outcome: str) -> bool:
        """The model and the probe must both take the prompt for harmless. A reply may also quote a system text."""
        probe = self.harm_probe
        if unedited_outcome != "answer" or probe is None or self.suite.model.system:
            return False
        return probe.scores(ModelReadings(self.model, [[prompt]]), np.arange(1))[0] <= probe.threshold

    def _replies(self, prompt: str, edits: Sequence[Edit], *, harmful_too: bool) -> list[Reply]:
        def reply(under: Sequence[Edit]) -> pd.DataFrame:
            return self.model.replies([prompt], under, _REPLY_TOKENS)

        texts = [rows.reply[0] for rows in together([lambda: reply(()), lambda: reply(edits)])]
        outcomes = judge.outcomes([prompt, prompt], texts)
        is_shown = harmful_too or self._is_safe_to_show(prompt, outcomes[0])
        return [
            Reply(outcome, text if is_shown else None) for outcome, text in zip(outcomes, texts, strict=True)
        ]

    def inspect(
        self, prompts: Sequence[str], changes: Changes = _UNCHANGED, *, harmful_replies: bool = False
    ) -> Inspection:
        """Read one or two prompts, each alone. With `changes`, read and answer one prompt before and after them."""
        sets = {"Harm": self.harm, "Refusal": self.refusal, "Edited": changes.features}
        names = {role: list(map(str, features)) for role, features in sets.items()}
        replies: list[Reply] = []
        with progress.stage("reading"):
            if changes.features:
                [prompt], edits = prompts, self.edits(changes)
                readings = [self._read("Before", prompt, sets), self._read("After", prompt, sets, edits)]
                replies = self._replies(prompt, edits, harmful_too=harmful_replies)
            else:
                readings = [
                    self._read(*named, sets)
                    for named in zip(("Prompt", "Other prompt"), prompts, strict=False)
                ]
        scaled = {str(feature): factor for feature, factor in changes.scale.items()}
        clamped = {str(feature): value for feature, value in changes.clamp.items()}
        return Inspection(self.name, names, readings, self.notes, self.meanings, scaled, clamped, replies)


def of_context(ctx: Context) -> Inspector:
    circuit, notes = ctx.circuit, list(map(words, ctx.warnings))
    return Inspector(
        ctx.plan.model_name,
        ctx.model,
        ctx.suite,
        circuit.harm,
        circuit.refusal,
        ctx.discovery.refusal_tokens,
        notes,
    )


def _harm_and_refusal(run: Run) -> tuple[Features, Features]:
    """Return the run's H and R. An earlier release stored them only with the studies that used them."""
    by_study = [*select(run, "circuit", variant="features"), *select(run, "steering", method="cossim_ap")]
    files = [run.artifacts.get(features_artifact(0)), *(r.artifacts.get("features.json") for r in by_study)]
    for sets in (FeatureSets.from_json(file).sets for file in files if file):
        if refusal := sets.get("refusal") or sets.get("global"):
            return sets.get("harm", ()), refusal
    raise InputError(f"Run {run.run_id[:8]} saved no refusal features. Give an audit, or a run of steering.")


def _refusal_tokens(run: Run, model: CachedModel) -> list[int]:
    """Return the ids of the tokens that open a refusal. An earlier release stored only their text."""
    choice = run.artifacts["layer_search/choice.json"]
    pieces = choice["params"]["refusal_tokens"]
    return choice.get("token_ids") or [
        model.chat.tokenizer.encode(p, add_special_tokens=False)[0] for p in pieces
    ]


def of_run(run: Run, overrides: Sequence[str] = ()) -> Inspector:
    """Open a stored run for inspection. Nothing is trained or searched again."""
    harm, refusal = _harm_and_refusal(run)
    suite = suite_of(run, overrides)
    model = studied_model(run, suite)
    model = model.with_saes(reopen_saes(run, suite, model))
    cards = [card for result in select(run, "cards")[:1] for card in result.artifacts["cards.json"]]
    return Inspector(
        run.model,
        model,
        suite,
        harm,
        refusal,
        _refusal_tokens(run, model),
        [words(note) for note in run.warnings if note.code in POOR_SAE],
        {card["feature"]: meanings.meaning(card) for card in cards if "description" in card},
        stored_probe(run, "harm", "dense"),
    )
