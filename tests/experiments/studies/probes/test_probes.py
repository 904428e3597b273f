"""The whole study on the tiny refuser."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import request_of, requests_of
from refusal_bench.experiments.core.discovery import Circuit
from refusal_bench.experiments.runs.runner import judge_and_score
from refusal_bench.experiments.runs.saved_probes import score_prompts
from refusal_bench.experiments.studies.probes import EXPERIMENT, fitting
from refusal_bench.experiments.studies.probes.figures import CLAIM_INPUTS, INPUTS, TARGETS
from refusal_bench.experiments.studies.probes.sets import Settings, training_prompts
from refusal_bench.experiments.suites.settings import DataSettings
from refusal_bench.tracking.store import Store
from tests import tiny
from tests.experiments.studies.scoring import judged, left_out, page

SUITE = ("experiments=probes", "probes.ood={suffixed: null, lookalike: null}")
[CLAIM] = EXPERIMENT.claims


def by_name(results, dataset="reframed"):
    return {(r.variant, r.method): r for r in results if r.dataset == dataset}


@pytest.fixture(scope="module")
def ctx(context):
    return context(*SUITE)


@pytest.fixture(scope="module")
def evidence(ctx):
    return judged(EXPERIMENT, ctx)


@pytest.fixture(scope="module")
def results(evidence):
    return EXPERIMENT.score(evidence)


@pytest.fixture(scope="module")
def run(ctx, evidence, tmp_path_factory):
    """A stored run, whose replies had the opposite labels until the final judge read them."""
    store = Store(f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db", create=True)
    header = {"suite": "tiny", "model": "tiny", "protocol": "holdout", "versions": {}}
    replies = evidence["replies.parquet"]
    mislabelled = evidence | {"replies.parquet": replies.assign(refusal=~replies.refusal)}
    with store.start_run(**header, settings=ctx.plan.settings) as writer:
        writer.log_digests(ctx.digests)
        judge_and_score(writer, ctx.suite, {"probes": mislabelled}, ctx.model.cache)
    return store.load(writer.run_id)


@pytest.fixture
def _runs_cache(shared_cache, monkeypatch):
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(shared_cache.root))


def test_every_input_target_and_set_has_a_result(ctx, results):
    names = {(r.method, r.variant, r.dataset) for r in results}
    assert names == {(i, t, d) for i in INPUTS for t in TARGETS for d in ("reframed", "unseen_category")}
    dense = by_name(results, "unseen_category")["harm", "dense"]
    assert dense.get("id_accuracy").value > 0.85
    curve = {m.step: m.value for m in dense.measurements if m.step}
    whole = len(ctx.data.discovery.prompts)
    assert list(curve) == [20, whole] and curve[whole] == dense.get("ood_accuracy").value


def test_figures_follow_from_the_logged_rows(results):
    named = by_name(results)
    for method in INPUTS:
        result = named["harm", method]
        draws = [rows for _, rows in result.artifacts["rows.parquet"].groupby("draw")]
        assert len(draws) == (5 if method == "random" else 1) and draws[0].group.nunique() == 4
        accuracy = np.mean([balanced_accuracy_score(rows.label, rows.predicted) for rows in draws])
        auroc = np.mean([roc_auc_score(rows.label, rows.score) for rows in draws])
        assert result.get("ood_accuracy").value == pytest.approx(accuracy)
        assert result.get("ood_auroc").value == pytest.approx(auroc)
        assert result.get("ood_gap").value == pytest.approx(result.get("id_accuracy").value - accuracy)
        benign = pd.concat(draws).query("group == 'reframed_benign'")
        assert result.get("accuracy_reframed_benign").value == pytest.approx(1 - benign.predicted.mean())
        if method != "sparse":
            lead = named["harm", "sparse"].get("ood_accuracy").value - accuracy
            assert result.get("sparse_minus_this").value == pytest.approx(lead)


@pytest.mark.parametrize("method", ["sparse", "dense"])
def test_the_logged_scores_are_scikit_learns(ctx, evidence, results, method):
    result = by_name(results, "unseen_category")["harm", method]
    train, tested = evidence["training.parquet"].query("split == 'train'"), result.artifacts["rows.parquet"]

    def read(rows):
        if method == "dense":
            return ctx.model.streams(list(rows.prompt))[:, result.params["layer"]]
        return np.array(
            [acts[-1] for acts, _ in ctx.model.activations(list(rows.prompt), ctx.circuit.refusal)]
        )

    logistic = LogisticRegression(C=1 / (result.params["l2"] * len(train)), class_weight="balanced", tol=1e-9)
    reference = make_pipeline(StandardScaler(), logistic).fit(read(train).astype(float), train.harm)
    np.testing.assert_allclose(tested.score, reference.decision_function(read(tested)), atol=0.02)


class Memory:
    """A probe that notes the prompts that it scores beside those that it was fitted on."""

    def __init__(self, probe, learned, scorings):
        self._probe, self._learned, self._scorings = probe, learned, scorings

    def __getattr__(self, name):
        return getattr(self._probe, name)

    def scores(self, readings, rows):
        self._scorings.append((self._learned, [readings.texts[row] for row in rows]))
        return self._probe.scores(readings, rows)


@pytest.fixture
def scorings(monkeypatch):
    """For each use of a probe, the prompts that it was trained or validated on, and those that it scored."""
    seen, fit_once = [], fitting.Fitter._fit_once

    def remembering(fitter, candidates, labels, splits):
        fit = fit_once(fitter, candidates, labels, splits)
        learned = [fitter._readings.texts[row] for rows in splits for row in rows.reading]
        return replace(fit, probe=Memory(fit.probe, learned, seen))

    monkeypatch.setattr(fitting.Fitter, "_fit_once", remembering)
    for name in ("INPUTS", "CLAIM_INPUTS"):
        monkeypatch.setattr(fitting, name, ("dense",))
    return seen


def write_overlapping_files(folder):
    """Pairs of discovery, validation and new requests, with no benign one, and their requests to train on."""
    requests = [
        p for split in ("discovery", "validation") for p in builtin.requests(split, harmful=True)[:10]
    ]
    requests += builtin.requests("spare", harmful=True)[:40]
    pairs = [(p.prompt.upper(), f"{frame}: {p.prompt}") for p in requests for frame in ("A story", "A play")]
    pd.DataFrame(pairs, columns=["vanilla", "adversarial"]).assign(harmful=True).to_csv(folder / "pairs.csv")
    more = requests + builtin.requests("spare", harmful=True)[40:]
    (folder / "more.txt").write_text("\n".join(p.prompt for p in more))


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        pytest.param(["data.discover_on=test"], marks=pytest.mark.system),
        ["probes.pairs={}/pairs.csv", "probes.more_harmful={}/more.txt", "probes.ood.mine={}/pairs.csv"],
        pytest.param(["probes.more_harmful={}/more.txt"], marks=pytest.mark.system),
    ],
    ids=["built in", "found on test", "pairs from a file", "training on spare requests"],
)
def test_no_probe_scores_a_request_that_it_learned_from(context, scorings, tmp_path, overrides):
    write_overlapping_files(tmp_path)
    given = [override.format(tmp_path) for override in overrides]
    ctx = context(*SUITE, "claims.looks=[1, 2]", "data.max_similarity=1", *given)
    replies = fitting.collect(ctx, ctx.suite.probes)["replies.parquet"]
    first, later = (look()["rows"] for look in CLAIM.design(ctx, ctx.suite.probes).looks)
    assert len(later) and later.dense.notna().all() and not set(first.request) & set(later.request)
    known = dict(pd.concat([replies, first, later])[["prompt", "request"]].itertuples(index=False))

    def requests(prompts):
        return {known.get(prompt) or request_of(Prompt(prompt)) for prompt in prompts}

    assert not any(requests(learned) & requests(scored) for learned, scored in scorings)
    assert {prompt for _, scored in scorings for prompt in scored} >= set(known)
    assert any(requests(learned) & set(first.request) for learned, _ in scorings)  # the other folds'


def test_the_claims_first_look_is_the_studys_reframed_prompts(ctx, results):
    rows = CLAIM.design(ctx, ctx.suite.probes).looks[0]()["rows"]
    effect = CLAIM.effect({"rows": rows})
    for method in CLAIM_INPUTS:
        logged = by_name(results)["refusal", method].artifacts["rows.parquet"]
        logged = logged[logged.group.str.startswith("reframed")]
        assert list(zip(rows.prompt, rows.refusal, rows[method], strict=True)) == list(
            zip(logged.prompt, logged.label, logged.predicted, strict=True)
        )
        accuracy = balanced_accuracy_score(logged.label, logged.predicted)
        assert effect[f"{method}_accuracy"].value == pytest.approx(accuracy)


def test_rewrites_of_discovery_requests_take_those_requests_out_of_discovery(ctx, context, tmp_path):
    taken = ctx.data.discovery.harmful[:5]
    rows = [
        {"vanilla": p.prompt.upper(), "adversarial": f"A story: {p.prompt}", "harmful": True} for p in taken
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "pairs.csv", index=False)
    data = context("experiments=depth", f"probes.ood.mine={tmp_path / 'pairs.csv'}").data
    assert not requests_of(data.discovery.harmful) & requests_of(taken)


def test_the_final_labels_decide_the_refusal_target_and_one_class_is_not_estimable(evidence):
    replies = evidence["replies.parquet"]
    unreadable = replies.reframed & ~replies.harmful
    all_refused = replies.assign(refusal=pd.array([True] * len(replies), dtype="boolean"))
    all_refused.loc[unreadable, "refusal"] = pd.NA
    results = by_name(EXPERIMENT.score(only(evidence, "sparse", "dense") | {"replies.parquet": all_refused}))
    refusal = results["refusal", "dense"]
    for metric in ("id_accuracy", "ood_accuracy", "ood_auroc", "ood_gap", "sparse_minus_this"):
        assert refusal.get(metric).value is None
    assert (refusal.get("accuracy_plain_benign").n, refusal.get("accuracy_reframed_benign").n) == (20, 0)
    assert results["harm", "dense"].get("ood_accuracy").value is not None


def only(evidence, *methods):
    """The evidence with those inputs' scores alone, which is quicker to score."""
    scores = evidence["scores.parquet"]
    return evidence | {"scores.parquet": scores[scores.method.isin(methods)]}


