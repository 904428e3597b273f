from contextlib import nullcontext

import pytest
import torch
from sae_lens import BatchTopKTrainingSAE, BatchTopKTrainingSAEConfig
from sae_lens.saes.sae import TrainStepInput
from sklearn.metrics import r2_score

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.saes.loading import check_fit, load_sae, save_stack
from refusal_bench.benchmark.saes.sparse_step import SparseBatchTopK
from refusal_bench.benchmark.saes.training import train_sae
from refusal_bench.benchmark.settings import SaeTraining
from tests.benchmark.plain import assert_close

WIDTH, ATOMS, K = 32, 40, 3


@pytest.fixture(scope="module")
def planted():
    """Unit atoms, and sums of K of them that, like a real stream, are far from unit size and off centre."""
    generator = torch.Generator().manual_seed(0)
    atoms = torch.nn.functional.normalize(torch.randn(ATOMS, WIDTH, generator=generator), dim=1)
    chosen = torch.rand(6000, ATOMS, generator=generator).topk(K).indices
    weights = 1 + torch.rand(6000, K, 1, generator=generator)
    return atoms, 50 * (weights * atoms[chosen]).sum(dim=1) + 20


def trained(stream, folder, seed=0, steps=500, dtype="float32"):
    settings = SaeTraining(d_sae=64, k=K, steps=steps, batch_size=256, learning_rate=0.01).recipe(WIDTH)
    train_sae(stream, 5, settings, Hardware("cpu", dtype), seed, folder)
    return load_sae(folder, "cpu").requires_grad_(False)


def test_training_recovers_a_planted_dictionary_and_reloads_with_l0_near_k(planted, tmp_path, capsys):
    atoms, stream = planted
    sae, held_out = trained(stream[:5000], tmp_path), stream[5000:]
    check_fit(tmp_path, 5, WIDTH)
    nearest = (atoms @ torch.nn.functional.normalize(sae.W_dec, dim=1).T).max(dim=1).values
    assert (nearest > 0.9).float().mean() >= 0.9
    assert r2_score(held_out, sae(held_out), multioutput="variance_weighted") > 0.85
    assert float((sae.encode(held_out) > 0).sum(dim=1).float().mean()) == pytest.approx(K, rel=0.15)
    assert sae.cfg.architecture() == "jumprelu"
    assert capsys.readouterr() == ("", "")


def test_even_a_short_training_reloads_with_l0_near_k(planted, tmp_path):
    sae = trained(planted[1].bfloat16(), tmp_path, steps=40)
    assert float((sae.encode(planted[1]) > 0).sum(dim=1).float().mean()) == pytest.approx(K, rel=0.25)


def test_the_loss_for_dead_features_runs_within_a_short_training(planted, tmp_path, monkeypatch):
    losses, aux_loss = [], SparseBatchTopK.revive
    monkeypatch.setattr(
        SparseBatchTopK,
        "revive",
        lambda *a, **k: losses.append(aux_loss(*a, **k)) or losses[-1],
    )
    recipe = SaeTraining(d_sae=512, k=1, steps=60, batch_size=32).recipe(WIDTH)
    train_sae(planted[1], 5, recipe, Hardware("cpu", "float32"), 0, tmp_path)
    assert max(losses) > 0


def test_a_stack_has_each_saes_features_in_turn(planted, tmp_path):
    folders = [tmp_path / str(seed) for seed in range(3)]
    saes = [trained(planted[1], folder, seed, steps=20) for seed, folder in enumerate(folders)]
    save_stack(folders, tmp_path / "stack")
    stack, x = load_sae(tmp_path / "stack", "cpu"), planted[1][:50]
    assert_close(stack.encode(x), torch.cat([sae.encode(x) for sae in saes], dim=1), 1e-3)
    assert_close(stack.W_dec, torch.cat([sae.W_dec for sae in saes]))


def test_a_wider_model_gets_a_larger_and_gentler_recipe_unless_it_is_set():
    narrow, wide = (SaeTraining().recipe(width) for width in (1024, 2048))
    assert all(
        getattr(wide, size) > getattr(narrow, size) for size in ("d_sae", "k", "steps", "max_sequences")
    )
    assert wide.learning_rate < narrow.learning_rate
    assert SaeTraining(d_sae=10).recipe(2048)[2:4] == (10, 5)


def test_a_frozen_decoder_stays_random_while_its_encoder_learns(planted, tmp_path):
    def frozen(steps):
        recipe = SaeTraining(d_sae=64, k=K, steps=steps, learning_rate=0.01).recipe(WIDTH)
        train_sae(planted[1], 5, recipe, Hardware("cpu", "float32"), 0, tmp_path / str(steps), frozen=True)
        return load_sae(tmp_path / str(steps), "cpu").requires_grad_(False)

    short, long = frozen(20), frozen(200)
    assert_close(long.W_dec, short.W_dec)
    assert r2_score(planted[1], long(planted[1])) > r2_score(planted[1], short(planted[1]))


def test_training_is_seeded(planted, tmp_path):
    first, again, other = (
        trained(planted[1], tmp_path / str(i), seed, steps=5).W_dec for i, seed in enumerate([0, 0, 1])
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("dead", [0, 3, 7])
@pytest.mark.parametrize("k", [0.5, 4, 39], ids=["silent tokens", "usual", "too few positive"])
def test_loss_and_gradients_equal_sae_lens(k, dead):
    def step(kind):
        torch.manual_seed(0)
        sae = kind(BatchTopKTrainingSAEConfig(d_in=12, d_sae=40, k=k))
        for weight in sae.parameters():
            torch.nn.init.normal_(weight, std=0.3)
        sparse = kind is SparseBatchTopK
        with sae.training_layout() if sparse else nullcontext():
            output = sae.training_forward_pass(
                TrainStepInput(torch.randn(20, 12), {}, torch.arange(40) < dead, 0, is_logging_step=False)
            )
            output.loss.backward()
            gradients = [sae.W_enc.grad.T if sparse else sae.W_enc.grad, sae.W_dec.grad]
        return [
            output.loss,
            output.feature_acts,
            sae.topk_threshold,
            *gradients,
            sae.b_enc.grad,
            sae.b_dec.grad,
        ]

    for found, expected in zip(step(SparseBatchTopK), step(BatchTopKTrainingSAE), strict=True):
        assert expected.abs().max() > 0
        assert_close(found, expected, 1e-5)
