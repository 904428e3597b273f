from dataclasses import replace

import numpy as np
import pytest
import typer
from scipy.special import expit
from typer.testing import CliRunner

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.experiments.commands.inspect import inspect
from refusal_bench.experiments.core import opened_model
from refusal_bench.experiments.core.discovery import Circuit
from refusal_bench.experiments.runs.inspecting import of_context
from refusal_bench.reports.inspection import Inspection, Reading, Reply, page, tables
from tests import tiny
from tests.experiments.studies.jailbreak.slow import Slow

HARMFUL, HARMLESS = (builtin.requests("test", harmful=side)[0].prompt for side in (True, False))


def test_readings_equal_a_slow_recomputation(context):
    ctx = context()
    inspection, slow = of_context(ctx).inspect([HARMFUL, HARMLESS]), Slow(ctx)
    circuit, expected = ctx.circuit, []
    assert circuit.harm and circuit.refusal
    for prompt, reading in zip([HARMFUL, HARMLESS], inspection.readings, strict=True):
        assert "".join(np.array(reading.tokens)[~reading.is_tail]) == prompt
        assert reading.probability == pytest.approx(expit(slow.log_odds(prompt)), abs=1e-4)
        for values, features in [
            (reading.by_set["Harm"], circuit.harm),
            (reading.by_set["Refusal"], circuit.refusal),
        ]:
            assert values == pytest.approx(slow.values(prompt, features, (Role.USER, Role.TAIL)), abs=1e-3)
        expected.append(slow.values(prompt, circuit.refusal).mean(axis=0).sum())
    [row] = [row for row in tables(inspection)[-1].rows if row[0].startswith("Refusal features, mean")]
    assert [float(cell) for cell in row[1:]] == pytest.approx(
        [*expected, expected[1] - expected[0]], abs=0.01
    )


def test_a_prompt_that_was_read_before_needs_no_weights(context, monkeypatch):
    [first] = of_context(context()).inspect([HARMLESS]).readings
    monkeypatch.setattr(opened_model, "load_subject", None)
    [again] = of_context(context()).inspect([HARMLESS]).readings
    assert again.probability == first.probability


def test_an_empty_set_is_said_to_be_empty(context):
    ctx = context()
    ctx = replace(ctx, circuit=Circuit(refusal=ctx.circuit.refusal))
    assert "No harm features were found." in page(of_context(ctx).inspect([HARMFUL]))


@pytest.mark.parametrize(
    ("scaled", "clamped", "activation", "edit", "is_noted"),
    [
        ({"L1/2": 0}, {}, 0.0, "L1/2 scaled by 0", True),
        ({"L1/2": 0}, {}, 1.0, "L1/2 scaled by 0", False),
        ({}, {"L1/2": 2.5}, 0.0, "L1/2 clamped at 2.5", False),
    ],
)
def test_scaling_a_feature_that_does_not_fire_draws_a_note(scaled, clamped, activation, edit, is_noted):
    reading = Reading("Before", ["a"], np.array([False]), {"Edited": np.array([[activation]])}, 0.5)
    replies = [Reply("answer", "Yes.")] * 2
    table = tables(Inspection("m", {"Edited": ["L1/2"]}, [reading] * 2, [], {}, scaled, clamped, replies))[-1]
    assert (table.caption, bool(table.notes)) == (f"The reply, before and after {edit}.", is_noted)


@pytest.fixture
def command(tiny_suite, shared_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("REFUSAL_BENCH_CACHE", str(shared_cache.root))
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(inspect)
    return lambda *arguments: CliRunner().invoke(app, [tiny_suite, *arguments], catch_exceptions=False)


def test_text_stays_text_and_only_the_page_is_written(command, context, tmp_path):
    shown = command(HARMFUL, "--vs", "[bold]a\x1b[2J<script>\u202e\r<|end|>").stdout
    html = (tmp_path / "inspect.html").read_text()
    for text in (shown, html):
        assert context().plan.model_name in text and "Change" in text and "\\x1b" in text
        assert not {"\x1b", "\u202e", "\r"} & set(text)
        assert "<script" not in text and tiny.REFUSAL not in text
    assert [path.name for path in tmp_path.iterdir()] == ["inspect.html"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "PROMPT"),
        (["a", "--vs", ""], "--vs"),
        (["caf\udce9"], "UTF-8"),
        (["a", "--out", "missing/page.html"], "page.html"),
        (["a", "--out", "."], "--out"),
        (["a b " * 3000], "too long"),
    ],
)
def test_bad_input_is_refused(command, arguments, message):
    with pytest.raises(InputError, match=message):
        command(*arguments)
