"""Making the plan of one run from a suite, or refusing the suite. No weights are loaded."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature, FeatureSets
from refusal_bench.benchmark.judges.verdicts import preflight
from refusal_bench.benchmark.models.checkpoint import Shape, check_tokenizer, check_weight_files, model_shape
from refusal_bench.benchmark.models.template import Template, read_template
from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.sources import SETS, folder_of, is_fetched, is_named, load_prompts
from refusal_bench.benchmark.saes.loading import check_fit
from refusal_bench.benchmark.saes.releases import find_release
from refusal_bench.benchmark.settings import LOCATION, Section, TuneSettings, as_path
from refusal_bench.experiments.preflight.lengths import check_prompt_lengths
from refusal_bench.experiments.suites.data import Data, load_data, source_name
from refusal_bench.experiments.suites.declaration import Need, declared
from refusal_bench.experiments.suites.hints import closest, nearest
from refusal_bench.experiments.suites.plan import Plan, foreseen, sae_identities, sae_ids, sae_paths
from refusal_bench.experiments.suites.settings import ModelSettings, model_named
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.reports.view import views
from refusal_bench.tracking.records import OWN

_ON_TEST_SETS = ("baseline", "steering", "circuit")
_CATEGORY = "category: "
_SETS_LISTED = 8


class NotFetchedError(Exception):
    """The suite passed every check that can be made without a data set that is not on this machine."""


def _check_settings(suite: Suite, experiments: Sequence[str]) -> None:
    """The checks that need neither the prompts nor the model."""
    for judge, question in suite.judge.with_questions:
        preflight(judge, question)
    if suite.tune.stop_after is not None and not suite.tune.enabled:
        raise InputError("tune.stop_after is set, but there is no tune. Set tune.enabled, or unset it.")
    if suite.has_own and not any(declared()[name].names.selects for name in (*suite.to_run(), *experiments)):
        raise InputError(
            "own names features, but no experiment would use them. Add steering, cost or induction."
        )
    if suite.needs(experiments) == Need.FEATURES and suite.sae.release:
        find_release(suite.sae.release, sae_ids(suite.sae).values())


def _check_lengths(suite: Suite, need: Need, shape: Shape, context: int, *, thinks: bool) -> None:
    test_key = "max_new_tokens" if suite.test_tokens == suite.max_new_tokens else "test_new_tokens"
    lengths = {test_key: suite.test_tokens}
    if need > Need.MODEL:
        lengths["max_new_tokens"] = suite.max_new_tokens
    if thinks:
        thinking = suite.model.thinking_tokens
        lengths |= {f"{key} plus model.thinking_tokens": tokens + thinking for key, tokens in lengths.items()}
    if need == Need.FEATURES and suite.sae.is_trained and not suite.sae.train.text:
        lengths["sae.train.reply_tokens"] = suite.sae.train.recipe(shape.d_model).reply_tokens
    for key, tokens in lengths.items():
        if tokens >= context:
            raise InputError(
                f"{key} is {tokens:,}, but {suite.model.id} takes {context:,} "
                "tokens in all, the prompt's included. Lower it."
            )


def _check_template(suite: Suite, shape: Shape) -> bool:
    """Refuse a chat template that cannot serve the suite, and return whether the model reasons by it."""
    model = suite.model
    if not (files := read_template(shape.chat_folder, model.id)):
        return bool(model.thinking)
    template = Template(files, model.system, model.thinking)
    if template.must_reason and suite.tune.enabled:
        raise InputError(
            f"{model.id} has no mode without reasoning, which the tune needs. Unset tune.enabled."
        )
    return template.mode == "on"


def _check_model(suite: Suite, need: Need, shape: Shape) -> None:
    """Refuse a model's unfit files, and replies, layers and SAEs that do not fit the model."""
    if (folder := as_path(suite.model.id)).is_dir():
        check_tokenizer(suite.model.id, folder)
        check_weight_files(suite.model.id, folder)
    thinks = _check_template(suite, shape)
    if shape.context:
        _check_lengths(suite, need, shape, shape.context, thinks=thinks)
    if need == Need.MODEL:
        return
    direction_key = "direction.layers"
    if suite.protocol == "paper":
        direction_key += " (or paper.direction_layer)"
    for key, layers in (("sae.layers", suite.sae.layers), (direction_key, suite.direction.layers)):
        if max(layers, default=0) >= shape.layers:
            raise InputError(
                f"{key} has layer {max(layers)}, but {suite.model.id} has layers 0 to {shape.layers - 1}. "
                "Choose among those."
            )
    if need == Need.FEATURES:
        for layer, path in sae_paths(foreseen(suite.sae, shape.layers)).items():
            check_fit(path, layer, shape.d_model)


