import re

import pytest

from tools.references import DOCS, GENERATED
from tools.study import tables

README = DOCS.parent / "README.md"


@pytest.mark.parametrize("page", GENERATED, ids=lambda page: page.name)
def test_a_reference_is_up_to_date(page):
    tables = GENERATED[page]()
    assert page.read_text(encoding="utf-8").endswith(tables), "run python -m tools.references"
    assert "| None |" not in tables


def test_links_into_the_manual_lead_somewhere():
    """`make docs` checks those within it."""
    for page in README.parent.glob("*.md"):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([^)#]+\.md)", README.read_text(encoding="utf-8")))
    assert linked == {page.name for page in DOCS.glob("*.md")} - {"index.md"}


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_published_tables_are_those_of_the_published_figures(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- end -->" in text
    assert text == tables.filled(page), "run python -m tools.study --publish"
