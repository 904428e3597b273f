"""How much work each part of a run is, and which parts an earlier run has left in the stage cache.

The parts are `TUNE`, `DIRECTION`, `FEATURES` and each experiment. Work is counted in tokens through the model, from the
requests that each declares as `Work`. The plan prices it in time, and a run's progress is measured against it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from refusal_bench.benchmark.progress import WRITTEN_COST
from refusal_bench.benchmark.settings import as_path
from refusal_bench.experiments.cache import FINISHED, Cache, digest
from refusal_bench.experiments.row_cache import RowCache
from refusal_bench.experiments.suites.data import Data, source_name
from refusal_bench.experiments.suites.declaration import Need, Sizes, Work, declared
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.settings import Settings
from refusal_bench.experiments.suites.suite import Suite

TUNE, DIRECTION, FEATURES = "the tune", "the direction", "the SAEs and features"

_PROMPT_TOKENS = 22
_TRAINING_PROMPTS = 775
_SHARE_CUT_SHORT = 0.7
"""About this share of test replies end by themselves or are cut, at about `max_new_tokens`."""


class Load(NamedTuple):
    """Tokens that are `read` in prompts, and `written` in replies."""

    read: float
    written: float

    @property
    def tokens(self) -> float:
        return self.read + WRITTEN_COST * self.written


def _sizes(suite: Suite, data: Data | None) -> Sizes:
    """Return the sizes of the splits, or the most that the suite allows if the prompts are not here."""
    discovery, validation = suite.data.discovery_size, suite.data.validation_size
    harmless = suite.data.test_size or suite.data.sample_size
    tests = dict.fromkeys(map(source_name, suite.data.tested), harmless)
    if data:
        discovery, validation = len(data.discovery.harmful), len(data.validation.harmful)
        tests = {name: len(split.harmful) for name, split in data.tests.items()}
        harmless = len(next(iter(data.tests.values())).harmless)
    test = next(iter(tests.values()))
    return Sizes(
        discovery=test if suite.data.discover_on == "test" else discovery,
        validation=validation,
        choosing=min(validation, suite.selection.choose_on or validation),
        test=test,
        test_sets=sum(tests.values()) / test,
        multipliers=len(suite.multipliers),
        saes=len(suite.sae.layers) or suite.sae.count,
        by_test_set=tests,
        harmless_test=harmless,
        draws=suite.sampling.draws if suite.sampling else 1,
    )


def _tune(suite: Suite) -> list[Work]:
    return [
        Work(1, _TRAINING_PROMPTS, short=True),
        Work(4 * suite.tune.epochs, _TRAINING_PROMPTS, answers=False),
    ]


def _discoveries(suite: Suite, sizes: Sizes) -> float:
    return sizes.test_sets if suite.data.discover_on == "test" else 1


def _direction(suite: Suite, sizes: Sizes, depth: int) -> Iterator[Work]:
    discovery = _discoveries(suite, sizes) * sizes.discovery
    layers = len(suite.direction.layers) or depth
    if suite.direction.coarse:
        layers = min(layers, suite.direction.coarse + 6)
    yield Work(1, 2 * discovery + sizes.validation + sizes.choosing, short=True)
    yield Work(2, discovery, answers=False)
    yield Work(4 * layers, sizes.choosing, answers=False)
    yield Work(1, layers * sizes.choosing + 2 * (sizes.validation - sizes.choosing), short=True)


def _features(suite: Suite, sizes: Sizes, depth: int, d_model: int) -> Iterator[Work]:
    discoveries, train = _discoveries(suite, sizes), suite.sae.train.recipe(d_model)
    steps = 10 if suite.selection.estimator == "paper" else 1
    yield Work(3 * discoveries, sizes.discovery, answers=False)
    yield Work(
        (3 + 2 * steps) * discoveries,
        min(sizes.discovery, suite.selection.attribution_prompts),
        answers=False,
    )
    if suite.sae.is_trained:
        sequences = train.max_sequences
        yield Work(1, sequences * train.reply_tokens / suite.max_new_tokens, short=True)
        yield Work(5, sequences, answers=False)
        yield Work(suite.sae_seeds * sizes.saes, train.work(depth, d_model) / _PROMPT_TOKENS, answers=False)


def _reply_tokens(suite: Suite, *, short: bool, thinks: bool) -> float:
    thinking = suite.model.thinking_tokens / 2 if thinks else 0
    if short:
        return thinking + suite.max_new_tokens
    if suite.judge.refusal.judge.settled and not (thinks or suite.judge.harm):
        return _SHARE_CUT_SHORT * suite.max_new_tokens + (1 - _SHARE_CUT_SHORT) * suite.test_tokens
    return thinking + suite.test_tokens


def loads(
    suite: Suite, experiments: Sequence[str], data: Data | None, depth: int, d_model: int, *, thinks: bool
) -> dict[str, Load]:
    """Return the load of each part that the run has."""
    need, sizes = suite.needs(experiments), _sizes(suite, data)
    parts: dict[str, Iterable[Work]] = {
        name: declared()[name].work(suite.section(name), sizes) for name in experiments
    }
    if suite.tune.enabled:
        parts[TUNE] = _tune(suite)
    if need >= Need.DIRECTION:
        parts[DIRECTION] = _direction(suite, sizes, depth)
    if need == Need.FEATURES:
        parts[FEATURES] = _features(suite, sizes, depth, d_model)

    def load(requests: Iterable[Work]) -> Load:
        read = written = 0.0
        for work in requests:
            read += work.calls * work.prompts * _PROMPT_TOKENS
            if work.answers:
                written += work.calls * work.prompts * _reply_tokens(suite, short=work.short, thinks=thinks)
        return Load(read, written)

    return {name: load(requests) for name, requests in parts.items()}


_CHANGE_NO_WORK = {"name", "tags", "gates", "upload_replies"}
_OF_FEATURES = {"sae", "own", "multipliers"}
_CONFIGS = ("config.json", "adapter_config.json")


def _model_stamp(settings: Settings) -> Any:
    """Return a value that changes whenever the model does, without reading its weights."""
    from huggingface_hub import try_to_load_from_cache

    model = settings.model
    if (place := as_path(model.id)).exists():
        files = place.glob("*.*") if place.is_dir() else [place]
        return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)
    return [str(try_to_load_from_cache(model.id, name, revision=model.revision)) for name in _CONFIGS]


class Finished:
    """The parts of this plan that a run has finished with this cache, which cost next to nothing again.

    It only informs estimates: the stages themselves decide what is reused.
    """

    def __init__(self, plan: Plan, cache: Cache) -> None:
        self._suite = plan.suite
        self._rows = RowCache(cache, FINISHED, [_model_stamp(plan.suite), plan.data])

    def _key(self, part: str) -> str:
        suite, shared = self._suite, Settings.model_fields.keys() - _CHANGE_NO_WORK
        is_study = part in declared()
        if part != FEATURES and not (is_study and suite.needs([part]) == Need.FEATURES):
            shared -= _OF_FEATURES
        sections = [suite.section(part), suite.claim_settings] if is_study else []
        return digest([part, suite.model_dump(mode="json", include=shared), sections])

    def among(self, parts: Iterable[str]) -> list[str]:
        keys = {part: self._key(part) for part in parts}
        marked = self._rows.get(list(keys.values()))
        return [part for part, key in keys.items() if key in marked]

    def mark(self, parts: Iterable[str]) -> None:
        self._rows.put(dict.fromkeys(map(self._key, parts), True))
