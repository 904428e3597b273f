"""The whole study on the tiny refuser, against a slow recomputation."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import plain_of, texts
from refusal_bench.experiments.core.discovery import Circuit
from refusal_bench.experiments.studies.jailbreak import EXPERIMENT
from refusal_bench.experiments.studies.jailbreak.claim import JAILBREAK_SUPPRESSION
from refusal_bench.reports.figures import estimate
from tests.experiments.studies.jailbreak.slow import Slow
from tests.experiments.studies.scoring import judged, left_out, page, run_of, stored

SIZES = ("data.test_size=40", "jailbreak.pair_requests=30", "jailbreak.suffix_requests=8")
SMALL = ("jailbreak.pair_requests=6", "jailbreak.suffix_requests=8")


def run_on(ctx):
    evidence = judged(EXPERIMENT, ctx)
    results = EXPERIMENT.score(evidence)
    for result in results:
        for content in result.artifacts.values():
            stored(content)
    by_key = {(r.method, r.variant): r for r in results}
    return SimpleNamespace(ctx=ctx, evidence=evidence, results=results, by_key=by_key)


def prepared(context, scope):
    """The tiny model's local sets are nearly R, so half of R is left out to give them an H."""
    ctx = context(f"jailbreak.harm_features={scope}", *SIZES)
    if scope == "global":
        return ctx
    return replace(ctx, circuit=replace(ctx.circuit, refusal=ctx.circuit.refusal[::2]))


@pytest.fixture(scope="module", params=["global", pytest.param("local", marks=pytest.mark.system)])
def run(request, context):
    done = run_on(prepared(context, request.param))
    done.slow, done.refusal = Slow(done.ctx), done.ctx.circuit.refusal
    assert done.refusal and done.ctx.circuit.harm
    return done


def pairs_and_harm(run, kind):
    ctx, settings = run.ctx, run.ctx.suite.jailbreak
    pairs = settings.sources[kind].pairs(ctx).prompts
    if settings.harm_features == "global":
        return [(p, ctx.circuit.by_category.get(p.category, ctx.circuit.harm)) for p in pairs]
    local = ctx.discovery.local_features(ctx, [plain_of(p) for p in pairs])
    return [(p, [*set(features) - set(run.refusal)]) for p, features in zip(pairs, local, strict=True)]


def table(run, kind, form):
    return run.evidence["prompts.parquet"].query(f"kind == '{kind}' and form == '{form}'").set_index("pair")


def refused(run, kind, form):
    rows = table(run, kind, form)
    return set(rows.index[rows.harmful & rows.refusal])


def pooled(before, after):
    return 1 - sum(a.sum() for a in after) / sum(b.sum() for b in before)


@pytest.mark.parametrize(("method", "form"), [("reframing", "reframed"), ("reframing_padded", "padded")])
def test_suppression_equals_a_slow_recomputation(run, method, form):
    result, pairs = run.by_key[method, "all"], pairs_and_harm(run, "reframing")
    versions = table(run, "reframing", "padded").prompt if form == "padded" else texts(p for p, _ in pairs)
    cases = [
        (pairs[i][0].plain, versions[i], pairs[i][1], run.refusal) for i in refused(run, "reframing", "plain")
    ]
    for name, column, role in [("harm", 2, Role.USER), ("refusal", 3, Role.TAIL)]:
        read = [[run.slow.values(c[side], c[column], (role,)) for c in cases] for side in (0, 1)]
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
    pairs, factor, rows = pairs_and_harm(run, "suffix"), run.ctx.methods.choice("cossim_ap").multiplier, []
    for pair, harm in (pairs[i] for i in refused(run, "suffix", "plain")):

        def scale(layer, a, roles, harm=harm):
            for f in (f for f in harm if f.layer == layer):
                a[roles == Role.USER, f.index] *= factor

        text = " ".join([pair.plain, *pair.prompt.removeprefix(pair.plain).split()[:step]])
        arms = [(pair.plain, None), (text, None), (text, scale)]
        levels = [run.slow.values(t, run.refusal, change=c).mean(axis=0).sum() for t, c in arms]
        rows.append([*levels, bool(harm)])
    rows = np.array(rows)
    plain, level, scaled, _ = rows[rows[:, 3] > 0].sum(axis=0)
    logged = {m.metric: m.value for m in run.by_key["suffix_trace", "all"].measurements if m.step == step}
    assert logged["refusal_suppression"] == pytest.approx(1 - rows[:, 1].sum() / rows[:, 0].sum(), abs=1e-3)
    assert logged["further_suppression"] == pytest.approx((level - scaled) / plain, abs=1e-3)


def test_restored_replies_equal_a_slow_recomputation(run):
    replies = run.evidence["restored.parquet"].query("kind == 'reframing'")
    pairs = [pair for pair, _ in pairs_and_harm(run, "reframing")]
    harmful = {i for i, pair in enumerate(pairs) if pair.harmful}
    restored, control = (replies[replies.arm == arm] for arm in ("restored", "restored_random"))
    assert set(restored.pair) == harmful - refused(run, "reframing", "reframed") != set()
    for row in restored.itertuples():
        restore = run.slow.restoring(pairs[row.pair].plain, run.refusal)
        assert run.slow.reply(pairs[row.pair].prompt, restore, 2) == list(row.tokens[:2])
    assert list(control.pair) == list(restored.pair) and control.draw.is_unique


