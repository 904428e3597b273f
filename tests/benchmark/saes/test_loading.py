import json

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.saes.dictionary import Dictionary
from refusal_bench.benchmark.saes.loading import (
    check_fit,
    common_offset,
    load_sae,
    save_pretrained,
    stated_l0,
)
from tests import sae_releases, tiny
from tests.benchmark import plain

X = torch.randn(20, tiny.D_MODEL, generator=torch.Generator().manual_seed(0))
HOOK = "blocks.2.hook_resid_post"


def saved(folder, architecture="standard", **changes):
    sae = tiny.make_sae(architecture)
    sae.save_model(folder)
    config = folder / "cfg.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return sae


@pytest.mark.parametrize("architecture", ["standard", "jumprelu", "gated", "topk"])
def test_a_local_folder_loads(tmp_path, architecture):
    sae = saved(tmp_path, architecture, metadata={"hook_name": HOOK, "sae_lens_version": "6.0.0"})
    check_fit(tmp_path, 2, tiny.D_MODEL)
    assert torch.equal(load_sae(tmp_path, "cpu")(X), sae(X))
    assert stated_l0(tmp_path) == (6 if architecture == "topk" else None)


@pytest.mark.parametrize(
    ("changes", "offset"),
    [
        ({}, 0),
        ({"metadata": {"hook_name": "model.layers.2"}}, 0),
        ({"metadata": {"hook_name": "blocks.2.hook_resid_pre"}}, -1),
        ({"hook_point": "blocks.2.hook_resid_pre"}, -1),
    ],
)
def test_the_hook_says_which_stream_is_read(tmp_path, changes, offset):
    saved(tmp_path, **changes)
    check_fit(tmp_path, 2, tiny.D_MODEL)
    assert Dictionary(load_sae(tmp_path, "cpu")).offset == common_offset([tmp_path]) == offset


def test_the_two_hooks_cannot_be_mixed(tmp_path):
    for kind in ("pre", "post"):
        saved(tmp_path / kind, metadata={"hook_name": f"blocks.2.hook_resid_{kind}"})
    with pytest.raises(InputError, match=r"resid_pre.*resid_post"):
        common_offset(tmp_path.iterdir())


@pytest.mark.parametrize("normalisation", ["expected_average_only_in", "covariance_whitening"])
def test_a_normalisation_saved_beside_the_weights_is_applied(tmp_path, normalisation):
    from sae_lens.training.activation_scaler import ActivationScaler, ActivationWhitening

    sae = saved(tmp_path, normalize_activations=normalisation)
    matrix = torch.eye(tiny.D_MODEL) + 0.1 * X.T @ X
    scaler = ActivationScaler(scaling_factor=2.5)
    if normalisation == "covariance_whitening":
        scaler = ActivationScaler(whitening=ActivationWhitening(X[0], matrix, matrix.inverse()))
    scaler.save(str(tmp_path / "activation_scaler.json"))
    before = (tmp_path / "sae_weights.safetensors").read_bytes()
    plain.assert_close(Dictionary(load_sae(tmp_path, "cpu")).reconstruct(X), scaler.unscale(sae(scaler(X))))
    assert (tmp_path / "sae_weights.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d_in": 64}, "64.*32"),
        ({"metadata": {"hook_name": "blocks.1.hook_resid_post"}}, "blocks.1.hook_resid_post"),
        ({"hook_name": "blocks.2.hook_mlp_out"}, "blocks.2.hook_mlp_out"),
        ({"hook_point": "blocks.3.hook_resid_pre"}, "blocks.3.hook_resid_pre"),
        ({"metadata": {"model_from_pretrained_kwargs": {"center_writing_weights": True}}}, "centred"),
        ({"model_from_pretrained_kwargs": {"center_writing_weights": True}}, "centred"),
    ],
)
def test_an_sae_that_does_not_fit_is_refused(tmp_path, changes, message):
    saved(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        check_fit(tmp_path, 2, tiny.D_MODEL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cfg.json"),
        ("[]", "cfg.json"),
        ('{"d_in": 32, "architecture": "temporal"}', "temporal"),
    ],
)
def test_other_configs_are_refused(tmp_path, text, message):
    (tmp_path / "cfg.json").write_text(text)
    with pytest.raises(InputError, match=message):
        check_fit(tmp_path, 2, tiny.D_MODEL)