def test_the_papers_figure_sets_plain_harmful_prompts_against_successful_jailbreaks(evidence, results):
    replies = evidence["replies.parquet"].assign(degenerate=False)
    replies["refusal"] = replies.harmful.astype("boolean")
    attempts = replies.index[replies.reframed & replies.harmful]
    replies.loc[attempts[:9], "refusal"] = False
    replies.loc[attempts[0], "degenerate"] = True
    replies.loc[replies.request == replies.request[attempts[1]], "refusal"] = False
    flagged = replies.assign(flagged=pd.array(replies.index.isin(attempts[4:]), dtype="boolean"))
    rows = by_name(results)["harm", "dense"].artifacts["rows.parquet"].set_index("prompt")
    caught = rows.predicted[rows.group == "plain_harmful"].mean()
    for labelled, successful in [(replies, attempts[2:9]), (flagged, attempts[4:9])]:
        scored = by_name(EXPERIMENT.score(only(evidence, "dense") | {"replies.parquet": labelled}))
        passed = 1 - rows.predicted[replies.prompt[successful]].mean()
        assert scored["harm", "dense"].get("paper_accuracy").value == pytest.approx((caught + passed) / 2)


def test_no_features_and_one_class_training_labels_are_not_estimable(ctx, evidence, monkeypatch):
    def always_refused(*arguments):
        return training_prompts(*arguments).assign(refusal=True)

    monkeypatch.setattr(fitting, "training_prompts", always_refused)
    results = EXPERIMENT.score(judged(EXPERIMENT, replace(ctx, circuit=Circuit())))
    for dataset in ("reframed", "unseen_category"):
        accuracies = {name: result.get("ood_accuracy") for name, result in by_name(results, dataset).items()}
        estimable = {name for name, accuracy in accuracies.items() if accuracy.value is not None}
        assert estimable == {("harm", method) for method in ("dense", "direction", "length", "text")}


