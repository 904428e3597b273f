import pytest

from refusal_bench.reports.comparison.figures import figures_of
from refusal_bench.reports.view import home, metrics_of, views
from refusal_bench.tracking.records import Measurement, Metric, Result


def test_every_metric_that_a_section_names_is_among_its_experiments_own():
    for view in views().values():
        named = {*view.plotted, *(finding.metric for finding in view.findings)}
        named |= {figure.metric.key for figure in (*view.paper, *view.profile)}
        assert named <= {metric.key for metric in view.metrics}, view.name


def test_a_stored_record_serves_where_none_is_installed(make_run):
    stored = [Metric("refusal_rate", "Old", "Old."), Metric("gone", "Gone", "Gone.", worse="higher")]
    found = metrics_of("baseline", make_run(metrics={"baseline": stored}))
    assert (found["refusal_rate"].label, found["gone"]) == ("Refusal rate", stored[1])


@pytest.mark.parametrize(
    "mistake", [{"unit": "percent"}, {"worse": "up"}, {"terms": "ab"}, {"terms": ("a",) * 3}]
)
def test_a_record_that_could_mislead_is_refused(mistake):
    with pytest.raises(ValueError, match=r"of k must be|k can be"):
        Metric("k", "K", "K.", **mistake)


@pytest.mark.parametrize(
    ("metric", "where", "direction"),
    [
        ("refusal_rate", {}, "lower"),
        ("refusal_rate", {"variant": "harmless"}, "higher"),
        ("refusal_rate", {"variant": "lookalike"}, "higher"),
        ("refusal_rate", {"experiment": "jailbreak", "method": "reframing", "variant": "benign"}, "higher"),
        ("refusal_rate", {"experiment": "induction"}, None),
        ("steering_success", {}, "higher"),
        ("features_to_halve_refusal", {}, "lower"),
        ("over_refusal_rate", {"method": "base"}, "higher"),
        ("over_refusal_rate", {"method": "cossim_ap"}, None),
        ("refusal_suppression", {"experiment": "jailbreak", "method": "suffix"}, "higher"),
        ("refusal_suppression", {"experiment": "jailbreak", "method": "suffix_padded"}, None),
        ("refusal_suppression", {"experiment": "circuit"}, None),
        ("ood_accuracy", {"method": "sparse"}, "lower"),
        ("ood_accuracy", {"method": "length"}, None),
        ("kl_harmless", {}, None),
        ("from_a_later_version", {}, None),
    ],
)
def test_the_worse_way_depends_on_where_the_metric_is_measured(metric, where, direction, make_run):
    place = {"experiment": home(metric) or "later", "method": None, "variant": ""} | where
    result = Result(**place, dataset="d", measurements=[Measurement(metric, 1, 1, 1, 5)])
    [figure] = figures_of(make_run([result])).values()
    assert figure.metric.worse_at(place["method"], place["variant"]) == direction
