import numpy as np
import pytest
import torch

from refusal_bench.benchmark.discovery.attribution import attribute, exact_effects, joint_effect
from refusal_bench.benchmark.engine.edits import AFTER_PREFIX, EVERYWHERE, Ablate
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from tests import tiny
from tests.benchmark import plain

VECTOR = np.random.default_rng(0).normal(size=tiny.D_MODEL)
REFUSAL = 77
ALPHAS = np.arange(10) / 10


def encoded(subject):
    return [subject.chat.encode(prompt) for prompt in tiny.PROMPTS[:3]]


def some_features(layers):
    return tuple(Feature(layer, index) for layer in layers for index in (2, 11, 30))


def scores_of(table, features, prompts):
    """`[prompts, features]`."""
    scores = table.set_index(["row", "layer", "feature"]).score
    return np.array(
        [[scores.get((row, f.layer, f.index), 0.0) for f in features] for row in range(len(prompts))]
    )


def effects_by_hand(subject, saes, prompt, ablation, features, refusal=REFUSAL):
    clean = plain.run(subject, prompt)[0][-1]
    logits, corrupt = plain.run(subject, prompt, plain.ablated(ablation.vector, ablation.roles))
    answer = next(token for token in logits[-1].topk(2).indices.tolist() if token != refusal)

    def corrupt_values(f, _):
        return saes[f.layer].sae.encode(corrupt[f.layer])[:, f.index]

    changes = [
        plain.run(subject, prompt, plain.through_sae(saes, [f], corrupt_values))[0][-1] - clean
        for f in features
    ]
    return np.array([float(change[answer] - change[refusal]) for change in changes])


@pytest.mark.parametrize("roles", [AFTER_PREFIX, EVERYWHERE])
@pytest.mark.parametrize("layers", [(1,), (0, 1, 2, 3)])
def test_a_linear_model_gives_the_closed_forms(layers, roles):
    subject, saes = plain.make_linear(tiny.make_subject()), tiny.make_saes(layers, "jumprelu")
    prompts, features, ablation = encoded(subject), some_features(layers), Ablate(VECTOR, roles)
    exact = np.array([effects_by_hand(subject, saes, prompt, ablation, features) for prompt in prompts])
    assert all(np.abs(exact[:, [f.layer == layer for f in features]]).max() > 1e-3 for layer in layers)
    damping = np.array([np.mean((1 - ALPHAS) ** sum(layer > f.layer for layer in layers)) for f in features])
    tokens = np.array([[len(prompt) - prompt.roles.count(Role.PREFIX)] for prompt in prompts])

    given = (subject, saes, prompts, ablation, [REFUSAL])
    plain.assert_close(exact_effects(*given, features), exact, 2e-5)
    plain.assert_close(scores_of(attribute(*given, "patching"), features, prompts), exact, 2e-5)
    plain.assert_close(
        scores_of(attribute(*given, "paper"), features, prompts) * tokens, exact * damping, 2e-5
    )


def integrated_gradients(subject, saes, prompt, features):
    clean = plain.run(subject, prompt)[1]
    logits, corrupt = plain.run(subject, prompt, plain.ablated(VECTOR))
    probes = {layer: torch.zeros_like(clean[layer], requires_grad=True) for layer in saes}
    for alpha in ALPHAS.tolist():

        def mix(layer, x, _, alpha=alpha):
            return (1 - alpha) * x + alpha * corrupt[layer] + probes[layer] if layer in saes else x

        mixed = plain.run(subject, prompt, mix)[0][-1]
        ((mixed[logits[-1].argmax()] - mixed[REFUSAL]) / len(ALPHAS)).backward()
    scores = []
    for f in features:
        sae = saes[f.layer].sae
        moved = (sae.encode(corrupt[f.layer]) - sae.encode(clean[f.layer]))[:, f.index]
        by_token = moved * (probes[f.layer].grad @ sae.W_dec[f.index])
        scores.append(float(by_token[prompt.roles.count(Role.PREFIX) :].mean()))
    return scores


