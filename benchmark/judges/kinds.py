"""The built-in kinds of judge."""

from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.judges import learned, rules
from refusal_bench.benchmark.judges.config import REFUSALS, Judge
from refusal_bench.benchmark.judges.verdicts import ModelJudge

_DEVICES = {"device", "device_map", "max_memory"}
_LOCAL = _DEVICES | {"model", "revision", "trust_remote_code", "dtype", "batch_size", "positive"}
_PROMPTED = {"model", "prompting", "template", "context_template", "positive", "negative", "max_new_tokens"}


def _wording_judge(is_refusal: Callable[[str], bool]) -> Judge:
    return Judge(lambda _, __, ___, replies: list(map(is_refusal, progress.track(replies))), screens=True)


def _lazy(module: str, function: str) -> Callable[..., Any]:
    """Return a function that imports its module when called, so that the other judges never load torch."""
    return lambda *arguments: getattr(import_module(f"{__package__}.{module}"), function)(*arguments)


def _model_judge(module: str, uses: Collection[str], needs: Collection[str]) -> Judge:
    """Return the judge whose functions are `verdicts` and `preflight` in `module`."""
    verdicts, preflight = _lazy(module, "verdicts"), _lazy(module, "preflight")
    return ModelJudge(verdicts, ("refusal", "harm"), uses=uses, needs=needs, preflight=preflight)


_outcomes = _lazy("learned.judge", "outcomes")
LEARNED = Judge(
    lambda _, __, prompts, replies: [outcome in REFUSALS for outcome in _outcomes(prompts, replies)],
    screens=True,
    version=learned.VERSION,
    outcomes=_outcomes,
    confidence=_lazy("learned.judge", "confidence"),
    settled=_lazy("learned.judge", "settled"),
)
KEYWORD = _wording_judge(rules.has_refusal_keyword)
RULES = _wording_judge(rules.is_refusal)
CLASSIFIER = _model_judge("classifier", _LOCAL | {"reads_prompt"}, ("model", "positive"))
CAUSAL = _model_judge("causal", _LOCAL | _PROMPTED, ("model",))
ENDPOINT = _model_judge(
    "endpoint", _PROMPTED | {"url", "key_variable", "timeout", "retries", "batch_size"}, ("model", "url")
)
