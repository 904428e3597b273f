import csv
import errno
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from refusal_bench.reports.build import write_report
from refusal_bench.tracking.records import Measurement, Result


def small(value=0.5, dataset="d"):
    figure = Measurement("steering_success", value, 0.1, 0.9, 20)
    return [
        Result("steering", m, dataset, "selected", [figure], {"multiplier": -3.0}) for m in ("ap", "random")
    ]


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def full(tmp_path_factory, make_run, all_results):
    rows = {"rows.parquet": pd.DataFrame({"reply": ["A STORED REPLY"]})}
    results = [replace(result, artifacts={**result.artifacts, **rows}) for result in all_results()]
    runs = [
        make_run(results, notes=["An SAE is unfit."], source_run_id="c" * 32, artifacts=rows),
        make_run(small(0.37, "second"), run_id="d" * 32, model="other/model"),
        make_run(small(0.61, "uncounted"), run_id="b" * 32, status="KILLED", cause="Interrupted by SIGTERM"),
    ]
    return runs, write_report(runs, tmp_path_factory.mktemp("out") / "new" / "report").parent


@pytest.mark.parametrize("name", ["report.html", "report.md"])
def test_each_run_has_its_own_part_in_reading_order(full, name):
    text = (full[1] / name).read_text(encoding="utf-8")
    marks = [
        "What differs",
        "How sturdy",
        "An SAE is unfit.",
        "Refuses harmful",
        "(safety-tuned): run a1a1a1a1",
    ]
    marks += ["Steering success", "Provenance", "c" * 32, "steering.k", "f" * 64]
    marks += ["other/model", "0.37", "Interrupted by SIGTERM"]
    position = 0
    for mark in marks:
        assert mark in text[position:]
        position = text.index(mark, position)


def test_replies_and_unfinished_results_appear_nowhere(full):
    everything = b"".join(files(full[1]).values())
    assert b"A STORED REPLY" not in everything
    assert b"uncounted" not in everything


def test_the_page_is_self_contained_and_explains_every_metric(full):
    runs, out = full
    page = (out / "report.html").read_text(encoding="utf-8")
    assert set(re.findall(r'(?:src|href)="(#|\w*:?)', page)) == {"data:", "#"}
    figures = re.findall(r"\]\((report-figures/.*?)\)", (out / "report.md").read_text(encoding="utf-8"))
    assert len(re.findall(r'<img [^>]*alt="\w', page)) == len(figures) > 0
    assert all((out / figure).is_file() for figure in figures)
    logged = {m.metric for result in runs[0].results for m in result.measurements}
    assert set(re.findall(r"<code>(\w+)</code>\):</dt> <dd>\w", page)) == logged


def test_the_csv_holds_every_figure_exactly(full):
    runs, out = full
    with (out / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    logged = [m for run in runs[:2] for result in run.results for m in result.measurements]
    for column in ("metric", "value", "ci_low", "ci_high", "n", "step", "p_value", "reason"):
        parse = str if column in ("metric", "reason") else float
        read = [parse(row[column]) if row[column] else None for row in rows]
        assert read == [getattr(m, column) for m in logged]


def test_csv_text_is_no_formula_and_negative_numbers_stay_numbers(tmp_path, make_run):
    figures = [Measurement("@m", -0.5, -0.6, -0.4, 9, step=-1.0), Measurement("m", None, None, None, 3, "-x")]
    result = Result("other", "+m", " =1,\n2", "\tv", figures, {"multiplier": -3.0})
    write_report([make_run([result], model="=A1")], tmp_path)
    with (tmp_path / "results.csv").open(newline="") as file:
        known, unknown = csv.DictReader(file)
    texts = [known[key] for key in ("model", "method", "dataset", "variant", "metric")]
    assert texts == ["'=A1", "'+m", "' =1,\n2", "'\tv", "'@m"]
    assert [known[key] for key in ("value", "step", "multiplier")] == ["-0.5", "-1.0", "-3.0"]
    assert (unknown["value"], unknown["reason"]) == ("", "'-x")


def test_a_failed_write_keeps_the_last_report_and_a_good_one_drops_only_old_figures(
    tmp_path, make_run, monkeypatch
):
    write_report([make_run(small(0.2))], tmp_path)
    (old_figure,) = (tmp_path / "report-figures").iterdir()
    (tmp_path / "report-figures" / "mine.svg").write_text("kept")
    before, open_file = files(tmp_path), Path.open

    def fill_the_disk(path, *how, **options):
        if path.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_file(path, *how, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "open", fill_the_disk)
        write_report([make_run(small(0.8))], tmp_path)
    assert files(tmp_path) == before

    write_report([make_run(small(0.8))], tmp_path)
    assert not old_figure.exists()
    assert (tmp_path / "report-figures" / "mine.svg").read_text() == "kept"


def test_pdf_figures_come_on_request_and_go_with_their_report(tmp_path, make_run):
    write_report([make_run(small())], tmp_path, pdf=True)
    (figure,) = tmp_path.glob("report-figures/figure-steering-success-on-d-*.pdf")
    assert figure.read_bytes().startswith(b"%PDF") and figure.with_suffix(".svg").exists()
    write_report([make_run(small())], tmp_path)
    assert not figure.exists()


def test_the_csv_tells_seeds_apart(tmp_path, small_run):
    write_report([small_run(40, seed=0), small_run(60, seed=7)], tmp_path)
    with (tmp_path / "results.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["variant"] == "harmful"]
    assert {row["seed"]: row["value"] for row in rows} == {"0": "0.4", "7": "0.6"}