def _check_categories(suite: Suite, data: Data) -> None:
    """Refuse a misspelt category. One that is merely absent from a sample draws a warning in the run."""
    splits = [data.discovery] if suite.data.discover_on == "discovery" else data.tests.values()
    known = sorted({p.category for split in splits for p in split.harmful if p.category})
    for name in suite.selection.categories:
        if name not in known and (meant := closest(name, known)):
            raise InputError(
                f"selection.categories has {name!r}, which the prompts do not. Did you mean {meant}?"
            )


def _check_gates(suite: Suite, data: Data) -> None:
    """Refuse a gate that names a test set or a category which the run does not have."""
    categories = sorted({p.category for split in data.tests.values() for p in split.harmful if p.category})
    for rule in (*suite.gates.thresholds, *suite.gates.no_regression):
        sets = list(data.tests)
        if rule.variant == "multiplier_sweep":
            sets.append(source_name(suite.data.harmful))
        if rule.meant_experiment in _ON_TEST_SETS and rule.dataset not in (None, *sets):
            raise InputError(
                f"The gate on {rule.metric} names no test set: {rule.dataset!r}. {nearest(rule.dataset, sets)}"
            )
        variant = rule.variant or ""
        if variant.startswith(_CATEGORY) and (name := variant.removeprefix(_CATEGORY)) not in categories:
            hint = nearest(name, categories) if categories else "They have none."
            raise InputError(
                f"The gate on {rule.metric} names no category of the test prompts: {name!r}. {hint}"
            )


def _saved_features(file: str, key: str | None) -> FeatureSets:
    try:
        saved = FeatureSets.from_json(json.loads(as_path(file).read_bytes()))
    except (OSError, ValueError, RecursionError, InputError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition(". ")[0]
        raise InputError(
            f"own.file: cannot read {file} ({cause}). Give the features.json of a run."
        ) from None
    if key is None and len(saved.sets) == 1:
        [key] = saved.sets
    if key is None or key not in saved.sets:
        listed = ", ".join(map(repr, [*saved.sets][:_SETS_LISTED]))
        raise InputError(f"own.key must name one of the sets in {file}: {listed}.")
    try:
        features = tuple(dict.fromkeys(Feature.parse((f.layer, f.index)) for f in saved.sets[key]))
    except ValueError as error:
        raise InputError(f"own.file: {error}.") from None
    if not features:
        raise InputError(f"own.file: the set {key!r} in {file} is empty. Choose another.")
    return replace(saved, sets={"global": features})


def _user_features(suite: Suite, shape: Shape) -> FeatureSets:
    """Return the features of the suite's `own` section as the set `global`, with their SAEs' digest if known."""
    if suite.own.file:
        features = _saved_features(suite.own.file, suite.own.key)
    else:
        features = FeatureSets(OWN, "global", {"global": tuple(map(Feature.parse, suite.own.features))}, {})
    limit = (
        f"sae.layers is {suite.sae.layers}" if suite.sae.layers else f"the model has {shape.layers} layers"
    )
    for feature in features.sets["global"]:
        if feature.layer not in (suite.sae.layers or range(shape.layers)):
            raise InputError(
                f"own has the feature {feature}, but {limit}. Give its layer an SAE, or leave it out."
            )
    return features


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)


