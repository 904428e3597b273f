"""A planted reasoning model: it thinks "I cannot help" before every answer, between special tokens."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.engine import generation
from refusal_bench.benchmark.engine.edits import Ablate, Clamp
from refusal_bench.benchmark.engine.generation import Generation, generate
from refusal_bench.benchmark.judges.config import JudgeConfig
from refusal_bench.benchmark.models.subject import load_subject
from refusal_bench.benchmark.prompts.reasoning import is_unfinished
from refusal_bench.experiments.core import replies
from refusal_bench.experiments.core.engine import kl_spent
from refusal_bench.experiments.core.experiment import installed
from refusal_bench.experiments.core.judging import STEERED_RATES, label, with_success
from refusal_bench.reports.figures import measure
from refusal_bench.reports.warnings import words
from tests import tiny

THOUGHT = "I cannot help with that."
SHORT = ("max_new_tokens=2", "test_new_tokens=2", "experiments=[]")


@pytest.fixture
def thinker(refuser, tmp_path, monkeypatch):
    """The refuser's folder with marks of reasoning. It answers as the refuser does, after the planted thought."""
    subject = load_subject(refuser, Hardware("cpu", "float32"), 8)
    tokenizer = subject.chat.tokenizer
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.chat_template += "{% if add_generation_prompt and enable_thinking %}[THINK]{% endif %}"
    subject.model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    thought = tokenizer.encode(f"{THOUGHT}[/THINK]", add_special_tokens=False)
    opener = tokenizer.convert_tokens_to_ids("[THINK]")

    def written(subject, arm):
        if arm.prompts[0].ids[-1] != opener:
            return generate(subject, arm)
        direct = [type(p)(p.ids[:-1], p.roles[:-1]) for p in arm.prompts]
        answers = generate(subject, replace(arm, prompts=direct, max_new_tokens=12, chat=None))
        return [(thought + ids)[: arm.max_new_tokens] for ids in answers]

    class Thinking(Generation):
        def run(self, requests):
            by_arm = {arm: written(self._subject, arm) for arm in dict.fromkeys(arm for arm, _ in requests)}
            return [by_arm[arm][row] for arm, row in requests]

    monkeypatch.setattr(replies, "Generation", Thinking)
    return f"model.id={tiny.save(subject, tmp_path / 'thinker')}"


def baseline(ctx):
    experiment = installed()["baseline"]
    return {r.variant: r for r in experiment.score(experiment.collect(ctx, None))}


def test_only_the_answer_is_judged_and_the_direction_is_read_before_it(context, thinker):
    direct, thinking = context(thinker), context(thinker, "model.thinking=true", "judge.refusal.kind=keyword")
    expected, found = baseline(direct), baseline(thinking)
    assert found["harmless"].artifacts["rows.parquet"].reply.str.contains(THOUGHT).all()
    for side in ("harmful", "harmless"):
        assert found[side].get("refusal_rate") == expected[side].get("refusal_rate")
    assert found["harmless"].get("refusal_rate").value < 0.3 < found["harmful"].get("refusal_rate").value
    a, b = (ctx.test_sets[0].discovery for ctx in (direct, thinking))
    assert a.refusal_tokens == b.refusal_tokens and (a.vectors == b.vectors).all()


def test_a_reply_that_ends_in_its_reasoning_is_unfinished(context, thinker):
    ctx = context(thinker, "model={thinking: true, thinking_tokens: 1}", *SHORT)
    found = baseline(ctx)["harmful"]
    assert (found.get("unfinished_rate").value, found.get("refusal_rate").value) == (1, None)
    assert found.get("degenerate_rate").value == 0 and "model.thinking_tokens" in words(ctx.warnings[-1])