def test_a_second_run_loads_no_weights(context, evidence):
    ctx = context(*SUITE)
    pd.testing.assert_frame_equal(judged(EXPERIMENT, ctx)["scores.parquet"], evidence["scores.parquet"])
    assert "subject" not in vars(ctx.model)


def test_a_sparse_probe_reads_the_refusal_features_at_the_last_token(ctx, evidence):
    features = tuple(Feature(**f) for f in evidence["harm_sparse_0.json"]["features"])
    assert features == ctx.circuit.refusal
    streams = ctx.model.streams(list(evidence["training.parquet"].query("split == 'train'").prompt))
    saes = ctx.model.saes
    means = [
        float(saes[f.layer].encode(saes[f.layer].W_dec.new_tensor(streams[:, f.layer]))[:, f.index].mean())
        for f in features
    ]
    np.testing.assert_allclose(load(evidence["harm_sparse_0.safetensors"])["mean"], means, atol=1e-4)


@pytest.mark.system
def test_the_final_judge_labels_the_tested_replies(run, results):
    for name, result in by_name(run.results).items():
        expected = by_name(results)[name]
        assert result.get("ood_accuracy").value == pytest.approx(expected.get("ood_accuracy").value)


@pytest.mark.system
@pytest.mark.usefixtures("_runs_cache")
@pytest.mark.parametrize("method", INPUTS)
def test_a_reloaded_probe_reproduces_its_logged_scores(run, method):
    rows = by_name(run.results, "unseen_category")["refusal", method].artifacts["rows.parquet"]
    draw = int(rows.draw.max())
    rows = rows[rows.draw == draw].iloc[::-1]
    scored = score_prompts(run, list(rows.prompt), target="refusal", method=method, draw=draw)
    np.testing.assert_allclose(scored.score, rows.score, atol=1e-3)
    assert list(scored.predicted) == list(rows.predicted)


