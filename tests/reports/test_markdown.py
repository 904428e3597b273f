import html
import re

import pytest
from markdown_it import MarkdownIt

from refusal_bench.reports.document import Caution, Group, Link, Paragraph, Section, Table, Tokens
from refusal_bench.reports.render import render_markdown, render_page

TEXTS = [
    '<script>alert(1)</script> &amp; "quoted"',
    "a | b \\| *c* _d_ `e` ~~f~~ $g$ #",
    "![x](y) [0.1, 0.2](z) <https://example.org>",
    "[0.1, 0.2]: z",
    "- item",
    "1. item",
    "---",
    "# heading\n\n> quote",
]


def via_markdown(title, sections):
    return MarkdownIt().enable(["table", "strikethrough"]).render(render_markdown(title, sections)[0])


def page_of(text):
    table = Table(text, [text], [[text], [Link(text, "https://example.org/a (b)")]], [text])
    blocks = [Paragraph(text), Caution(text), Group(text, [table, Tokens([text, text], [1, 0], text)])]
    return text, [Section(text, [text], blocks, subtitle=text)]


@pytest.mark.parametrize("render", [render_page, via_markdown])
@pytest.mark.parametrize("text", TEXTS)
def test_any_text_renders_as_itself_in_the_same_structure_as_a_plain_word(render, text):
    def tags(page):
        return re.findall(r"</?\w+", page)

    def words(page):
        return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())

    plain, tried = render(*page_of("WORD")), render(*page_of(text))
    assert tags(tried) == tags(plain)
    assert words(tried) == words(plain).replace("WORD", " ".join(text.split()))


@pytest.mark.parametrize("render", [render_page, via_markdown])
def test_only_web_addresses_become_links(render):
    rows = [[Link("a", "javascript:alert(1)")], [Link("b", "https://example.org/1")]]
    page = render("", [Section("", blocks=[Table("", ["Link"], rows)])])
    assert re.findall(r'href="(.*?)"', page) == ["https://example.org/1"]


def test_tokens_are_shaded_in_html_and_bold_in_markdown():
    sections = [Section("", blocks=[Tokens(["a", " b", "?", "d"], [-1, 1, 4, float("nan")])])]
    assert re.findall(r"([\d.]+)\)\">(.*?)<", render_page("", sections)) == [("0.25", " b"), ("1.00", "?")]
    assert "a b<b>?</b>d" in via_markdown("", sections)
