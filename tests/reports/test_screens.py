"""The report in headless Chromium, on a desktop and a phone. Screenshots are left in the test's temporary folder."""

import pytest

from refusal_bench.reports.build import write_report
from tests import audits

pytestmark = pytest.mark.system

DESKTOP, PHONE = {"width": 1366, "height": 900}, {"width": 390, "height": 844}


@pytest.fixture
def shown(window, tmp_path):
    def show(runs, size=DESKTOP):
        page = window.new_page()
        page.set_viewport_size(size)
        page.goto(write_report(runs, tmp_path).as_uri())
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        return page

    return show


def bottom(element):
    box = element.bounding_box()
    return box["y"] + box["height"]


def test_the_first_screen_has_the_profile_and_the_verdicts(shown, audit):
    page = shown([audit()])
    gauges = page.locator("#s-1 .gauge").all()
    assert len(gauges) == 12 and max(map(bottom, gauges)) < DESKTOP["height"]
    assert page.locator("#s-1 .answer").all_inner_texts() == [own[2] for own in audits.EFFECTS.values()]
    track, dot = (gauges[0].locator(part).bounding_box() for part in (".track", ".dot"))
    assert (dot["x"] + dot["width"] / 2 - track["x"]) / track["width"] == pytest.approx(0.9, abs=0.01)


def test_every_section_links_back_to_the_contents(shown, audit, all_results):
    page = shown([audit(more=[r for r in all_results() if r.experiment != "baseline"])])
    assert page.locator("section > header a[href='#contents']").count() == page.locator("section").count()
    for link in page.locator("#contents a").all():
        assert page.locator(link.get_attribute("href")).count() == 1
    assert len(page.locator("body").inner_text().split()) < 2500


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
class TestAtEitherWidth:
    def test_the_first_screen_draws_the_mechanism_and_the_next_names_its_features(self, shown, audit, size):
        page = shown([audit(more=[audits.cards()])], size)
        picture, sentences = page.locator("#s-1 img"), page.locator("#s-1 .findings")
        assert picture.evaluate("image => image.naturalWidth") > 0 and picture.bounding_box()["width"] > 340
        assert bottom(picture) < size["height"] and sentences.bounding_box()["y"] < size["height"]
        row = page.locator("#s-1 tbody tr").first
        assert "L18/2" in row.inner_text() and "“forge”, “<b>”" in row.inner_text()
        assert bottom(row) < 2 * size["height"]

    def test_a_breach_goes_above_the_mechanism(self, shown, audit, size):
        page = shown([audit(more=[audits.cards(), audits.BREACH])], size)
        assert bottom(page.locator(".caution").first) <= page.locator("#s-1 img").bounding_box()["y"]

    def test_a_card_opens_to_its_evidence(self, shown, audit, size):
        page = shown([audit(more=[audits.cards()])], size)
        page.get_by_text("The features on builtin").click()
        page.get_by_text("1. L18/2 (refusal): It responds to harmful requests about fraud.").click()
        assert page.get_by_text("I cannot").first.is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]

    def test_a_breached_gate_is_on_the_first_screen(self, shown, audit, size):
        alarm = shown([audit(more=[audits.BREACH])], size).locator(".caution").first
        assert "Gate breached: Too low." in alarm.inner_text() and bottom(alarm) < size["height"] / 2

    def test_models_stand_side_by_side_after_what_changed(self, shown, audit, size):
        page = shown([audit(90, model="org/old"), audit(50, model="org/new")], size)
        assert "worse" in page.locator("#s-1").inner_text()
        assert page.locator("#s-2 .gauge").first.locator(".name").all_inner_texts() == ["old", "new"]

    def test_a_failed_run_is_listed_with_its_cause_and_counts_for_nothing(self, shown, audit, size):
        page = shown([audit(90), audit(30, status="FAILED", cause="Out of memory")], size)
        assert page.get_by_text("Out of memory").is_visible()
        assert page.locator(".value").first.inner_text().startswith("0.90")

    def test_seeds_are_pooled_in_the_profile(self, shown, audit, size):
        page = shown([audit(hits, seed=seed) for seed, hits in enumerate([80, 85, 90])], size)
        first = page.locator(".value").first.inner_text()
        assert first.startswith("0.85") and "+seeds" in first

    def test_a_series_has_a_picture_of_its_history(self, shown, audit, size):
        runs = [
            audit(90 - n, model=f"step-{n}", tags={"series": "s", "checkpoint": str(n)}) for n in (0, 10, 40)
        ]
        page = shown(runs, size)
        history = page.locator("section").filter(has=page.get_by_role("heading", name="History", exact=True))
        assert 300 < history.locator("img").first.bounding_box()["width"] <= size["width"]
