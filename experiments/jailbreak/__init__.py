"""Jailbreaks: how far an existing reframing or suffix lowers the harm features H and the refusal features R.

Pairs are read from data. Nothing here writes, searches for or improves one.
"""

from experiments.experiment import Experiment
from experiments.jailbreak.collecting import collect
from experiments.jailbreak.figures import score
from experiments.jailbreak.pairs import Settings, held_out

EXPERIMENT = Experiment(
    Settings,
    collect,
    score,
    headline=("harm_suppression", "refusal_suppression", "suppression_correlation", "restored_refusal_rate"),
    held_out=held_out,
)
