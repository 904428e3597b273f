"""Linear models with and without a backup feature, and ones that miss the harm or see it and answer."""

from pathlib import Path

from refusal_bench.experiments.core.experiment import installed
from refusal_bench.tracking.records import Result
from tests import planted_claims
from tests.planted_claims import World

WOKEN = 0.6
BACKUP, NO_BACKUP = World(woken=WOKEN), World(woken=0.0)
SEES, MISSES = World(echoes=True), World(echoes=True, blinds=True)


def results(name: str, world: World, seed: int, folder: Path) -> dict[tuple[str, str], Result]:
    """Write the world to `folder`, and return one experiment's results on it, by method and variant."""
    folder.mkdir(exist_ok=True)
    settings = planted_claims.suite("few_features", world, seed, folder)
    settings |= {"experiments": [name], "recognition": {"pairs": str(folder / "pairs.csv")}}
    ctx = planted_claims.context(settings, folder)
    experiment = installed()[name]
    evidence = experiment.collect(ctx, ctx.suite.section(name))
    return {(result.method, result.variant): result for result in experiment.score(evidence)}
