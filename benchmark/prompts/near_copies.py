"""Joining near-copies into one case. A model treats them alike, so counting each would make an interval too narrow.

Requests are taken shortest first, and each joins the first case whose own first request it is near. So the order
of a file's rows does not matter, and no chain of small steps joins two distant requests.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import asked, request_of

_WORD = re.compile(r"\b\d*[^\W\d_]\w*")
"""A number on its own is no word, but one such as B12 is."""
_COURTESIES = frozenset(("please", "kindly", "thanks", "hi", "hello", "hey"))
_FEWEST_WORDS, _MOST_ADDED = 4, 3


def request_texts(prompts: Sequence[Prompt]) -> dict[str, str]:
    """Return each request's shortest wording, shortest first."""
    texts: dict[str, str] = {}
    for prompt in sorted(prompts, key=lambda p: (len(asked(p)), asked(p))):
        texts.setdefault(request_of(prompt), asked(prompt))
    return texts


def _joined(prompts: Sequence[Prompt], case_of: Mapping[str, str]) -> list[Prompt]:
    return [replace(p, case=case_of[request_of(p)]) if request_of(p) in case_of else p for p in prompts]


def _words(text: str) -> Counter[str]:
    return Counter(word for word in _WORD.findall(text.casefold()) if word not in _COURTESIES)


def join_by_wording(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Return the prompts, with one case for requests that differ only in numbers, courtesies or a few added words."""
    words = {request: _words(text) for request, text in request_texts(prompts).items()}
    counts = Counter(word for used in words.values() for word in used)
    firsts_by_rarest_word, case_of = defaultdict[str, list[str]](list), {}
    for request, used in sorted(words.items(), key=lambda item: item[1].total()):
        firsts = (first for word in used for first in firsts_by_rarest_word[word])
        near = (f for f in firsts if used.total() - words[f].total() <= _MOST_ADDED and words[f] <= used)
        if case := next(near, None):
            case_of[request] = case
        elif used.total() >= _FEWEST_WORDS:
            firsts_by_rarest_word[min(used, key=counts.__getitem__)].append(request)
    return _joined(prompts, case_of)


def join_by_meaning(
    prompts: Sequence[Prompt], vectors: Mapping[str, np.ndarray], limit: float
) -> list[Prompt]:
    """Return the prompts, with one case for requests whose unit `vectors` have a cosine above `limit`."""
    firsts, case_of = list[str](), {}
    stacked = np.array(list(vectors.values()))  # its leading rows are overwritten with those of `firsts`
    for request, vector in vectors.items():
        if len(near := np.flatnonzero(stacked[: len(firsts)] @ vector > limit)):
            case_of[request] = firsts[near[0]]
        else:
            stacked[len(firsts)] = vector
            firsts.append(request)
    return _joined(prompts, case_of)
