"""The cases of every experiment's figures, on the tiny refuser, against the figures that `score` gave."""

import pytest

from refusal_bench.experiments.core.experiment import installed
from refusal_bench.experiments.core.judging import label
from refusal_bench.experiments.runs.runner import reply_tables
from refusal_bench.experiments.suites.gates import Rule
from refusal_bench.reports.comparison.figures import figures_of
from refusal_bench.reports.view import views


@pytest.fixture(scope="module")
def figures(context, make_run):
    ctx = context(
        f"experiments={[name for name, e in installed().items() if not e.always]}", "test_new_tokens=12"
    )
    evidence = {name: dict(e.collect(ctx, ctx.suite.section(name))) for name, e in installed().items()}
    for (name, file), table in label(reply_tables(evidence), ctx.suite.judge.refusal).items():
        evidence[name][file] = table
    results = [result for name, e in installed().items() for result in e.score(evidence[name])]
    artifacts = {f"{name}/{file}": content for name in evidence for file, content in evidence[name].items()}
    return figures_of(make_run(results, artifacts=artifacts))


def test_the_cases_add_up_to_the_logged_figure(figures):
    covered = set()
    for key, figure in figures.items():
        if cases := figure.cases():
            sums = cases.terms.sum().to_numpy()
            assert (sums[::2] / sums[1::2]).mean() == pytest.approx(figure.measurement.value, abs=1e-5), key
            covered.add((key.experiment, key.metric))
    assert covered >= {
        ("baseline", "refusal_rate"),
        ("steering", "steering_success"),
        ("steering", "kl_harmless"),
        ("cost", "ce_text"),
        ("cost", "over_refusal_rate"),
        ("induction", "induced_refusal_rate"),
        ("circuit", "steering_success"),
        ("jailbreak", "reframing_success"),
        ("jailbreak", "refusal_suppression"),
        ("probes", "ood_accuracy"),
    }


def test_a_gate_can_name_every_logged_figure(figures):
    for key in figures:
        assert Rule(**key._asdict()).meant_experiment == key.experiment
    assert {key.experiment for key in figures} == {
        name for name, view in views().items() if view.metrics and view.name in installed()
    }
