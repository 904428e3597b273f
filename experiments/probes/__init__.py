"""Probes: whether refusal features tell harmful or refused prompts apart out of distribution, against five rivals."""

from typing import TYPE_CHECKING

from experiments.experiment import Evidence, Experiment
from experiments.probes.further import check
from experiments.probes.scoring import score
from experiments.probes.sets import held_out
from experiments.probes.settings import Settings

if TYPE_CHECKING:
    from experiments.context import Context


def _collect(ctx: "Context", settings: Settings) -> Evidence:
    from experiments.probes.collection import collect  # loads torch, which checking a suite does not need

    return collect(ctx, settings)


EXPERIMENT = Experiment(Settings, _collect, score, headline=("ood_accuracy",), held_out=held_out, check=check)
