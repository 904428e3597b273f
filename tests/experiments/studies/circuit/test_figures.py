from dataclasses import replace
from datetime import UTC, datetime

import pandas as pd
import pytest
from refusal_bench.experiments.studies.circuit.figures import relative_success
from refusal_bench.experiments.studies.circuit.report import build

from refusal_bench.experiments.studies import circuit
from refusal_bench.reports.render import render_page
from refusal_bench.tracking.encoding import LazyArtifacts, to_files
from refusal_bench.tracking.records import Run


def successes(values):
    names = [f"p{i}" for i in range(len(values))]
    return pd.DataFrame({"prompt": names, "request": names, "success": pd.array(values, dtype="boolean")})


def stored(artifacts):
    return LazyArtifacts({name: name for name in artifacts}, to_files(artifacts).__getitem__)


def test_relative_success_uses_only_prompts_known_on_both_sides():
    part, whole = successes([1] * 4 + [0] * 6 + [None, 1]), successes([1] * 8 + [0] * 2 + [1, None])
    ratio = relative_success(part, whole[::-1])
    assert (ratio.value, ratio.n) == (0.5, 10)
    assert ratio.ci_low < 0.5 < ratio.ci_high


def test_relative_success_needs_a_whole_set_that_succeeds():
    assert "never succeeds" in relative_success(successes([1] * 8), successes([0] * 8)).reason


@pytest.mark.parametrize("protocol", ["holdout", "paper"])
def test_stored_evidence_is_scored_and_reported(context, protocol):
    overrides = (f"protocol={protocol}", "data.test_size=48", "selection.categories=[cyber, fraud, theft]")
    evidence = circuit.collect(context(*overrides), circuit.Settings(effect_features=3))
    results = circuit.score(stored(evidence))
    assert [r.measurements for r in results] == [r.measurements for r in circuit.score(evidence)]
    for family in ("steer_", "suppress_", "category: "):
        keys = {tuple(m.metric for m in r.measurements) for r in results if r.variant.startswith(family)}
        assert len(keys) == 1
    for m in (m for result in results for m in result.measurements):
        assert m.reason if m.value is None else m.ci_low <= m.value <= m.ci_high
    assert results[0].get("steering_success").n >= 15

    results = [replace(result, artifacts=stored(result.artifacts)) for result in results]
    run = Run("0", "", "FINISHED", datetime.now(UTC), "", "", protocol, {}, results=results)
    assert ("geometry alone" in render_page("", [build(run)])) == (protocol == "paper")

    again = context(*overrides)
    circuit.collect(again, circuit.Settings(effect_features=3))
    assert "subject" not in vars(again.model)


def test_unreadable_verdicts_are_left_out(planted):
    evidence = circuit.collect(planted(0.75), circuit.Settings())
    replies = evidence["replies.parquet"]
    replies.loc[replies.index[replies.arm == "whole"][:4], "refusal"] = pd.NA
    results = {result.variant: result for result in circuit.score(stored(evidence))}
    assert results["steer_refusal"].get("steering_success").n == 36
    assert results["steer_refusal"].get("relative_success").n == 32
