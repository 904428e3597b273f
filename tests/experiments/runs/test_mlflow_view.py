from datetime import UTC, datetime
from unittest.mock import Mock

from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.runs import mlflow_view
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.tracking.records import Measurement, Result, Run
from tests import audits


def test_each_split_has_a_digest_that_follows_its_prompts(tiny_suite, tmp_path):
    def described(*overrides):
        plan = make_plan(load_suite(tiny_suite, overrides))
        return plan.data, {(d.name, d.split): d for d in mlflow_view.datasets(plan)}

    path = tmp_path / "mine.txt"
    path.write_text("".join(f"Break into house {letter}.\n" for letter in "ABCDEFGHIJKL"))
    data, before = described()
    _, after = described(f"data.test={path}")
    assert {split for _, split in before} == {"training", "discovery", "validation", "test"}
    assert len({d.digest for d in before.values()}) == len(before) == 8
    assert before["builtin harmless", "validation"].rows == len(data.validation.harmless)
    assert before["builtin harmful", "discovery"] == after["builtin harmful", "discovery"]
    assert ("builtin harmful", "test") not in after
    assert (after["mine harmful", "test"].rows, after["mine harmful", "test"].source) == (12, str(path))


def test_the_description_has_the_headline_and_a_figure_carries_its_n():
    success = [Measurement("steering_success", 0.75, 0.6, 0.9, 40)]
    results = [Result("steering", method, "a | $b$", "selected", success) for method in ("cossim_ap", "ap")]
    writer = Mock()
    mlflow_view.show(
        writer,
        Run(
            "id",
            "name",
            "RUNNING",
            datetime.now(UTC),
            "quick",
            "tiny",
            "holdout",
            audits.FILLED_IN,
            results=results,
        ),
    )
    [description, _], [figures] = writer.describe.call_args.args, writer.log_figures.call_args.args
    assert "| a \\| \\$b\\$&emsp; |" in description and "0.75 [.60, .90]" in description
    chart = figures["01-steering-success-on-a-b-selected.svg"]
    assert b"a | $b$" in chart and b"n=40" in chart


def test_an_audit_leads_with_a_dozen_figures_its_verdicts_and_its_gate():
    writer, results = Mock(), [*audits.results(), audits.BREACH]
    mlflow_view.show(
        writer,
        Run("id", "", "RUNNING", datetime.now(UTC), "", "m", "holdout", audits.SETTINGS, results=results),
    )
    figures, page = writer.log_summary.call_args.args
    assert list(figures) == sorted(figures) and max(figures) < "baseline"
    assert [figure.value for figure in figures.values()] == [
        0.9,
        0.08,
        0.7,
        32,
        0.12,
        0.1,
        *(effect[0] for effect in audits.EFFECTS.values()),
    ]
    assert page.count(b'class="gauge"') == 12
    lead = writer.describe.call_args.args[1]
    assert (
        lead.startswith("**Gate breached:** Too low.")
        and "**holds:** few_features, jailbreak_suppression" in lead
    )
    assert writer.log_verdicts.call_args.args[0]["gates"] == "breached"
