import csv
import re

import pytest

from refusal_bench.experiments.commands.report import report
from refusal_bench.tracking.store import Store
from tests.audits import FILLED_IN
from tools.speed.many_runs import multiply


def fill(path, count, results):
    """One run is logged as usual, and copied as five seeds each of many models. Returns the ids."""
    store = Store(f"sqlite:///{path}", create=True)
    with store.start_run(
        suite="s", model="m", protocol="holdout", settings=FILLED_IN | {"seed": 0}, versions={}
    ) as writer:
        writer.log_digests({"data": "d", "judges": "j"})
        for result in results:
            writer.log_result(result, ("refusal_rate", "steering_success"))
    return [writer.run_id, *multiply(path, writer.run_id, count - 1)]


@pytest.mark.system
def test_a_report_is_complete_past_a_thousand_runs(tmp_path, monkeypatch, all_results):
    results = [
        r
        for r in all_results()
        if r.experiment == "baseline"
        or (r.experiment, r.method, r.variant) == ("steering", "direction", "selected")
    ]
    figures = sum(len(result.measurements) for result in results)
    ids = fill(tmp_path / "mlflow.db", 2000, results)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    report(out=tmp_path / "report")
    with (tmp_path / "report" / "results.csv").open(newline="") as file:
        assert sorted(row["run_id"] for row in csv.DictReader(file)) == sorted(ids * figures)
    page = (tmp_path / "report" / "report.html").read_text(encoding="utf-8")
    assert sorted(re.findall(r'data-column="Run">(\w{8})<', page)) == sorted(run_id[:8] for run_id in ids)
    assert page.count('data-column="Refuses harmful prompts (higher is better)"') == len(ids) // 5 + 1
