from collections import Counter

import pytest

from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.interventions import readouts
from refusal_bench.benchmark.interventions.edits import Scale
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
        found = readouts.generate(subject, saes, prompts, edits, 3)
        assert found == [plain.reply(subject, prompt, edit, 3) for prompt in prompts]
        logits = [[plain.run(subject, p, e)[0][-1] for e in (plain.unedited, edit)] for p in prompts]
        kl = [readouts.kl_divergence(*pair) for pair in logits]
        plain.assert_close(readouts.first_token_kl(subject, saes, prompts, edits), kl)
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
        readouts.generate(subject, saes, [subject.chat.encode(prompt)], edits, 2)
    seen = prompt_tokens_seen(subject)
    readouts.first_logits(subject, saes, short, edits)
    assert set(seen) == {3}
