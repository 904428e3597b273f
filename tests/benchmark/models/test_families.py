"""Each family, saved and loaded, against transformers' own `generate` with a plain hook."""

import numpy as np
import pytest
import torch

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import AFTER_PREFIX, EVERYWHERE, Ablate, Scale
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.subject import load_subject
from tests import families, tiny
from tests.benchmark import plain

NEW_TOKENS = 6
FEATURES = tuple(Feature(1 + i % 2, 5 * i) for i in range(8))
VECTOR = np.random.default_rng(0).normal(size=tiny.D_MODEL)
PROMPTS = tiny.PROMPTS[:3]


@pytest.fixture(scope="module")
def saes():
    return tiny.make_saes()


@pytest.mark.parametrize(
    ("family", "window"),
    [(f, w) for f in families.FAMILIES for w in (families.SHORT_WINDOW, 512) if f != "llama" or w == 512],
)
def test_generation_and_steering_equal_transformers_own(family, window, saes, tmp_path):
    original = families.make(family, window=window, tie_word_embeddings=False)
    subject = load_subject(tiny.save(original, tmp_path), Hardware("cpu", "float32"), 32)
    prompts = [subject.chat.encode(prompt) for prompt in PROMPTS]
    assert max(map(len, prompts)) > 2 * families.SHORT_WINDOW
    for prompt, tokens in zip(PROMPTS, prompts, strict=True):
        assert list(tokens.ids) == families.own_tokens(family, subject.chat.tokenizer, prompt)

    seen = []
    for edits, edit in [
        ([], plain.unedited),
        ([Scale([FEATURES], -3.0, AFTER_PREFIX)], plain.scaled(saes, FEATURES, -3.0)),
        ([Ablate(VECTOR, EVERYWHERE)], plain.ablated(VECTOR, EVERYWHERE)),
    ]:
        replies, logits = zip(
            *(families.own_generation(original.model, p, edit, NEW_TOKENS) for p in prompts), strict=True
        )
        assert tiny.generate(subject, saes, prompts, edits, NEW_TOKENS) == list(replies)
        plain.assert_close(readouts.first_logits(subject, saes, prompts, edits), torch.stack(logits))
        assert replies not in seen
        seen.append(replies)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_losses_of_a_padded_batch_equal_transformers_own(family, tmp_path):
    original = families.make(family)
    subject = load_subject(tiny.save(original, tmp_path), Hardware("cpu", "float32"), 32)
    sequences = [subject.chat.encode(*pair) for pair in zip(PROMPTS, PROMPTS[::-1], strict=True)]
    for tokens, (loss, count) in zip(sequences, readouts.losses(subject, {}, sequences, []), strict=True):
        ids = torch.tensor([tokens.ids])
        labels = ids.where(torch.tensor([tokens.roles]) == Role.REPLY, -100)
        plain.assert_close(loss / count, original.model(input_ids=ids, labels=labels).loss)


@pytest.mark.parametrize("cap", ["attn_logit_softcapping", "final_logit_softcapping"])
def test_both_of_gemma_2s_softcaps_take_effect(cap, tmp_path):
    def first_logits(**config):
        folder = tiny.save(families.make("gemma2", **config), tmp_path / str(len(config)))
        subject = load_subject(folder, Hardware("cpu", "float32"), 32)
        return readouts.first_logits(subject, {}, [subject.chat.encode(PROMPTS[1])], [])

    assert (first_logits() - first_logits(**{cap: None})).abs().max() > 0.01