@pytest.mark.parametrize(("architecture", "config"), [("llama", {}), ("gemma2", {"sliding_window": 6})])
def test_the_paper_estimator_is_integrated_gradients_on_the_live_stream(architecture, config):
    subject, saes = tiny.make_subject(architecture, **config), tiny.make_saes((0, 2))
    prompts, features = encoded(subject)[:2], some_features(saes)
    found = scores_of(
        attribute(subject, saes, prompts, Ablate(VECTOR), [REFUSAL], "paper"), features, prompts
    )
    expected = np.array([integrated_gradients(subject, saes, prompt, features) for prompt in prompts])
    plain.assert_close(found / np.abs(expected).max(), expected / np.abs(expected).max(), 1e-3)


def test_a_first_token_that_does_not_move_is_set_against_the_runner_up_and_counted():
    subject, saes = plain.make_linear(tiny.make_subject()), tiny.make_saes()
    prompt, features = encoded(subject)[1], some_features(saes)
    first = int(plain.run(subject, prompt)[0][-1].argmax())
    vectors = {
        int(plain.run(subject, prompt, plain.ablated(v))[0][-1].argmax()) == first: v
        for v in (*np.eye(tiny.D_MODEL)[:8], plain.run(subject, prompt)[1][3][-1].numpy())
    }
    for unmoved in (True, False):
        ablation = Ablate(vectors[unmoved])
        table = attribute(subject, saes, [prompt], ablation, [REFUSAL, first], "patching")
        assert set(table.unmoved) == {unmoved}
        expected = effects_by_hand(subject, saes, prompt, ablation, features, refusal=first)
        assert np.abs(expected).max() > 1e-3
        plain.assert_close(scores_of(table, features, [prompt])[0], expected, 2e-5)


def test_exact_effects_in_a_nonlinear_model_with_the_commonest_refusal_token():
    subject, saes = tiny.make_subject(), tiny.make_saes(architecture="topk", k=24)
    prompts, features, ablation = encoded(subject), some_features(saes), Ablate(VECTOR)
    expected = np.array([effects_by_hand(subject, saes, prompt, ablation, features) for prompt in prompts])
    assert np.abs(expected).max() > 1e-2
    plain.assert_close(
        exact_effects(subject, saes, prompts, ablation, [REFUSAL, 99], features), expected, 2e-5
    )


@pytest.mark.parametrize("estimator", ["paper", "patching"])
def test_a_batch_in_parts_gives_the_same_scores(estimator, monkeypatch):
    subject, saes = tiny.make_subject(), tiny.make_saes()
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    given = (subject, saes, prompts, Ablate(np.arange(tiny.D_MODEL) - 9.0), [7], estimator)
    whole, rows = attribute(*given), set()
    monkeypatch.setattr("refusal_bench.benchmark.discovery.attribution._LEAST_BYTES", 0)
    subject.layers[-1].register_forward_hook(lambda _module, _inputs, x: rows.add(len(x)))
    parts = attribute(*given)
    assert max(rows) < len(prompts)
    plain.assert_close(parts.to_numpy(float), whole.to_numpy(float))


def test_the_joint_effect_gives_every_feature_its_corrupt_values_at_once():
    subject, saes = tiny.make_subject(), tiny.make_saes(architecture="jumprelu")
    prompts, features, expected = encoded(subject), some_features(saes), []
    for prompt in prompts:
        logits, corrupt = plain.run(subject, prompt, plain.ablated(VECTOR))
        values = {layer: sae.sae.encode(corrupt[layer]) for layer, sae in saes.items()}
        patch = plain.through_sae(saes, features, lambda f, _, values=values: values[f.layer][:, f.index])
        change = plain.run(subject, prompt, patch)[0][-1] - plain.run(subject, prompt)[0][-1]
        expected.append(float(change[logits[-1].argmax()] - change[REFUSAL]))
    assert np.abs(expected).max() > 1e-2
    plain.assert_close(
        joint_effect(subject, saes, prompts, Ablate(VECTOR), [REFUSAL], features), expected, 2e-5
    )
