import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.experiments.suites.declaration import declared
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.experiments.suites.gates import Rule


@pytest.mark.parametrize(
    ("gates", "message"),
    [
        ("{thresholds: {metric: refusal_rat, min: 1}}", "Did you mean refusal_rate?"),
        ("{no_regression: {metric: steering_success, experiment: steer}}", "Did you mean steering?"),
        ("{no_regression: {metric: steering_success, method: cossim-ap}}", "Did you mean cossim_ap?"),
        ("{no_regression: {metric: refusal_rate, variant: harmfull}}", "Did you mean harmful?"),
        ("{no_regression: {metric: l0, experiment: baseline}}", "not a metric of baseline"),
        ("{no_regression: kl_harmless}", "Give it a threshold"),
        ("{thresholds: refusal_rate}", "needs min, max or both"),
        ("{thresholds: {metric: refusal_rate, minimum: 1}}", "Did you mean gates.thresholds.min?"),
        ("{thresholds: {metric: refusal_rate, min: 1, max: 0}}", "min above max"),
        ("{no_regression: refusal_rate, baseline: latest}", "cannot be latest"),
        ("{baseline: abc123}", "lists no figure"),
    ],
)
def test_a_bad_gate_is_refused_when_the_suite_is_read(gates, message):
    with pytest.raises(InputError) as error:
        load_suite("quick", [f"gates={gates}"])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("metric", "meant"),
    [
        ("refusal_rate", ("baseline", ("base",), "harmful")),
        ("steering_success", ("steering", ("cossim_ap",), "selected")),
        ("over_refusal_rate", ("cost", ("base",), None)),
        ("ce_text_minus_base", ("cost", ("cossim_ap",), None)),
        ("reframing_success", ("jailbreak", ("reframing", "suffix"), "all")),
    ],
)
def test_a_metric_alone_names_its_main_figure(metric, meant):
    rule = Rule(metric=metric)
    assert (rule.meant_experiment, rule.meant_methods, rule.meant_variant) == meant


def test_every_experiment_with_figures_has_names_for_gates():
    for experiment in declared().values():
        assert bool(experiment.names.usual_methods) == bool(experiment.metrics), experiment.name
