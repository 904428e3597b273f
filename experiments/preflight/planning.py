"""Making a plan from a suite, or refusing it. No weights are loaded."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.judges.verdicts import preflight
from refusal_bench.benchmark.models.checkpoint import Shape, check_tokenizer, model_shape
from refusal_bench.benchmark.paths import as_path
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.saes.loading import check_fit
from refusal_bench.benchmark.saes.releases import find_release
from refusal_bench.experiments.preflight.gate_plans import check_names
from refusal_bench.experiments.preflight.own_features import own_features
from refusal_bench.experiments.suites.data import Data, load_data
from refusal_bench.experiments.suites.declaration import Need, declared
from refusal_bench.experiments.suites.plan import Plan, sae_identities
from refusal_bench.experiments.suites.sae_layers import foreseen, sae_ids, sae_paths
from refusal_bench.experiments.suites.settings import JudgeSettings, ModelSettings
from refusal_bench.experiments.suites.suite import Suite

ShapeOf = Callable[[ModelSettings], Shape]


def shape_of(model: ModelSettings) -> Shape:
    return model_shape(model.id, model.revision)


def check_judges(judges: JudgeSettings) -> None:
    preflight(judges.refusal, "refusal")
    if judges.harm:
        preflight(judges.harm, "harm")


def check_settings(suite: Suite, experiments: Sequence[str]) -> None:
    """The checks that need neither the prompts nor the model."""
    check_judges(suite.judge)
    if suite.tune.stop_after is not None and not suite.tune.enabled:
        raise InputError("tune.stop_after is set, but there is no tune. Set tune.enabled, or unset it.")
    if suite.has_own and not any(declared()[name].names.selects for name in (*suite.to_run(), *experiments)):
        raise InputError(
            "own names features, but no experiment would use them. Add steering, cost or induction."
        )
    if suite.needs(experiments) < Need.FEATURES:
        return
    if suite.sae.release:
        find_release(suite.sae.release, sae_ids(suite.sae).values())


def _check_lengths(suite: Suite, need: Need, context: int) -> None:
    thinking = suite.model.thinking_tokens * suite.model.thinking
    apart = suite.test_new_tokens or suite.test_tokens != suite.max_new_tokens
    lengths = {"test_new_tokens" if apart else "max_new_tokens": suite.test_tokens}
    if need > Need.MODEL:
        lengths["max_new_tokens"] = suite.max_new_tokens
    if thinking:
        lengths |= {f"{key} plus model.thinking_tokens": tokens + thinking for key, tokens in lengths.items()}
    if need == Need.FEATURES and not (suite.sae.release or suite.sae.path or suite.sae.train.text):
        lengths["sae.train.reply_tokens"] = suite.sae.train.reply_tokens
    for key, tokens in lengths.items():
        if tokens >= context:
            raise InputError(
                f"{key} is {tokens:,}, but {suite.model.id} takes {context:,} "
                "tokens in all, the prompt's included. Lower it."
            )


def check_model(suite: Suite, experiments: Sequence[str], shape: Shape) -> None:
    """Refuses a folder without a tokenizer, and replies, layers and SAEs that do not fit the model."""
    need = suite.needs(experiments)
    if (folder := as_path(suite.model.id)).is_dir():
        check_tokenizer(suite.model.id, folder)
    if shape.context:
        _check_lengths(suite, need, shape.context)
    if need == Need.MODEL:
        return
    used = {"sae.layers": suite.sae.layers, "direction.layers": suite.direction.layers}
    for key, layers in used.items():
        if max(layers, default=0) >= shape.layers:
            raise InputError(
                f"{key} has layer {max(layers)}, but {suite.model.id} has layers 0 to {shape.layers - 1}. "
                "Choose among those."
            )
    for layer, path in sae_paths(foreseen(suite.sae, shape.layers)).items() if need == Need.FEATURES else ():
        check_fit(path, layer, shape.d_model)


def read_section(suite: Suite, name: str, experiments: Sequence[str]) -> Sequence[Prompt]:
    """The prompts that an experiment holds out. If it is one of those to run, its settings are checked too."""
    experiment, section = declared()[name], suite.section(name)
    if name in experiments:
        experiment.check(section, suite.data)
    return experiment.held_out(section)


def _load_data(suite: Suite, experiments: Sequence[str]) -> Data:
    held_out = [p for name in suite.reserving(experiments) for p in read_section(suite, name, experiments)]
    studied = suite.needs([*suite.to_run(), *experiments]) > Need.MODEL
    return load_data(suite.data, held_out, studied=studied, learned=sae_identities(suite))


def make_plan(
    suite: Suite, only: Sequence[str] = (), data: Data | None = None, shape: ShapeOf = shape_of
) -> Plan:
    """`data` saves reading the prompts again, where a suite differs from another only in its model."""
    if suite.matrix or suite.checkpoints:
        varied = ", ".join([*suite.matrix, *["model.id"] * bool(suite.checkpoints)])
        raise InputError(f"This suite describes several runs. Choose one by giving {varied} with --set.")
    experiments = suite.to_run(only)
    check_settings(suite, experiments)
    plan = Plan(suite, experiments, data or _load_data(suite, experiments), shape(suite.model))
    check_model(suite, experiments, plan.shape)
    check_names(plan)
    return replace(plan, own=own_features(suite, plan.shape)) if plan.needs == Need.FEATURES else plan
