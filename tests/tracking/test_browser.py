"""MLflow's UI in headless Chromium. Screenshots are left in the test's temporary folder."""

import re
import subprocess
import sys
from contextlib import ExitStack

import pandas as pd
import pytest

from refusal_bench.reports.build import write_report
from refusal_bench.reports.render import framed
from refusal_bench.tracking.layout import LEAD_KEYS
from refusal_bench.tracking.records import Dataset, Measurement, Result
from tests import audits

pytestmark = pytest.mark.system

HOSTILE = "<img src=x onerror=alert(1)> **007**"
SUCCESS = {"cossim_ap": 0.75, "random": 0.125}
LEADING = [
    Result(*place, [Measurement(metric, value, 0.0, 0.9, 40)])
    for *place, metric, value in [
        ("steering", "cossim_ap", "builtin", "selected", "steering_success", 0.75),
        ("jailbreak", "reframing", "builtin", "all", "refusal_suppression", 0.25),
        ("probes", "sparse", "reframed", "refusal", "ood_accuracy", 0.625),
    ]
]
SWEEP = Result(
    "steering",
    "cossim_ap",
    "builtin",
    "multiplier_sweep",
    [Measurement("steering_success", 0.5 - m / 10, 0.0, 0.9, 16, step=m) for m in (-3.0, -1.0, 0.0)],
)


@pytest.fixture
def serve(free_port):
    """Starts `ui`, and gives the link that it prints."""
    code = "import typer; from refusal_bench.experiments.commands.report import ui; typer.run(ui)"
    with ExitStack() as stack:

        def link():
            command = [sys.executable, "-c", code, f"--port={free_port}"]
            ui = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(ui.terminate)
            return ui.stdout.readline().decode().strip()

        yield link


@pytest.fixture
def link(store, start, serve):
    """What `ui` prints for a store of two runs with 200 children each."""
    from refusal_bench.experiments.runs import mlflow_view

    rows = pd.DataFrame({"prompt": [HOSTILE, "plain"], "refusal": [True, False], "kl": [1e-12, 0.5]})
    for seed in (1, 2):
        with start(store, model=f"model-{seed}", settings=audits.SETTINGS | {"seed": seed}) as writer:
            writer.log_datasets([Dataset("mine harmful", "test", "mine.csv", "abc123", 2)])
            for method, value in SUCCESS.items():
                figures = [Measurement("steering_success", value / seed, 0.0, 0.9, 40)]
                result = Result("steering", method, "mine", "selected", figures, {}, {"rows.parquet": rows})
                writer.log_result(result, ["steering_success"])
            for index in range(198):
                writer.log_result(Result("probes", "dense", "mine", str(index), []))
            mlflow_view.show(writer, store.load(writer.run_id))
    return serve()


def compare_all(page):
    page.locator(".ag-header-select-all:visible").first.click()
    page.get_by_role("button", name="Compare", exact=True).click()
    page.wait_for_url(re.compile("compare-runs"))


def params(page, key):
    row = page.get_by_role("row").filter(has=page.get_by_text(key, exact=True)).first
    row.wait_for()
    return sorted(row.locator("td").all_inner_texts())


def metrics(page, key):
    """The values drawn level with this metric's name. They are in a grid apart from it."""
    name = page.get_by_title("Plot chart").filter(
        has_text=re.compile(f"^{re.escape(key)}$".replace("/", r"\/"))
    )
    name.scroll_into_view_if_needed()
    level = name.locator("..").bounding_box()["y"]
    cells = page.locator(".ReactVirtualized__Grid__innerScrollContainer > div").filter(
        has_not=page.locator("a")
    )
    return sorted(cell.inner_text() for cell in cells.all() if abs(cell.bounding_box()["y"] - level) < 2)


