"""Do the refusal features tell harmful or refused prompts apart out of distribution, better than their rivals?

The paper claims that a probe on R predicts refusal of reframed prompts better than one on the whole stream.
"""

from refusal_bench.experiments.core.experiment import (
    Context,
    Evidence,
    Experiment,
)
from refusal_bench.experiments.studies.probes import figures, sets
from refusal_bench.experiments.studies.probes.claim import SPARSE_PROBES
from refusal_bench.experiments.studies.probes.figures import ACCURACY
from refusal_bench.experiments.studies.probes.sets import Settings
from refusal_bench.experiments.suites.declaration import Names, Sizes, Work
from refusal_bench.reports.view import Finding, PaperTable


def collect(ctx: Context, settings: Settings) -> Evidence:
    from refusal_bench.experiments.studies.probes import fitting  # loads torch

    return fitting.collect(ctx, settings)


def _work(settings: Settings, sizes: Sizes) -> list[Work]:
    tested = 2 * min(settings.size, sizes.test)
    return [Work(len(settings.sets), tested), Work(2 + 4 * len(settings.sets), tested, answers=False)]


def _finding(target: str, predicts: str) -> Finding:
    text = (
        f"On the {{dataset}} prompts, a probe on the refusal features predicts {predicts} with a balanced accuracy of "
        "{share}|, against {control} for one on a whole layer"
    )
    return Finding(ACCURACY.key, "sparse", target, text, control="dense", opens=target == "refusal")


EXPERIMENT = Experiment(
    name="probes",
    settings=Settings,
    collect=collect,
    score=figures.score,
    claims=[SPARSE_PROBES],
    metrics=figures.METRICS,
    title="Probes",
    intro="A probe is a logistic regression on the last prompt token. It learns from plain prompts (in distribution, "
    "ID) whether the model will refuse, or whether the request is harmful, and is tested on other kinds (out of "
    "distribution, OOD). It reads the refusal features (sparse), the layer that validates best (dense), as many "
    "principal axes of that layer (pca), matched random features, or the projection on the refusal direction. If a "
    "probe on the prompt's length or its text does as well, the set shows nothing about the model.",
    findings=[_finding("refusal", "refusal"), _finding("harm", "harm")],
    plotted=[ACCURACY.key],
    step_label="Training prompts",
    shown_params={"n_inputs": "Numbers read", "layer": "Layer"},
    held_out=sets.held_out,
    check=sets.check,
    rows=figures.rows_of,
    paper=figures.PAPER,
    paper_table=PaperTable(
        "Balanced accuracy of probes out of distribution. The sparse probe reads the refusal features.",
        {"dataset": "Data set", "variant": "Target", "method": "Probe"},
        [ACCURACY.key],
        figures.TARGETS,
        ["sparse", "dense", "random"],
    ),
    names=Names(figures.INPUTS, ("sparse",), figures.TARGETS),
    work=_work,
    order=90,
    priority=60,
)
