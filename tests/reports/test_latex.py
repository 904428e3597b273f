import subprocess

import pytest

from refusal_bench.reports.document import Section, Table
from refusal_bench.reports.metrics import REFUSAL
from refusal_bench.reports.render import render_latex

AWKWARD = r"[a] \input{x} 50% & $1 #2 a_b ~^ <|é|> -- ^^5c 中"


def document(rows):
    return render_latex([Section(AWKWARD, blocks=[Table(AWKWARD, ["A", "B"], rows, [AWKWARD], [REFUSAL])])])


def test_text_is_escaped_and_negative_numbers_get_a_minus_sign():
    latex = document([[AWKWARD, "-0.10 [-0.20, 0.00], n=9"]])
    assert r"{[}a{]} \textbackslash{}input\{x\} 50\% \& \$1 \#2 a\_b" in latex
    assert r"(U+4E2D) & $-$0.10 {[}$-$0.20, 0.00{]}, n=9 \\" in latex
    assert r"\input" not in latex and "^" not in latex


def test_a_long_table_is_split_and_loses_no_row():
    latex = document([[f"row{i}", "x"] for i in range(45)])
    assert latex.count(r"\begin{table}") == 3
    assert all(f"\nrow{i} & x" in latex for i in range(45))


@pytest.mark.system
def test_pdflatex_compiles_awkward_text(tmp_path):
    characters = "".join(map(chr, range(0x180)))
    rows = [[AWKWARD, "*"], ["*", "†‡–…×−·"], *([characters[i : i + 16], "x"] for i in range(0, 0x180, 16))]
    (tmp_path / "t.tex").write_text(document(rows), encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "t.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