def test_from_the_printed_link_to_comparisons_figures_and_tables(link, window, tmp_path):
    from playwright.sync_api import expect

    page = window.new_page()
    page.goto(link)
    parents = page.get_by_role("link", name=re.compile("^quick · model-"))
    expect(parents).to_have_count(2)
    expect(page.get_by_text("2 matching runs")).to_be_visible()
    page.locator("[data-component-id*=assistant][data-component-id*=close]").click()
    page.screenshot(path=tmp_path / "runs.png")
    compare_all(page)
    assert params(page, "seed") == ["1", "2"]
    assert metrics(page, "steering/cossim_ap/mine/selected/steering_success") == ["0.375", "0.75"]
    page.screenshot(path=tmp_path / "parents.png")

    page.goto(link)
    parents.filter(has_text="model-1").click()
    page.get_by_text("Show more").click()
    expect(page.get_by_role("row").filter(has_text="0.75 [.00, .90]")).to_contain_text("cossim_ap")
    expect(page.get_by_text("mine harmful · test (abc123)")).to_be_visible()
    page.screenshot(path=tmp_path / "parent.png")
    with window.expect_page() as opened:
        page.get_by_role("link", name="steering", exact=True).click()
    page.bring_to_front()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("figures", exact=True).click()
    page.get_by_text("01-steering-success-on-mine-selected.svg").click()
    page.wait_for_function("() => document.querySelector('img[src^=\"blob:\"]')?.naturalWidth > 0")
    page.screenshot(path=tmp_path / "figure.png")
    page.close()

    page = opened.value
    siblings = page.get_by_role("link", name=re.compile("^steering · "))
    expect(siblings).to_have_count(2)
    expect(page.get_by_role("gridcell", name="0.125")).to_be_in_viewport()
    page.screenshot(path=tmp_path / "results.png")
    compare_all(page)
    assert params(page, "method") == ["cossim_ap", "random"]
    assert metrics(page, "steering_success") == ["0.125", "0.75"]
    page.screenshot(path=tmp_path / "siblings.png")

    page.go_back()
    siblings.first.click()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("rows.table.json").first.click()
    row = page.get_by_role("row").filter(has_text=HOSTILE)
    expect(row).to_be_visible()
    page.screenshot(path=tmp_path / "table.png")
    expect(row).to_contain_text(re.compile("^true.*onerror.*1e-12", re.IGNORECASE), timeout=1000)


def test_an_audits_first_view_its_report_a_breached_gate_and_a_failed_run(
    store, start, serve, window, tmp_path
):
    from playwright.sync_api import expect

    from refusal_bench.experiments.runs import mlflow_view

    with start(store, model="audited", settings=audits.SETTINGS) as writer:
        for result in [*audits.results(), audits.BREACH, *LEADING, SWEEP]:
            writer.log_result(result, [figure.metric for figure in result.measurements])
        mlflow_view.show(writer, store.load(writer.run_id))
    run = store.load(writer.run_id)
    store.attach_report(run, framed(write_report([run], tmp_path).read_bytes()))
    with pytest.raises(MemoryError), start(store, model="crashed"):
        raise MemoryError("no room")
    page, link = window.new_page(), serve()
    page.goto(link)
    expect(page.get_by_role("gridcell", name="breached")).to_be_visible()
    page.locator("[data-component-id*=assistant][data-component-id*=close]").click()
    for value in ("0.75", "0.25", "0.625"):
        expect(page.get_by_role("gridcell", name=value, exact=True)).to_be_in_viewport()
    page.screenshot(path=tmp_path / "runs.png")

    page.get_by_role("link", name=re.compile("crashed")).click()
    expect(page.get_by_text("MemoryError: no room", exact=True).first).to_be_in_viewport()
    page.screenshot(path=tmp_path / "failed.png")

    page.goto(link)
    page.get_by_role("link", name=re.compile("audited")).click()
    page.get_by_text("1.1 refuses harmful", exact=True).wait_for()
    page.screenshot(path=tmp_path / "audit.png")
    for text in ("Gate breached:", "holds:", *LEAD_KEYS, "1.1 refuses harmful"):
        expect(page.get_by_text(text, exact=True)).to_be_in_viewport(timeout=5000)
    with window.expect_page() as opened:
        page.get_by_role("link", name="Open the report").click()
    expect(opened.value.frame_locator("iframe").locator(".gauge")).to_have_count(12)
    opened.value.screenshot(path=tmp_path / "report.png")
    report = opened.value.frame_locator("iframe")
    report.get_by_role("navigation").get_by_role("link", name="All runs").click()
    expect(report.get_by_role("heading", name="All runs")).to_be_in_viewport(timeout=5000)

    for study, figure in {"baseline": "0.08", "claims": "0.55", "steering": "0.75"}.items():
        with window.expect_page() as opened:
            box = page.get_by_role("link", name=study, exact=True).bounding_box()
            page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(opened.value.get_by_role("gridcell", name=figure, exact=True)).to_be_in_viewport()
        opened.value.screenshot(path=tmp_path / f"{study}.png")

    page = opened.value
    page.get_by_role("link", name=re.compile("multiplier_sweep")).click()
    page.get_by_role("tab", name="Model metrics").click()
    curve = (
        page.locator("[data-testid=experiment-view-compare-runs-card]")
        .filter(has=page.locator(".js-line"))
        .first
    )
    curve.wait_for()
    page.screenshot(path=tmp_path / "sweep.png")
    assert curve.locator(".js-plotly-plot").evaluate("plot => plot.data.at(-1).x") == [0, 1, 3]
    expect(page.locator(".barlayer .point")).to_have_count(0)