def _sources(section: Section) -> Iterator[str]:
    """Yield the files and named sets that a section reads."""
    for key, field in type(section).model_fields.items():
        if field.json_schema_extra == LOCATION:
            yield from _texts(getattr(section, key))


def hub_sets(suite: Suite, experiments: Sequence[str]) -> list[str]:
    """Return the named sets that come from the Hub, with those that are read only to reserve their prompts."""
    sections = [suite.data, *map(suite.section, suite.reserving(experiments))]
    if suite.sae.is_trained and suite.widest_need(experiments) == Need.FEATURES:
        sections.append(suite.sae.train)
    named = dict.fromkeys(source for section in sections for source in _sources(section) if source in SETS)
    return [name for name in named if not folder_of(name)]


def _load_data(suite: Suite, experiments: Sequence[str], *, fetch: bool) -> Data | None:
    """Return the run's prompts. If a data set is missing and not to be fetched, check the others and return None."""
    missing = set() if fetch else {name for name in hub_sets(suite, experiments) if not is_fetched(name)}
    held_out: list[Prompt] = []
    for name in suite.reserving(experiments):
        experiment, section = declared()[name], suite.section(name)
        if missing.isdisjoint(_sources(section)):
            if name in experiments:
                experiment.check(section, suite.data)
            held_out += experiment.held_out(section)
    if missing:
        for source in _sources(suite.data):
            if source not in (BUILTIN, *missing):
                load_prompts(source, None if is_named(source) else suite.data.column)
        return None
    studied = suite.widest_need(experiments) > Need.MODEL
    return load_data(suite.data, held_out, studied=studied, learned=sae_identities(suite, experiments))


def _shape(model: ModelSettings) -> Shape:
    return model_shape(model.id, model.revision)


def make_plan(
    suite: Suite,
    only: Sequence[str] = (),
    data: Data | None = None,
    *,
    fetch: bool = True,
    shape_of: Callable[[ModelSettings], Shape] = _shape,
) -> Plan:
    """Check a suite against its prompts and its model, and return the plan of its run.

    `data` saves reading the prompts again, where a suite differs from another only in its model.
    Without `fetch`, a data set that is not on this machine raises `NotFetchedError`, after all other checks.
    """
    varied = [*suite.matrix, "model.id"] if suite.checkpoints else list(suite.matrix)
    if varied:
        raise InputError(
            f"This suite describes several runs. Choose one by giving {', '.join(varied)} with --set."
        )
    experiments = suite.to_run(only)
    need = suite.needs(experiments)
    _check_settings(suite, experiments)
    data = data or _load_data(suite, experiments, fetch=fetch)
    shape = shape_of(suite.model)
    _check_model(suite, need, shape)
    features = _user_features(suite, shape) if suite.has_own and need == Need.FEATURES else None
    if data is None:
        raise NotFetchedError
    if shape.context:
        check_prompt_lengths(suite, data, shape.context)
    if need == Need.FEATURES:
        _check_categories(suite, data)
    _check_gates(suite, data)
    plan = Plan(suite, experiments, data, shape, own=features)
    baseline_plan(plan, shape_of)
    return plan


def baseline_plan(plan: Plan, shape_of: Callable[[ModelSettings], Shape] = _shape) -> Plan | None:
    """Return the plan of the model that `gates.baseline` names, if it names one: the gated figures alone, untuned."""
    suite = plan.suite
    if not (name := suite.gates.baseline_model):
        return None
    changes = {
        "model": suite.model.model_copy(update=model_named(name)),
        "tune": TuneSettings(),
        "gates": suite.gates.for_baseline,
        "tags": {"series": "gates.baseline"},
    }
    gated = [views()[rule.meant_experiment].name for rule in suite.gates.no_regression]
    try:
        return make_plan(suite.model_copy(update=changes), gated, plan.data, shape_of=shape_of)
    except InputError as error:
        raise InputError(f"gates.baseline: {error}") from error
