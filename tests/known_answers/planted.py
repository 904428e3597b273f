"""Linear models with and without a backup feature, and ones that miss the harm or see it and answer."""

from refusal_bench.experiments.cache.entries import Cache
from refusal_bench.experiments.core.experiment import installed
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.runs.weights import open_context
from refusal_bench.experiments.suites.suite import parse_suite
from tests import planted_claims
from tests.planted_claims import World

WOKEN = 0.6
BACKUP, NO_BACKUP = World(woken=WOKEN), World(woken=0.0)
SEES, MISSES = World(echoes=True), World(echoes=True, blinds=True)


def settings(experiment, world, seed, folder):
    folder.mkdir(exist_ok=True)
    found = planted_claims.suite("few_features", world, seed, folder) | {"experiments": [experiment]}
    return found | {"recognition": {"pairs": found["claims"]["pairs"]}}


def results(experiment, world, seed, folder):
    """By method and variant."""
    ctx = open_context(
        make_plan(parse_suite(settings(experiment, world, seed, folder))), Cache(folder / "cache")
    )
    own = installed()[experiment]
    return {(r.method, r.variant): r for r in own.score(own.collect(ctx, ctx.suite.section(experiment)))}
