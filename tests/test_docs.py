import re

import pandas as pd
import pytest

from tests.references import DOCS, GENERATED

README = DOCS.parent / "README.md"


@pytest.mark.parametrize("page", GENERATED, ids=lambda page: page.name)
def test_a_reference_is_up_to_date(page):
    tables = GENERATED[page]()
    assert page.read_text(encoding="utf-8").endswith(tables), "run python -m tests.references"
    assert "| None |" not in tables


def test_links_between_pages_lead_somewhere():
    for page in [README, *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([^)#]+\.md)", README.read_text(encoding="utf-8")))
    assert linked == {page.name for page in DOCS.glob("*.md")}


def test_the_figures_for_the_untuned_model_are_those_of_the_table():
    table = pd.read_csv(DOCS / "results.csv").dropna(subset=["value", "ci_low", "ci_high"])
    logged = table[["value", "ci_low", "ci_high"]].to_numpy()
    section = (DOCS / "results.md").read_text(encoding="utf-8").split("\n## ")[1].replace("−", "-")
    shown = re.findall(r"(-?[\d.]+) \[(-?[\d.]+), (-?[\d.]+)\]", section)
    assert len(shown) > 20
    for figure in shown:
        rounding = [0.5001 * 10 ** -len(number.partition(".")[2]) for number in figure]
        assert (abs(logged - list(map(float, figure))) <= rounding).all(axis=1).any(), figure