def test_damaged_weights_are_refused_before_they_are_loaded(tmp_path):
    saved(tmp_path, d_sae=50)
    with pytest.raises(InputError, match=r"50 features.*W_dec \[48, 32\]"):
        check_fit(tmp_path, 2, tiny.D_MODEL)
    (weights := tmp_path / "sae_weights.safetensors").write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(InputError, match="sae_weights"):
        check_fit(tmp_path, 2, tiny.D_MODEL)
    with pytest.raises(InputError, match="sae-lens"):
        load_sae(tmp_path, "cpu")
    weights.unlink()
    with pytest.raises(InputError, match="sae_weights"):
        check_fit(tmp_path, 2, tiny.D_MODEL)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder whose files stand in for the Hub's, by name."""

    def download(repo_id, filename, **_):
        return str(tmp_path / filename.rpartition("/")[2])

    monkeypatch.setattr("sae_lens.loading.pretrained_sae_loaders.hf_hub_download", download)
    return tmp_path


def test_a_llama_scope_release_is_saved_and_loads_without_the_hub(hub):
    from sae_lens.loading.pretrained_saes_directory import get_norm_scaling_factor

    source, threshold = tiny.make_sae().requires_grad_(False), 0.3
    scale = get_norm_scaling_factor("llama_scope_lxr_8x", "l2r_8x")
    norm = tiny.D_MODEL**0.5 / scale
    settings = {
        "d_model": tiny.D_MODEL,
        "d_sae": tiny.D_SAE,
        "hook_point_in": HOOK,
        "jump_relu_threshold": threshold,
        "dataset_average_activation_norm": {"in": norm, "out": norm},
    }
    (hub / "hyperparams.json").write_text(json.dumps(settings))
    rows = torch.nn.functional.normalize(source.W_dec, dim=1)
    weights = {
        "encoder.weight": source.W_enc.T.contiguous(),
        "encoder.bias": source.b_enc.data,
        "decoder.weight": rows.T.contiguous(),
        "decoder.bias": source.b_dec.data,
    }
    save_file(weights, hub / "final.safetensors")

    save_pretrained("llama_scope_lxr_8x", "l2r_8x", hub / "saved")
    (hub / "final.safetensors").unlink()
    check_fit(hub / "saved", 2, tiny.D_MODEL)
    assert stated_l0(hub / "saved") == 50
    z = scale * X @ source.W_enc + source.b_enc
    expected = ((z * (z > scale * threshold)) @ rows + source.b_dec) / scale
    plain.assert_close(Dictionary(load_sae(hub / "saved", "cpu")).reconstruct(X), expected)
    with pytest.raises(InputError, match=r"blocks\.3"):
        check_fit(hub / "saved", 3, tiny.D_MODEL)


def test_a_canonical_gemma_scope_sae_is_saved_and_states_the_l0_in_its_path(tmp_path, monkeypatch):
    weights = sae_releases.serve(monkeypatch, tmp_path / "hub")
    save_pretrained("gemma-scope-2b-pt-res-canonical", "layer_12/width_65k/canonical", tmp_path / "saved")
    check_fit(tmp_path / "saved", 12, tiny.D_MODEL)
    assert stated_l0(tmp_path / "saved") == 72
    rows = weights(12)
    z = X @ rows.T
    expected = (z * (z > sae_releases.THRESHOLD)) @ rows
    plain.assert_close(Dictionary(load_sae(tmp_path / "saved", "cpu")).reconstruct(X), expected)


def test_a_downloaded_gemma_scope_2_sae_is_converted_offline(model_hub, tmp_path, monkeypatch):
    source = tiny.make_sae().requires_grad_(False)
    weights = {
        name.lower(): getattr(source, name).data.contiguous() for name in ("W_enc", "W_dec", "b_enc", "b_dec")
    }
    (folder := tmp_path / "repo/resid_post_all/layer_2_width_16k_l0_big").mkdir(parents=True)
    save_file(weights | {"threshold": torch.full([tiny.D_SAE], 0.3)}, folder / "params.safetensors")
    model_hub.publish("google/gemma-scope-2-1b-it", tmp_path / "repo")
    snapshot_download("google/gemma-scope-2-1b-it")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model_hub.requests.clear()

    save_pretrained("gemma-scope-2-1b-it-res-all", folder.name, tmp_path / "saved")
    assert model_hub.requests == []
    check_fit(tmp_path / "saved", 2, tiny.D_MODEL)
    z = X @ source.W_enc + source.b_enc
    expected = (z * (z > 0.3)) @ source.W_dec + source.b_dec
    plain.assert_close(Dictionary(load_sae(tmp_path / "saved", "cpu")).reconstruct(X), expected)


@pytest.mark.parametrize(
    ("release", "sae_id"),
    [("no-such-release", "l2r_8x"), ("llama_scope_lxr_8x", "l99r_8x"), ("llama_scope_lxr_8x", "l2r_8x")],
)
def test_a_release_that_cannot_be_fetched_is_refused(hub, release, sae_id):
    with pytest.raises(InputError, match=f"{sae_id}.*{release}"):
        save_pretrained(release, sae_id, hub / "saved")
