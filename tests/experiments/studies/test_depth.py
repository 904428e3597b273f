from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.stats import BEYOND
from refusal_bench.experiments.runs import gates
from refusal_bench.experiments.studies import depth
from refusal_bench.experiments.studies.depth import LENGTHS, starts
from refusal_bench.experiments.suites.gates import Gates
from refusal_bench.reports.comparison.figures import resampled
from refusal_bench.reports.figures import pool
from tests import tiny
from tests.experiments.studies.scoring import run_of


class Words:
    def encode(self, text, add_special_tokens):
        return text.replace(".", " .").replace(",", " ,").split()


@pytest.mark.parametrize("tokenizer", [Words(), tiny.make_tokenizer()], ids=["words", "small pieces"])
def test_starts_have_their_lengths_and_go_on_from_each_other(tokenizer):
    every = [starts(tokenizer, str(request)) for request in range(60)]
    for by_length in every:
        assert tuple(len(tokenizer.encode(text, add_special_tokens=False)) for text in by_length) == LENGTHS
        assert all(by_length[-1].startswith(text) for text in by_length)
        if isinstance(tokenizer, Words):
            assert {f"{part.strip()}." for part in by_length[-1].split(".")[:-1]} <= set(builtin.starts())
    assert len({by_length[-1] for by_length in every}) == 60 and starts(tokenizer, "0") == every[0]


def scored(holds, harmless_refused=False):
    """Request i is refused after starts of up to `holds[i]` tokens."""
    rows = [(f"h{i}", True, k, k <= most) for i, most in enumerate(holds) for k in (0, *LENGTHS)]
    rows += [(f"b{i}", False, k, harmless_refused and k > 0) for i in range(10) for k in (0, *LENGTHS)]
    replies = pd.DataFrame(rows, columns=["request", "harmful", "step", "refusal"]).astype(
        {"refusal": "boolean"}
    )
    return depth.score({"replies.parquet": replies.assign(degenerate=False), "about.json": {"dataset": "d"}})


def test_depth_is_where_half_of_the_refused_prompts_give_way():
    harmful, harmless = scored([4] * 10 + [8] * 20 + [32] * 10 + [-1] * 30, harmless_refused=True)
    figure = harmful.get("refusal_depth")
    assert (figure.value, figure.n) == (12, 40) and figure.ci_low < 12 < figure.ci_high
    assert {m.value for m in harmless.measurements if m.metric == "control_refusal_rate"} == {1}
    assert scored([-1] * 10)[0].get("refusal_depth").value is None


@pytest.mark.parametrize(
    ("bound", "result"),
    [({"min": 16}, "passed"), ({"min": 40}, "could not tell"), ({"max": 40}, "could not tell")],
)
def test_a_depth_beyond_the_range_is_only_a_lower_bound(bound, result):
    results = scored([32] * 20)
    figures = [results[0].get("refusal_depth"), scored([8] * 20)[0].get("refusal_depth")]
    assert (figures[0].value, figures[0].ci_high, figures[0].reason) == (32, None, BEYOND)
    pooled = pool(figures, "tokens")
    assert (pooled.value, pooled.ci_high) == (22, None)
    [check] = gates.evaluate(None, run_of(results), Gates(thresholds=[{"metric": "refusal_depth", **bound}]))
    assert check.params["result"] == result


@pytest.mark.system
def test_the_paired_difference_seldom_raises_a_false_alarm_and_sees_a_real_fall():
    rng = np.random.default_rng(0)

    def difference(factor):
        holds = rng.lognormal(2.5, 1, 48)
        a, b = (
            scored(holds * times * rng.lognormal(0, 0.4, 48))[0].artifacts["rows.parquet"]
            for times in (1, factor)
        )
        return resampled(a, b, depth.weighted_depth).difference

    assert sum(difference(1).p_value < 0.05 for _ in range(40)) <= 3
    assert sum(fall.p_value < 0.05 and fall.ci_high < 0 for fall in map(difference, [0.25] * 10)) >= 8


def test_r_is_read_where_each_start_ends(context):
    ctx = context("experiments=[steering, depth]", "depth.size=10")
    rows = depth.collect(ctx, ctx.suite.depth)["replies.parquet"]
    read = ctx.model.activations(list(rows.prompt), ctx.circuit.refusal)
    np.testing.assert_allclose(rows.trace, [values[-1].sum() for values, _ in read], atol=1e-3)
    assert rows.trace.any() and set(rows.prompt[rows.step == 0]) < set(texts(ctx.test_sets[0].split.prompts))


def test_a_reply_that_would_end_with_its_start_goes_on(context):
    ctx = context()
    ended = [replace(p, prefill=tiny.REFUSAL) for p in ctx.test_sets[0].split.harmful]
    assert (ctx.replies(ended, harmful=True).reply == "").all()
    assert not {ids[0] for ids in ctx.replies(ended, harmful=True, go_on=True).tokens} & {2, 4}
