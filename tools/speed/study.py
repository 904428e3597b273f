"""An audit's steering study, with its own SAEs, features and controls: every reply that its conditions ask for."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from unittest.mock import patch


@dataclass(frozen=True)
class Study:
    """`calls` are the arguments of `CachedModel.replies`, once for each condition."""

    folder: Path
    weights: Any
    hardware: Any
    settings: Any
    saes: dict
    calls: list

    def checked(self):
        """In float32, and only the last two conditions on validation prompts, whose edits differ."""
        shortest = min(given[2] for given, _ in self.calls)
        edited = [(given, options) for given, options in self.calls if given[1] and given[2] == shortest]
        return replace(self, hardware=replace(self.hardware, dtype="float32"), calls=edited[-2:])


def record(suite, folder, requests):
    """Run the study of the audit in `folder` on so many test requests a side, and note what it asks of the model."""
    from refusal_bench.experiments.cache import Cache
    from refusal_bench.experiments.preflight.planning import make_plan
    from refusal_bench.experiments.prepare import open_context, prepare
    from refusal_bench.experiments.studies import steering
    from refusal_bench.experiments.suites.files import load_suite

    plan = make_plan(load_suite(str(suite), [f"data.test_size={requests}"]))
    ctx = prepare(open_context(plan, Cache(folder / "cache")))
    model, calls = ctx.model, {}
    with patch.object(model, "replies", wraps=model.replies) as asked:
        steering.EXPERIMENT.collect(ctx, ctx.suite.section("steering"))
    for call in asked.call_args_list:
        calls.setdefault(repr(call), (call.args, call.kwargs))
    return Study(
        folder, model.weights, model.hardware, ctx.suite.model, dict(model.sae_folders), [*calls.values()]
    )


def _replayed(study, batch_size, fast, **changed):
    import sae_lens  # noqa: F401  (or its import would be timed)

    from refusal_bench.benchmark.judges.learned import judge
    from refusal_bench.experiments.cache import Cache
    from refusal_bench.experiments.core.cached_model import CachedModel
    from refusal_bench.experiments.core.together import together

    settings = study.settings.model_copy(update={"fast": fast, "batch_size": batch_size})
    cache = Cache(Path(mkdtemp(dir=study.folder)))
    model = CachedModel(cache, study.weights, study.hardware, settings, {}).with_saes(study.saes)
    if fast:
        judge.outcomes(["Hi"], ["Hello."])  # its reader is loaded, as the model is
    assert model.subject.route == ("fast" if fast else "padded")

    def work():
        tables = []
        for length in sorted({given[2] for given, _ in study.calls}):  # the choices on validation come first
            calls = [
                partial(model.replies, *given, **options | changed)
                for given, options in study.calls
                if given[2] == length
            ]
            tables += together(calls) if fast else [call() for call in calls]
        return [list(tokens) for table in tables for tokens in table.tokens]

    return work


def ours(study, batch_size):
    return _replayed(study, batch_size, fast=True)


def generate(study, batch_size):
    """One call of `transformers.generate` for each condition, with our own light hooks."""
    return _replayed(study, batch_size, fast=False, until=None)