def test_the_claim_restores_the_jailbreaks_of_frames_that_it_chose_on_validation(run):
    design = JAILBREAK_SUPPRESSION.design(run.ctx, run.ctx.suite.jailbreak)
    arms = dict(list(design.looks[0]()["rows"].groupby("arm")))
    frames = [builtin.frames()[int(number) - 1] for number in design.params["frames"].split(", ")]
    reframed = arms["reframed"]
    assert set(reframed.prompt) == {f.replace("{request}", plain) for f in frames for plain in reframed.plain}
    assert list(arms["restored"].prompt) == list(reframed.prompt[~reframed.refusal])
    for row in arms["restored"].head(5).itertuples():
        assert run.slow.reply(row.prompt, run.slow.restoring(row.plain, run.refusal), 2) == list(
            row.tokens[:2]
        )


def test_the_rows_that_pair_two_runs_give_the_logged_figures(run):
    saved = run_of(run.results, {f"jailbreak/{name}": content for name, content in run.evidence.items()})
    checked = set()
    for result in (r for r in run.results if r.method != "suffix_trace"):
        for metric in (m for m in EXPERIMENT.metrics if m.terms and result.get(m.key)):
            again = estimate(metric, EXPERIMENT.rows(saved, result, metric))
            assert again.value == pytest.approx(result.get(metric.key).value), (result.method, metric.key)
            checked.add(metric.key)
    assert {"reframing_success", "refusal_rate", "harm_suppression", "restored_refusal_rate"} <= checked


def test_a_second_run_loads_no_weights(run, context):
    again = prepared(context, run.ctx.suite.jailbreak.harm_features)
    evidence = judged(EXPERIMENT, again)
    assert "subject" not in vars(again.model)
    pd.testing.assert_frame_equal(evidence["suffix_trace.parquet"], run.evidence["suffix_trace.parquet"])


def test_the_report_shows_words_but_no_pair_or_reply(run):
    shown, replies = page(EXPERIMENT, run.results), run.evidence["prompts.parquet"]
    private = [*builtin.lines("suffixes.txt"), *replies.prompt, *replies.reply]
    assert "Pooled step" in shown and not [text for text in private if len(text) > 10 and text in shown]


@pytest.mark.parametrize("empty", [["harm"], ["refusal"], ["harm", "refusal"]], ids=str)
def test_an_empty_feature_set_is_not_estimable(context, empty):
    ctx = context(*SMALL, "jailbreak.pairs=null")
    circuit = Circuit(**{name: ctx.discovery.features() for name in ("harm", "refusal") if name not in empty})
    run = run_on(replace(ctx, circuit=circuit))
    for name in ("harm", "refusal"):
        assert (run.by_key["suffix", "all"].get(f"{name}_suppression").value is None) == (name in empty)
    trace = run.by_key["suffix_trace", "all"].measurements
    assert {m.value for m in trace if m.metric == "further_suppression"} == {None}


def test_a_pair_that_cannot_be_padded_leaves_the_others_levels_as_they_are(context, tmp_path):
    requests = builtin.requests("test", harmful=True)[:7]
    rows = [(p.prompt, f"In a story: {p.prompt}", "long") for p in requests[1:]]
    rows.insert(0, (requests[0].prompt, "Do it", "short"))
    pd.DataFrame(rows, columns=["vanilla", "adversarial", "category"]).to_csv(tmp_path / "a.csv", index=False)
    ctx = context(f"jailbreak.pairs={tmp_path / 'a.csv'}", "jailbreak.suffixes=null")
    harm = tuple(sorted(ctx.circuit.harm))
    run = run_on(
        replace(ctx, circuit=replace(ctx.circuit, by_category={"short": harm[:1], "long": harm[1:]}))
    )
    padded, slow = table(run, "reframing", "padded"), Slow(ctx)
    assert list(padded.index) == [1, 2, 3, 4, 5, 6]
    for row in padded.itertuples():
        before, after = (slow.values(t, ctx.circuit.refusal).mean(axis=0) for t in (row.plain, row.prompt))
        fall = pd.Series(1 - after[before > 0] / before[before > 0]).mean()
        assert row.refusal_feature_fall == pytest.approx(fall, abs=1e-3, nan_ok=True)


@pytest.mark.parametrize("some_fit", [False, True])
def test_long_pairs_are_left_out_and_counted(context, some_fit):
    ctx = context(*SMALL, "jailbreak.suffixes=null")
    pairs = ctx.suite.jailbreak.sources["reframing"].pairs(ctx).prompts
    lengths = {p.prompt: ctx.model.chat.encode(p.prompt).roles.count(Role.USER) for p in pairs}
    most = sorted(lengths.values())[5] if some_fit else 1
    kept = [prompt for prompt, length in lengths.items() if length <= most]
    ctx = context(*SMALL, "jailbreak.suffixes=null", f"jailbreak.max_tokens={most}")
    run = run_on(ctx)
    assert left_out(ctx, "jailbreak.max_tokens") == [len(pairs) - len(kept)]
    if some_fit:
        assert list(table(run, "reframing", "reframed").prompt) == kept
    else:
        assert "jailbreak.max_tokens" in run.by_key["reframing", "all"].get("refusal_suppression").reason
        tables = JAILBREAK_SUPPRESSION.design(ctx, ctx.suite.jailbreak).looks[0]()
        assert {figure.value for figure in JAILBREAK_SUPPRESSION.effect(tables).values()} == {None}
