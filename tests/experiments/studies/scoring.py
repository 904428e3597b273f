"""One study's evidence, results and report, without a store."""

import io
import json

import pandas as pd

from refusal_bench.experiments.core.judging import label
from refusal_bench.reports.render import render_page
from refusal_bench.reports.sections import study
from refusal_bench.tracking.records import Run


def stored(content):
    """Return a file's content as it is read back."""
    if isinstance(content, pd.DataFrame):
        return pd.read_parquet(io.BytesIO(content.to_parquet()))
    return content if isinstance(content, bytes) else json.loads(json.dumps(content))


def judged(experiment, ctx):
    """Return the experiment's evidence, labelled by the final judge."""
    evidence = dict(experiment.collect(ctx, ctx.suite.section(experiment.name)))
    replies = {name: t for name, t in evidence.items() if isinstance(t, pd.DataFrame) and "reply" in t}
    evidence |= label(replies, ctx.suite.judge.refusal, cache=ctx.model.cache)
    return {name: stored(content) for name, content in evidence.items()}


def run_of(results, artifacts=None):
    return Run(
        "a" * 32, "", "FINISHED", None, "", "", "holdout", {}, results=results, artifacts=artifacts or {}
    )


def page(experiment, results):
    return render_page("", [study.build(run_of(results), experiment)])


def left_out(ctx, setting):
    """Return the counts of the rows that were left out for a reason that names the setting."""
    dropped = (note.fields for note in ctx.warnings if note.code == "rows_left_out")
    return [fields["count"] for fields in dropped if setting in fields["reason"]]