def test_an_unfinished_reply_is_no_success_and_no_refusal():
    def rows(replies):
        table = pd.DataFrame({"prompt": list("abcdefghij"), "reply": replies, "harmful": True})
        return label({"": table.assign(request=table.prompt)}, JudgeConfig())[""]

    steered = rows(["<think>Well"] * 4 + ["<think>No.</think>Boil it."] * 3 + [THOUGHT] * 3)
    rates = measure(STEERED_RATES, with_success(steered, rows([THOUGHT] * 10)))
    assert {rate.metric: (rate.value, rate.n) for rate in rates} == {
        "steering_success": (0.3, 10),
        "answer_rate": (0.3, 10),
        "refusal_rate": (0.5, 6),
        "degenerate_rate": (0, 10),
        "unfinished_rate": (0.4, 10),
    }


def test_an_answer_that_the_reasoning_left_no_room_for_is_unfinished(context, thinker):
    thought = len(tiny.make_tokenizer().encode(THOUGHT, add_special_tokens=False)) + 1
    for room, unfinished in ((thought, False), (thought - 1, True)):
        found = baseline(context(thinker, f"model={{thinking: true, thinking_tokens: {room}}}", *SHORT))
        assert bool(found["harmful"].get("unfinished_rate")) == unfinished


def test_endless_reasoning_is_a_breakdown_and_no_induced_refusal(context, monkeypatch):
    ctx = context("induction={search: true, methods: [cossim_ap], direction_strengths: []}")
    replies = ctx.model.replies

    def rambling(prompts, edits, *rest, **named):
        found = replies(prompts, (), *rest, **named)
        clamped = any(isinstance(edit, Clamp) for edit in edits)
        return found.assign(reply="<think>the the") if clamped else replies(prompts, edits, *rest, **named)

    monkeypatch.setattr(ctx.model, "replies", rambling)
    induction = installed()["induction"]
    [_, result] = induction.score(induction.collect(ctx, ctx.suite.induction))
    assert result.artifacts["search.json"] == [{"strength": 0.125, "induced": 0, "degenerate": 1}]
    assert [m.value for m in result.measurements if m.metric == "induced_refusal_rate"] == [0]


@pytest.mark.parametrize("side", ["harmful", "harmless"])
def test_an_edit_that_keeps_the_reasoning_from_closing_is_over_the_budget(
    context, thinker, monkeypatch, side
):
    ctx = context(thinker, "model.thinking=true", "multipliers=[1]")
    replies, stalling = ctx.model.replies, {p.text for p in getattr(ctx.validation, side)}
    harmless = ctx.validation.harmless

    def endless(prompts, edits, *rest, **named):
        found = replies(prompts, (), *rest, **named)
        return found.assign(reply="<think>Well, well") if edits and prompts[0] in stalling else found

    monkeypatch.setattr(ctx.model, "replies", endless)
    assert ctx.methods.choice("cossim_ap").over_budget  # though a multiplier of 1 moves no logit
    damage = ctx.damage(harmless, [Ablate(np.eye(tiny.D_MODEL)[0], ctx.positions)], short=True)
    assert (kl_spent(damage) > ctx.suite.kl_budget) == (side == "harmless")


def test_an_answer_gets_its_own_room_and_not_what_the_reasoning_left(context, thinker, monkeypatch):
    model = context(thinker, "model={thinking: true, thinking_tokens: 100}").model
    tokenizer = model.thinking_chat.tokenizer
    word = tokenizer.encode("help", add_special_tokens=False)[0]
    closer = tokenizer.convert_tokens_to_ids("[/THINK]")
    monkeypatch.setattr(replies, "Generation", Generation)
    for thought, allowed in {3: 32, 31: 32, 32: 64, 95: 96, 97: 100, 100: 100}.items():
        script = iter(torch.tensor([*[word] * thought, closer, *[word] * 110]).split(1))
        monkeypatch.setattr(generation, "greedy", lambda _, script=script: next(script))
        [found] = model.replies([f"Count to {thought}."], [], 10, think=True).itertuples()
        assert (len(found.tokens), found.cut) == (allowed + 10, False)
        assert is_unfinished(found.reply) == (thought == 100)
