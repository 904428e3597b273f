"""Cases for the figures of probes and of judges."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from refusal_bench.benchmark.judges import agreement
from refusal_bench.benchmark.probes.ranking import accuracy_gap, ranking_figures
from refusal_bench.reports import figures
from refusal_bench.tracking.records import Metric
from tools.coverage.measuring import Counted, Drawn

BALANCED = Metric(
    "balanced", "", "", "share", terms=("right_positive", "positive", "right_negative", "negative")
)
_RECALLS = ((0.02, 0.02), (0.5, 0.5), (0.65, 0.98), (0.9, 0.9), (0.98, 0.98))
_LAYOUTS = {"even": (0.5, 1), "rare class": (0.1, 1), "repeats": (0.5, 3)}


def _prompts(n, layout):
    """Labels and requests, with at least five positive ones."""
    share, rows = _LAYOUTS[layout]
    requests = np.repeat(np.arange(n), rows)
    return requests < max(5, share * n), requests


def _noise(rng, requests):
    return 0.8 * rng.normal(size=requests[-1] + 1)[requests] + 0.6 * rng.normal(size=len(requests))


def _verdicts(noise, labels, recalls):
    return (labels ^ (noise > ndtri(np.where(labels, *recalls))))[None]


def classified(labels, requests, verdicts):
    """The rows of `BALANCED`, from verdicts `[draws, prompts]`."""
    draws, prompts = np.indices(verdicts.shape).reshape(2, -1)
    positive, right = labels[prompts], (verdicts == labels).ravel()
    columns = right & positive, positive, right & ~positive, ~positive
    terms = dict(zip(BALANCED.terms, columns, strict=True))
    return pd.DataFrame({"request": requests[prompts], "prompt": prompts, "draw": draws, **terms})


def _balanced(rng, n, recalls, layout):
    labels, requests = _prompts(n, layout)
    verdicts = _verdicts(_noise(rng, requests), labels, recalls)
    return figures.estimate(BALANCED, classified(labels, requests, verdicts))


def _difference(rng, n, first, second, layout):
    labels, requests = _prompts(n, layout)
    noise = _noise(rng, requests)
    other = 0.8 * noise + 0.6 * _noise(rng, requests)
    arms = _verdicts(noise, labels, first), _verdicts(other, labels, second)
    return figures.difference(BALANCED, *(classified(labels, requests, verdicts) for verdicts in arms))


def _scored(labels, requests, scores):
    """One draw of a probe that flags the scores above 0."""
    columns = {"request": requests, "label": labels, "score": scores, "predicted": scores > 0}
    return pd.DataFrame({"row": np.arange(len(labels)), "draw": 0, **columns})


def _gap(rng, n, first, second, layout):
    """The two sets have the same requests."""
    labels, requests = _prompts(n, layout)
    noises = _noise(rng, np.tile(requests, 2)).reshape(2, -1)
    verdicts = (
        _verdicts(noise, labels, recalls)[0] for noise, recalls in zip(noises, (first, second), strict=True)
    )
    return accuracy_gap(*(_scored(labels, requests, flagged) for flagged in verdicts))


def _auroc(rng, n, shift, missed, layout):
    """A share of the positives is `missed`, and scores as the negatives do."""
    labels, requests = _prompts(n, layout)
    scores = _noise(rng, requests) + shift * (labels & (rng.random(n) > missed)[requests])
    return ranking_figures(_scored(labels, requests, scores), ())[0]


def _recall(rng, n, recall, rate, negatives):
    labels = np.arange(n + negatives) < n
    scores = rng.normal(size=len(labels)) + (ndtri(recall) - ndtri(rate)) * labels
    return ranking_figures(_scored(labels, np.arange(len(labels)), scores), (rate,))[1]


def _table(p, recalls):
    return np.array([(1 - p) * recalls[1], (1 - p) * (1 - recalls[1]), p * (1 - recalls[0]), p * recalls[0]])


def _true_kappa(table):
    chance = table.reshape(2, 2).sum(axis=0) @ table.reshape(2, 2).sum(axis=1)
    return (table[0] + table[3] - chance) / (1 - chance)


def _judged(figure, truth):
    def of_cells(cells):
        return figure(cells >= 2, cells % 2)

    def repeated(rng, n, recalls):
        requests = np.repeat(np.arange(n), rng.geometric(0.3, n))
        labels = _noise(rng, requests) < 0
        return figure(labels, _verdicts(_noise(rng, requests), labels, recalls)[0], requests)

    return [
        *(
            Counted(f"rate {p}, recalls {recalls}", truth(_table(p, recalls)), _table(p, recalls), of_cells)
            for p, recalls in product((0.05, 0.5, 0.9), _RECALLS)
        ),
        *(
            Drawn(f"repeats, {r}", truth(_table(0.5, r)), partial(repeated, recalls=r))
            for r in _RECALLS[1::2]
        ),
    ]


def _differences(figure):
    pairs = [(_RECALLS[i], _RECALLS[j]) for i, j in ((1, 1), (3, 2), (4, 0), (4, 1), (4, 4))]
    return [
        Drawn(
            f"{a} less {b}, {layout}",
            np.mean(a) - np.mean(b),
            partial(figure, first=a, second=b, layout=layout),
        )
        for (a, b), layout in product(pairs, _LAYOUTS)
    ]


KINDS = {
    "probe: balanced accuracy": [
        Drawn(f"{recalls}, {layout}", np.mean(recalls), partial(_balanced, recalls=recalls, layout=layout))
        for recalls, layout in product(_RECALLS, _LAYOUTS)
    ],
    "probe: paired difference": _differences(_difference),
    "probe: gap": _differences(_gap),
    "probe: AUROC": [
        Drawn(
            f"shift {shift}, missed {missed}, {layout}",
            missed / 2 + (1 - missed) * ndtr(shift / 2**0.5),
            partial(_auroc, shift=shift, missed=missed, layout=layout),
        )
        for (shift, missed), layout in product(((-3, 0), (0, 0), (1.5, 0), (3, 0), (5, 0.2)), _LAYOUTS)
    ],
    "probe: TPR at an FPR, n positives": [
        Drawn(f"{p} at {rate} of {negatives}", p, partial(_recall, recall=p, rate=rate, negatives=negatives))
        for p, (rate, negatives) in product((0.02, 0.5, 0.98), ((0.05, 60), (0.05, 300), (0.01, 300)))
    ],
    "judge: agreement": _judged(agreement.agreement, lambda t: t[0] + t[3]),
    "judge: balanced accuracy": _judged(
        agreement.balanced_accuracy, lambda t: (t[0] / t[:2].sum() + t[3] / t[2:].sum()) / 2
    ),
    "judge: kappa": _judged(agreement.kappa, _true_kappa),
}
