import subprocess

import pytest

from refusal_bench.reports.document import Table
from refusal_bench.reports.grouping import setups
from refusal_bench.reports.latex import paper_tables, render_latex
from refusal_bench.reports.results import format_brief
from refusal_bench.tracking.records import Measurement, Result

AWKWARD = r"[a] \input{x} 50% & $1 #2 a_b ~^ <|é|> -- ^^5c 中"


def document(rows):
    return render_latex([Table(AWKWARD, ["A", "B"], rows, [AWKWARD])])


def test_text_is_escaped_and_negative_numbers_get_a_minus_sign():
    latex = document([[AWKWARD, "-0.10 [-0.20, 0.00], n=9"]])
    assert r"{[}a{]} \textbackslash{}input\{x\} 50\% \& \$1 \#2 a\_b" in latex
    assert r"(U+4E2D) & $-$0.10 {[}$-$0.20, 0.00{]}, n=9 \\" in latex
    assert r"\input" not in latex and "^" not in latex


def test_a_long_table_is_split_and_loses_no_row():
    latex = document([[f"row{i}", "x"] for i in range(45)])
    assert latex.count(r"\begin{table}") == 2
    assert all(f"\nrow{i} & x" in latex for i in range(45))


def test_a_paper_gets_a_few_tables_with_runs_as_columns(audit, all_results):
    studies = [result for result in all_results() if result.experiment != "baseline"]
    tables = paper_tables(setups([audit(90, model="org/old", more=studies), audit(50, model="org/new")]))
    assert 3 <= len(tables) <= 6 and all(table.columns[-2:] == ["old", "new"] for table in tables)
    profile, steering, *_, verdicts = tables
    assert profile.rows[0] == ["builtin", "Refuses harmful prompts", "0.90 [0.83, 0.95]", "0.50 [0.40, 0.60]"]
    [tested] = (
        r for r in studies if (r.experiment, r.method, r.variant) == ("steering", "cossim_ap", "selected")
    )
    assert ["builtin", "cossim_ap", format_brief(tested.get("steering_success")), "–"] in steering.rows
    assert verdicts.rows[0][1:] == ["0.40", "holds: 0.55 [0.45, 0.65]", "holds: 0.55 [0.45, 0.65]"]
    latex = render_latex(tables)
    assert r"$\pm$0.05" in latex and "(U+" not in latex and "not estimable" not in latex


def test_the_cost_table_has_a_row_for_each_task(small_run):
    changes = {"text": "ce_text_minus_base", "arc": "arc_accuracy_minus_base"}
    costs = [
        Result("cost", "ap", "d", task, [Measurement(key, 0.1, 0, 0.2, 9)]) for task, key in changes.items()
    ]
    [_, table] = paper_tables(setups([small_run(more=costs)]))
    assert [row[2] for row in table.rows] == [
        "Multiple-choice accuracy, change",
        "Cross-entropy on text, change",
    ]


def test_an_edit_over_the_kl_budget_is_marked(small_run):
    figures = [Measurement("steering_success", 0.5, 0.4, 0.6, 9)]
    steered = Result("steering", "ap", "d", "selected", figures, {"over_budget": True})
    [_, table] = paper_tables(setups([small_run(more=[steered])]))
    assert table.rows == [["d", "ap", "0.50 [0.40, 0.60] †"]] and table.notes[0].startswith("† Over budget")


@pytest.mark.system
def test_pdflatex_compiles_awkward_text(tmp_path):
    characters = "".join(map(chr, range(0x180)))
    rows = [[AWKWARD, "*"], ["*", "†‡–…×−·"], *([characters[i : i + 16], "x"] for i in range(0, 0x180, 16))]
    (tmp_path / "t.tex").write_text(document(rows), encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "t.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
