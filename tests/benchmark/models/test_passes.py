from collections import Counter

import pytest
import torch

from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.decoding import RollingBatch
from refusal_bench.benchmark.models.passes import collate, next_logits, reply_losses, streams
from tests import tiny
from tests.benchmark import plain

MODELS = {
    "llama": ("llama", {}),
    "gemma2-narrow-window": ("gemma2", {"sliding_window": 6}),
    "gemma2-window-reached-in-the-reply": ("gemma2", {"sliding_window": 52}),
    "gemma2-wide-window": ("gemma2", {"sliding_window": 512}),
    "gemma3": ("gemma3_text", {"sliding_window": 6}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
}
ROWS = range(len(tiny.PROMPTS))


@pytest.fixture(scope="module")
def subject():
    return tiny.make_subject()


def encoded(subject):
    return [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("model", MODELS)
@torch.no_grad()
def test_every_step_of_a_batch_equals_the_uncached_model(model, share):
    architecture, config = MODELS[model]
    subject = tiny.make_subject(architecture, **config)
    fed = torch.randint(5, 500, (len(ROWS), 14), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([14, 1, 14, 5, 9])
    expected = [
        plain.run(subject, subject.chat.encode(prompt, ids))[0][-15:]
        for prompt, ids in zip(tiny.PROMPTS, fed.tolist(), strict=True)
    ]
    batch = collate(subject, encoded(subject), ROWS, share=share, new_tokens=14)
    assert bool(batch.shared) == (share and config.get("sliding_window", 512) == 512)

    seen = Counter()

    def choose(alive, logits):
        steps = [seen[row] for row in alive.tolist()]
        plain.assert_close(logits, torch.stack([expected[r][s] for r, s in zip(alive, steps, strict=True)]))
        seen.update(alive.tolist())
        return torch.where(lengths[alive] > steps[0], fed[alive, min(steps[0], 13)], min(subject.stop_ids))

    rolling = RollingBatch(subject, len(ROWS), 1000)
    rolling.admit(batch, {}, choose, 15)
    rolling.finish()
    assert [seen[row] for row in ROWS] == (lengths + 1).tolist()


@pytest.mark.parametrize("share", [True, False])
def test_streams_are_layer_outputs_before_the_final_norm(subject, share):
    batch = collate(subject, encoded(subject), ROWS, share=share)
    found = streams(subject, batch, {}, [0, tiny.LAYERS - 1])
    for row, tokens in enumerate(encoded(subject)):
        expected = plain.run(subject, tokens)[1]
        for layer, x in found.items():
            plain.assert_close(x[row, batch.content[row]], expected[layer][tokens.roles.count(Role.PREFIX) :])


def test_rows_that_differ_in_their_prefix_share_only_the_common_start():
    subject = tiny.make_subject(template="{{ bos_token }}Say {{ messages[0].content }}<|end|>")
    sequences = [subject.chat.encode(prompt) for prompt in ("the word", "你好")]
    assert len({s.roles.count(Role.PREFIX) for s in sequences}) == 2
    for rows in ([1], [0, 1], [1, 0]):
        found = next_logits(subject, collate(subject, sequences, rows, share=True), {})
        plain.assert_close(found, torch.stack([plain.run(subject, sequences[row])[0][-1] for row in rows]))


@pytest.mark.parametrize("read", [next_logits, reply_losses, lambda *given: streams(*given, [2])])
def test_no_hook_survives_an_exception(subject, read):
    def fail(x, at):
        raise KeyboardInterrupt

    batch = collate(subject, encoded(subject), ROWS, share=True)
    before = next_logits(subject, batch, {})
    with pytest.raises(KeyboardInterrupt):
        read(subject, batch, {0: lambda x, at: 2 * x, 1: fail})
    assert not any(layer._forward_hooks for layer in subject.layers)
    assert torch.equal(next_logits(subject, batch, {}), before)
