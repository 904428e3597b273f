import subprocess
import sys

from rich.console import Console
from rich.table import Table

from refusal_bench.reports.render import markdown_table
from refusal_bench.reports.summary import headline
from refusal_bench.tracking.records import Measurement, Result


def test_the_headline_holds_the_figures_and_fits_a_terminal(make_run, all_results):
    table = headline(make_run(all_results() + all_results("a-data-set-with-a-very-long-name")))
    assert "| builtin | n=120 | n=140 | n=140 | n=70 |" in markdown_table(table)
    assert "| cossim_ap ×-1 | 0.80 [.72, .86] | 0.17 [.12, .24] |" in markdown_table(table)
    shown = Table(*table.columns)
    for row in table.rows:
        shown.add_row(*row)
    assert Console(width=200).measure(shown).maximum <= 100


def test_a_figure_that_is_not_estimable_gives_its_reason(make_run):
    unknown = Measurement("steering_success", None, None, None, 3, "too few refused")
    table = headline(make_run([Result("steering", "ap", "d", "selected", [unknown])]))
    assert table.rows == [["d", "n=3", "–", "–", "–"], ["ap", "not estimable", "–", "–", "–"]]
    assert table.notes == ["Success on d is not estimable: too few refused."]
    assert headline(make_run()) is None


def test_imports_stay_light():
    script = (
        "import sys, refusal_bench.reports.summary, refusal_bench.experiments.commands.report;"
        "assert not {'matplotlib', 'seaborn', 'mlflow'} & set(sys.modules);"
        "import refusal_bench.reports.build; refusal_bench.reports.view.views();"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
