import re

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
