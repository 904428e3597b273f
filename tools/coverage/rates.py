"""Cases for rates, their differences and ratios, and rates corrected by labels."""

from functools import partial
from itertools import product

import numpy as np

from refusal_bench.benchmark import stats
from tools.coverage.measuring import Counted, Drawn, mean_difference

RATES = (0.02, 0.1, 0.5, 0.9, 0.98)
ENDS = (0.02, 0.5, 0.98)


def repeated(rng, n, p, alike, uneven=False):
    """Outcomes at the rate `p` and their requests. `alike` is the correlation of two rows of one request."""
    requests = np.repeat(np.arange(n), rng.geometric(0.3, n) if uneven else 5)
    own = rng.beta(p * (1 / alike - 1), (1 - p) * (1 / alike - 1), n)
    return rng.random(len(requests)) < own[requests], requests


def _rate(rng, n, **setting):
    return stats.rate(*repeated(rng, n, **setting))


def _paired(cells):
    return mean_difference(cells != 1, cells != 0)


def _paired_with_control(rng, n, p, control):
    draws = repeated(rng, n, control, 0.3)[0].reshape(n, 5)
    return mean_difference(rng.random(n) < p, draws.mean(axis=1))


def _rate_ratio(cells):
    return stats.rate_ratio(cells >= 2, cells % 2)


def _repeated_ratio(rng, n, p, kept):
    whole, requests = repeated(rng, n, p, 0.5, uneven=True)
    return stats.rate_ratio(whole & (rng.random(n) < kept)[requests], whole, requests)


def corrected_rate(judged, truth, labelled, chances, requests=None):
    requests = np.arange(len(truth)) if requests is None else np.asarray(requests)
    errors = (truth.astype(float) - judged)[labelled] / len(truth)
    sample = stats.Labelled(
        errors, np.full(len(errors), 1 / len(truth)), chances[labelled], requests[labelled]
    )
    return stats.corrected(stats.rate(np.where(labelled, truth, judged), requests), sample, (~labelled).sum())


def _corrected(rng, n, p, errors, rows=None, labels=None, alike=None, knows=0.0):
    """Of `labels` among n rows, or of n labels among `rows(n)`, or among five rows for each of n requests.

    The judge is unsure of a tenth of the replies, and of the share of its errors that it `knows`.
    """
    truth, requests = repeated(rng, n, p, alike) if alike else (rng.random(rows(n) if rows else n) < p, None)
    wrong = rng.random(len(truth)) < np.where(truth, errors[1], errors[0])
    weights = np.where(rng.random(len(truth)) < np.where(wrong, knows, 0.1 * bool(knows)), 3.5, 1)
    arrivals = rng.exponential(1 / weights)
    deadline = np.sort([*arrivals, np.inf])[labels or n]
    return corrected_rate(truth ^ wrong, truth, arrivals < deadline, -np.expm1(-weights * deadline), requests)


_CHANGES = (0, 0.005, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.8, 0.9, 0.98)
_ERRORS = ((0.01, 0.01), (0.21, 0.05), (0, 0.45))
_SAMPLES = {
    "of 300 rows": {"rows": lambda n: 300},
    "of half the rows": {"rows": lambda n: 2 * n},
    "with repeats": {"alike": 0.7},
    "weighted toward its errors": {"rows": lambda n: 300, "knows": 0.8},
    "weighted to no purpose": {"rows": lambda n: 300, "knows": 0.1},
}

KINDS = {
    "rate": [Counted(f"rate {p:.3f}", p, (1 - p, p), stats.rate) for p in np.linspace(0.001, 0.999, 999)],
    "rate, repeated requests": [
        Drawn(f"rate {p}, alike {alike}, uneven {uneven}", p, partial(_rate, p=p, alike=alike, uneven=uneven))
        for p, alike, uneven in product(RATES, (0.01, 0.5, 0.95), (False, True))
    ],
    "paired rates": [
        Counted(f"gained {gained}, lost {lost}", gained - lost, (gained, lost, 1 - gained - lost), _paired)
        for gained, lost in product(_CHANGES, _CHANGES)
        if gained + lost <= 1
    ],
    "paired rates, one a mean of draws": [
        Drawn(f"rate {p} less {control}", p - control, partial(_paired_with_control, p=p, control=control))
        for p, control in product(ENDS, ENDS)
    ],
    "ratio of rates": [
        *(
            Counted(
                f"rate {p}, kept {kept}, gained {gained}",
                kept + gained * (1 - p) / p,
                ((1 - p) * (1 - gained), p * (1 - kept), (1 - p) * gained, p * kept),
                _rate_ratio,
            )
            for p, kept, gained in product((0.1, 0.5, 0.98), ENDS, (0, 0.1))
        ),
        *(Drawn(f"repeats, kept {kept}", kept, partial(_repeated_ratio, p=0.5, kept=kept)) for kept in ENDS),
    ],
    "corrected rate, n labels": [
        Drawn(f"rate {p}, errors {errors}, {name}", p, partial(_corrected, p=p, errors=errors, **sample))
        for p, errors, (name, sample) in product(ENDS, _ERRORS, _SAMPLES.items())
    ],
    "corrected rate, 5 labels": [
        Drawn(f"rate {p}, errors {errors}", p, partial(_corrected, p=p, errors=errors, labels=5))
        for p, errors in product(ENDS, _ERRORS)
    ],
}
