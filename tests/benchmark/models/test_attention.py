import pytest
import torch

from refusal_bench.benchmark.models import attention
from refusal_bench.benchmark.models.chat import Role, Tokens
from refusal_bench.benchmark.models.passes import FastPass, collate
from tests import tiny
from tests.benchmark import plain

LEAVES = {3: 0, 19: 3, 20: 1}
"""The row that leaves the batch at each of these steps. Keys grow by blocks of 16 tokens."""


@pytest.mark.parametrize(
    ("architecture", "config", "dtype", "tolerance"),
    [
        ("llama", {}, torch.float32, 2e-4),
        ("llama", {"num_key_value_heads": 4}, torch.float32, 2e-4),
        ("mistral", {"sliding_window": 9, "num_key_value_heads": 1}, torch.float32, 2e-4),
        ("llama", {"initializer_range": 0.05}, torch.bfloat16, 0.03),
    ],
)
@torch.no_grad()
def test_each_step_equals_the_plain_model_as_keys_grow_and_rows_leave(
    architecture, config, dtype, tolerance, monkeypatch
):
    steps, one_token = [], attention._one_token
    monkeypatch.setattr(attention, "_one_token", lambda *given: steps.append(1) or one_token(*given))
    subject = tiny.make_subject(architecture, **config)
    subject.model.to(dtype)
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    fed = torch.randint(5, 500, (len(prompts), 36))
    whole = [
        Tokens((*p.ids, *own), (*p.roles, *[Role.REPLY] * len(own)))
        for p, own in zip(prompts, fed.tolist(), strict=True)
    ]
    expected = torch.stack([plain.run(subject, row)[0][-37:] for row in whole])
    walk = FastPass(subject, collate(subject, prompts, range(5), share=True, new_tokens=36), {}, 36)
    plain.assert_close(walk.prompt(), expected[:, 0], tolerance)
    for step in range(36):
        logits = walk.step(fed[walk.alive, step], walk.alive != LEAVES.get(step, -1))
        plain.assert_close(logits, expected[walk.alive, step + 1], tolerance)
    assert sorted(walk.alive.tolist()) == [2, 4]
    assert len(steps) == 36 * tiny.LAYERS
