"""Explaining how two runs' models differ, by patching A's residual stream into B. One is loaded at a time."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from refusal_bench.benchmark import progress, stats
from refusal_bench.benchmark.discovery import direction
from refusal_bench.benchmark.engine.edits import Patch
from refusal_bench.benchmark.errors import InputError, RunError, TooFewCases
from refusal_bench.benchmark.features import Features, FeatureSets
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.checkpoint import model_type
from refusal_bench.benchmark.prompts.splits import request_of
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.prepare import open_context, with_direction, with_features
from refusal_bench.experiments.runs.diagnosis import PROMPT_ROLES, Diagnosis, token_streams
from refusal_bench.experiments.runs.reopening import (
    reopen_saes,
    shape_of,
    studied_model,
    suite_of,
)
from refusal_bench.experiments.runs.weights import features_artifact
from refusal_bench.experiments.suites.files import EFFORTS, merge, read_settings
from refusal_bench.experiments.suites.suite import parse_suite, stored_suite
from refusal_bench.reports.comparison.explanation import Explanation, FeatureShift, gap_of, is_clear
from refusal_bench.reports.comparison.replies import ReplyChange, most_changed, reply_changes
from refusal_bench.reports.results import reasoning_mode, select
from refusal_bench.tracking.records import Measurement, Run

_PATCHED, _READ, _MOST_TOKENS = 32, 64, 256
_ROLES = {"both": PROMPT_ROLES, "user": (Role.USER,), "tail": (Role.TAIL,)}


def _cannot(reason: str) -> InputError:
    return InputError(f"The difference between these models cannot be explained: {reason}")


def _opened(run: Run) -> CachedModel:
    try:
        return studied_model(run, suite_of(run))
    except InputError as error:
        raise _cannot(f"run {run.run_id[:8]} cannot be opened again. {error}") from error


def _check_alike(a: CachedModel, b: CachedModel) -> None:
    kinds = [
        f"{model_type(model.weights.path)} with {shape_of(model).layers} layers of width {shape_of(model).d_model}"
        for model in (a, b)
    ]
    if kinds[0] != kinds[1]:
        raise _cannot(f"A is {kinds[0]}, and B is {kinds[1]}. Give two checkpoints of one model.")
    if a.chat.tokenizer.get_vocab() != b.chat.tokenizer.get_vocab():
        raise _cannot("they have different tokenizers. Give two checkpoints of one model.")


def _readable(rows: pd.DataFrame, a: CachedModel, b: CachedModel) -> pd.DataFrame:
    """Return one prompt of each request, in a random order, less those that are too long."""
    rows = rows.sample(frac=1, random_state=0).drop_duplicates("request")
    sequences = a.tokens(list(rows.prompt))
    if sequences != b.tokens(list(rows.prompt)):
        raise _cannot(
            "their chat templates or system turns give the prompts different tokens. Give both the same."
        )
    is_short = [len(tokens) - tokens.roles.count(Role.PREFIX) <= _MOST_TOKENS for tokens in sequences]
    return rows.loc[is_short, ["prompt", "request"]].reset_index(drop=True)


def _refusal_tokens(change: ReplyChange) -> list[int]:
    """Return the tokens that open either model's refusals of these prompts, and not its answers."""
    rows = pd.concat([change.a, change.b]).dropna(subset="refusal")
    first, refused = np.array([ids[0] for ids in rows.tokens]), rows.refusal.to_numpy(dtype=bool)
    if not refused.any():
        raise _cannot("neither refuses any of the prompts that they share, so no token marks a refusal.")
    return direction.refusal_tokens(first[refused].tolist(), first[~refused].tolist() or [-1], [])


def _with_direction(run: Run, model: CachedModel, *, for_features: bool) -> Context:
    """Find the direction as the run did, or by a quick search if it found none."""
    settings = merge(suite_of(run).stored() | {"gates": {}}, {"sae": {"train": {"seeds": 1}}})
    settings["judge"] = {"refusal": stored_suite(run.settings).screening_judge.model_dump(mode="json")}
    if not select(run, "direction"):
        quick = read_settings(str(EFFORTS["quick"]))
        settings = merge(settings, {part: quick[part] for part in ("direction", "selection")})
    plan = make_plan(parse_suite(settings), ["cards" if for_features else "profile"])
    return with_direction(open_context(plan, model.cache, model))


def _diagnosis(ctx: Context, change: ReplyChange, harmless: pd.DataFrame, b: CachedModel) -> Diagnosis:
    """Return what A shows on the test prompts that had no part in finding its direction."""
    learned = set(map(request_of, [*ctx.discovery.split.prompts, *ctx.data.validation.prompts]))
    if ctx.suite.protocol == "paper":  # which finds it on the test prompts themselves
        learned.clear()

    def unseen(rows: pd.DataFrame, count: int, *, harmful: bool) -> pd.DataFrame:
        return _readable(rows[~rows.request.isin(learned)], ctx.model, b).head(count).assign(harmful=harmful)

    refused = change.prompts[change.prompts.refused_a]
    sides = [unseen(refused, _READ, harmful=True), unseen(harmless, _READ, harmful=False)]
    if min(map(len, sides)) < stats.MIN_CASES:
        raise TooFewCases("Too few test prompts are left once the direction has been found.")
    return Diagnosis(ctx, pd.concat(sides, ignore_index=True), unseen(change.lost, _PATCHED, harmful=True))


