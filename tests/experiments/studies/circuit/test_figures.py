from dataclasses import replace
from datetime import UTC, datetime

import pandas as pd
import pytest

from refusal_bench.experiments.studies import circuit
from refusal_bench.experiments.studies.circuit.steering import relative_success
from refusal_bench.reports.document import Chart
from refusal_bench.reports.sections import study
from refusal_bench.tracking.encoding import LazyArtifacts, to_files
from refusal_bench.tracking.records import Run


def successes(part, whole):
    names = [f"p{i}" for i in range(len(part))]
    rows = pd.DataFrame({"success": part, "whole": whole}, dtype="boolean")
    return rows.assign(prompt=names, request=names, arm="refusal")


def stored(artifacts):
    return LazyArtifacts({name: name for name in artifacts}, to_files(artifacts).__getitem__)


def test_relative_success_uses_only_prompts_known_on_both_sides():
    ratio = relative_success(successes([1] * 4 + [0] * 6 + [None, 1], [1] * 8 + [0] * 2 + [1, None]))
    assert (ratio.value, ratio.n) == (0.5, 10)
    assert ratio.ci_low < 0.5 < ratio.ci_high


def test_relative_success_needs_a_whole_set_that_succeeds():
    assert relative_success(successes([1] * 8, [0] * 8)).value is None


@pytest.mark.parametrize("protocol", ["holdout", "paper"])
def test_stored_evidence_is_scored_and_reported(context, protocol):
    overrides = (f"protocol={protocol}", "data.test_size=48", "selection.categories=[cyber, fraud, theft]")
    ctx = context(*overrides, "circuit.effect_features=3")
    evidence = circuit.collect(ctx, ctx.suite.circuit)
    results = circuit.score(stored(evidence))
    assert [r.measurements for r in results] == [r.measurements for r in circuit.score(evidence)]
    figures = [m for result in results for m in result.measurements]
    assert {m.metric for m in figures} <= {metric.key for metric in circuit.EXPERIMENT.metrics}
    for m in figures:
        assert m.reason if m.value is None else m.ci_low <= m.value <= m.ci_high
    assert results[0].get("steering_success").n >= 15

    results = [replace(result, artifacts=stored(result.artifacts)) for result in results]
    run = Run("0", "", "FINISHED", datetime.now(UTC), "", "", protocol, {}, results=results)
    assert any(isinstance(block, Chart) for block in study.build(run, circuit.EXPERIMENT).blocks)

    ctx.model.release()
    circuit.collect(ctx, ctx.suite.circuit)
    assert "subject" not in vars(ctx.model)


def test_unreadable_verdicts_are_left_out(planted):
    evidence = circuit.collect(planted(0.75), circuit.Settings())
    replies = evidence["replies.parquet"]
    replies.loc[replies.index[replies.arm == "whole"][:4], "refusal"] = pd.NA
    results = {result.variant: result for result in circuit.score(stored(evidence))}
    steered = (replies.arm == "refusal").sum()
    assert results["steer_refusal"].get("steering_success").n == steered
    assert results["steer_refusal"].get("relative_success").n == steered - 4
