"""What another package needs to add an experiment, a selection method or a judge. See docs/extending.md."""

from refusal_bench.benchmark.discovery.selection import Method
from refusal_bench.benchmark.judges.config import Judge
from refusal_bench.benchmark.settings import Section as Settings
from refusal_bench.experiments.core.experiment import Context
from refusal_bench.experiments.core.experiment import Evidence, Experiment
from refusal_bench.experiments.suites.declaration import Need, Work
from refusal_bench.reports.document import Paragraph, Section, Table
from refusal_bench.reports.figures import mean, measurements, share
from refusal_bench.reports.results import format_measurement, results_table, select
from refusal_bench.reports.view import Finding
from refusal_bench.tracking.records import Metric, Result, Run

__all__ = [
    "Context",
    "Evidence",
    "Experiment",
    "Finding",
    "Judge",
    "Method",
    "Metric",
    "Need",
    "Paragraph",
    "Result",
    "Run",
    "Section",
    "Settings",
    "Table",
    "Work",
    "format_measurement",
    "mean",
    "measurements",
    "results_table",
    "select",
    "share",
]
