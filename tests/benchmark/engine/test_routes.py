"""Each architecture, by the route that is chosen for it, against one unpadded pass for every token."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from refusal_bench.benchmark.engine import readouts, routes
from refusal_bench.benchmark.engine.edits import Ablate, Add, Hold, Restore, Scale
from refusal_bench.benchmark.engine.routes import choose_route
from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models import passes
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.decoding import RollingBatch
from tests import architectures, tiny
from tests.benchmark import plain

VECTOR = np.random.default_rng(0).normal(size=tiny.D_MODEL)
PROMPTS = tiny.PROMPTS[:3]
ROUTES = {
    **dict.fromkeys(["llama", "granite", "olmo2", "gpt_oss", "gpt2", "gemma4_text"], "fast"),
    **dict.fromkeys(["qwen3_5_text", "qwen3_next", "granitemoehybrid", "lfm2", "falcon_h1"], "padded"),
}
REFUSED = {
    **dict.fromkeys(["gemma3n_text", "deepseek_v4", "hy_v4", "qwen4_exp_text"], "one residual stream"),
    **dict.fromkeys(["hrm_text", "longcat_flash"], "no list of"),
}


@torch.no_grad()
def slow_logits(subject, ids, roles, edit):
    def hook(layer):
        def call(_module, _inputs, output):
            alone = isinstance(output, torch.Tensor)
            x = edit(layer, (output if alone else output[0])[0], torch.tensor(roles))[None]
            return x if alone else (x, *output[1:])

        return call

    handles = [block.register_forward_hook(hook(i)) for i, block in enumerate(subject.layers)]
    logits = subject.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
    for handle in handles:
        handle.remove()
    return logits


def assert_like_the_slow_way(subject, new_tokens=3, reference=None):
    reference = reference or subject
    vector = np.resize(VECTOR, subject.config.hidden_size)
    prompts, edits, edit = [subject.chat.encode(p) for p in PROMPTS], [Ablate(vector)], plain.ablated(vector)
    replies, first = (
        tiny.generate(subject, {}, prompts, edits, new_tokens),
        readouts.first_logits(subject, {}, prompts, edits),
    )
    for prompt, reply, logits in zip(prompts, replies, first, strict=True):
        for n, token in enumerate(reply):
            expected = slow_logits(
                reference, [*prompt.ids, *reply[:n]], [*prompt.roles, *[Role.REPLY] * n], edit
            )[-1]
            assert token == expected.argmax()
            if not n:
                torch.testing.assert_close(logits, expected, atol=2e-3, rtol=1e-3)
    whole = [subject.chat.encode(*pair) for pair in zip(PROMPTS, PROMPTS[::-1], strict=True)]
    for tokens, (loss, count) in zip(whole, readouts.losses(subject, {}, whole, edits), strict=True):
        logits = slow_logits(reference, tokens.ids, tokens.roles, edit)[-count - 1 : -1]
        expected = torch.nn.functional.cross_entropy(
            logits, torch.tensor(tokens.ids[-count:]), reduction="sum"
        )
        assert loss == pytest.approx(float(expected), rel=1e-3)


def assert_promotes_as_after_a_prompt(subject):
    prompt, row = subject.chat.encode(PROMPTS[0]), np.resize(VECTOR, subject.config.hidden_size)

    def logits(stream):
        return slow_logits(subject, prompt.ids, prompt.roles, lambda _, x, __: 0 * x + x.new_tensor(stream))

    rise = (logits(row) - logits(0))[-1, : len(subject.chat.tokenizer)]
    assert readouts.promoted_tokens(subject, row[None], 3) == [rise.topk(3).indices.tolist()]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in (*ROUTES, "gemma3n_text") else [pytest.mark.system])
        for name in architectures.CHAT
    ],
)
def test_a_chat_family_gives_its_own_numbers_or_is_refused(name):
    subject = architectures.make(name)
    if name in REFUSED:
        with pytest.raises(InputError, match=REFUSED[name]):
            choose_route(subject, fast=True)
        return
    subject.route, fault = choose_route(subject, fast=True)
    assert (subject.route, bool(fault)) == (ROUTES.get(name, subject.route), subject.route != "fast")
    assert_like_the_slow_way(subject)
    if name != "inkling2_text":  # its head reads earlier layers too, and so the prompt
        assert_promotes_as_after_a_prompt(subject)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in architectures.CHAT if name not in REFUSED])
def test_a_chat_family_gives_the_same_numbers_on_cuda(name):
    subject = architectures.make(name)
    subject.model.cuda()
    subject.route, _ = choose_route(subject, fast=True)
    assert subject.route == ROUTES.get(name, subject.route)
    assert_like_the_slow_way(subject, reference=architectures.make(name))


def test_longrope_rows_below_across_and_above_the_short_context():
    subject = architectures.make("phi3", **architectures.longrope(33))
    short, middle, long = (len(subject.chat.encode(prompt)) for prompt in PROMPTS)
    assert short + 6 <= 33 < long and middle <= 33 < middle + 5
    assert_like_the_slow_way(subject, new_tokens=6)


def test_a_fast_route_that_is_wrong_in_silence_is_not_taken(monkeypatch):
    step = RollingBatch._next_logits
    monkeypatch.setattr(RollingBatch, "_next_logits", lambda *arguments: 1.02 * step(*arguments))
    assert choose_route(tiny.make_subject(), fast=True) == (
        "padded",
        "gives logits that are 1.5% off those of the model's own forward pass",
    )


def test_a_model_whose_last_layer_reads_an_earlier_ones_work_runs_every_layer():
    subject, handed_up = tiny.make_subject(), {}
    subject.layers[0].input_layernorm.register_forward_hook(lambda _, __, x: handed_up.update(x=x))
    subject.layers[-1].register_forward_hook(lambda _, __, x: x + handed_up.pop("x", 0))
    route, fault = choose_route(subject, fast=True)
    assert (route, "off those of the model's own" in fault) == ("padded", True)


def test_a_model_that_reads_its_padding_gets_none():
    subject = tiny.make_subject()
    subject.layers[0].register_forward_hook(lambda _, __, x: x + (x.shape[0] > 1) * x.mean(dim=0))
    assert choose_route(subject, fast=False)[0] == "unpadded"


def test_the_switch_keeps_our_attention_state_out(monkeypatch):
    monkeypatch.setattr(passes, "PromptState", None)
    subject = tiny.make_subject()
    subject.model.generation_config.repetition_penalty = 5.0
    subject.route, fault = choose_route(subject, fast=False)
    assert (subject.route, fault, subject.model.generation_config.repetition_penalty) == ("padded", "", 5.0)
    assert_like_the_slow_way(subject, new_tokens=12)


@pytest.mark.parametrize("route", ["padded", "unpadded"])
def test_every_kind_of_edit_gives_the_same_replies_on_each_route(route):
    subject, saes = tiny.make_subject(), tiny.make_saes()
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    own = [tuple(Feature(1, i + row) for i in range(8)) for row in range(len(prompts))]
    later, seen = [tuple(Feature(2, i) for i in range(20))], []
    for edits in ([Scale(own, -3), Hold(later)], [Restore(later, tiny.PROMPTS[::-1])], [Add(1, VECTOR)], []):
        seen.append(tiny.generate(subject, saes, prompts, edits, 6, barred=[7]))
        assert tiny.generate(replace(subject, route=route), saes, prompts, edits, 6, barred=[7]) == seen[-1]
    assert all(replies != seen[-1] for replies in seen[:-1])


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ((0.2, 0.2, 0.15), "fast"),
        ((0.9, 0.2, 0.15), "padded"),
        ((0.9, 0.9, 0.15), "unpadded"),
        ((0.9, 0.9, 0.9), None),
    ],
)
def test_in_16_bits_a_route_may_be_as_noisy_as_the_models_own_generate(monkeypatch, errors, expected):
    by_route = dict(zip(("fast", "padded", "unpadded"), errors, strict=True))
    monkeypatch.setattr(routes, "_disagreement", lambda subject, _: by_route[subject.route])
    (subject := tiny.make_subject()).model.bfloat16()
    if expected:
        route, fault = choose_route(subject, fast=True)
        assert (route, bool(fault)) == (expected, expected != "fast")
    else:
        with pytest.raises(InputError, match=r"90\.0% off.*float32"):
            choose_route(subject, fast=True)
