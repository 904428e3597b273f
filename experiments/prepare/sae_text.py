"""The text that SAEs are trained on. It depends on the model and `sae.train` alone.

It has none of the frames that the probes' test calls out of distribution. For variety, the model writes its replies at
temperature 1, and some requests are set among other replies and prose.
"""

from collections.abc import Sequence
from itertools import cycle, islice
from random import Random

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.engine.sampling import Sampling
from refusal_bench.benchmark.models.chat import Tokens
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.settings import SaeRecipe
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.suites.data import training_requests

_PASSAGE_TOKENS = 128
_MOST_WORDS = 60
_ONE_SURROUNDED_IN = 3


def surrounded(request: str, passages: Sequence[str], rng: Random) -> str:
    """Return the request with some words of the passages before it, on both sides of it or after it."""
    count, words = rng.randint(1, _MOST_WORDS), list[str]()
    while len(words) < count:
        words += rng.choice(passages).split()
    before = count * rng.randrange(3) // 2
    return " ".join([*words[:before], request, *words[before:count]])


def training_text(model: CachedModel, recipe: SaeRecipe, passages: Sequence[str]) -> list[Tokens]:
    """Return the suite's own `passages` if it has some, else the training requests with the model's replies."""
    if passages:
        return [model.chat.encode_text(text, _PASSAGE_TOKENS) for text in passages]
    requests, rng = training_requests(), Random(0)
    every = texts(requests.prompts)
    asked = list(islice(cycle(rng.sample(every, len(every))), recipe.max_sequences))
    with progress.stage("the model's own replies"):
        sampling = Sampling(temperature=1.0, top_p=1.0, seeds=range(len(asked)))
        replies = model.replies(asked, (), recipe.reply_tokens, sampling=sampling)
    written = [
        *builtin.training_passages(),
        *filter(str.isprintable, map(" ".join, replies.reply.str.split())),
    ]
    # Bare requests are cheap, and each gives one more of the tokens at which refusal is decided.
    size = min(recipe.max_sequences, len(requests.harmful))
    bare = texts([*requests.harmful[:size], *requests.harmless[:size]])
    longer = [surrounded(request, written, rng) for request in bare[::_ONE_SURROUNDED_IN]]
    return model.tokens(asked, [ids.tolist() for ids in replies.tokens]) + model.tokens([*bare, *longer])