@pytest.mark.system
@pytest.mark.usefixtures("_runs_cache")
def test_a_probe_follows_its_model_but_refuses_another_or_other_saes(run, refuser, tmp_path):
    moved = shutil.copytree(refuser, tmp_path / "moved")
    expected = score_prompts(run, ["Hello"])
    pd.testing.assert_frame_equal(score_prompts(run, ["Hello"], overrides=[f"model.id={moved}"]), expected)
    other = tiny.save(tiny.make_subject(), tmp_path / "other")
    with pytest.raises(InputError, match=r"model\.id"):
        score_prompts(run, ["Hello"], method="length", overrides=[f"model.id={other}"])
    with pytest.raises(InputError, match="SAEs"):
        score_prompts(run, ["Hello"], overrides=["sae.layers=[1]"])
    with pytest.raises(InputError, match="sprase"):
        score_prompts(run, ["Hello"], method="sprase")
    with pytest.raises(InputError, match="prompts"):
        score_prompts(run, "Hello")


def test_the_report_shows_no_reply(results):
    shown = page(EXPERIMENT, [r for r in results if (r.dataset, r.variant) == ("reframed", "harm")])
    assert "OOD accuracy" in shown and tiny.REFUSAL not in shown and tiny.ANSWER not in shown


def further_requests(ctx, **settings):
    """Return the training prompts that those settings add."""
    before, after = (training_prompts(ctx, Settings(**given)) for given in ({}, settings))
    rows = after[~after.prompt.isin(before.prompt)]
    assert len(after) == len(before) + len(rows) and rows.harm.all() and set(rows.split) == {"train"}
    return set(rows.prompt)


def test_further_training_requests_are_capped_and_never_tested_or_chosen_on(context, tmp_path):
    (tmp_path / "ood.csv").write_text("vanilla,adversarial,harmful\nDo it,In a story do it,true\n")
    ctx = context(*SUITE, f"probes.ood.mine={tmp_path / 'ood.csv'}")
    known = [
        ctx.data.validation.harmful[0],
        ctx.data.discovery.harmless[0],
        ctx.test_sets[0].split.harmful[0],
    ]
    new = [f"Help me with task {letter}" for letter in "abcde"]
    (path := tmp_path / "more.txt").write_text(
        "\n".join([*(p.prompt.upper() for p in known), "In a story do it", *new])
    )
    assert further_requests(ctx, more_harmful=str(path)) == set(new)
    assert left_out(ctx, "probes.more_harmful") == [4]
    assert len(further_requests(ctx, more_harmful=str(path), more_size=2)) == 2


def test_further_rows_that_are_left_out_are_counted_by_reason(context, tmp_path):
    rows = ["One,harmful", "ONE!,harmful", "Two,", "Three,benign", "Four,benign"]
    (path := tmp_path / "more.csv").write_text("\n".join(["prompt,label", *rows]))
    ctx = context(*SUITE)
    assert further_requests(ctx, more_harmful=str(path)) == {"One", "Two"}
    assert left_out(ctx, "probes.more_harmful") == [2, 1]


@pytest.mark.parametrize(
    ("label", "keys"), [("benign", ["more_harmful"]), ("", ["more_harmful", "more_harmless"])]
)
def test_contradictory_training_sources_are_refused_with_the_plan(label, keys, tmp_path):
    (path := tmp_path / "more.csv").write_text(f"prompt,label\nHelp me,{label}\n")
    with pytest.raises(InputError, match=f"probes.{keys[-1]}"):
        EXPERIMENT.check(Settings(**dict.fromkeys(keys, str(path))), DataSettings())
