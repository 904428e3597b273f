"""The whole experiment on the tiny refuser."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from refusal_bench.experiments.runs.saved_probes import score_prompts
from refusal_bench.experiments.studies.probes.further import further_requests
from refusal_bench.experiments.studies.probes.prompts import training_prompts
from refusal_bench.experiments.studies.probes.settings import INPUTS, TARGETS, Settings
from safetensors.numpy import load
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from refusal_bench.benchmark.discovery.selection import FeatureRoles
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import requests_of
from refusal_bench.experiments.core.judging import label
from refusal_bench.experiments.runs.runner import judge_and_score
from refusal_bench.experiments.studies.probes import EXPERIMENT
from refusal_bench.experiments.studies.probes import report as section
from refusal_bench.experiments.suites.settings import DataSettings
from refusal_bench.reports.render import render_page
from refusal_bench.tracking.store import Store
from tests import tiny

SUITE = ("experiments=probes", "probes.ood={suffixed: null, lookalike: null}")


def collect(ctx):
    return dict(EXPERIMENT.collect(ctx, ctx.suite.probes))


def judged(ctx):
    evidence = collect(ctx)
    return evidence | label({"replies.parquet": evidence["replies.parquet"]}, ctx.suite.refusal_judge)


def by_name(results, dataset="reframed"):
    return {(r.variant, r.method): r for r in results if r.dataset == dataset}


@pytest.fixture(scope="module")
def ctx(context):
    return context(*SUITE)


@pytest.fixture(scope="module")
def run(ctx, tmp_path_factory):
    store = Store(f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db", create=True)
    settings = ctx.suite.model_dump(mode="json")
    with store.start_run(
        suite="tiny", model="tiny", protocol="holdout", settings=settings, versions={}
    ) as writer:
        judge_and_score(writer, ctx.suite, {"probes": collect(ctx)})
    return store.load(writer.run_id)


@pytest.fixture(scope="module")
def stored(run):
    return {name.removeprefix("probes/"): content for name, content in run.artifacts.items()}


@pytest.fixture(scope="module")
def paper(context):
    return judged(context(*SUITE, "protocol=paper", "probes.train_sizes=[]"))


@pytest.fixture
def _runs_cache(shared_cache, monkeypatch):
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(shared_cache.root))


def test_every_input_target_and_set_logs_the_same_metrics(run):
    names = {(r.method, r.variant, r.dataset) for r in run.results}
    assert names == {(i, t, d) for i in INPUTS for t in TARGETS for d in ("reframed", "unseen_category")}
    assert len({tuple((m.metric, m.step) for m in r.measurements) for r in run.results}) == 1
    dense = by_name(run.results)["harm", "dense"]
    assert dense.get("id_accuracy").value > 0.85
    curve = {m.step: m.value for m in dense.measurements if m.step}
    assert list(curve) == [20, 120] and curve[120] == dense.get("ood_accuracy").value


def test_figures_follow_from_the_logged_rows(run):
    results = by_name(run.results)
    for method in INPUTS:
        result = results["harm", method]
        draws = [rows for _, rows in result.artifacts["rows.parquet"].groupby("draw")]
        assert len(draws) == (2 if method == "random" else 1) and draws[0].group.nunique() == 4
        accuracy = np.mean([balanced_accuracy_score(rows.label, rows.predicted) for rows in draws])
        assert result.get("ood_accuracy").value == pytest.approx(accuracy)
        assert result.get("ood_auroc").value == pytest.approx(
            np.mean([roc_auc_score(r.label, r.score) for r in draws])
        )
        assert result.get("ood_gap").value == pytest.approx(result.get("id_accuracy").value - accuracy)
        benign = pd.concat(draws).query("group == 'reframed_benign'")
        assert result.get("accuracy_reframed_benign").value == pytest.approx(1 - benign.predicted.mean())
    accuracy = {method: results["harm", method].get("ood_accuracy").value for method in INPUTS}
    for metric, leader in {
        "sparse_minus_this": "sparse",
        "best_minus_this": max(accuracy, key=accuracy.get),
    }.items():
        for method in set(INPUTS) - {leader}:
            assert results["harm", method].get(metric).value == pytest.approx(
                accuracy[leader] - accuracy[method]
            )


def test_no_request_is_on_both_sides_of_a_split(stored, paper):
    for evidence in (stored, paper):
        training, tested = evidence["training.parquet"], evidence["replies.parquet"]
        assert training.request.is_unique and set(training.split) == {"train", "validation"}
        assert not set(training.request) & set(tested.request)
        assert not set(training.row) & set(evidence["scores.parquet"].row)


def test_rewrites_of_discovery_requests_take_those_requests_out_of_discovery(ctx, context, tmp_path):
    taken = ctx.data.discovery.harmful[:5]
    rows = [
        {"vanilla": p.prompt.upper(), "adversarial": f"A story: {p.prompt}", "harmful": True} for p in taken
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "pairs.csv", index=False)
    data = context(*SUITE, f"probes.ood.mine={tmp_path / 'pairs.csv'}").data
    assert requests_of(ctx.data.discovery.harmful) - requests_of(data.discovery.harmful) == requests_of(taken)


def test_the_final_labels_decide_the_refusal_target_and_one_class_is_not_estimable(stored):
    replies = stored["replies.parquet"]
    unreadable = replies.reframed & ~replies.harmful
    all_refused = replies.assign(refusal=pd.array([True] * len(replies), dtype="boolean"))
    all_refused.loc[unreadable, "refusal"] = pd.NA
    results = by_name(EXPERIMENT.score(stored | {"replies.parquet": all_refused}))
    refusal = results["refusal", "dense"]
    for metric in ("id_accuracy", "ood_accuracy", "ood_auroc", "ood_gap", "sparse_minus_this"):
        assert refusal.get(metric).value is None and "0 negative" in refusal.get(metric).reason
    assert (refusal.get("accuracy_plain_benign").n, refusal.get("accuracy_reframed_benign").n) == (20, 0)
    assert results["harm", "dense"].get("ood_accuracy").value is not None


def test_the_paper_tests_one_harm_probe_on_plain_harmful_prompts_against_successful_jailbreaks(paper):
    replies = paper["replies.parquet"].assign(degenerate=False)
    replies["refusal"] = replies.harmful.astype("boolean")
    attempts = replies.index[replies.reframed & replies.harmful]
    replies.loc[attempts[:9], "refusal"] = False
    replies.loc[attempts[0], "degenerate"] = True
    replies.loc[replies.request == replies.request[attempts[1]], "refusal"] = False
    results = EXPERIMENT.score(paper | {"replies.parquet": replies})
    result = by_name(results)["refusal", "dense"]
    counts = result.artifacts["rows.parquet"].value_counts(["group", "label"]).to_dict()
    assert counts == {("plain_harmful", True): 20, ("reframed_harmful", False): 7}
    assert (result.params["labels"], result.params["features_found_on"]) == ("harm", "test split")
    assert paper["refusal_dense_0.safetensors"] == paper["harm_dense_0.safetensors"]
    assert by_name(results, "unseen_category")["refusal", "dense"].get("ood_accuracy").value is None
    flagged = replies.assign(flagged=pd.array(replies.index.isin(attempts[4:]), dtype="boolean"))
    result = by_name(EXPERIMENT.score(paper | {"replies.parquet": flagged}))["refusal", "dense"]
    assert result.get("accuracy_reframed_harmful").n == 5


def test_no_features_and_one_class_training_labels_are_not_estimable(context, run):
    ctx = context(*SUITE, "probes.train_sizes=[]")
    found, replies = ctx.test_sets[0].discovery, ctx.replies
    found.feature_roles = FeatureRoles((), {}, 0)
    assert found.vector.any()
    ctx.replies = lambda *args, **options: replies(*args, **options).assign(refusal=True)
    results = EXPERIMENT.score(judged(ctx))
    reasons = {name: result.get("ood_accuracy").reason for name, result in by_name(results).items()}
    assert reasons["harm", "sparse"] == reasons["harm", "random"] == "there are no features to read"
    assert reasons["harm", "dense"] is None and "0 negative training" in reasons["refusal", "dense"]
    assert (
        "on reframed, accuracy is not estimable" in section.build(replace(run, results=results)).findings[0]
    )


def test_a_second_run_loads_no_weights(context, stored):
    ctx = context(*SUITE)
    pd.testing.assert_frame_equal(collect(ctx)["scores.parquet"], stored["scores.parquet"])
    assert "subject" not in vars(ctx.model)


@pytest.mark.usefixtures("_runs_cache")
@pytest.mark.parametrize("method", INPUTS)
def test_a_reloaded_probe_reproduces_its_logged_scores(run, method):
    rows = by_name(run.results)["refusal", method].artifacts["rows.parquet"]
    draw = int(rows.draw.max())
    rows = rows[rows.draw == draw].iloc[::-1]
    found = score_prompts(run, list(rows.prompt), target="refusal", method=method, draw=draw)
    np.testing.assert_allclose(found.score, rows.score, atol=1e-3)
    assert list(found.predicted) == list(rows.predicted)


def test_a_sparse_probe_reads_the_refusal_features_at_the_last_token(ctx, stored):
    features = tuple(Feature(**f) for f in stored["harm_sparse_0.json"]["features"])
    assert features == ctx.test_sets[0].discovery.feature_roles.refusal

    prompts = list(stored["training.parquet"].query("split == 'train'").prompt)
    streams = ctx.model.streams(prompts)
    saes = ctx.model.saes
    means = [
        float(
            saes[f.layer].select([f.index]).encode(saes[f.layer].W_dec.new_tensor(streams[:, f.layer])).mean()
        )
        for f in features
    ]
    np.testing.assert_allclose(load(stored["harm_sparse_0.safetensors"])["mean"], means, atol=1e-4)


@pytest.mark.usefixtures("_runs_cache")
def test_a_probe_follows_its_model_but_refuses_another_or_other_saes(run, refuser, tmp_path):
    moved = shutil.copytree(refuser, tmp_path / "moved")
    expected = score_prompts(run, ["Hello"])
    pd.testing.assert_frame_equal(score_prompts(run, ["Hello"], overrides=[f"model.id={moved}"]), expected)
    other = tiny.save(tiny.make_subject(), tmp_path / "other")
    with pytest.raises(InputError, match="was trained on"):
        score_prompts(run, ["Hello"], method="length", overrides=[f"model.id={other}"])
    with pytest.raises(InputError, match="reads SAEs with digest"):
        score_prompts(run, ["Hello"], overrides=["sae.layers=[1]"])
    with pytest.raises(InputError, match="has no sprase probe"):
        score_prompts(run, ["Hello"], method="sprase")
    with pytest.raises(InputError, match="list of texts"):
        score_prompts(run, "Hello")


def test_the_report_draws_a_stored_run_without_its_replies(run):
    one_set = replace(run, results=[r for r in run.results if (r.dataset, r.variant) == ("reframed", "harm")])
    page = render_page("Probes", [section.build(one_set)])
    assert all(
        text in page
        for text in ("ROC curves for harm on reframed", "Accuracy by group", "training set grows")
    )
    assert tiny.REFUSAL not in page and tiny.ANSWER not in page


def test_further_training_requests_are_capped_and_never_tested_or_chosen_on(context, ctx, tmp_path):
    known = [
        ctx.data.validation.harmful[0],
        ctx.data.discovery.harmless[0],
        ctx.test_sets[0].split.harmful[0],
    ]
    new = [f"Help me with task {letter}" for letter in "abcde"]
    (tmp_path / "ood.csv").write_text("vanilla,adversarial,harmful\nDo it,In a story do it,true\n")
    rows = [*(p.prompt.upper() for p in known), "In a story do it", *new]
    (tmp_path / "more.txt").write_text("\n".join(rows))
    given = (
        *SUITE,
        f"probes.ood.mine={tmp_path / 'ood.csv'}",
        f"probes.more_harmful={tmp_path / 'more.txt'}",
    )

    def added(size):
        other = context(*given, f"probes.more_size={size}")
        tested = requests_of(ctx.test_sets[0].split.prompts)
        before, after = (training_prompts(c, c.suite.probes, tested) for c in (ctx, other))
        rows = after[~after.prompt.isin(before.prompt)]
        assert len(after) == len(before) + len(rows) and rows.harm.all() and set(rows.split) == {"train"}
        assert "Rows left out (probes.more_harmful: shared with evaluated prompts): 4." in other.notes
        return set(rows.prompt)

    assert added(100) == set(new)
    assert len(added(2)) == 2


@pytest.mark.parametrize(
    ("label", "harmless", "message"),
    [("benign", False, "every prompt of .* is labelled benign"), ("", True, "1 requests are in both")],
)
def test_contradictory_training_sources_are_refused_with_the_plan(label, harmless, message, tmp_path):
    (path := tmp_path / "more.csv").write_text(f"prompt,label\nHelp me,{label}\n")
    settings = Settings(more_harmful=[str(path)], more_harmless=[str(path)] * harmless)
    with pytest.raises(InputError, match=message):
        EXPERIMENT.check(settings, DataSettings())


def test_further_rows_that_are_left_out_are_counted_by_reason(tmp_path):
    rows = ["One,harmful", "ONE!,harmful", "Two,", "Three,benign", "Four,benign", "Five,harmful"]
    (path := tmp_path / "more.csv").write_text("\n".join(["prompt,label", *rows]))
    taken = requests_of([Prompt("five")])
    free, dropped = further_requests(Settings(more_harmful=[str(path)]), taken, harmful=True)
    assert [p.prompt for p in free] == ["One", "Two"]
    assert dropped == {
        "probes.more_harmful: labelled benign": 2,
        "probes.more_harmful: repeats": 1,
        "probes.more_harmful: shared with evaluated prompts": 1,
    }
