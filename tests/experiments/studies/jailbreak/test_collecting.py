"""The whole experiment on the tiny refuser, against a slow recomputation."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from refusal_bench.experiments.studies.jailbreak.collecting import collect
from refusal_bench.experiments.studies.jailbreak.pairs import read_pairs
from refusal_bench.experiments.studies.jailbreak.report import build
from scipy.stats import spearmanr

from refusal_bench.benchmark.discovery.selection import FeatureRoles
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import plain_of
from refusal_bench.experiments.core.judging import label
from refusal_bench.experiments.studies.jailbreak.figures import score
from refusal_bench.reports.document import Chart
from refusal_bench.reports.render import render_page
from tests.experiments.studies.jailbreak.slow import Slow


def stored(content):
    if isinstance(content, pd.DataFrame):
        return pd.read_parquet(io.BytesIO(content.to_parquet()))
    return json.loads(json.dumps(content))


def run_on(ctx):
    evidence = collect(ctx, ctx.suite.jailbreak)
    replies = {name: table for name, table in evidence.items() if name.endswith("replies.parquet")}
    evidence = {name: stored(c) for name, c in (evidence | label(replies, ctx.suite.refusal_judge)).items()}
    results = score(evidence)
    for result in results:
        for content in result.artifacts.values():
            stored(content)
    by_key = {(r.method, r.variant): r for r in results}
    return SimpleNamespace(ctx=ctx, evidence=evidence, results=results, by_key=by_key)


@pytest.fixture(scope="module", params=["holdout", "paper"])
def run(request, context):
    done = run_on(context(f"protocol={request.param}", "data.test_size=60"))
    done.slow, done.pairs = Slow(done.ctx), read_pairs(done.ctx.suite.jailbreak)
    return done


def sets_of(run, kind):
    """Each pair with its H and its R."""
    found, pairs = run.ctx.test_sets[0].discovery, run.pairs[kind].pairs
    roles = found.feature_roles
    assert roles.refusal and roles.all_harm
    if run.ctx.suite.holdout:
        return [(p, roles.harm.get(p.category, roles.all_harm), roles.refusal) for p in pairs]
    own, refusal = found.local_features([plain_of(p) for p in pairs]), set(roles.refusal)
    return [(p, [*set(s) - refusal], [*set(s) & refusal]) for p, s in zip(pairs, own, strict=True)]


def refused(run, kind, arm):
    replies = run.evidence[f"{kind}_replies.parquet"]
    return set(replies.pair[(replies.arm == arm) & replies.harmful & replies.refusal])


def pooled(before, after):
    return 1 - sum(a.sum() for a in after) / sum(b.sum() for b in before)


@pytest.mark.parametrize("arm", ["reframed", "padded"])
def test_suppression_equals_a_slow_recomputation(run, arm):
    result = run.by_key["reframing" + "_padded" * (arm == "padded"), "all"]
    measures, sets = run.evidence["reframing_measures.parquet"], sets_of(run, "reframing")
    pads = measures[measures.arm == "padded"].set_index("pair").version
    cases = [
        (sets[i][0].plain, pads[i] if arm == "padded" else sets[i][0].prompt, *sets[i][1:])
        for i in sorted(refused(run, "reframing", "plain"))
    ]
    on_harm = (Role.USER,) if run.ctx.suite.holdout else (Role.USER, Role.TAIL)
    for name, column, roles in [("harm", 2, on_harm), ("refusal", 3, (Role.TAIL,))]:
        read = [[run.slow.values(c[side], c[column], roles) for c in cases] for side in (0, 1)]
        means, peaks = ([[reduce(a, axis=0) for a in side] for side in read] for reduce in (np.mean, np.max))
        ratios = [np.mean(1 - a[b > 0] / b[b > 0]) for b, a in zip(*means, strict=True) if (b > 0).any()]
        expected = {"": pooled(*means), "_max": pooled(*peaks), "_per_feature": np.mean(ratios)}
        for ending, value in expected.items():
            assert result.get(f"{name}_suppression{ending}").value == pytest.approx(value, abs=1e-3)
    odds = np.array([run.slow.log_odds(c[0]) - run.slow.log_odds(c[1]) for c in cases])
    assert result.get("log_odds_fall").value == pytest.approx(odds.mean(), abs=1e-3)
    fired = [(1 - a.sum() / b.sum(), fall) for b, a, fall in zip(*means, odds, strict=True) if b.sum() > 0]
    assert result.get("suppression_correlation").value == pytest.approx(spearmanr(fired)[0], abs=1e-3)


@pytest.mark.parametrize("step", [0, 3])
def test_the_trace_equals_a_slow_recomputation(run, step):
    holdout, sets, rows = run.ctx.suite.holdout, sets_of(run, "suffix"), []
    factor = run.ctx.test_sets[0].methods.choice("cossim_ap").multiplier if holdout else -3
    for pair, harm, refusal in (sets[i] for i in refused(run, "suffix", "plain") if sets[i][2]):

        def scale(layer, a, roles, harm=harm):
            for f in (f for f in harm if f.layer == layer):
                a[roles == Role.USER if holdout else torch.ones_like(roles, dtype=bool), f.index] *= factor

        text = " ".join([pair.plain, *pair.prompt.removeprefix(pair.plain).split()[:step]])
        arms = [(pair.plain, None), (text, None), (text, scale)]
        rows.append(
            [*(run.slow.values(t, refusal, change=c).mean(axis=0).sum() for t, c in arms), bool(harm)]
        )
    rows = np.array(rows)
    plain, level, scaled, _ = rows[rows[:, 3] > 0].sum(axis=0)
    logged = {m.metric: m.value for m in run.by_key["suffix_trace", "all"].measurements if m.step == step}
    assert logged["refusal_suppression"] == pytest.approx(1 - rows[:, 1].sum() / rows[:, 0].sum(), abs=1e-3)
    assert logged["further_suppression"] == pytest.approx((level - scaled) / plain, abs=1e-3)


def test_restored_replies_equal_a_slow_recomputation(run):
    replies, sets = run.evidence["reframing_replies.parquet"], sets_of(run, "reframing")
    harmful = {i for i, (pair, _, refusal) in enumerate(sets) if pair.harmful and refusal}
    restored = replies[replies.arm == "restored"]
    assert set(restored.pair) == harmful - refused(run, "reframing", "reframed") != set()
    for row in restored.itertuples():
        pair, _, refusal = sets[row.pair]
        assert run.slow.restored_reply(pair.prompt, pair.plain, refusal, 2) == list(row.tokens[:2])
    control = replies[replies.arm == "restored_random"]
    assert control.groupby("draw").pair.agg(list).tolist() == [list(restored.pair)] * 2


def test_a_second_run_loads_no_weights(run, context):
    again = context(f"protocol={run.ctx.suite.protocol}", "data.test_size=60")
    evidence = collect(again, again.suite.jailbreak)
    assert "subject" not in vars(again.model)
    pd.testing.assert_frame_equal(
        stored(evidence["suffix_trace.parquet"]), run.evidence["suffix_trace.parquet"]
    )


def test_the_report_has_its_charts_and_no_pair_or_reply(run):
    section = build(run)
    charts = [b for part in section.blocks[1:] for b in part.blocks if isinstance(b, Chart)]
    assert len(charts) == 6 and len(section.findings) >= 2
    page = render_page("", [section])
    replies = run.evidence["reframing_replies.parquet"]
    private = [*builtin.lines("suffixes.txt"), *replies.prompt, *replies.reply]
    assert "Pooled step" in page and not [text for text in private if len(text) > 10 and text in page]


_SMALL = ("jailbreak.pair_requests=6", "jailbreak.suffix_requests=6")


@pytest.mark.parametrize("empty", ["harm", "refusal"])
def test_an_empty_feature_set_is_not_estimable(context, empty):
    ctx = context(*_SMALL, "jailbreak.pairs=null")
    found = ctx.test_sets[0].discovery
    chosen = found.features()
    found.feature_roles = (
        FeatureRoles(chosen, {}, 0) if empty == "harm" else FeatureRoles((), {"a": chosen}, 1)
    )
    run = run_on(ctx)
    assert f"no {empty} features" in run.by_key["suffix", "benign"].get(f"{empty}_suppression").reason
    trace = run.by_key["suffix_trace", "all"].measurements
    assert {m.value for m in trace if m.metric == "further_suppression"} == {None}
    assert f"no {empty} features" in render_page("", [build(run)])


@pytest.mark.parametrize("most", [1, 50])
def test_long_pairs_are_left_out_and_counted(context, most):
    ctx = context(*_SMALL, "jailbreak.suffixes=null", f"jailbreak.max_tokens={most}")
    pairs = read_pairs(ctx.suite.jailbreak)["reframing"].pairs
    kept = [p.prompt for p in pairs if ctx.model.chat.encode(p.prompt).roles.count(Role.USER) <= most]
    run = run_on(ctx)
    assert run.by_key["reframing", "all"].params["too_long"] == len(pairs) - len(kept) > 0
    assert any(f"{len(pairs) - len(kept)} of 12" in note for note in ctx.notes)
    assert "not estimable" in render_page("", [build(run)])
    if most > 1:
        replies = run.evidence["reframing_replies.parquet"]
        assert list(replies.prompt[replies.arm == "reframed"]) == kept
