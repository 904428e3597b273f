import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.experiments.core.experiment import installed
from refusal_bench.experiments.studies import checks, layer_search, sae_quality
from refusal_bench.reports.warnings import POOR_SAE, words
from tests.tiny import make_sae


def test_fidelity_is_the_rank_correlation_of_mean_effects():
    exact, used = np.random.default_rng(0).normal(size=(2, 8, 12))
    index = pd.MultiIndex.from_product(
        [list("abcdefgh"), [1], range(12)], names=["prompt", "layer", "feature"]
    )
    rows = pd.DataFrame({"exact": exact.ravel(), "used": used.ravel()}, index).reset_index()
    estimate = checks.fidelity(rows.assign(request=rows.prompt), "used")
    assert estimate.value == pytest.approx(spearmanr(exact.mean(axis=0), used.mean(axis=0)).statistic)
    assert estimate.n == 8


def test_attribution_follows_the_exact_effects_on_a_real_forward_pass(context):
    ctx = context()
    [result] = checks.score(checks.collect(ctx, ctx.suite.checks))
    assert result.get("attribution_fidelity").value > 0.8


def test_a_resample_that_changes_nothing_chooses_the_same_features(context, monkeypatch):
    ctx = context()
    monkeypatch.setattr(checks.stats, "resample", lambda requests, _: np.arange(len(requests)))
    assert set(checks.collect(ctx, ctx.suite.checks)["selection.json"]["builtin"]["overlaps"]) == {1.0}
    monkeypatch.setattr(checks.stats, "resample", lambda _, rng: rng.integers(5, size=1))
    assert min(checks.collect(ctx, ctx.suite.checks)["selection.json"]["builtin"]["overlaps"]) < 1


def test_the_direction_is_the_difference_of_means_at_the_last_token(context):
    ctx = context()
    discovery, model = ctx.discovery, ctx.model.subject.model

    def mean(prompts):
        runs = [
            model(torch.tensor([t.ids]), output_hidden_states=True) for t in ctx.model.tokens(texts(prompts))
        ]
        return torch.stack([run.hidden_states[2][0, -1] for run in runs]).mean(dim=0)

    np.testing.assert_allclose(
        discovery.vectors[1], mean(discovery.harmful) - mean(discovery.harmless), atol=1e-4
    )
    assert ctx.replies(discovery.harmful, harmful=True).refusal.all()
    [result] = layer_search.score(layer_search.collect(ctx, None))
    assert {m.step for m in result.measurements} == {0, 1, 2, 3}


def quality(context, tmp_path, sae):
    sae.save_model(tmp_path / "sae")
    ctx = context("sae.layers=[1]", f"sae.path={tmp_path / 'sae'}")
    [result] = sae_quality.score(sae_quality.collect(ctx, ctx.suite.sae_quality))
    return {m.metric: m.value for m in result.measurements}, [
        note for note in ctx.warnings if note.code in POOR_SAE
    ]


def test_a_perfect_sae_scores_perfectly(context, tmp_path):
    sae = make_sae(d_sae=80, apply_b_dec_to_input=False).requires_grad_(False)
    both_signs = torch.cat([torch.eye(32), -torch.eye(32), torch.zeros(16, 32)])
    for weight, value in ((sae.W_dec, both_signs), (sae.W_enc, both_signs.T), (sae.b_enc, 0), (sae.b_dec, 0)):
        weight[:] = value
    figures, warnings = quality(context, tmp_path, sae)
    assert figures.pop("dead_share") >= 16 / 80
    assert figures == pytest.approx(
        {"l0": 32, "explained_variance": 1, "loss_recovered": 1, "direction_cosine": 1}, abs=1e-3
    )
    assert warnings == []


def test_an_unfit_sae_draws_plain_warnings_at_once(context, tmp_path):
    sae = make_sae()
    sae.cfg.metadata.l0 = 2
    told = []
    with progress.listening(lambda *_: None, told.append):
        _, warnings = quality(context, tmp_path, sae)
    assert told[-len(warnings) :] == list(map(words, warnings))
    assert [note.code for note in warnings[-2:]] == ["sae_low_variance", "sae_wrong_density"]
    assert warnings[-1].fields["limit"] == 2


@pytest.mark.parametrize(
    ("name", "setting", "metric", "code", "fix"),
    [
        ("checks", "min_fidelity", "attribution_fidelity", "low_fidelity", "checks.prompts"),
        (
            "sae_quality",
            "min_direction_cosine",
            "direction_cosine",
            "sae_misses_direction",
            "sae.train.steps",
        ),
    ],
)
def test_a_figure_under_its_floor_draws_a_warning_that_says_what_to_change(
    context, name, setting, metric, code, fix
):
    def collected(floor):
        ctx, experiment = context(f"{name}.{setting}={floor}"), installed()[name]
        evidence = experiment.collect(ctx, ctx.suite.section(name))
        return [note for note in ctx.warnings if note.code == code], experiment.score(evidence)

    none, results = collected(-1)
    lowest = min(result.get(metric).value for result in results)
    [note], _ = collected(f"{lowest + 1e-6:.9f}")
    assert not none and note.fields["value"] == pytest.approx(lowest) and fix in words(note)
