"""Cases for means, pooled ratios, correlations and the bootstrap. Unbounded values have a variance of 1."""

from functools import cache, partial
from itertools import product

import numpy as np
import scipy.stats

from refusal_bench.benchmark import stats
from tools.coverage.measuring import Drawn, mean_difference, relative_fall
from tools.coverage.rates import ENDS

_RESAMPLES = 400


def gamma(shape):
    """A way to draw values, and their mean."""
    return lambda rng, n: rng.gamma(shape, size=n) / shape**0.5, shape**0.5


def lognormal(sigma):
    spread = scipy.stats.lognorm(sigma).std()
    return lambda rng, n: rng.lognormal(0, sigma, n) / spread, np.exp(sigma**2 / 2) / spread


NORMAL = (lambda rng, n: rng.normal(size=n), 0.0)
SKEWED = {"exponential": gamma(1), "gamma 0.5": gamma(0.5), "lognormal 1": lognormal(1)}
_MILD = {"normal": NORMAL, "gamma 9": gamma(9)}
_HEAVY = {"gamma 0.1": gamma(0.1), "lognormal 1.5": lognormal(1.5)}


def _mean(rng, n, draw, bounds=stats.UNBOUNDED):
    return stats.mean(draw(rng, n), bounds=bounds)


def _repeated_mean(rng, n, draw):
    requests = np.repeat(np.arange(n), rng.geometric(0.3, n))
    return stats.mean(0.8 * draw(rng, n)[requests] + 0.2 * draw(rng, len(requests)), requests)


def _means(shapes):
    return [
        Drawn(f"{name}{ending}", truth, partial(figure, draw=draw))
        for name, (draw, truth) in shapes.items()
        for ending, figure in (("", _mean), (", repeats", _repeated_mean))
    ]


def _share(rng, n, p, tightness):
    return rng.beta(p * tightness, (1 - p) * tightness, n)


def _paired(rng, n, draw, kept):
    common = rng.normal(size=n)
    return mean_difference(common + draw(rng, n), common + kept * draw(rng, n), stats.UNBOUNDED)


def _per_token(rng, n, draw, sigma):
    tokens = np.ceil(rng.lognormal(3, sigma, n))
    return stats.ratio(tokens * draw(rng, n), tokens)


def levels(rng, n, firing=1.0):
    return rng.gamma(2, size=n) * (rng.random(n) < firing)


LEFT = {
    "on or off": lambda rng, n, fall: rng.random(n) > fall,
    "partly": lambda rng, n, fall: 1 - _share(rng, n, fall, 5),
    "may rise": lambda rng, n, fall: (1 - fall) * rng.lognormal(-0.32, 0.8, n),
}
"""Ways to draw the share of a level that is left after a fall."""


def _fall(rng, n, fall, left, firing):
    before = levels(rng, n, firing)
    return relative_fall(before, before * left(rng, n, fall))


def _two_falls(rng, n, falls, left, shared):
    """The groups have the same requests, or half of them each."""
    before = levels(rng, n) * (np.ones((2, 1)) if shared else np.arange(n) % 2 == [[0], [1]])
    return stats.sum_of_falls(before * [1 - left(rng, n, fall) for fall in falls], before, (1, -1))


def _pairs(rng, n, r, form):
    """Two columns and their requests."""
    requests = np.repeat(np.arange(n), 3 if form == "repeats" else 1)
    x, noise = 0.8 * rng.normal(size=(2, n))[:, requests] + 0.6 * rng.normal(size=(2, len(requests)))
    y = r * x + (1 - r**2) ** 0.5 * noise
    return np.minimum(x, 0) if form == "ties" else x, y, requests


def _correlation(r, form):
    truth = 6 / np.pi * np.arcsin(r / 2)
    if form == "ties":
        truth = scipy.stats.spearmanr(*_pairs(np.random.default_rng(0), 300_000, r, form)[:2]).statistic
    return Drawn(f"r {r}, {form}", truth, lambda rng, n: stats.correlation(*_pairs(rng, n, r, form)))


@cache
def _weights(n):
    """The data, then resamples of them. With these, `stats.interval` is `stats.bootstrap` without its loop."""
    return np.vstack([np.ones(n), stats.weights(n)[:_RESAMPLES]])


def _cosines(x, y):
    return (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))


def _rank_correlations(x, y):
    return _cosines(*(side.argsort().argsort() - (side.shape[-1] - 1) / 2 for side in (x, y)))


def _of_two_means(statistic, size, r, noise):
    """A figure of two mean vectors, as `direction_cosine` and `attribution_fidelity` are."""
    mix = np.array([[1, 0], [r, (1 - r**2) ** 0.5]])
    means = mix @ np.random.default_rng(size).normal(size=(2, size))

    def sample(rng, n):
        rows = means + noise * np.array([[1, 0], [0.8, 0.6]]) @ rng.normal(size=(n, 2, size))
        found = statistic(*(_weights(n) @ rows[:, side] for side in (0, 1)))
        return stats.interval(found[0], found[1:], n, stats.CORRELATION)

    return Drawn(f"{statistic.__name__}, r {r}, noise {noise}", float(statistic(*means)), sample)


def _bootstrapped(noise):
    figures = (_cosines, 64), (_rank_correlations, 20)
    return [_of_two_means(*figure, r, noise) for figure, r in product(figures, (0, 0.5, 0.98))]


_FALLS = ((0.02, 0.02), (0.5, 0.02), (0.5, 0.5), (0.98, 0.02), (0.98, 0.9))

KINDS = {
    "mean": _means(_MILD),
    "mean, skewed": _means(SKEWED),
    "mean, bounded": [
        Drawn(
            f"{p}, {tight}", p, partial(_mean, draw=partial(_share, p=p, tightness=tight), bounds=stats.SHARE)
        )
        for p, tight in product(ENDS, (0.5, 10))
    ],
    "paired means": [
        Drawn(f"{name} less {kept} of it", (1 - kept) * truth, partial(_paired, draw=draw, kept=kept))
        for (name, (draw, truth)), kept in product((_MILD | SKEWED).items(), (0.2, 1))
    ],
    "pooled ratio": [
        Drawn(f"{name}, lengths {sigma}", truth, partial(_per_token, draw=draw, sigma=sigma))
        for (name, (draw, truth)), sigma in product((_MILD | SKEWED).items(), (0.3, 1))
    ],
    "relative fall": [
        Drawn(
            f"fall {fall}, {name}, firing {firing}", fall, partial(_fall, fall=fall, left=left, firing=firing)
        )
        for fall, (name, left), firing in product(ENDS, LEFT.items(), (0.4, 1))
    ],
    "difference of falls": [
        Drawn(
            f"{falls}, {name}, {shared}",
            falls[0] - falls[1],
            partial(_two_falls, falls=falls, left=left, shared=shared),
        )
        for falls, (name, left), shared in product(_FALLS, LEFT.items(), (True, False))
    ],
    "rank correlation": [
        _correlation(r, form) for r, form in product((0, 0.5, 0.98), ("plain", "ties", "repeats"))
    ],
    "bootstrap": _bootstrapped(noise=0.5),
    "bootstrap, noise twice the signal": _bootstrapped(noise=2),
    "mean, very heavy tail": _means(_HEAVY),
}
