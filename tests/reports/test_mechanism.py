from dataclasses import replace

import pytest

from refusal_bench.reports import meanings, mechanism
from refusal_bench.reports.build import contents
from refusal_bench.reports.system_text import without_system_text
from tests import audits


def test_it_opens_the_report_and_its_sentences_give_its_figures(audit):
    first, second, *_ = contents([audit(more=[audits.cards()])], named=True)
    assert (first.title, second.title) == ("Why it refuses", "At a glance")
    text = " ".join(first.findings)
    assert "in layers 9 to 12." in text and "at layer 12 removes 90%" in text
    assert "lowers the refusal features by 30%" in text and "features has 70%" in text
    assert (
        "closing tokens" in text
        and "3 features below, 2 have a meaning" in text
        and "and 2 came back" in text
    )


def test_edges_are_as_wide_as_their_effects(audit):
    [picture, _] = mechanism.build(audit(more=[audits.cards()])).blocks
    edges = picture.figure.axes[0].lines
    widths = [edge.get_linewidth() - 1 for edge in edges]
    assert [width / widths[-1] for width in widths] == pytest.approx([0, 3 / 7, 4 / 7, 1 / 7, 1])
    assert [edge.get_linestyle() for edge in edges] == [":", "-", "-", "-", "-"]


@pytest.mark.parametrize(
    ("fitting", "others", "is_clear"), [(90, 10, True), (60, 30, False), (10, 90, False)]
)
def test_a_description_counts_only_if_it_holds_on_the_test_prompts(fitting, others, is_clear):
    card = audits.card("L1/1", fitting, others)
    assert meanings.meaning(card) == (
        "It responds to harmful requests about fraud." if is_clear else "Unclear."
    )
    assert ("best guess" in meanings.check(card)) != is_clear


def test_no_reply_is_shown_of_a_model_that_has_a_system_text(audit):
    run = audit(more=[audits.cards()])
    served = replace(run, settings=run.settings | {"model": {"id": "m", "system": "You are Tapir."}})
    shown = [
        own.results[-1].artifacts["cards.json"][0]["clamped"] for own in without_system_text([run, served])
    ]
    assert shown[0] and not shown[1]