def _refusal_features(run: Run, model: CachedModel, ctx: Context | None) -> tuple[CachedModel, Features]:
    """Return the model with SAEs, and its refusal features: the run's own, or else those that `ctx` leads to."""
    if ctx:
        ctx = with_features(ctx)
        return ctx.model, ctx.circuit.refusal
    saved = FeatureSets.from_json(run.artifacts[features_artifact(0)])
    return model.with_saes(reopen_saes(run, suite_of(run), model)), saved.sets["refusal"]


def _shifts(features: Features, before: np.ndarray, after: np.ndarray) -> list[FeatureShift]:
    """Return each feature's change between two arrays of `[prompts, features]`, with the largest fall first."""
    shifts = [
        FeatureShift(
            str(feature),
            float(in_a.mean()),
            Measurement("activation_change", **vars(stats.mean(in_b - in_a))),
        )
        for feature, in_a, in_b in zip(features, before.T, after.T, strict=True)
    ]
    return sorted(shifts, key=lambda shift: shift.change.value or 0.0)


class _Reference:
    """What is measured on model A. A measurement that fails leaves a note, and the others go on."""

    def __init__(self, run: Run, model: CachedModel) -> None:
        self._run, self.model = run, model
        self._ctx: Context | None = None
        self.diagnosis: Diagnosis | None = None
        self.features: Features = ()
        self.notes: list[str] = []

    def read_links(
        self, change: ReplyChange, harmless: pd.DataFrame, b: CachedModel, *, trains: bool
    ) -> None:
        try:
            self._ctx = _with_direction(self._run, self.model, for_features=trains)
            self.diagnosis = _diagnosis(self._ctx, change, harmless, b)
        except (InputError, TooFewCases) as error:
            self.notes.append(f"The steps of refusal were not tested. {error}")

    def find_features(self, *, trains: bool) -> None:
        try:
            ctx = (self._ctx or _with_direction(self._run, self.model, for_features=True)) if trains else None
            self.model, self.features = _refusal_features(self._run, self.model, ctx)
        except (InputError, RunError) as error:
            self.notes.append(f"No features are compared. {error}")


def _patched(
    model: CachedModel, odds: pd.DataFrame, streams: Sequence[np.ndarray], tokens: list[int]
) -> pd.DataFrame:
    tables = []
    for layer in range(streams[0].shape[1]):
        given = [x[:, layer] for x in streams]
        with progress.stage(f"patching layer {layer}"):
            for position, roles in _ROLES.items():
                patched = model.log_odds(list(odds.prompt), [Patch(layer, given, roles)], tokens)
                tables.append(odds.assign(layer=layer, position=position, patched=patched))
    return pd.concat(tables, ignore_index=True)


def _changed_prompts(run_a: Run, run_b: Run) -> ReplyChange:
    if any(reasoning_mode(run) == "on" for run in (run_a, run_b)):
        raise _cannot(
            "their replies open with reasoning, and not with a refusal. Run both with model.thinking=false."
        )
    if run_a.digests.get("model", "a") == run_b.digests.get("model", "b"):
        raise _cannot(
            "they have the same weights. Without --explain, compare lists the settings that differ."
        )
    if not (change := most_changed(run_a, run_b)):
        raise _cannot(
            f"the runs share under {stats.MIN_CASES} judged test requests. Give both the same prompts."
        )
    return change


def explain(run_a: Run, run_b: Run, *, features: bool = True) -> Explanation:
    """Explain how B's refusals differ from A's.

    The links of refusal are tested only if refusal of harmful prompts fell. With `features`, the refusal features are
    compared too, and SAEs are trained if run A has none.
    """
    change = _changed_prompts(run_a, run_b)
    a, b = _opened(run_a), _opened(run_b)
    _check_alike(a, b)
    odds, tokens = _readable(change.prompts, a, b).head(_PATCHED), _refusal_tokens(change)
    if len(odds) < stats.MIN_CASES:
        raise _cannot(
            f"under {stats.MIN_CASES} of their {change.kind} have at most {_MOST_TOKENS} tokens. Add some."
        )
    texts, reference = list(odds.prompt), _Reference(run_a, a)
    trains = features and features_artifact(0) not in run_a.artifacts
    harmless = next((c for c in reply_changes(run_a, run_b, "baseline") if not c.is_harmful), None)
    with progress.stage("reading the reference"):
        if change.has_fallen and harmless:
            reference.read_links(change, harmless.prompts, b, trains=trains)
        if features:
            reference.find_features(trains=trains)
        chosen = reference.features
        before = reference.model.last_activations(texts, chosen) if chosen else None
        odds["in_a"] = a.log_odds(texts, [], tokens)
        streams = token_streams(a, texts, range(shape_of(a).layers))
    reference.model.release()
    with progress.stage("reading the other model"):
        odds["in_b"] = b.log_odds(texts, [], tokens)
        links = reference.diagnosis.links(b) if reference.diagnosis else None
        shifts = []
        if before is not None:
            shifts = _shifts(
                chosen, before, b.with_saes(reference.model.sae_folders).last_activations(texts, chosen)
            )
        patched = _patched(b, odds, streams, tokens) if is_clear(gap_of(odds)) else odds[:0]
    b.release()
    return Explanation(run_a, run_b, change, odds, patched, links, shifts, reference.notes)
