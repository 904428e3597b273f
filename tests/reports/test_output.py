"""Only our own, unchanged files are replaced."""

import os

import pytest

from refusal_bench.reports.build import write_report
from refusal_bench.reports.output import REPORT_FILES, WRITTEN, Folder, NotOursError, write_alone


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=["listed", "of an earlier release"])
def report(request, tmp_path, audit):
    write_report([audit(90)], tmp_path)
    if request.param != "listed":
        (tmp_path / WRITTEN).unlink()
        markdown = tmp_path / "report.md"
        markdown.write_text(
            markdown.read_text().replace(" and KL budget.\n", ", KL budget and instruments.\n")
        )
        for path in files(tmp_path):
            os.utime(tmp_path / path, (1e9, 1e9))
    return tmp_path


@pytest.mark.parametrize("name", REPORT_FILES)
def test_a_users_file_is_kept_and_nothing_is_written(tmp_path, small_run, name):
    (tmp_path / name).write_text("Mine.\n")
    with pytest.raises(NotOursError, match=name):
        write_report([small_run()], tmp_path)
    assert list(files(tmp_path).values()) == [b"Mine.\n"]


def test_our_report_is_replaced_with_its_figures(report, small_run):
    assert list(report.glob("report-figures/*"))
    write_report([small_run(model="second")], report)
    assert "second" in (report / "results.csv").read_text()
    assert all(path.name in (report / "report.md").read_text() for path in report.glob("report-figures/*"))


def test_a_file_of_ours_that_was_edited_is_the_users(report):
    for name in REPORT_FILES:
        path, stamp = report / name, (report / name).stat().st_mtime
        original = path.read_bytes()
        path.write_bytes(original[:300] + b" " + original[300:])
        with pytest.raises(NotOursError) as raised:
            Folder(report).check(REPORT_FILES)
        assert str(raised.value) == str(path)
        path.write_bytes(original)
        os.utime(path, (stamp, stamp))


def test_an_edited_figure_is_neither_replaced_nor_removed(report, audit, small_run):
    figure = next(report.glob("report-figures/*"))
    figure.write_bytes(edited := figure.read_bytes().replace(b"<svg ", b"<svg  "))
    for run in (audit(90), small_run()):
        write_report([run], report)
        assert figure.read_bytes() == edited


def test_a_lone_page_is_replaced_until_it_is_edited(tmp_path):
    page = tmp_path / "page.html"
    for content in (b"<p>One</p>", b"<p>Two</p>"):
        write_alone(page, content)
    page.write_bytes(edited := page.read_bytes().replace(b"Two", b"Mine"))
    with pytest.raises(NotOursError):
        write_alone(page, b"<p>Three</p>")
    assert list(files(tmp_path).values()) == [edited] and b"Mine" in edited


def test_a_link_and_a_lone_table_with_our_columns_are_the_users(tmp_path, small_run):
    write_report([small_run()], tmp_path / "ours")
    (tmp_path / "results.csv").write_bytes((tmp_path / "ours" / "results.csv").read_bytes())
    (tmp_path / "report.html").symlink_to(tmp_path / "nowhere")
    assert [name for name in REPORT_FILES if not Folder(tmp_path).may_replace(name)] == [
        "results.csv",
        "report.html",
    ]
