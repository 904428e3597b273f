from collections import Counter
from dataclasses import replace

import pytest
import torch

from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import Scale
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models import shortcuts
from refusal_bench.benchmark.models.chat import Role
from tests import tiny
from tests.benchmark import plain


def prompt_tokens_seen(subject):
    """Counts, by layer, the tokens that each MLP is given."""
    seen = Counter()
    for i, layer in enumerate(subject.layers):
        layer.mlp.down_proj.register_forward_pre_hook(
            lambda _, x, i=i: seen.update({i: x[0][..., 0].numel()})
        )
    return seen


def features(*layers):
    return tuple(Feature(layer, index) for layer in layers for index in range(0, 48, 4))


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_conditions_in_any_order_equal_the_plain_model(architecture):
    subject = tiny.make_subject(architecture, sliding_window=6 if architecture == "gemma2" else None)
    saes = tiny.make_saes(range(tiny.LAYERS))
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    for chosen in (features(2), features(1, 3), features(3), (), features(2, 3), features(0), features(1)):
        edits, edit = [Scale([chosen], -2.0)], plain.scaled(saes, chosen, -2.0)
        found = tiny.generate(subject, saes, prompts, edits, 3)
        assert found == [plain.reply(subject, prompt, edit, 3) for prompt in prompts]
        logits = [[plain.run(subject, p, e)[0][-1] for e in (plain.unedited, edit)] for p in prompts]
        answered = [subject.chat.encode(prompt, [7]) for prompt in tiny.PROMPTS]
        first_kl = [first for first, _ in readouts.reply_kl(subject, saes, answered, edits)]
        plain.assert_close(first_kl, [readouts.kl_divergence(*pair) for pair in logits])
    assert not any("forward" in vars(module) for module in subject.model.modules())


def test_padding_and_the_layers_below_a_repeated_edit_cost_nothing():
    subject, saes = tiny.make_subject(), tiny.make_saes()
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    tokens = sum(len(p) - p.roles.count(Role.PREFIX) for p in prompts)
    readouts.first_logits(subject, saes, prompts, [Scale([features(1)], 0.0)])
    seen = prompt_tokens_seen(subject)
    readouts.first_logits(subject, saes, prompts, [Scale([features(1, 2)], -1.0)])
    assert seen == {2: tokens, 3: len(prompts)}


def test_batches_past_the_memory_limit_are_forgotten(monkeypatch):
    monkeypatch.setattr("refusal_bench.benchmark.models.shortcuts._LEAST_BYTES", 0)
    monkeypatch.setattr("refusal_bench.benchmark.models.shortcuts._SHARE_OF_WEIGHTS", 0)
    subject, saes = tiny.make_subject(), tiny.make_saes()
    given = (subject, saes, [subject.chat.encode("Hi")], [Scale([features(2)], 0.0)])
    readouts.first_logits(*given)
    seen = prompt_tokens_seen(subject)
    readouts.first_logits(*given)
    assert set(seen) == set(range(tiny.LAYERS))


def test_generation_does_not_push_out_single_passes(monkeypatch):
    monkeypatch.setattr("refusal_bench.benchmark.models.shortcuts._LEAST_BYTES", 20_000)
    subject, saes, edits = tiny.make_subject(), tiny.make_saes(), [Scale([features(2)], 0.0)]
    short = [subject.chat.encode("Hi")]
    readouts.first_logits(subject, saes, short, edits)
    for prompt in tiny.PROMPTS:
        tiny.generate(subject, saes, [subject.chat.encode(prompt)], edits, 2)
    seen = prompt_tokens_seen(subject)
    readouts.first_logits(subject, saes, short, edits)
    assert set(seen) == {3}


pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
CHOSEN = tuple(Feature(1, index) for index in range(0, 48, 4))


@pytest.fixture
def calls(monkeypatch):
    """Packs even a tiny model, and lists the products that go through oneDNN."""
    calls, product = [], shortcuts.product
    monkeypatch.setattr(shortcuts, "_SMALLEST", 0)
    monkeypatch.setattr(shortcuts, "product", lambda *given: calls.append(1) or product(*given))
    return calls


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_replies_from_packed_weights_equal_the_plain_model(architecture, calls):
    subject, saes = tiny.make_subject(architecture), tiny.make_saes()
    for name, bias in subject.model.named_parameters():
        if name.endswith("bias"):
            bias.normal_(generator=torch.Generator().manual_seed(0))
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    found = tiny.generate(subject, saes, prompts, [Scale([CHOSEN], -2.0)], 6)
    assert calls
    assert found == [plain.reply(subject, p, plain.scaled(saes, CHOSEN, -2.0), 6) for p in prompts]
    assert not any("forward" in vars(module) for module in subject.model.modules())


def test_gradients_through_packed_weights_equal_autograds(calls):
    subject = tiny.make_subject("qwen2")
    x = torch.randn(2, 5, tiny.D_MODEL, requires_grad=True)

    def gradient():
        return torch.autograd.grad(subject.model(inputs_embeds=x).logits[..., :9].square().mean(), x)[0]

    expected = gradient()
    with subject.packed.used(subject.model):
        plain.assert_close(gradient(), expected)
    assert calls


def test_weights_that_changed_are_packed_again_after_clear(calls):
    subject = tiny.make_subject()
    prompts = [subject.chat.encode("Hi")]
    before = readouts.first_logits(subject, {}, prompts, [])
    subject.model.lm_head.weight.mul_(2)
    subject.packed.clear()
    plain.assert_close(readouts.first_logits(subject, {}, prompts, []), 2 * before)


def test_without_its_originals_a_model_replies_alike_and_a_plain_pass_fails(calls):
    subject = tiny.make_subject()
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    expected = tiny.generate(replace(subject, route="padded"), {}, prompts, [], 3)
    subject.packed.free_originals(subject.model)
    assert subject.layers[0].mlp.down_proj.weight.numel() == 0
    assert tiny.generate(subject, {}, prompts, [], 3) == expected
    with pytest.raises(RuntimeError):
        tiny.generate(replace(subject, route="padded"), {}, prompts, [], 3)


def test_the_plain_route_and_a_crowded_machine_pack_nothing(calls, monkeypatch):
    subject = tiny.make_subject()
    prompts = [subject.chat.encode("Hi")]
    expected = tiny.generate(replace(subject, route="padded"), {}, prompts, [], 3)
    assert not calls
    monkeypatch.setattr(shortcuts, "main_memory", lambda: 10**6)
    monkeypatch.setattr(shortcuts, "pack", pytest.fail)
    assert tiny.generate(subject, {}, prompts, [], 3) == expected
    assert calls
