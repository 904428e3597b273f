"""`resid_pre` of one layer is `resid_post` of the layer before, so the same weights must give the same figures."""

import numpy as np
import pytest
import torch

from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import Hold, Replace, Restore, Scale
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.saes.dictionary import Dictionary
from refusal_bench.experiments.studies import sae_quality
from tests import tiny
from tests.benchmark import plain


def at_hook(layer, kind, seed):
    sae = tiny.make_sae(seed=seed)
    sae.cfg.metadata.hook_name = f"blocks.{layer}.hook_resid_{kind}"
    return sae


@pytest.fixture
def with_saes(context, tmp_path):
    def prepare(kind, layers):
        for seed, layer in enumerate(layers):
            at_hook(layer, kind, seed).save_model(tmp_path / f"{kind}{layer}")
        return context(f"sae.path={tmp_path}/{kind}{{layer}}", f"sae.layers={layers}")

    return prepare


def readings(ctx, first):
    cached, found, prompts = ctx.model, ctx.test_sets[0].discovery, tiny.PROMPTS
    early, late = (tuple(Feature(layer, i) for i in range(12)) for layer in (first, first + 1))
    for edits in (
        [Scale([early], -1.0), Hold([late[:6]])],
        [Restore([early], prompts[::-1])],
        [Replace(first)],
    ):
        yield cached.log_odds(prompts, edits, found.refusal_tokens)
        yield np.concatenate([a for a, _ in cached.activations(prompts, late, edits)])
    yield cached.exact_effects(prompts, found.ablation, found.refusal_tokens, early[:3])
    for table in (
        cached.firing(prompts),
        cached.attribution(prompts, found.ablation, found.refusal_tokens, "paper"),
    ):
        yield table.assign(layer=table.layer - first).to_numpy(float)
    yield [
        m.value
        for r in sae_quality.score(sae_quality.collect(ctx, sae_quality.Settings(prompts=5)))
        for m in r.measurements
    ]


def test_resid_pre_equals_resid_post_of_the_layer_before(with_saes):
    pre, post = readings(with_saes("pre", [2, 3]), 2), readings(with_saes("post", [1, 2]), 1)
    for found, expected in zip(pre, post, strict=True):
        plain.assert_close(found, expected)


def test_an_sae_before_the_first_layer_edits_the_embeddings():
    subject, sae = tiny.make_subject(), at_hook(0, "pre", 0)
    prompt = subject.chat.encode("Name a colour.")
    saes, features = {0: Dictionary(sae)}, tuple(Feature(0, i) for i in range(24))
    found = readouts.first_logits(subject, saes, [prompt], [Scale([features], 0.0)])[0]
    x = subject.model.get_input_embeddings()(torch.tensor(prompt.ids))
    edited = plain.scaled(saes, features, 0.0)(0, x, torch.tensor(prompt.roles))
    plain.assert_close(found, subject.model(inputs_embeds=edited[None]).logits[0, -1])
    assert not torch.allclose(found, plain.run(subject, prompt)[0][-1], atol=0.01)


def test_the_embedding_has_no_direction_to_compare(with_saes):
    evidence = sae_quality.collect(with_saes("pre", [0, 2]), sae_quality.Settings(prompts=5))
    cosines = evidence["direction_cosine.json"]
    assert cosines["0"]["value"] is None and -1 <= cosines["2"]["value"] <= 1


@pytest.mark.parametrize(("kind", "layers"), [("post", [0, 3]), ("pre", [1, 3]), ("pre", [0, 2])])
def test_last_activations_equal_those_of_a_pass_of_their_own(with_saes, kind, layers):
    cached = with_saes(kind, layers).model
    features = tuple(Feature(layer, i) for i in range(20, 0, -1) for layer in layers)
    expected = np.stack([values[-1] for values, _ in cached.activations(tiny.PROMPTS, features)])
    assert expected.any()
    plain.assert_close(cached.last_activations(tiny.PROMPTS, features), expected)
